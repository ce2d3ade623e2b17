"""How well each mode of search finds the documents that were judged relevant.

python -m benchmarks.retrieval CORPUS QUERIES JUDGEMENTS [--rerank MODEL] [--index-url URL]
python -m benchmarks.retrieval QUESTIONS
python -m benchmarks.retrieval

CORPUS is what `index add` takes, and QUERIES are records with an `id` and a `text`. A line of
JUDGEMENTS is a query's id, a document's name and a grade, as in TREC or BEIR. QUESTIONS are records
with a `question` and the `context` that answers it, as in SQuAD. With no file, the corpus is the
manual, and the queries are the settings' names. A document ranks as its best chunk does.
"""

import argparse
import asyncio
import json
import math
import statistics
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.manual import MANUAL, pages_about, setting_names
from pharia_host.caller import Caller
from pharia_host.config.settings import Settings
from pharia_host.documents.entries import Collection
from pharia_host.documents.ingestion import ingest
from pharia_host.documents.service import Documents
from pharia_host.documents.sources import Found, find_files
from pharia_host.files.text import FileContent, Unreadable, decode_text, detect_encoding
from pharia_host.inference.service import Inference
from pharia_skill.csi import IndexPath, SearchMode, SearchRequest, Text

CHUNKS = 30
Grades = dict[str, float]


@dataclass(frozen=True)
class Task:
    corpus: Iterable[Found]
    queries: list[tuple[str, Grades]]


def judged_task(corpus: Path, queries: Path, judgements: Path) -> Task:
    grades: dict[str, Grades] = defaultdict(dict)
    for line in _lines(judgements):
        query, *_, document, grade = line.split("\t") if line.count("\t") > 1 else line.split()
        if grade.replace(".", "").strip().isdigit() and float(grade) > 0:
            grades[query][document] = float(grade)
    asked = []
    for found in find_files([queries]).read():
        if isinstance(found.content, Unreadable):
            raise SystemExit(f"{found.origin}: {found.content}.")
        if found.name in grades:
            text = " ".join(item.text for item in found.content.items if isinstance(item, Text))
            asked.append((text, grades[found.name]))
    if not asked:
        raise SystemExit(f"No query of {queries} has a relevant document in {judgements}.")
    return Task(find_files([corpus]).read(), asked)


def question_task(file: Path) -> Task:
    rows = [json.loads(line) for line in _lines(file)]
    names = {row["context"]: str(number) for number, row in enumerate(rows)}
    corpus = [Found(str(file), name, FileContent([Text(text)]), 0) for text, name in names.items()]
    return Task(corpus, [(row["question"], {names[row["context"]]: 1}) for row in rows])


def manual_task() -> Task:
    files = sorted(MANUAL.glob("*.md"))
    pages = {file.name: file.read_text("utf-8") for file in files}
    asked = [(name, dict.fromkeys(pages_about(name, pages), 1.0)) for name in setting_names()]
    return Task(find_files(files).read(), [query for query in asked if query[1]])


def ndcg(ranked: list[str], grades: Grades, depth: int = 10) -> float:
    def gain(found: list[float]) -> float:
        return sum(grade / math.log2(place + 2) for place, grade in enumerate(found[:depth]))

    return gain([grades.get(name, 0) for name in ranked]) / gain(sorted(grades.values())[::-1])


async def measure(settings: Settings, task: Task) -> None:
    collection, caller = Collection("benchmark", uuid.uuid4().hex), Caller()
    index = IndexPath(collection.namespace, collection.name, "default")
    runs: list[tuple[SearchMode, str | None]] = [
        (m, None) for m in ("semantic", "keyword", "hybrid")
    ]
    if "reranker" in settings.models:
        runs.append(("hybrid", "reranker"))
    async with AsyncExitStack() as stack:
        inference = Inference(settings)
        stack.push_async_callback(inference.close)
        documents = Documents(settings, inference)
        stack.push_async_callback(documents.close)
        reports = [report async for report in ingest(documents, collection, task.corpus, caller)]
        stack.push_async_callback(documents.build_graphs, collection)
        stack.push_async_callback(documents.remove_collection, collection)
        await documents.build_graphs(collection)
        added = sum(report.outcome != "failed" for report in reports)
        print(f"{added:,} of {len(reports):,} documents added, {len(task.queries):,} queries")
        print(f"{'mode':20}{'nDCG@10':>8}{'in 3 hits':>11}  missed")
        for mode, rerank in runs:
            scores, missed = [], []
            for query, grades in task.queries:
                request = SearchRequest(index, query, CHUNKS, mode=mode, rerank=rerank)
                names = [hit.document_path.name for hit in await documents.search(request, caller)]
                scores.append(ndcg(list(dict.fromkeys(names)), grades))
                missed += [query] * grades.keys().isdisjoint(names[:3])
            print(
                f"{mode + ', reranked' * bool(rerank):20}{statistics.mean(scores):8.3f}"
                f"{len(scores) - len(missed):11}  {', '.join(missed)[:70]}",
                flush=True,
            )


def _lines(file: Path) -> list[str]:
    data = file.read_bytes()
    return [line for line in decode_text(data, detect_encoding(data)).split("\n") if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--embedding", metavar="MODEL", help="in place of the default one")
    parser.add_argument("--rerank", metavar="MODEL", help="a cross-encoder, for a fourth run")
    parser.add_argument("--index-url", help="measure PostgreSQL in place of SQLite")
    parser.add_argument("--queries", type=int, metavar="N", help="ask only the first N")
    options = parser.parse_args()
    match options.files:
        case []:
            task = manual_task()
        case [questions]:
            task = question_task(questions)
        case [corpus, queries, judgements]:
            task = judged_task(corpus, queries, judgements)
        case _:
            parser.error("give no file, one or three")
    task = Task(task.corpus, task.queries[: options.queries])
    named = {"embedding": options.embedding, "reranker": options.rerank}
    models = {alias: source for alias, source in named.items() if source}
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(data_dir=Path(folder), index_url=options.index_url, models=models)
        asyncio.run(measure(settings, task))


if __name__ == "__main__":
    main()
