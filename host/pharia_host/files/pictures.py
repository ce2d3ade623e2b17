"""The images of a conversation: their places in its text, and their decoding in workers."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from weakref import WeakKeyDictionary

from pharia_skill.csi import ChatRequest, File, Message

from ..caller import Caller
from ..calls.operation import HostOperation, needs_no_grant
from ..config.limits import Limits
from ..errors import TooLarge
from ..workers.pool import Workers
from .images import EncodedImage, decode_pages


@dataclass(frozen=True)
class PlacedImage(File):
    """An image before the character `at` of its message. A plain `File` precedes all the text."""

    at: int


@dataclass(frozen=True)
class Picture(PlacedImage):
    """One upright image within the limits, in a format that every model takes."""

    media_type: str
    width: int
    height: int


def pictures_of(messages: Iterable[Message]) -> list[Picture]:
    return [i for message in messages for i in message.images or () if isinstance(i, Picture)]


def join_parts(parts: Iterable[str | File]) -> tuple[str, list[File]]:
    """A message's content and images. Each text begins on a new line."""
    texts: list[str] = []
    images: list[File] = []
    length = 0
    for part in parts:
        if isinstance(part, str):
            length += len(part) + bool(texts)
            texts.append(part)
        else:
            images.append(PlacedImage(part.name, part.data, length))
    return "\n".join(texts), images


def parts_of(message: Message) -> list[str | Picture]:
    """The reverse of `join_parts`. An image between two texts stands in for their line break."""
    text, start = message.content or "", 0
    parts: list[str | Picture] = []
    for picture in pictures_of([message]):
        parts += [text[start : picture.at], picture]
        start = picture.at + bool(picture.at)
    return [part for part in (*parts, text[start:]) if part != ""]


@dataclass
class _Decoded:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    pages: dict[bool, list[EncodedImage]] = field(default_factory=dict)


class Images:
    """Turns files into pictures, for a chat and for `csi.render`."""

    def __init__(self, workers: Workers, limits: Limits) -> None:
        self._workers, self._limits = workers, limits
        # The requests of a batch often show one file. An entry lasts as long as they do.
        self._decoded = WeakKeyDictionary[File, _Decoded]()

    async def prepare(self, request: ChatRequest, caller: Caller, *, remote: bool) -> ChatRequest:
        """The request with a `Picture` for each page of each of its files."""
        count = sum(len(message.images or ()) for message in request.messages)
        self._check_count(count)
        messages = []
        for message in request.messages:
            pictures: list[File] = []
            for file in message.images or ():
                pages = await self._pages(file, caller, remote)
                self._check_count(count := count + len(pages) - 1)
                at = file.at if isinstance(file, PlacedImage) else 0
                pictures += (Picture(file.name, p.data, at, *p[1:]) for p in pages)
            messages.append(replace(message, images=pictures) if pictures else message)
        return replace(request, messages=messages)

    async def render(self, file: File, caller: Caller) -> list[File]:
        pages = await self._decode(file, caller, "batch_size", False)
        stem = PurePosixPath(file.name).stem
        return [File(f"{stem}-{number}.png", page.data) for number, page in enumerate(pages, 1)]

    async def _pages(self, file: File, caller: Caller, remote: bool) -> list[EncodedImage]:
        decoded = self._decoded.setdefault(file, _Decoded())
        async with decoded.lock:
            if remote not in decoded.pages:
                decoded.pages[remote] = await self._decode(file, caller, "images", remote)
        return decoded.pages[remote]

    async def _decode(
        self, file: File, caller: Caller, page_limit: str, keep_original: bool
    ) -> list[EncodedImage]:
        name = file.name[:200]
        return await self._workers.run(
            f"Decoding '{name}'",
            decode_pages,
            *(name, file.data, self._limits, page_limit, keep_original),
            caller=caller,
        )

    def _check_count(self, count: int) -> None:
        if count > self._limits.images:
            raise TooLarge(
                f"The conversation has {count:,} images and pages, which is over "
                f"{self._limits.describe('images')}."
            )


OPERATIONS: list[HostOperation[Images]] = [
    HostOperation(
        "render",
        lambda images, call, r: images.render(r.file, call.caller),
        "documents",
        needs_no_grant,
        result_size=lambda pages: sum(len(page.data) for page in pages),
    )
]
