"""Does a type ever spoil an amount, a date or a time that a model reads rightly as a string?

python -m benchmarks.values [--base-url http://127.0.0.1:8081/v1] [--model default] [--cases FILE]

The cases are model-written and model-labelled. Each has a `text`, a `locale` if the text alone
leaves two readings, and `fields`: for each its type, its spelling in the text and its value. Each
is asked twice, with those types and with strings. A string is right if it has the spelling or the
value, and a time is judged without its zone. The command fails if a type has spoiled a value.
"""

import argparse
import asyncio
import datetime
import json
import os
import re
import sys
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import httpx2
from pydantic import TypeAdapter, create_model

from pharia_host.tasks import run_all
from pharia_skill.csi.schemas import accepted_schema

TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (int, float, Decimal, datetime.date, datetime.datetime, datetime.time)
}
Json = dict[str, Any]


async def ask(client: httpx2.AsyncClient, model: str, case: Json, typed: bool) -> Json:
    """The fields of the answer, which has none if it was refused or cut off."""
    fields: Json = {name: TYPES[f[0]] if typed else str for name, f in case["fields"].items()}
    schema = accepted_schema(TypeAdapter(create_model("Answer", **fields)))
    body = {
        "model": model,
        "messages": [{"role": "user", "content": case["text"]}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "locale": case.get("locale"),
        "max_tokens": 120,
    }
    response = await client.post("chat/completions", json=body)
    if response.status_code == 422:
        print(f"Refused: {response.json()['error']['message']}", file=sys.stderr)
        return {}
    choice = response.raise_for_status().json()["choices"][0]
    return json.loads(choice["message"]["content"]) if choice["finish_reason"] == "stop" else {}


def is_value(given: object, kind: str, value: str) -> bool:
    with suppress(ValueError):
        found, wanted = map(TypeAdapter(TYPES[kind]).validate_python, (given, value))
        return bool((found.replace(tzinfo=None) if kind.endswith("time") else found) == wanted)
    return False


def is_spelling(given: str, spelling: str) -> bool:
    words = r"\s*".join(map(re.escape, spelling.split()))
    return bool(re.search(rf"(?i)(?<![0-9]){words}(?![.,]?[0-9])", given))


def outcomes(case: Json, typed: Json, strings: Json) -> list[tuple[str, str, bool]]:
    """For each field: its type, how it came out under that, and whether its string is right."""
    found = []
    for name, (kind, spelling, value) in case["fields"].items():
        string = strings.get(name, "")
        as_string = is_spelling(string, spelling) or is_value(string, kind, value)
        verdict = "right" if is_value(typed.get(name), kind, value) else "wrong"
        found.append((kind, verdict if typed else "refused", as_string))
        if verdict != "right":
            print(f"{name} {spelling!r}: typed {typed.get(name)!r}, string {string!r}")
    return found


async def measure(base_url: str, model: str, cases: list[Json]) -> list[tuple[str, str, bool]]:
    headers = {"Authorization": f"Bearer {key}"} if (key := os.getenv("OPENAI_API_KEY")) else {}
    async with httpx2.AsyncClient(base_url=base_url, headers=headers, timeout=1800) as client:
        asked = (ask(client, model, case, typed) for case in cases for typed in (True, False))
        replies = await run_all(asked, 16)
    rows = zip(cases, replies[::2], replies[1::2], strict=True)
    return [outcome for row in rows for outcome in outcomes(*row)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--base-url", default="http://127.0.0.1:8081/v1")
    parser.add_argument("--model", default="default")
    parser.add_argument("--cases", type=Path, default=Path(__file__).with_name("values.jsonl"))
    given = parser.parse_args()
    cases = [json.loads(line) for line in given.cases.read_bytes().splitlines()]
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in (*TYPES, "all")}
    for kind, verdict, as_string in asyncio.run(measure(given.base_url, given.model, cases)):
        for row in (counts[kind], counts["all"]):
            row.update(["values", verdict, *["right as a string"] * as_string])
            row["spoiled"] += as_string and verdict == "wrong"
    columns = ("values", "right as a string", "right", "refused", "wrong", "spoiled")
    print(f"\n| type | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for kind, row in counts.items():
        print(f"| {kind} | {' | '.join(str(row[column]) for column in columns)} |")
    sys.exit(1 if counts["all"]["spoiled"] else 0)


if __name__ == "__main__":
    main()
