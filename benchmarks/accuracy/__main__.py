"""How often are a server's answers right? Works on any with OpenAI's chat route.

python -m benchmarks.accuracy FILE... [--base-url http://127.0.0.1:8081/v1] [--model default]

A FILE holds one JSON object a line, whose keys tell the data set:
  BFCL          id, messages, tools, accepted
  Snips         intent, text, slots
  XQuAD         context, question, answer
  Banking77     text, intent
  JSON Schemas  schema

Each case is asked in several ways. `enforced` uses quotes, `on_limit` and `confidence`, which only
this host knows. `standard` has only OpenAI's own `tools` and `response_format`, for other servers.
`unconstrained` has neither: the prompt says what is wanted, and the reply is read leniently.
For a model that was trained on tools, give `--template`, so that it sees them as it was trained to.

A fixed hash splits each file in two. Tune on `--half development`, and publish `--half test`.
"""

import argparse
import asyncio
import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

import httpx2

from pharia_host.tasks import run_all

from .calls import BFCL
from .cases import DataSet, Json, Problem, Way, asked
from .extractions import BANKING, SCHEMAS, SNIPS, XQUAD

DATA_SETS = (BFCL, SNIPS, XQUAD, BANKING, SCHEMAS)
HALVES = ("development", "test")


class ReplyCache:
    """Asks the server, unless `file` has the reply to the same request."""

    def __init__(
        self, client: httpx2.AsyncClient, model: str, file: Path | None, template: str | None
    ) -> None:
        self._client, self._model, self._file = client, model, file
        self._render = _renderer(template) if template else None
        kept = read_rows(file) if file and file.exists() else []
        self._known = {row["request"]: row["choice"] for row in kept}

    async def get(self, case: Problem, way: Way) -> Json:
        route, body = "chat/completions", asked(case.body, way)
        if way == "unconstrained" and self._render and "tools" in case.body:
            prompt = self._render(case.body["messages"], tools=case.body["tools"])
            route, body = "completions", {"prompt": prompt, "max_tokens": body["max_tokens"]}
        body = {"model": self._model, "temperature": 0} | body
        key = hashlib.sha256(json.dumps([str(self._client.base_url), body]).encode()).hexdigest()
        if key not in self._known:
            response = await self._client.post(route, json=body)
            if response.status_code in (400, 413, 422):
                print(f"{case.row.get('id')} ({way}): {response.text[:300]}", file=sys.stderr)
                return {}
            self._known[key] = choice = response.raise_for_status().json()["choices"][0]
            choice.setdefault("message", {"content": choice.get("text")})
            if self._file:
                row = {"request": key, "case": case.row.get("id"), "way": way, "choice": choice}
                with self._file.open("a", encoding="utf-8") as file:
                    print(json.dumps(row), file=file)
        return dict(self._known[key])


def _renderer(template: str) -> Callable[..., object]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(template)
    return partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)


def read_rows(file: Path) -> list[Json]:
    with file.open(encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def half_of(case: Problem) -> str:
    """Questions about one paragraph fall into the same half."""
    key = case.row.get("context") or case.row.get("id") or json.dumps(case.row, sort_keys=True)
    return HALVES[hashlib.sha256(str(key).encode()).digest()[0] % 2]


def sample(
    cases: list[Problem], skip: int, limit: int | None, half: str | None = None
) -> list[Problem]:
    seen: Counter[str] = Counter()
    chosen = []
    for case in cases:
        if half in (None, half_of(case)):
            seen[case.group] += 1
            if skip < seen[case.group] <= skip + (len(cases) if limit is None else limit):
                chosen.append(case)
    return chosen


async def measure(
    replies: ReplyCache, data: DataSet, cases: list[Problem], ways: list[Way], at_once: int
) -> dict[Way, dict[str, float]]:
    async def each_way(case: Problem) -> list[Json]:
        # One after the other, so that a server which caches prompts reads each only once.
        return [await replies.get(case, way) for way in ways]

    choices = await run_all(map(each_way, cases), at_once)
    return {
        way: data.score([(case, own[at]) for case, own in zip(cases, choices, strict=True)])
        for at, way in enumerate(ways)
    }


def print_table(title: str, figures: dict[Way, dict[str, float]]) -> None:
    print(f"\n| {title} | {' | '.join(figures)} |\n|{' --- |' * (len(figures) + 1)}")
    for name in dict.fromkeys(name for own in figures.values() for name in own):
        cells = (f"{own[name]:.3f}" if name in own else "" for own in figures.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


async def run(options: argparse.Namespace) -> None:
    key = os.environ.get("OPENAI_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with httpx2.AsyncClient(base_url=options.base_url, headers=headers, timeout=None) as http:
        replies = ReplyCache(http, options.model, options.replies, options.template)
        for file in options.files:
            rows = read_rows(file)
            data = next((d for d in DATA_SETS if rows and d.keys <= rows[0].keys()), None)
            known = data.cases(rows) if data else []
            if not data or not (cases := sample(known, options.skip, options.limit, options.half)):
                print(f"{file} has no case of a known data set. See --help.", file=sys.stderr)
                continue
            figures = await measure(replies, data, cases, options.ways, options.concurrency)
            print_table(f"{data.name}, {len(cases)} cases of {file.name}", figures)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE")
    add("--base-url", "--url", default="http://127.0.0.1:8081/v1")
    add("--model", default="default")
    add("--ways", nargs="+", choices=get_args(Way), default=["enforced", "unconstrained"])
    add("--template", metavar="ID_OR_FOLDER", help="shows the tools to an unconstrained model")
    add("--half", choices=HALVES, help="by default, both")
    add("--limit", type=int, help="cases of each file, BFCL category and Snips intent")
    add("--skip", type=int, default=0, help="cases of each to pass over first")
    add("--replies", type=Path, help="keeps each reply, so that a later run need not ask again")
    add("--concurrency", type=int, default=16)
    try:
        asyncio.run(run(parser.parse_args()))
    except (OSError, ValueError, httpx2.HTTPError) as error:
        sys.exit(f"The benchmark stopped: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
