"""Documents with vectors that a test chooses, and searches for them."""

import dataclasses

import numpy as np

from pharia_host.documents.entries import Collection, Embedded, IndexRecipe, Query, entry_of
from pharia_host.documents.filters import clauses_of
from pharia_host.documents.passages import Passage
from pharia_skill.csi import Document, DocumentPath, MetadataFilter, Text, With

NOTES = Collection("team", "notes")
RECIPE = IndexRecipe("a/model", None, 0)
EAST = np.array([1, 0], "f4")


def entry(name, text="text", metadata=None, vectors=(EAST,), recipe=RECIPE, header=""):
    document = Document(DocumentPath("team", "notes", name), [Text(text)], metadata)
    passages = [Passage(0, 0, text, header)] * len(vectors)
    embedded = Embedded(recipe, passages, np.array(vectors, "f4"))
    return dataclasses.replace(entry_of(document), indexes={"default": embedded})


def nearest(store, *filters, query=EAST, words=None, limit=10_000, collection=NOTES, exact=False):
    asked = Query(query, words, clauses_of(filters), limit, exact)
    return store.search(collection, "default", asked)


def found(store, *filters, **more):
    return [hit.document_path.name for hit in nearest(store, *filters, **more)]


def by_words(store, words, *filters, **more):
    return found(store, *filters, query=None, words=words, **more)


def where(field, condition):
    return With([MetadataFilter(field, condition)])
