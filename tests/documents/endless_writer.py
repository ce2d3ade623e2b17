"""`python endless_writer.py DATA_DIR INDEX_URL` replaces one document until it is killed."""

import dataclasses
import itertools
import sys
from pathlib import Path

import numpy as np

from pharia_host.documents.entries import Collection, Embedded, IndexRecipe, entry_of
from pharia_host.documents.passages import Passage
from pharia_host.documents.sqlite import SqliteIndex
from pharia_skill.csi import Document, DocumentPath, Text

if sys.argv[2]:
    from pharia_host.documents.postgres import PostgresIndex

    store = PostgresIndex(sys.argv[2])
else:
    store = SqliteIndex(Path(sys.argv[1], "documents.sqlite"))

for version in itertools.count(1):
    text = str(version)
    document = Document(DocumentPath("team", "notes", "a"), [Text(text)], {"version": version})
    embedded = Embedded(
        IndexRecipe("m", None, 0), [Passage(0, 0, text)] * 500, np.ones((500, 2), "f4")
    )
    entry = dataclasses.replace(entry_of(document), indexes={"default": embedded})
    store.put(Collection("team", "notes"), [entry])
    print(version, flush=True)
