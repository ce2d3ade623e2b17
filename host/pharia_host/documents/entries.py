"""What the index stores and is asked: collections, recipes, documents as entries, and queries."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pharia_skill.csi.document_index import Document, JsonSerializable, Text

from ..errors import Conflict, InvalidRequest
from ..inference.embedding import same_embedder
from ..text.headings import headings_in
from ..text.tokenizer import check_text
from .filters import Clause, Term, terms_of
from .passages import Passage

Vectors = NDArray[np.float32]
Ids = NDArray[np.int64]

_LONGEST_NAME = 1024
_CONTROL = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


@dataclass(frozen=True)
class Collection:
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class IndexRecipe:
    """How an index's vectors are made. Those of two recipes must never be mixed."""

    model: str
    max_tokens: int | None
    overlap: int
    fingerprint: str = field(default="", compare=False, repr=False)
    """What the model computes, with its prompts. Before format 3, none was recorded."""

    def require(self, wanted: "IndexRecipe", collection: Collection, index: str) -> None:
        """Raises `Mismatch` unless vectors of `wanted` may join those of this recipe."""
        if self != wanted:
            raise Mismatch(collection, index, self, wanted)
        own, other = self.fingerprint, wanted.fingerprint
        if own != other and not same_embedder(own, other):
            now = "a model of that name whose weights or prompts are different"
            raise Mismatch(collection, index, self, now)

    def __str__(self) -> str:
        size = self.max_tokens or "unset"
        return f"the model {self.model} (max-tokens {size}, overlap {self.overlap})"


@dataclass(frozen=True)
class Embedded:
    """A document in one index, with a row of `vectors` for each passage."""

    recipe: IndexRecipe
    passages: Sequence[Passage]
    vectors: Vectors


@dataclass(frozen=True)
class Entry:
    """A document as it is stored. `contents` and `metadata` are JSON."""

    name: str
    digest: str
    contents: str
    metadata: str
    terms: Set[Term]
    indexes: Mapping[str, Embedded]


Contents = Iterator[tuple[Collection, Sequence[Entry], Mapping[str, bytes]]]
"""A whole database in batches, each with the files that its documents were added from."""


@dataclass(frozen=True)
class Query:
    """A search by a `vector`, by the words of a `text`, or by both."""

    vector: Vectors | None
    text: str | None
    clauses: Sequence[Clause]
    limit: int
    exact: bool = False
    """Whether to scan all vectors even if they have an HNSW graph."""


@dataclass(frozen=True)
class State:
    """`revision` changes with every write to the collection, by whichever process."""

    revision: str
    recipes: Mapping[str, IndexRecipe]


@dataclass(frozen=True)
class Summary:
    namespace: str
    collection: str
    documents: int
    indexes: Mapping[str, IndexRecipe]


@dataclass(frozen=True)
class ListedDocument:
    name: str
    metadata: JsonSerializable


class Mismatch(Conflict):
    def __init__(self, collection: Collection, index: str, stored: object, wanted: object) -> None:
        super().__init__(
            f"The index '{index}' of {collection} was built with {stored}, but the settings give "
            f"{wanted}. Use the settings that built it, or have it rebuilt from the stored "
            f"documents with: pharia-host index remove {collection} --index {index}"
        )


def check_name(name: str, what: str = "document") -> None:
    if not name or _CONTROL.search(name) or len(name.encode()) > _LONGEST_NAME:
        raise InvalidRequest(
            f"{name[:80]!r} cannot name a {what}: a name is 1 to {_LONGEST_NAME} bytes of UTF-8 "
            "without control characters."
        )


def check_collection(collection: Collection) -> None:
    for what, name in (("namespace", collection.namespace), ("collection", collection.name)):
        check_name(name, what)
        if "/" in name or name in (".", ".."):
            raise InvalidRequest(f"{name[:80]!r} cannot name a {what}: it is one part of a path.")


def entry_of(document: Document) -> Entry:
    """The document's entry, in no index yet."""
    name = document.path.name
    check_name(name)
    texts = [item.text if isinstance(item, Text) else None for item in document.contents]
    try:
        contents = json.dumps(texts, ensure_ascii=False)
        metadata = json.dumps(document.metadata, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise InvalidRequest(
            f"The metadata of '{name}' holds NaN or Infinity, which JSON lacks. Write null."
        ) from None
    whole = f"{contents}\n{metadata}"
    check_text(f"The JSON of '{name}'", whole)
    # Before format 4, a text was not cut at its headings, so such a document counts as changed.
    if any(any(headings_in(text)) for text in texts if text):
        whole += "\nsections"
    digest = hashlib.sha256(whole.encode()).hexdigest()
    return Entry(name, digest, contents, metadata, terms_of(document.metadata), {})
