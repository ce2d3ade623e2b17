"""Keyword and hybrid search in each kind of store, and PostgreSQL's HNSW graph."""

import math
import random
from contextlib import closing

import numpy as np
import psycopg
import pytest

from benchmarks.manual import MANUAL, pages_about, setting_names
from pharia_host.config.settings import Settings
from pharia_host.documents.entries import Collection
from pharia_host.documents.service import open_database
from pharia_skill.csi import EqualTo, LessThan
from tests.documents.entries import NOTES, by_words, entry, found, nearest, where

TEXTS = {
    "setting": "Set `engine.step-tokens` to a larger number, if long prompts are slow to be read.",
    "prose": "Each step has tokens. The step's tokens fill the step.",
    "bill": "See INV-2024-17.pdf for the sum.",
    "other bill": "INV-2024-170, INV-17-2024 and INV 2024 17.",
    "speed": "Flight at high speed",
    "german": "Die Straße nach Mu\u0308n\xadchen",
    "chinese": "北京是中国的首都，有很多猫。",
    "hindi": "भारत की राजधानी दिल्ली है",
    "band": "The Who",
    "power": "It holds 10⁶ cells",
    "cpp": "We use C++17 and Notepad++.",
    "sharp": "A job in C#/SQL",
    "vitamins": "Vitamin C and vitamin D",
    "carrots": "Carrots have much vitamin A",
    "polish": "Łódź, Tromsø, Diyarbakır, cœur",
    "it": "Ask the IT desk",
    "pronoun": "It is a desk",
    "signs": "'\"\\ & | ! \0",
}
QUERIES = {
    "step-tokens": ["setting"],
    "PHARIA_ENGINE__STEP_TOKENS": ["setting"],
    "--step-tokens?": ["setting"],
    "step tokens": ["prose", "setting"],
    "inv‑2024‑17": ["bill"],
    "What is INV-2024-170?": ["other bill"],
    "high-speed flights": ["speed"],
    "prompting": ["setting"],
    "strasse MUNCHEN": ["german"],
    "中国首都": ["chinese"],
    "猫": ["chinese"],
    "दिल्ली": ["hindi"],
    "C++": ["cpp"],
    "notepad": ["cpp"],
    "c#?": ["sharp"],
    "C": ["vitamins"],
    "vitamin A": ["carrots", "vitamins"],
    **{query: ["polish"] for query in ("Lodz", "ŁÓDŹ", "tromso", "DIYARBAKIR", "coeur")},
    "IT desk": ["it", "pronoun"],
    "Who is in IT?": ["it"],
    "106": [],
    "who": ["band"],
    'NEAR("flight" OR': ["speed"],
    "flight NOT speed": ["speed"],
    "terms: -flight* ^": ["speed"],
    "flig*": [],
    "'flight':* & !x | \\ %s ? \0": ["speed"],
    "?!": [],
    "x" * 5000: [],
}


def test_words_and_names_are_found_and_a_query_is_never_syntax(store):
    store.put(NOTES, [entry(name, text) for name, text in TEXTS.items()])
    assert {query: by_words(store, query) for query in QUERIES} == QUERIES


def test_scores_are_bm25_within_the_collection_while_another_process_writes(store, other):
    rng, model = random.Random(3), {}
    words = [f"w{n}" for n in range(12)]
    other.put(Collection("other", "notes"), [entry(str(n), "w1 w2") for n in range(9)])

    def bm25(query, text):
        average = sum(len(each) for each, _ in model.values()) / len(model)
        for word in query:
            holding = sum(word in each for each, _ in model.values())
            rarity = math.log((len(model) + 1) / (holding + 0.5))
            count = text.count(word)
            yield rarity * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(text) / average))

    for _ in range(40):
        names = [f"d{n}" for n in rng.sample(range(40), 6)]
        if model and rng.random() < 0.3:
            other.remove(NOTES, names)
            model = {name: value for name, value in model.items() if name not in names}
        else:
            model |= {n: (rng.choices(words, k=rng.randint(1, 9)), rng.randrange(9)) for n in names}
            other.put(NOTES, [entry(n, " ".join(model[n][0]), {"n": model[n][1]}) for n in names])
        query, bound, limit = rng.sample(words, 2), rng.randint(1, 9), rng.randint(1, 4)
        scores = {name: sum(bm25(query, text)) for name, (text, n) in model.items() if n < bound}
        hits = nearest(
            store, where("n", LessThan(bound)), query=None, words=" ".join(query), limit=limit
        )
        expected = sorted(filter(None, scores.values()), reverse=True)[:limit]
        assert [hit.score for hit in hits] == pytest.approx(expected, rel=1e-5)
        assert [scores[hit.document_path.name] for hit in hits] == pytest.approx(expected)


def test_the_only_chunk_with_a_name_beats_many_that_are_near_in_meaning(store):
    angles = np.linspace(0.9, 1.2, 150)
    near = [entry(f"n{a}", "the order", vectors=[[np.cos(a), np.sin(a)]]) for a in angles]
    store.put(NOTES, [*near, entry("named", "the order ZX-81", vectors=[[0, 1]])])
    assert found(store, words="order ZX-81", limit=2) == ["named", "n0.9"]


def test_a_settings_name_finds_a_page_of_the_manual_that_has_it(store):
    pages = {page.name: page.read_text("utf-8") for page in MANUAL.glob("*.md")}
    store.put(
        NOTES,
        [
            entry(f"{name}#{number}", paragraph)
            for name, text in pages.items()
            for number, paragraph in enumerate(text.split("\n\n"))
        ],
    )
    # A name of one word, such as `path`, is also an everyday word on other pages.
    names = [name for name in setting_names() if "-" in name and pages_about(name, pages)]
    assert len(names) > 50
    for name in names:
        best = [pages[hit.partition("#")[0]] for hit in by_words(store, name, limit=3)]
        assert any(name in page for page in best), name


@pytest.mark.services
def test_a_large_index_gets_a_graph_that_misses_little_and_no_filtered_hit(postgres):
    def graphs():
        with psycopg.connect(url) as db:
            sql = "SELECT count(*) FROM pg_indexes WHERE indexdef LIKE '%USING hnsw%'"
            return db.execute(sql).fetchone()[0]

    url = postgres.new_database()
    vectors = np.random.default_rng(0).normal(size=(2020, 16)).astype("f4")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with closing(open_database(Settings(index_url=url))) as store:
        store.put(NOTES, [entry(str(n), "t", {"n": n % 200}, [vectors[n]]) for n in range(2000)])
        for threshold, expected in ((0, 0), (2001, 0), (2000, 1)):
            store.build_graphs(NOTES, {"default": threshold})
            assert graphs() == expected
        recalled = 0
        for query in vectors[2000:]:
            best = {str(n) for n in np.argsort(vectors[:2000] @ query)[-10:]}
            assert set(found(store, query=query, limit=10, exact=True)) == best
            recalled += len(best & set(found(store, query=query, limit=10)))
            assert len(found(store, where("n", EqualTo(7)), query=query, limit=10)) == 10
        assert recalled >= 190
        store.put(NOTES, [entry("late", vectors=[vectors[2000]])])
        assert found(store, query=vectors[2000], limit=1) == ["late"]
        store.remove_index(NOTES, "default")
        store.build_graphs(NOTES, {"default": 1})
        assert graphs() == 0
