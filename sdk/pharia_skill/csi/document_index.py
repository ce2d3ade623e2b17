"""Documents, and searches among them."""

from dataclasses import field
from typing import Literal

from pydantic import AwareDatetime, JsonValue
from pydantic.dataclasses import dataclass

JsonSerializable = JsonValue
SearchMode = Literal["semantic", "keyword", "hybrid"]


@dataclass(frozen=True)
class DocumentPath:
    namespace: str
    collection: str
    name: str


@dataclass
class IndexPath:
    namespace: str
    collection: str
    index: str


@dataclass
class Text:
    text: str
    modality: Literal["text"] = "text"


@dataclass
class Image:
    modality: Literal["image"] = "image"


Modality = Text | Image


@dataclass
class Document:
    path: DocumentPath
    contents: list[Modality]
    metadata: JsonSerializable

    @property
    def text(self) -> str:
        return "\n\n".join(item.text for item in self.contents if isinstance(item, Text))


@dataclass
class GreaterThan:
    value: float


@dataclass
class GreaterThanOrEqualTo:
    value: float


@dataclass
class LessThan:
    value: float


@dataclass
class LessThanOrEqualTo:
    value: float


@dataclass
class After:
    value: AwareDatetime


@dataclass
class AtOrAfter:
    value: AwareDatetime


@dataclass
class Before:
    value: AwareDatetime


@dataclass
class AtOrBefore:
    value: AwareDatetime


@dataclass
class EqualTo:
    value: str | int | bool


@dataclass
class IsNull:
    value: Literal[True] = True


FilterCondition = (
    GreaterThan
    | GreaterThanOrEqualTo
    | LessThan
    | LessThanOrEqualTo
    | After
    | AtOrAfter
    | Before
    | AtOrBefore
    | EqualTo
    | IsNull
)


@dataclass
class MetadataFilter:
    """A condition on a metadata field, such as `year`, `a.b`, `a[].b` or `a[1].b`."""

    field: str
    condition: FilterCondition


@dataclass
class With:
    """Keep the documents that meet all of these conditions."""

    value: list[MetadataFilter]


@dataclass
class WithOneOf:
    """Keep the documents that meet any of these conditions."""

    value: list[MetadataFilter]


@dataclass
class Without:
    """Keep the documents that meet none of these conditions."""

    value: list[MetadataFilter]


SearchFilter = With | WithOneOf | Without


@dataclass
class SearchRequest:
    index_path: IndexPath
    query: str
    max_results: int = 1
    min_score: float | None = None
    filters: list[SearchFilter] = field(default_factory=list)
    mode: SearchMode = "semantic"
    rerank: str | None = None


@dataclass
class Cursor:
    """The character at `position` of the document's `contents[item]`."""

    item: int
    position: int


@dataclass
class SearchResult:
    """A section from `start` to `end`, both inclusive. In a semantic search, `score` is a cosine.

    Where the section goes on with a table, `content` has that table's header line before it.
    `page` counts pages, sheets or slides from 1, and is `None` in a document that has none.
    `headings` are those that the section stands under, the outermost first.
    """

    document_path: DocumentPath
    content: str
    score: float
    start: Cursor
    end: Cursor
    page: int | None = None
    headings: list[str] = field(default_factory=list)
