"""The index on the real embedding model, in each kind of store."""

import asyncio
import dataclasses
from contextlib import AsyncExitStack

import numpy as np
import pytest

from pharia_host.caller import Caller
from pharia_host.config.settings import IndexSettings, Settings
from pharia_host.documents.entries import Collection, Mismatch
from pharia_host.documents.service import Documents
from pharia_host.errors import Conflict, InvalidRequest, NotFound, TooLarge
from pharia_host.inference.embedding import PROBES, fingerprint_of
from pharia_host.inference.service import Inference
from pharia_skill.csi import (
    Document,
    DocumentPath,
    EmbeddingRequest,
    EqualTo,
    GreaterThan,
    Image,
    IndexPath,
    MetadataFilter,
    RerankRequest,
    SearchRequest,
    Text,
    With,
)
from tests.documents.test_backups import write_released

pytestmark = pytest.mark.anyio

NOTES = Collection("team", "notes")
ME = Caller()


def path(name):
    return DocumentPath("team", "notes", name)


def note(name, text, metadata=None):
    return Document(path(name), [Text(text)], metadata)


BREAD = note("bread", "Knead the dough, let it rise overnight and bake it hot.", {"kind": "food"})
STARS = note("stars", "A telescope shows the moons of Jupiter on a clear night.", {"kind": "sky"})


def search(documents, query, *arguments, index="default", collection="notes", **more):
    request = SearchRequest(IndexPath("team", collection, index), query, *arguments, **more)
    return documents.search(request, ME)


def names(hits):
    return [hit.document_path.name for hit in hits]


@pytest.fixture(scope="module")
async def inference():
    inference = Inference(Settings(models={"reranker": "cross-encoder/ms-marco-MiniLM-L6-v2"}))
    yield inference
    await inference.close()


@pytest.fixture
async def open_documents(settings, inference):
    async with AsyncExitStack() as stack:

        def open_documents(inference=inference, **indexes):
            documents = Documents(settings.model_copy(update={"indexes": indexes}), inference)
            stack.push_async_callback(documents.close)
            return documents

        yield open_documents


@pytest.fixture
async def documents(open_documents):
    documents = open_documents()
    assert await documents.add(NOTES, [BREAD, STARS], ME) == ["added", "added"]
    return documents


async def test_a_search_finds_by_meaning_and_scores_by_cosine(documents, inference):
    hits = await search(documents, "astronomy", 5)
    assert names(hits) == ["stars", "bread"]
    request = EmbeddingRequest("embedding", ["astronomy", STARS.text, BREAD.text])
    query, *texts = np.array((await inference.embed(request, ME)).vectors)
    assert [hit.score for hit in hits] == pytest.approx([query @ t for t in texts], abs=1e-3)
    between = (hits[0].score + hits[1].score) / 2
    assert names(await search(documents, "astronomy", 5, between)) == ["stars"]
    assert await search(documents, "astronomy", 0) == []


async def test_filters_apply_before_the_best_are_picked(documents):
    food = With([MetadataFilter("kind", EqualTo("food"))])
    assert names(await search(documents, "astronomy", 1, filters=[food])) == ["bread"]


async def test_cursors_are_inclusive_and_count_characters_in_their_item(open_documents):
    documents = open_documents(default=IndexSettings(max_tokens=8, overlap=3))
    contents = [
        Text("  🧀 Käse aus Köln.\r\n\r\n漢字 one two. " * 4),
        Image(),
        Text(""),
        Text("\nend"),
    ]
    await documents.add(NOTES, [Document(path("mixed"), contents, None)], ME)
    hits = await search(documents, "cheese", 100)
    assert {hit.start.item for hit in hits} == {0, 3}
    for hit in hits:
        assert hit.start.item == hit.end.item
        assert (
            contents[hit.start.item].text[hit.start.position : hit.end.position + 1] == hit.content
        )
    assert (await documents.document(path("mixed"))).contents == contents


async def test_the_model_sees_the_last_word_of_a_full_chunk(open_documents):
    documents = open_documents()
    full = [note(last, "the " * 253 + last) for last in ("volcano", "violin")]
    await documents.add(NOTES, [*full, note("longer", "the " * 254 + "piano")], ME)
    hits = await search(documents, "volcano", 10)
    scores = {hit.content.split()[-1]: hit.score for hit in hits}
    assert sorted(names(hits)) == ["longer", "longer", "violin", "volcano"]
    assert scores["volcano"] > scores["violin"] + 0.01


async def test_chunks_longer_than_the_model_reads_are_refused(open_documents):
    with pytest.raises(Conflict, match=r"indexes\.big\.max-tokens is 255.*254 or less"):
        await open_documents(big=IndexSettings(max_tokens=255)).add(NOTES, [BREAD], ME)


async def test_unchanged_documents_need_no_model(documents, open_documents):
    idle = Inference(Settings())
    idle.embed = idle.embedding_window = None
    assert await open_documents(idle).add(NOTES, [STARS, BREAD], ME) == ["unchanged"] * 2


async def test_new_text_or_metadata_replaces_a_document(documents):
    changed = [note("bread", "Comets have tails."), note("stars", STARS.text, {"kind": "new"})]
    assert await documents.add(NOTES, changed, ME) == ["replaced"] * 2
    hits = await search(documents, "dough", 10)
    assert {hit.content for hit in hits} == {"Comets have tails.", STARS.text}
    assert [await documents.document(path(name)) for name in ("bread", "stars")] == changed


async def test_an_index_configured_later_holds_every_document(documents, open_documents):
    later = open_documents(fine=IndexSettings(max_tokens=6))
    results = await asyncio.gather(*(search(later, "Jupiter", 50, index="fine") for _ in range(3)))
    for hits in results:
        assert "Jupiter" in hits[0].content
        assert len("".join(h.content for h in hits).replace(" ", "")) == len(
            (BREAD.text + STARS.text).replace(" ", "")
        )
    await documents.add(NOTES, [note("cats", "Kittens purr."), note("blank", " ")], ME)
    assert [step async for step in later.complete(NOTES, ME)] == [("fine", 2)]
    assert names(await search(later, "a young cat", index="fine")) == ["cats"]


async def test_another_model_is_refused_for_reads_and_writes(documents, open_documents):
    moved = open_documents(Inference(Settings(models={"embedding": {"source": "other/model"}})))
    cause = r"all-MiniLM-L6-v2.*other/model.*pharia-host index remove team/notes --index default"
    with pytest.raises(Mismatch, match=cause):
        await search(moved, "astronomy")
    with pytest.raises(Mismatch, match=cause):
        await moved.add(NOTES, [note("new", "Text.")], ME)
    assert await moved.document(path("bread")) == BREAD


async def test_a_removed_index_is_rebuilt_with_the_new_settings(documents, open_documents):
    changed = open_documents(default=IndexSettings(max_tokens=6))
    with pytest.raises(Mismatch, match=r"max-tokens unset.*max-tokens 6"):
        await search(changed, "Jupiter")
    await changed.remove_index(NOTES, "default")
    (hit,) = await search(changed, "Jupiter")
    assert "Jupiter" in hit.content and hit.content != STARS.text


async def test_removal_takes_all_of_the_names_or_none(documents):
    with pytest.raises(NotFound, match="no document 'typo' in team/notes"):
        await documents.remove(NOTES, ["bread", "typo"])
    assert len(await search(documents, "food", 5)) == 2
    await documents.remove(NOTES, ["bread", "stars"])
    assert await search(documents, "food", 5) == []


async def test_a_hybrid_search_finds_by_meaning_and_by_name(documents):
    bills = [note(f"bill {n}", f"The invoice INV-2024-{n} is due.") for n in (1, 7, 17, 71, 170)]
    await documents.add(NOTES, bills, ME)
    assert await search(documents, "astronomy", mode="keyword") == []
    assert names(await search(documents, "astronomy", mode="hybrid")) == ["stars"]
    for n in (1, 7, 17, 71, 170):
        hits = await search(documents, f"When is INV-2024-{n} due?", 9, mode="hybrid")
        assert hits[0].document_path.name == f"bill {n}"
        assert all(0 <= hit.score <= 1 for hit in hits)


async def test_a_keyword_search_needs_no_model(documents, open_documents):
    idle = Inference(Settings())
    idle.embed = idle.embedding_window = None
    assert names(await search(open_documents(idle), "telescopes", 5, mode="keyword")) == ["stars"]


async def test_a_reranker_orders_more_hits_than_were_asked_for(documents, inference):
    echo = note("echo", "How do I see the moons of Jupiter? How do I see them?", {"kind": "ask"})
    await documents.add(NOTES, [echo], ME)
    query, texts = "see Jupiter", [BREAD.text, STARS.text, echo.text]
    scores = (await inference.rerank(RerankRequest("reranker", query, texts), ME)).scores
    hits = await search(documents, query, 2, mode="hybrid", rerank="reranker")
    assert [hit.score for hit in hits] == pytest.approx(sorted(scores)[:0:-1], abs=1e-3)
    assert len(await search(documents, query, 3, min(scores) + 1, rerank="reranker")) == 2
    with pytest.raises(InvalidRequest, match="'embedding' cannot rerank"):
        await search(documents, "nothing", mode="keyword", rerank="embedding")


@pytest.mark.parametrize("overlap", [0, 12])
async def test_each_chunk_of_a_table_has_its_header(open_documents, overlap):
    documents = open_documents(default=IndexSettings(max_tokens=24, overlap=overlap))
    header, rows = "Town\tIn\tOut\n", [f"{'town ' * (n % 2)}\t\t{100 + n}" for n in range(40)]
    text = "Before.\n\n" + header + "\n".join(rows) + "\n\nAfter."
    await documents.add(NOTES, [note("table", text)], ME)
    hits = await search(documents, "towns", 100)
    parts = [hit for hit in hits if hit.content not in ("Before.", "After.")]
    assert len(hits) - 2 == len(parts) > 2
    for hit in parts:
        assert hit.content.startswith(header)
        assert hit.content.endswith(text[hit.start.position : hit.end.position + 1])
    assert {row for hit in parts for row in hit.content.split("\n")[1:]} == set(rows)
    assert len(await search(documents, "out", 100, mode="keyword")) == len(parts)


async def test_bad_requests_name_their_cause(documents):
    nan = float("nan")
    for attempt, kind, cause in [
        (search(documents, "a", collection="nope"), NotFound, "index add team/nope"),
        (search(documents, "a", index="nope"), NotFound, r"there are: default.*\[indexes\.NAME\]"),
        (search(documents, "a", collection="a\0"), InvalidRequest, "cannot name a collection"),
        (search(documents, " "), InvalidRequest, "query is empty"),
        (search(documents, "\ud800"), InvalidRequest, "surrogate|Unicode"),
        (search(documents, "a", -1), InvalidRequest, "negative"),
        (search(documents, "a", 1, nan), InvalidRequest, "NaN"),
        (
            search(documents, "a", filters=[With([MetadataFilter("n", GreaterThan(nan))])]),
            InvalidRequest,
            "'n' compares with NaN",
        ),
        (search(documents, "a", filters=[With([])] * 1025), TooLarge, "1,024 conditions"),
        (documents.document(path("nope")), NotFound, "no document 'nope'"),
        (documents.document(path("\ud800")), InvalidRequest, "cannot name a document"),
        (documents.add(NOTES, [note("x" * 1025, "a")], ME), InvalidRequest, "1 to 1024 bytes"),
        (documents.add(NOTES, [note("x", "\ud800")], ME), InvalidRequest, "surrogate"),
        (documents.add(NOTES, [note("x", "a", {"n": nan})], ME), InvalidRequest, "NaN"),
        (documents.add(NOTES, [note("x", "a", [0] * 50_001)], ME), TooLarge, "100,000 fields"),
        (documents.add(NOTES, [BREAD, BREAD], ME), InvalidRequest, "same name"),
    ]:
        with pytest.raises(kind, match=cause):
            await attempt


async def test_asking_for_more_results_than_exist_gives_them_all(documents):
    assert len(await search(documents, "a", 2**32 - 1)) == 2


async def test_every_word_of_a_query_counts_and_a_huge_one_is_refused(documents):
    assert names(await search(documents, "nothing " * 999 + "Jupiter", mode="keyword")) == ["stars"]
    with pytest.raises(InvalidRequest, match="may have 32,768"):
        await search(documents, "nothing " * 9999, mode="keyword")


class Swapped:
    """Other weights under the same name: each vector's numbers come in reverse order."""

    def __init__(self, inference):
        self._inference, self.kinds = inference, []

    def __getattr__(self, name):
        return getattr(self._inference, name)

    async def embed(self, request, caller, kind=None):
        self.kinds.append(kind)
        result = await self._inference.embed(request, caller, kind)
        return dataclasses.replace(result, vectors=[vector[::-1] for vector in result.vectors])

    async def embedding_fingerprint(self, model):
        texts = EmbeddingRequest(model, list(PROBES.values()))
        return fingerprint_of([v[::-1] for v in (await self._inference.embed(texts, ME)).vectors])


async def test_other_weights_under_the_same_name_are_refused(documents, open_documents, inference):
    swapped = open_documents(model := Swapped(inference))
    with pytest.raises(Mismatch, match=r"weights or prompts.*index remove team/notes"):
        await search(swapped, "astronomy")
    with pytest.raises(Mismatch):
        await swapped.add(NOTES, [note("new", "Text.")], ME)
    await swapped.remove_index(NOTES, "default")
    assert names(await search(swapped, "astronomy")) == ["stars"]
    assert model.kinds == ["document", "query"]


@pytest.mark.parametrize("same_vectors", [True, False])
async def test_a_released_index_is_built_again_only_if_its_model_gives_other_vectors(
    settings, open_documents, inference, same_vectors, caplog
):
    write_released(settings)
    documents = open_documents(inference if same_vectors else Swapped(inference))
    assert names(await search(documents, "telescope", mode="keyword")) == ["sky/moons"]
    assert names(await search(documents, "astronomy", 5)) == ["sky/moons", "bread"]
    assert ("being built again" in caplog.text) != same_vectors
    with pytest.raises(Mismatch):
        await search(open_documents(Swapped(inference) if same_vectors else inference), "stars")
