"""What tuning gains, and how long it takes: `python -m benchmarks.tuning`.

Each row runs `pharia-host tune` and then `pharia-host eval` on other cases, as a user would. The
files are JSON Lines: `text` and `intent` of Banking77 (Casanueva et al., 2020), and `text` and
`slots` of the Snips bookings (Coucke et al., 2018). Exits 1 if a row misses its target.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .hosts import PHARIA_HOST

Row = dict[str, Any]

BOOKINGS_LEARNT = 160

INTENTS = """
from pydantic import BaseModel
from pharia_skill import Choice, Csi, skill

class Text(BaseModel):
    text: str

class Routed(BaseModel):
    intent: str
    sure: bool | None

QUESTION = Choice("What does the bank's customer ask about?", {options!r})

@skill
def job(csi: Csi, input: Text) -> Routed:
    found = csi.decide("default", input.text, {{"intent": QUESTION}}).choice("intent")
    return Routed(intent=found.choice, sure=found.sure)
"""

BOOKINGS = """
from pydantic import BaseModel
from pharia_skill import Csi, Message, Quote, skill

class Text(BaseModel):
    text: str

class Booking(BaseModel):
{fields}

@skill
def job(csi: Csi, input: Text) -> Booking:
    messages = [Message.system("Extract the booking."), Message.user(input.text)]
    return csi.extract("default", messages, Booking)
"""


def read(path: Path | None) -> list[Row]:
    if path is None:
        sys.exit("This row needs its files. See --help.")
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def tuned(
    source: str, learnt: list[Row], others: list[Row], *flags: str
) -> tuple[list[Row], float]:
    """How the tuned skill did on each of `others`, and the minutes that tuning took."""
    with tempfile.TemporaryDirectory() as name:
        folder, env = Path(name), os.environ | {"PHARIA_DATA_DIR": name}
        (folder / "job.py").write_text(source)
        for file, rows in (("learnt", learnt), ("others", others)):
            expected = (row.get("slots") or {"intent": row["intent"]} for row in rows)
            cases = (
                {"input": {"text": row["text"]}, "expected": labels}
                for row, labels in zip(rows, expected, strict=True)
            )
            (folder / f"{file}.jsonl").write_text("\n".join(map(json.dumps, cases)))
        run = partial(subprocess.run, cwd=folder, env=env, check=True, stdout=sys.stderr)
        started = time.monotonic()
        run([*PHARIA_HOST, "tune", "job.py", "learnt.jsonl", *flags])
        minutes = (time.monotonic() - started) / 60
        scoring = ["eval", "job.py", "others.jsonl", "--report", "r.json", "--timeout", "600"]
        run([*PHARIA_HOST, *scoring], stdout=subprocess.DEVNULL)
        return json.loads((folder / "r.json").read_bytes())["cases"], minutes


def intents(given: argparse.Namespace, cases: int, *flags: str) -> tuple[list[Row], float]:
    learnt, others = read(given.banking_train), read(given.banking_test)
    options = sorted({row["intent"] for row in learnt + others})
    return tuned(INTENTS.format(options=options), learnt[:cases], others, *flags)


def right(cases: Sequence[Row]) -> float:
    return sum(case["right"] for case in cases) / (len(cases) or 1)


def accuracy(cases: int, least: float, given: argparse.Namespace) -> bool:
    scored, minutes = intents(given, cases)
    print(
        f"Banking77 from {cases:,} cases: {right(scored):.1%} of {len(scored)} right "
        f"(at least {least:.0%}), tuned in {minutes:.1f} min"
    )
    return right(scored) >= least


def sure(given: argparse.Namespace) -> bool:
    scored, minutes = intents(given, 1000, "--target", "0.9")
    answered = [case for case in scored if case["output"] and case["output"]["sure"]]
    share = len(answered) / len(scored)
    print(
        f"Banking77 from 1,000 cases with --target 0.9: sure of {share:.1%} of {len(scored)} "
        f"(at least 60%), and {right(answered):.1%} of those right (at least 90%); "
        f"{right(scored):.1%} right in all, tuned in {minutes:.1f} min"
    )
    return share >= 0.6 and right(answered) >= 0.9


def head(given: argparse.Namespace) -> bool:
    scored, minutes = intents(given, 1000, "--methods", "head")
    print(f"A head on 1,000 cases: {minutes:.1f} min (at most 3), {right(scored):.1%} right")
    return minutes <= 3


def adapter(given: argparse.Namespace) -> bool:
    rows = read(given.bookings)
    fields = "\n".join(f"    {name}: Quote | None" for name in rows[0]["slots"])
    learnt, others = rows[:BOOKINGS_LEARNT], rows[BOOKINGS_LEARNT:]
    scored, minutes = tuned(BOOKINGS.format(fields=fields), learnt, others, "--methods", "adapter")
    wanted, got = (
        {
            (case["row"], slot, value.casefold())
            for case in scored
            for slot, value in (case[side] or {}).items()
            if value
        }
        for side in ("expected", "output")
    )
    f1 = 2 * len(wanted & got) / (len(wanted) + len(got))
    print(
        f"Snips bookings from {len(learnt)} cases, with an adapter: slot F1 {f1:.3f} on "
        f"{len(scored)} (at least 0.80), tuned in {minutes:.1f} min (at most 20)"
    )
    return f1 >= 0.8 and minutes <= 20


ROWS: dict[str, Callable[[argparse.Namespace], bool]] = {
    "300": partial(accuracy, 300, 0.75),
    "1000": partial(accuracy, 1000, 0.82),
    "sure": sure,
    "head": head,
    "adapter": adapter,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ROWS, action="append", help="A row. Repeatable.")
    parser.add_argument("--banking-train", type=Path, help="1,000 cases to learn from.")
    parser.add_argument("--banking-test", type=Path, help="Other cases, to score.")
    parser.add_argument("--bookings", type=Path, help="The first 160 are learnt, the rest scored.")
    given = parser.parse_args()
    met = [ROWS[name](given) for name in given.only or ROWS]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
