"""The document index as the rest of the host uses it. Grants are checked before it is reached."""

import asyncio
import dataclasses
import logging
import math
import shlex
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, TypeVar, TypeVarTuple

from pharia_skill.csi.document_index import (
    Document,
    DocumentPath,
    JsonSerializable,
    SearchRequest,
    SearchResult,
)
from pharia_skill.csi.inference.types import RerankRequest
from pharia_skill.csi.wire import dumps

from ..caller import Caller
from ..calls.access import Grants
from ..calls.operation import HostOperation
from ..config.limits import Limits
from ..config.models import embedding_alias
from ..config.settings import DEFAULT_INDEX, IndexSettings, Settings
from ..errors import InvalidRequest, NotFound, TooLarge, Unavailable
from ..files.text import FileContent
from ..inference.service import Inference
from ..inference.validation import check_query
from .database import IndexDatabase
from .embedder import Embedder
from .entries import (
    Collection,
    ListedDocument,
    Mismatch,
    Query,
    State,
    Summary,
    check_collection,
    check_name,
    entry_of,
)
from .filters import clauses_of
from .hnsw import GraphBuilder
from .sources import Found, SourceFile
from .sqlite import SqliteIndex, back_up, restore

log = logging.getLogger(__name__)

_MOST_RESULTS = 10_000
# Also the most connections that a host opens to its database.
_THREADS = 8
_PENDING_AT_ONCE = 32
# A reranker reads at least this many chunks, however few are asked for.
_RERANKED = 30

Outcome = Literal["added", "replaced", "unchanged"]
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


def open_database(settings: Settings) -> IndexDatabase:
    """Nothing is created, and no connection made, until the database is used."""
    if settings.index_url is None:
        return SqliteIndex(settings.data_dir / "documents.sqlite", settings.processes or 1)
    try:
        from .postgres import PostgresIndex
    except ImportError as error:
        raise Unavailable(
            f"index-url needs the package {error.name}. "
            "Install pharia-local with its `cluster` extra."
        ) from None
    return PostgresIndex(settings.index_url, settings.processes or 1)


class Documents:
    """Every configured index covers every collection."""

    def __init__(self, settings: Settings, inference: Inference) -> None:
        self._settings = settings
        self._database = open_database(settings)
        self._threads = ThreadPoolExecutor(_THREADS, "documents")
        self._embedders = {
            name: Embedder(name, settings, inference)
            for name in sorted({DEFAULT_INDEX, *settings.indexes})
        }
        self._inference, self._limits = inference, settings.limits
        self._hnsw_from = {
            name: settings.indexes.get(name, IndexSettings()).hnsw_from for name in self._embedders
        }
        self._graphs = GraphBuilder(self._database, self._hnsw_from)
        self._complete_at: dict[tuple[Collection, str], str] = {}
        self._completing: dict[tuple[Collection, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def close(self) -> None:
        await self._graphs.close()
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        self._database.close()

    async def search(self, request: SearchRequest, caller: Caller) -> list[SearchResult]:
        path = request.index_path
        collection = Collection(path.namespace, path.collection)
        _check_search(request, self._limits)
        clauses = clauses_of(request.filters)
        embedder = self._embedder(path.index)
        state = await self._state(collection)
        self._check_recipe(collection, path.index, state)
        if not request.max_results:
            return []
        key = (collection, path.index)
        async with self._completing[key]:
            if request.mode != "keyword":
                state = await self._check_model(collection, path.index, state, caller)
            if self._complete_at.get(key) != state.revision:
                async for _ in self._fill(collection, path.index, caller):
                    pass
                self._complete_at[key] = state.revision
        self._graphs.schedule(collection)
        limit = request.max_results
        query = Query(
            None if request.mode == "keyword" else await embedder.query(request.query, caller),
            None if request.mode == "semantic" else request.query,
            clauses,
            min(limit, _MOST_RESULTS + 1) if request.rerank is None else max(limit, _RERANKED),
            exact=not self._hnsw_from[path.index],
        )
        found = await self._run(self._database.search, collection, path.index, query)
        if request.rerank is not None:
            asked = RerankRequest(request.rerank, request.query, [hit.content for hit in found])
            for hit, score in zip(
                found, (await self._inference.rerank(asked, caller)).scores, strict=True
            ):
                hit.score = score
            found = sorted(found, key=lambda hit: -hit.score)[:limit]
        hits = [hit for hit in found if request.min_score is None or hit.score >= request.min_score]
        if len(hits) > _MOST_RESULTS:
            raise TooLarge(
                f"The search has more than {_MOST_RESULTS:,} results. "
                "Lower max_results, or narrow it with min_score or filters."
            )
        return hits

    async def document(self, path: DocumentPath) -> Document:
        return await self._part(self._database.get, path)

    async def metadata(self, path: DocumentPath) -> JsonSerializable:
        return (await self._part(self._database.metadata, path)).metadata

    async def revision(self, collection: Collection) -> str:
        """It changes with every write to the collection."""
        return (await self._state(collection)).revision

    async def summaries(self) -> list[Summary]:
        return await self._run(self._database.summaries)

    async def listing(self, collection: Collection, after: str, limit: int) -> list[ListedDocument]:
        """The first `limit` documents whose names sort after `after`."""
        if after:
            check_name(after)
        await self._state(collection)
        return await self._run(self._database.listing, collection, after, limit)

    async def add(
        self, collection: Collection, documents: Sequence[Document], caller: Caller
    ) -> list[Outcome]:
        """Store all of the documents or none. Unchanged ones cost no embedding."""
        check_collection(collection)
        entries = await asyncio.to_thread(lambda: [entry_of(document) for document in documents])
        names = [entry.name for entry in entries]
        if len(set(names)) < len(names):
            raise InvalidRequest("Two of the documents have the same name.")
        if state := await self._run(self._database.state, collection):
            for index in self._embedders:
                self._check_recipe(collection, index, state)
        stored = await self._run(self._database.digests, collection, names)
        changed = [n for n, entry in enumerate(entries) if stored.get(entry.name) != entry.digest]
        outcomes: list[Outcome] = ["unchanged"] * len(entries)
        if not changed:
            return outcomes
        if state:
            for index in self._embedders:
                await self._check_model(collection, index, state, caller)
        embedded = {
            index: await embedder.documents([documents[n] for n in changed], caller)
            for index, embedder in self._embedders.items()
        }
        ready = [
            dataclasses.replace(entries[n], indexes={i: e[at] for i, e in embedded.items()})
            for at, n in enumerate(changed)
        ]
        await self._run(self._database.put, collection, ready)
        for n in changed:
            outcomes[n] = "replaced" if names[n] in stored else "added"
        return outcomes

    async def complete(
        self, collection: Collection, caller: Caller
    ) -> AsyncIterator[tuple[str, int]]:
        """Give each index the documents that it lacks, as a search would first have to.

        Yields an index's name and a number of documents, each time that some went in.
        """
        state = await self._state(collection)
        for index in self._embedders:
            self._check_recipe(collection, index, state)
            if index in state.recipes and not state.recipes[index].fingerprint:
                await self._check_model(collection, index, state, caller)
            async for count in self._fill(collection, index, caller):
                yield index, count

    async def build_graphs(self, collection: Collection) -> None:
        """Build now what would otherwise be built in the background after a search."""
        await self._graphs.build(collection)

    async def files(self, collection: Collection) -> dict[str, SourceFile]:
        """The file of each document that was added from one."""
        check_collection(collection)
        stored = await self._run(self._database.files, collection)
        return {name: SourceFile.unpack(file) for name, file in stored.items()}

    async def has_text(self, collection: Collection, found: Found) -> bool:
        """Whether the stored document of that name has the same text."""
        if not isinstance(found.content, FileContent):
            return False
        stored = await self._run(self._database.get, collection, found.name)
        return stored is not None and stored.contents == list(found.content.items)

    async def set_files(self, collection: Collection, files: Mapping[str, SourceFile]) -> None:
        encoded = {name: file.pack() for name, file in files.items()}
        await self._run(self._database.set_files, collection, encoded)

    async def back_up(self, file: Path) -> None:
        if not await self.summaries():
            raise NotFound(
                "There are no collections to back up. Give the host's --data-dir or --config."
            )
        await self._run(back_up, self._database, file)

    async def restore(self, file: Path) -> list[Summary]:
        await self._run(restore, self._database, file)
        summaries = await self.summaries()
        for summary in summaries:
            await self.build_graphs(Collection(summary.namespace, summary.collection))
        return summaries

    async def remove(self, collection: Collection, names: Sequence[str]) -> None:
        """Remove all of the documents, or none if one of them does not exist."""
        for name in names:
            check_name(name)
        await self._state(collection)
        stored = await self._run(self._database.digests, collection, names)
        if missing := [name for name in names if name not in stored]:
            raise _no_document(collection, missing[0])
        await self._run(self._database.remove, collection, names)

    async def remove_index(self, collection: Collection, index: str) -> None:
        """Forget an index's vectors. While it is configured, its next use builds it again."""
        built = (await self._state(collection)).recipes
        if index not in built:
            raise NotFound(
                f"{collection} has no built index '{index[:80]}' "
                f"(it has: {', '.join(built) or 'none'})."
            )
        await self._run(self._database.remove_index, collection, index)

    async def remove_collection(self, collection: Collection) -> None:
        await self._state(collection)
        await self._run(self._database.remove_collection, collection)

    async def _part(
        self, read: Callable[[Collection, str], Result | None], path: DocumentPath
    ) -> Result:
        collection = Collection(path.namespace, path.collection)
        check_collection(collection)
        check_name(path.name)
        if found := await self._run(read, collection, path.name):
            return found
        await self._state(collection)
        raise _no_document(collection, path.name)

    async def _fill(self, collection: Collection, index: str, caller: Caller) -> AsyncIterator[int]:
        """Each step is stored, so that an interrupted run loses little."""
        if not await self._run(self._database.pending, collection, index, 0, 1):
            return
        await self._check_model(collection, index, await self._state(collection), caller)
        after = 0
        while pending := await self._run(
            self._database.pending, collection, index, after, _PENDING_AT_ONCE
        ):
            embedded = await self._embedders[index].documents(list(pending.values()), caller)
            done = dict(zip(pending, embedded, strict=True))
            await self._run(self._database.fill, collection, index, done)
            after = max(pending)
            yield len(pending)

    async def _state(self, collection: Collection) -> State:
        check_collection(collection)
        if state := await self._run(self._database.state, collection):
            return state
        command = how_to_add(collection, self._settings)
        raise NotFound(f"There is no document collection {collection}. {command}")

    def _embedder(self, index: str) -> Embedder:
        if embedder := self._embedders.get(index):
            return embedder
        raise NotFound(
            f"There is no index {index[:80]!r} (there are: {', '.join(self._embedders)}). "
            "Add a table [indexes.NAME] for it to config.toml."
        )

    def _check_recipe(self, collection: Collection, index: str, state: State) -> None:
        wanted = self._embedders[index].recipe()
        if (stored := state.recipes.get(index, wanted)) != wanted:
            raise Mismatch(collection, index, stored, wanted)

    async def _check_model(
        self, collection: Collection, index: str, state: State, caller: Caller
    ) -> State:
        """Refuse other weights under the index's model name. Gives the state as it is afterwards.

        An index without a fingerprint gets one if the model still gives its vectors. Otherwise it
        is built again, since they may only lack a prompt that was ignored when they were made.
        """
        self._check_recipe(collection, index, state)
        if (stored := state.recipes.get(index)) is None:
            return state
        embedder = self._embedders[index]
        wanted = await embedder.full_recipe()
        if stored.fingerprint:
            stored.require(wanted, collection, index)
            return state
        samples = await self._run(self._database.samples, collection, index)
        if not (valid := await embedder.reproduces(samples, caller)):
            log.warning(
                "The index '%s' of %s is being built again from its documents, since %s now gives "
                "other vectors.",
                *(index, collection, stored.model),
            )
        await self._run(
            self._database.set_fingerprint, collection, index, wanted if valid else None
        )
        return await self._state(collection)

    async def _run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, job, *arguments)


def _check_search(request: SearchRequest, limits: Limits) -> None:
    check_query(request.query)
    if request.rerank is not None and request.max_results > limits.batch_size:
        raise InvalidRequest(
            f"Reranking {request.max_results:,} results is over {limits.describe('batch_size')}."
        )
    if not request.query.strip():
        raise InvalidRequest("The search's query is empty.")
    if request.max_results < 0:
        raise InvalidRequest(f"max_results must not be negative, but is {request.max_results}.")
    if request.min_score is not None and math.isnan(request.min_score):
        raise InvalidRequest("min_score is NaN. Give a number, or none.")


def how_to_add(collection: Collection, settings: Settings) -> str:
    """Names the command that fills this host's index. It comes last, to be easily copied."""
    command = ["pharia-host", "index", "add", str(collection)]
    if settings.access.knows_callers:
        # Whoever holds a token need not be someone who may know the machine's paths.
        return f"With the host's settings, its operator can run: {shlex.join(command)} FOLDER"
    skills = [found.directory for found in settings.namespaces.values() if found.directory]
    beside = next((path / "documents" for path in skills if (path / "documents").is_dir()), None)
    command += [str(beside or "FOLDER"), "--data-dir", str(settings.data_dir)]
    if settings.file:
        command += ["--config", str(settings.file)]
    indexes = {DEFAULT_INDEX: IndexSettings(), **settings.indexes}
    for alias in sorted({embedding_alias(index.model) for index in indexes.values()}):
        model = settings.models.get(alias)
        # A flag can have set only the source. Anything more is in the file or the environment.
        if model and model.model_fields_set == {"source"}:
            command += ["--model", f"{alias}={model.source}"]
    source = "the documents beside the skills" if beside else "a FOLDER of yours"
    return f"To make it from {source}, run: {shlex.join(command)}"


def _no_document(collection: Collection, name: str) -> NotFound:
    return NotFound(
        f"There is no document '{name}' in {collection}. "
        f"See its documents with: pharia-host index list {collection}"
    )


def _document_grant(grants: Grants, path: DocumentPath) -> None:
    grants.require_documents(path.namespace)


def _search_grant(grants: Grants, request: SearchRequest) -> None:
    grants.require_documents(request.index_path.namespace)
    if request.rerank is not None:
        grants.require_model(request.rerank)


# What a hit takes besides its text.
_HIT_SIZE = 1024

OPERATIONS: list[HostOperation[Documents]] = [
    HostOperation(
        "search",
        lambda documents, call, r: documents.search(r, call.caller),
        "documents",
        _search_grant,
        result_size=lambda hits: sum(_HIT_SIZE + len(hit.content) for hit in hits),
    ),
    HostOperation(
        "documents",
        lambda documents, call, r: documents.document(r),
        "documents",
        _document_grant,
        in_turn=True,
        result_size=lambda document: len(document.text) + len(dumps(document.metadata)),
    ),
    HostOperation(
        "document_metadata",
        lambda documents, call, r: documents.metadata(r),
        "documents",
        _document_grant,
        in_turn=True,
        result_size=lambda metadata: len(dumps(metadata)),
    ),
]
