"""A chunk's page and headings, from the text to the hit."""

import dataclasses
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from pharia_host.config.models import DEFAULT_EMBEDDING_MODEL
from pharia_host.documents.entries import Embedded, entry_of
from pharia_host.documents.passages import passages_of
from pharia_host.documents.service import open_database
from pharia_host.documents.sqlite import back_up, restore
from pharia_host.text.tokenizer import load_tokenizer
from pharia_skill.csi import Document, DocumentPath, Text
from tests.documents.entries import EAST, NOTES, RECIPE, nearest
from tests.documents.test_backups import connect, write_released


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(Path(hf_hub_download(DEFAULT_EMBEDDING_MODEL, "tokenizer.json")).parent)


def document(*pages, name="lease"):
    return Document(DocumentPath("team", "notes", name), list(map(Text, pages)), None)


@pytest.mark.parametrize(
    ("text", "headings"),
    [
        ("Hi.\n# A\n\n## B ##\nOne.\n\n### C\n\nTwo.\n\n## D\n\nEnd.", ["", "A>B", "A>B>C", "A>D"]),
        ("A\n===\nOne.\n\nB\n---\n\n```\n# no\n```\n#nor", ["A", "A>B"]),
        ("1. Scope\n\nAll.\n\n2. Fees\n\n  2.1 Pay soon.", ["1. Scope", "2. Fees"]),
        ("§ 1 Miete\n1. Sie ist fällig.\n§ 2\nSie steigt.", ["§ 1 Miete", "§ 2"]),
        (
            "Annex A\n\n1 Use\n\n1.1 Pets\n\nNone.\n\n1.2 Be calm.",
            ["Annex A>1 Use>1.1 Pets", "Annex A>1 Use"],
        ),
        ("Buy:\n\n1. Milk\n\n2. Eggs\n\nThen go home.", [""]),
        ("Kim Lee\n\n12 Mill Lane\n\nBonn\n\n4. März 2026\n\nWe thank you.", [""]),
        ("#\tItem\n1\tPen\n2\tInk\nThat is all.", [""]),
    ],
)
def test_each_section_is_a_passage_under_its_headings(tokenizer, text, headings):
    passages = passages_of(document(text), tokenizer, 200, 0)
    assert [">".join(passage.headings) for passage in passages] == headings
    assert all(text[p.position :].startswith(p.text) and p.page is None for p in passages)
    assert "".join("".join(p.text for p in passages).split()) == "".join(text.split())


@pytest.mark.parametrize(("name", "second"), [("a.pdf", ("Fees",)), ("a.pptx", ())])
def test_a_section_goes_on_over_a_page_but_not_over_a_slide(tokenizer, name, second):
    passages = passages_of(document("# Fees\n\nOne.", "", "Two.", name=name), tokenizer, 200, 0)
    assert [(p.page, p.headings) for p in passages] == [(1, ("Fees",)), (3, second)]


def test_a_long_tables_heading_stays_with_its_first_rows(tokenizer):
    text = "# May\n\nItem\tSum\n" + "\n".join(f"pen\t{n}" for n in range(40))
    first, *others = passages_of(document(text), tokenizer, 24, 0)
    assert first.content.startswith("# May\n\nItem\tSum\npen\t0\n")
    assert {(p.header, p.headings) for p in others} == {("Item\tSum\n", ("May",))}
    assert "\n".join(p.text for p in (first, *others)) == text
    assert all(len(tokenizer.encode(p.content).ids) <= 24 + 2 for p in (first, *others))


def test_a_tables_header_is_kept_where_its_first_row_is_indented(tokenizer):
    first, *_ = passages_of(document("Item\tSum\n" + "  pen\t1\n" * 40), tokenizer, 24, 0)
    assert (first.position, first.text[:16]) == (0, "Item\tSum\n  pen\t1")


def test_a_hit_names_its_page_and_headings_also_after_a_restore(store, tokenizer, tmp_path):
    lease = document("# Lease\n\nHello.", "## Größe\n\nNine rooms.")
    passages = passages_of(lease, tokenizer, 200, 0)
    embedded = Embedded(RECIPE, passages, np.array([EAST] * 2))
    store.put(NOTES, [dataclasses.replace(entry_of(lease), indexes={"default": embedded})])
    for _ in range(2):
        (hit,) = nearest(store, query=None, words="rooms")
        assert (hit.page, hit.headings) == (2, ["Lease", "Größe"])
        back_up(store, tmp_path / "backup")
        restore(store, tmp_path / "backup")


@pytest.mark.parametrize("format", [1, 2])
def test_a_released_index_gains_places_and_todays_keywords(settings, format):
    text = "# Jobs\n\nC++ in Łódź"
    write_released(settings, format)
    with connect(settings) as db:
        marks = "%s" if settings.index_url else "?"
        db.execute(f"UPDATE pharia_documents SET contents = {marks}", (json.dumps([text, text]),))
        db.execute(f"UPDATE pharia_chunks SET content = {marks}", (text.encode(),))
    with closing(open_database(settings)) as store:
        for words in ("C++", "Lodz"):
            hits = nearest(store, query=None, words=words)
            assert sorted((hit.page, hit.headings) for hit in hits) == [
                (1, ["Jobs"]),
                (2, ["Jobs"]),
            ]
        assert nearest(store, query=None, words="telescopes") == []
