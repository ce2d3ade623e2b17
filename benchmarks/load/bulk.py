"""Large files and huge texts. `scale` multiplies the number of files, or the size of one."""

import asyncio
import base64
import io
import json
import random
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial

from PIL import Image

from .client import Reply
from .inputs import CHAT, WrongAnswer, chat
from .target import HostUnderLoad

MIB = 1 << 20
# Files wait for a worker and for memory.
_PATIENCE_SECONDS = 300
_FORM = "multipart/form-data; boundary=b0undary"


@dataclass(frozen=True)
class Bulk:
    """`count` requests at once. `make` gives the body, and the size of the file or text in it."""

    path: str
    make: Callable[[], tuple[bytes, int]]
    count: int = 1
    media_type: str = "application/json"
    statuses: tuple[int, ...] = (200,)
    leaves_after: float | None = None
    """Seconds, for a request that is valid and would run for minutes."""

    async def __call__(self, host: HostUnderLoad, round: int) -> list[Reply]:
        body = (await asyncio.to_thread(self.make))[0]

        async def send() -> Reply:
            with closing(host.client()) as client:
                head = client.head(self.path, len(body), media_type=self.media_type)
                patience = self.leaves_after or _PATIENCE_SECONDS
                reply = await client.exchange(head, body, patience=patience)
            return replace(reply, status=0) if self.leaves_after and reply.status < 0 else reply

        replies = await asyncio.gather(*(send() for _ in range(self.count)))
        # A client that is still sending may see a refusal as a closed connection.
        refusals = (0, 503) if self.count > 1 else (0,) * (413 in self.statuses)
        if wrong := [r for r in replies if r.status not in (*self.statuses, *refusals)]:
            raise WrongAnswer(f"The status is {wrong[0].status}: {wrong[0].body[:200]!r}")
        return replies


def _saved(image: Image.Image, format: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@cache
def _photo() -> bytes:
    """A JPEG of 24 megapixels and about 20 MiB."""
    grain = Image.frombytes("RGB", (6000, 4000), random.Random(0).randbytes(72_000_000))
    return _saved(grain, "JPEG", quality=89)


def _poster(format: str, **options: object) -> bytes:
    shades = Image.radial_gradient("L")
    image = Image.merge("RGBA", (shades, Image.linear_gradient("L"), shades, shades))
    return _saved(image.resize((8000, 5000)), format, **options)


def _table(size: int) -> bytes:
    row = "20471,2026-03-12,Müller,4,19.90,EUR,paid\n".encode()
    return b"id,day,name,count,price,currency,state\n" + row * (size // len(row))


def _form(name: str, data: bytes) -> tuple[bytes, int]:
    head = f'--b0undary\r\nContent-Disposition: form-data; name="scan"; filename="{name}"\r\n\r\n'
    return head.encode() + data + b"\r\n--b0undary--\r\n", len(data)


def _json(encode: Callable[[bytes], bytes]) -> tuple[bytes, int]:
    scan = {"name": "a.jpg", "data": encode(_photo()).decode()}
    return json.dumps({"scan": scan}).encode(), len(_photo())


def _text(body: Callable[[str], object], size: int) -> tuple[bytes, int]:
    return json.dumps(body("river of 7 stones. " * (size // 19))).encode(), size


def _decision(text: str) -> object:
    question = {"type": "choice", "instructions": "Which?", "criteria": {"a": text, "b": "No."}}
    return {"model": "default", "state": "A note.", "questions": {"which": question}}


def inputs(scale: int) -> dict[str, Bulk]:
    run = "/v1/skills/local/pages/run"
    # Ten times these sizes are over `limits.request-body`.
    read = (200,) if scale == 1 else (413,)

    def form(name: str, data: Callable[[], bytes], count: int, *statuses: int) -> Bulk:
        return Bulk(run, cache(lambda: _form(name, data())), count, _FORM, statuses or (200,))

    def text(path: str, body: Callable[[str], object]) -> Bulk:
        return Bulk(path, partial(_text, body, 24_000_000 * scale), statuses=(400, 413))

    few, many = 4 * scale, 12 * scale
    return {
        f"{few} photos of 20 MiB in forms": form("a.jpg", _photo, few),
        f"{few} photos of 20 MiB in JSON": Bulk(run, cache(lambda: _json(base64.b64encode)), few),
        f"{many} photos of 20 MiB in forms": form("a.jpg", _photo, many),
        f"{many} photos of 20 MiB in wrapped base64": Bulk(
            run, cache(lambda: _json(base64.encodebytes)), many
        ),
        f"{scale} × an RGBA PNG photo of 40 megapixels": form(
            "a.png", partial(_poster, "PNG", compress_level=1), scale
        ),
        f"{scale} × a WebP photo of 40 megapixels": form(
            "a.webp", partial(_poster, "WEBP", method=0), scale
        ),
        f"a CSV of {29 * scale} MiB": form("a.csv", partial(_table, 29 * MIB * scale), 1, *read),
        f"a text of {24 * scale} MB as an option": text("/v1/systemone", _decision),
        f"a text of {24 * scale} MB as a message": text(
            CHAT, lambda text: chat(messages=[{"role": "user", "content": text}])
        ),
        f"a text of {24 * scale} MB to embed, left after 10 s": replace(
            text("/v1/embeddings", lambda text: {"model": "embedding", "input": text}),
            leaves_after=10,
        ),
    }
