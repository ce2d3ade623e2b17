"""The time of a search over 100,000 chunks, embedding aside.

python -m benchmarks.index [--chunks N] [--per-document N] [--index-url URL] [--keep FOLDER]

A search is timed through `Documents.search`, from the request to the texts of the hits. A semantic
one is compared with a bare numpy scan, and a keyword and a hybrid one with the semantic one.
Recall is the share of numpy's best ten, among the chunks that pass the filter, that a search finds.

The chunks are made up: their vectors gather around topics, and their words follow Zipf's law.
No query is asked twice.
"""

import argparse
import asyncio
import dataclasses
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pharia_host.caller import Caller
from pharia_host.config.models import DEFAULT_EMBEDDING_MODEL
from pharia_host.config.settings import Settings
from pharia_host.documents.entries import (
    Collection,
    Embedded,
    Entry,
    IndexRecipe,
    Vectors,
    entry_of,
)
from pharia_host.documents.passages import Passage
from pharia_host.documents.service import Documents, open_database
from pharia_host.inference.service import Inference
from pharia_skill import csi
from pharia_skill.csi import EmbeddingRequest, Embeddings, MetadataFilter, TokenUsage

DIMENSIONS = 384
RESULTS = 10
ROUNDS = 50
TOPICS = 1000
VOCABULARY, CHUNK_WORDS, QUERY_WORDS = 50_000, 150, 6
# The commonest words stand for those, such as "the", that a query leaves out.
STOP_WORDS = 50
MODES: Sequence[csi.SearchMode] = ("semantic", "keyword", "hybrid")
EPOCH = datetime(2020, 1, 1, tzinfo=UTC)

Numbers = NDArray[np.int64]
Case = tuple[str, list[csi.SearchFilter], Callable[[Numbers], NDArray[np.bool_]]]
CASES: Sequence[Case] = (
    ("no filter", [], lambda n: n >= 0),
    (
        "one number",
        [csi.With([MetadataFilter("year", csi.GreaterThanOrEqualTo(2010))])],
        lambda n: n % 20 >= 10,
    ),
    (
        "one rare string",
        [csi.With([MetadataFilter("by.team", csi.EqualTo("team-7"))])],
        lambda n: n % 101 == 7,
    ),
    (
        "a date, a list and an exclusion",
        [
            csi.With([MetadataFilter("at", csi.After(EPOCH + timedelta(days=99)))]),
            csi.WithOneOf([MetadataFilter("tags[]", csi.EqualTo(f"tag-{k}")) for k in range(5)]),
            csi.Without([MetadataFilter("by.team", csi.EqualTo("team-7"))]),
        ],
        lambda n: (n % 1000 > 99) & (n % 7 < 5) & (n % 101 != 7),
    ),
)


class KnownQueries(Inference):
    """Looks a query's embedding up, so that no model is timed."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.vectors: dict[str, list[float]] = {}

    async def embedding_fingerprint(self, model: str) -> str:
        return "made up"

    async def embed(
        self, request: EmbeddingRequest, caller: Caller, kind: object = None
    ) -> Embeddings:
        return Embeddings([self.vectors[text] for text in request.texts], TokenUsage(0, 0))


def unit_vectors(count: int, seed: int) -> Vectors:
    """As in real embeddings, a few directions hold most of the variance."""
    topics = np.random.default_rng(0).standard_normal((TOPICS, DIMENSIONS), np.float32)
    random = np.random.default_rng(seed)
    vectors = random.standard_normal((count, DIMENSIONS), np.float32)
    vectors += topics[random.integers(TOPICS, size=count)]
    vectors /= np.sqrt(np.arange(10, 10 + DIMENSIONS, dtype=np.float32))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def texts(words: int, seed: int, rarer_than: int = 0) -> Iterator[str]:
    random = np.random.default_rng(seed)
    names = np.array([f"w{rank}" for rank in range(rarer_than, VOCABULARY)], object)
    shares = np.cumsum(1 / np.arange(rarer_than + 1, VOCABULARY + 1))
    while True:
        yield " ".join(names[shares.searchsorted(random.random(words) * shares[-1])])


def entries(collection: Collection, vectors: Vectors, per_document: int) -> Iterator[Entry]:
    written = texts(CHUNK_WORDS, 1)
    for n, start in enumerate(range(0, len(vectors), per_document)):
        rows = vectors[start : start + per_document]
        metadata: csi.JsonSerializable = {
            "year": 2000 + n % 20,
            "at": (EPOCH + timedelta(days=n % 1000)).isoformat(),
            "by": {"team": f"team-{n % 101}"},
            "tags": [f"tag-{n % 7}"],
        }
        path = csi.DocumentPath(collection.namespace, collection.name, str(n))
        passages = [Passage(item, 0, next(written)) for item in range(len(rows))]
        entry = entry_of(csi.Document(path, [csi.Text(p.text) for p in passages], metadata))
        embedded = Embedded(
            IndexRecipe(DEFAULT_EMBEDDING_MODEL, None, 0, "made up"), passages, rows
        )
        yield dataclasses.replace(entry, indexes={"default": embedded})


def bare_scan(vectors: Vectors, query: Vectors) -> NDArray[np.intp]:
    scores = vectors @ query
    best = np.argpartition(scores, -RESULTS)[-RESULTS:]
    return best[np.argsort(-scores[best])]


async def measure(settings: Settings, chunks: int, per_document: int, keep: bool) -> None:
    collection = Collection("benchmark", f"{chunks}-by-{per_document}")
    index = csi.IndexPath(collection.namespace, collection.name, "default")
    vectors, inference = unit_vectors(chunks, 1), KnownQueries(settings)
    documents = Documents(settings, inference)
    fresh = texts(QUERY_WORDS, 2, STOP_WORDS)

    async def search(
        vector: Vectors, filters: list[csi.SearchFilter], mode: csi.SearchMode
    ) -> tuple[float, set[int]]:
        inference.vectors[query := next(fresh)] = vector.tolist()
        request = csi.SearchRequest(index, query, RESULTS, None, filters, mode)
        start = time.perf_counter()
        hits = await documents.search(request, Caller())
        found = {int(hit.document_path.name) * per_document + hit.start.item for hit in hits}
        return (time.perf_counter() - start) * 1000, found

    with closing(open_database(settings)) as writer:
        try:
            kept = writer.digests(collection, [str((chunks - 1) // per_document)])
            made = iter(()) if kept else entries(collection, vectors, per_document)
            while batch := list(itertools.islice(made, 2000)):
                if not writer.digests(collection, [batch[0].name]):
                    writer.put(collection, batch)
            await documents.build_graphs(collection)
            print(f"{chunks:,} chunks of {DIMENSIONS} dimensions and {CHUNK_WORDS} words")
            for mode in ("semantic", "hybrid"):
                print(f"first {mode} search: {(await search(vectors[0], [], mode))[0]:.0f} ms")
            print(f"{'filter':32} passes numpy semantic recall keyword hybrid x semantic (ms)")
            for seed, (name, filters, passes) in enumerate(CASES, 2):
                passing = np.flatnonzero(passes(np.arange(chunks) // per_document))
                subset, recalled = vectors[passing], 0
                times: dict[str, list[float]] = {name: [] for name in ("numpy", *MODES)}
                for query in unit_vectors(ROUNDS, seed):
                    for mode in MODES:
                        milliseconds, found = await search(query, filters, mode)
                        times[mode].append(milliseconds)
                        if mode == "semantic":
                            recalled += len(found & set(passing[bare_scan(subset, query)]))
                    start = time.perf_counter()
                    bare_scan(vectors, query)
                    times["numpy"].append((time.perf_counter() - start) * 1000)
                bare, semantic, keyword, hybrid = map(statistics.median, times.values())
                print(
                    f"{name:32}{len(passing) / chunks:7.0%}{bare:6.1f}{semantic:9.1f}"
                    f"{recalled / ROUNDS / RESULTS:7.3f}{keyword:8.1f}{hybrid:7.1f}"
                    f"{hybrid / semantic:11.2f}"
                )
            modes: list[csi.SearchMode] = ["semantic", "hybrid"]
            for mode in modes:
                after_write = []
                for entry in entries(collection, vectors[: 5 * per_document], per_document):
                    writer.put(collection, [entry])
                    after_write.append((await search(vectors[0], [], mode))[0])
                print(f"first {mode} search after a write: {statistics.median(after_write):.0f} ms")
        finally:
            if settings.index_url and not keep:
                writer.remove_collection(collection)
                await documents.build_graphs(collection)
            await documents.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=100_000)
    parser.add_argument("--per-document", type=int, default=1, help="1 is the hardest to filter")
    parser.add_argument("--index-url", help="measure PostgreSQL in place of SQLite")
    parser.add_argument("--keep", type=Path, help="keep the chunks for the next run; SQLite's here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(data_dir=options.keep or Path(folder), index_url=options.index_url)
        asyncio.run(measure(settings, options.chunks, options.per_document, bool(options.keep)))


if __name__ == "__main__":
    main()
