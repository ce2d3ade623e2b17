"""The ZIP archive of XML parts that a Word, Excel or PowerPoint file is."""

import io
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any
from urllib.parse import unquote

from lxml import etree

from pharia_skill.csi.document_index import Text

from .text import FileContent, MayBeScan, Unreadable

COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
MB = 1 << 20
# As a tree, a part takes up to twenty times its size.
_LARGEST_TREE = 12 * MB
_MEDIA = re.compile(r"\w+/(media|embeddings)/.*(?<!\.xml)(?<!\.rels)")
_PICTURE = re.compile(r"\[Picture(?:: [^\[\]\n]*)?\]")
_PARSING: dict[str, Any] = {"resolve_entities": False, "remove_comments": True, "remove_pis": True}

Element = Any
"""An element of lxml. Tags are matched as `{*}name`, since strict files have other namespaces."""


class Package:
    def __init__(self, data: bytes, most_markup: int) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._parts = {unquote(part.filename).lower(): part for part in self._archive.infolist()}
        self._links: dict[str, dict[str, tuple[str, str]]] = {}
        markup = sum(p.file_size for name, p in self._parts.items() if not _MEDIA.fullmatch(name))
        if markup > most_markup:
            raise Unreadable(f"it unpacks to more than {most_markup // MB} MB; split it")

    def open(self, part: str, largest: int | None = None) -> IO[bytes]:
        if (found := self._parts.get(part)) is None or _MEDIA.fullmatch(part):
            raise ValueError(f"it lacks {part or 'a part that it refers to'}")
        if largest and found.file_size > largest:
            raise Unreadable(f"its part {part} unpacks to more than {largest // MB} MB; split it")
        return self._archive.open(found)

    def tree(self, part: str) -> Element:
        with self.open(part, _LARGEST_TREE) as file:
            return etree.parse(file, etree.XMLParser(**_PARSING)).getroot()

    def stream(self, part: str, *names: str, largest: int | None = None) -> Iterator[Element]:
        """The elements with these names, each as soon as it is whole."""
        with self.open(part, largest) as file:
            for _, element in etree.iterparse(file, tag=[f"{{*}}{n}" for n in names], **_PARSING):
                yield element

    def target(self, part: str, link: str | None) -> str:
        """The part that `part` calls by the id `link`, or an empty name."""
        return self._links_of(part).get(link or "", ("", ""))[1]

    def related(self, part: str, kind: str) -> str:
        """The part of that kind to which `part` links, or an empty name. "" is the archive."""
        links = self._links_of(part).values()
        return next((to for its, to in links if its == kind and to in self._parts), "")

    def related_tree(self, part: str, kind: str) -> Element:
        found = self.related(part, kind)
        return self.tree(found) if found else etree.Element("missing")

    def beside(self, part: str, kind: str) -> str:
        """As `related`, but some programs rely on the usual name, and write no link."""
        usual = posixpath.join(posixpath.dirname(part), f"{kind.lower()}.xml")
        return self.related(part, kind) or (usual if usual in self._parts else "")

    def _links_of(self, part: str) -> dict[str, tuple[str, str]]:
        if part not in self._links:
            folder, file = posixpath.split(part)
            listing = posixpath.join(folder, "_rels", f"{file}.rels")
            self._links[part] = {
                link.get("Id"): (
                    posixpath.basename(link.get("Type", "")),
                    posixpath.normpath(
                        posixpath.join("/", folder, unquote(link.get("Target", "")).lower())
                    ).lstrip("/"),
                )
                for link in (self.tree(listing) if listing in self._parts else ())
            }
        return self._links[part]


def read_package(
    data: bytes,
    program: str,
    suffix: str,
    pages_of: Callable[[Package, str], Iterable[str]],
    most_markup: int,
) -> FileContent:
    """`pages_of` gets the package and the name of its main part."""
    if data.startswith(COMPOUND_FILE):
        raise Unreadable(
            f"it has a password or an old format; save it as {suffix} without a password"
        )
    try:
        package = Package(data, most_markup)
        pages = list(pages_of(package, package.related("", "officeDocument")))
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # A damaged file can make any step fail, in any way.
        cause = str(error)[:200] or type(error).__name__
        raise Unreadable(f"it is damaged, or is no {program} file ({cause})") from None
    if not any(map(has_text, pages)):
        raise MayBeScan
    return FileContent([Text(page) for page in pages])


def has_text(page: str) -> bool:
    """Whether it has more than the names of pictures."""
    return bool(_PICTURE.sub("", page).strip())


def name_of(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element | None, name: str, default: str = "") -> str:
    """The attribute of that name in a namespace, as `w:val` and `r:id` are."""
    for key, value in element.items() if element is not None else ():
        if key.endswith("}" + name):
            return str(value)
    return default


def is_true(value: str | None) -> bool:
    return value in ("1", "true", "on")
