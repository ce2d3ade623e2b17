"""The pages on which the playground marks a skill's quotes."""

import asyncio
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from pharia_skill.csi import File
from pharia_skill.csi.files import to_base64
from pharia_skill.csi.wire import decode

from ..caller import Caller
from ..errors import InvalidRequest, Unavailable
from ..files.images import decode_page
from ..files.locating import Passage, find_passages
from ..files.scans import read_with_scans
from ..files.text import Unreadable
from ..workers.pool import Workers
from .state import CsiDep
from .transport import json_body, read_json, result_response, until_hang_up

router = APIRouter(tags=["playground"])

_PICTURES = 12


@dataclass
class _Asked:
    files: list[File]
    quotes: list[Passage]


@router.post("/v1/marks", openapi_extra=json_body())
async def marks(request: Request, csi: CsiDep) -> Response:
    """The pages of `files` that show `quotes`, with their boxes, and pictures of the first 12."""
    asked = await read_json(request, partial(decode, _Asked))
    workers = csi.services.workers
    try:
        # Each scanned page has a time limit of its own, and a file may have any number of them.
        async with asyncio.timeout(workers.limits.timeout):
            pages = await until_hang_up(request.receive, _pages(workers, asked, csi.call.caller))
    except TimeoutError:
        limit = workers.limits.describe("timeout")
        raise Unavailable(f"Finding the quotes took longer than {limit}.") from None
    except Unreadable as cause:
        raise InvalidRequest(f"A file cannot be read: {cause}.") from None
    return await result_response(pages)


async def _pages(workers: Workers, asked: _Asked, caller: Caller) -> list[dict[str, Any]]:
    found = await read_with_scans(
        workers, "Finding the quotes", find_passages, asked.files, asked.quotes, caller=caller
    )
    boxes = defaultdict[tuple[int, int], list[dict[str, Any]]](list)
    for quote, (at, own) in enumerate(found):
        for box in own:
            boxes[at, box.page].append({"quote": quote, **asdict(box)})
    pages: list[dict[str, Any]] = []
    for at, number in sorted(boxes):
        name, data = asked.files[at].name[:200], asked.files[at].data
        pages.append({"name": name, "page": number, "boxes": boxes[at, number]})
        if len(pages) <= _PICTURES:
            job = (name, data, workers.limits, number)
            picture = await workers.run(f"Decoding '{name}'", decode_page, *job, caller=caller)
            pages[-1]["picture"] = to_base64(picture.data)
    return pages
