"""A skill's input with its files: from JSON, or from a form, as browsers and `curl -F` send it."""

import asyncio
import codecs
import hashlib
import io
import json
import sys
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from starlette.formparsers import MultiPartException, MultiPartParser

from pharia_skill.csi import File
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json, dumps

from ..caller import Caller
from ..calls.access import Access
from ..calls.call import Call
from ..calls.held import (
    COPIES,
    InputWithFiles,
    inlined,
    new_reference,
    with_files_apart,
    with_files_hashed,
)
from ..calls.inputs import with_parts
from ..calls.skill import SkillAborted, SkillMisbehaved, SkillRaised, Target
from ..config.limits import MIB, Limits
from ..errors import Forbidden, InvalidRequest
from ..json_text import is_quick, parse_json
from .middleware import foreign_origin
from .state import Host
from .transport import json_body, parse_body, require_json

_MULTIPART = "multipart/form-data"
_WHOLE = "input"
_SLICE = 1 << 16
# More threads would be no faster, and would crowd out the loop and the planning of chats.
_DECODER = ThreadPoolExecutor(1)


@dataclass(frozen=True)
class _HeldPart(File):
    """Its `data` is a reference, which goes into JSON as it is."""

    data: Any


@dataclass(frozen=True)
class Form:
    parts: list[tuple[str, File | str]]

    @property
    def is_quick(self) -> bool:
        """Whether the parts that may be read as JSON are small."""
        texts = (
            part.encode() if isinstance(part, str) else part.data
            for name, part in self.parts
            if isinstance(part, str) or name == _WHOLE
        )
        return is_quick(b"".join(texts))

    def as_input(self, schema: dict[str, Any] | None, limits: Limits) -> bytes:
        """A part called `input` holds the other fields as JSON, unless a field has that name."""
        place, parts = SchemaPlace.of(schema), list(self.parts)
        input: Json = {}
        if _WHOLE not in place.names and (whole := [p for p in parts if p[0] == _WHOLE]):
            if len(whole) > 1:
                raise InvalidRequest(f"The part '{_WHOLE}' is given twice.")
            parts.remove(whole[0])
            text = whole[0][1]
            data = text.data if isinstance(text, File) else text.encode()
            input = parse_json(data, limits, f"The part '{_WHOLE}'")
        return dumps(with_parts(input, parts, place, limits)).encode()


@dataclass(frozen=True)
class _FormWithFiles:
    form: Form
    files: dict[str, bytes]


Body = bytes | _FormWithFiles


class _Parser(MultiPartParser):
    spool_max_size = sys.maxsize  # No upload is written to the disk.
    complete = False

    def on_end(self) -> None:
        self.complete = True


def json_or_form_body() -> dict[str, Any]:
    extra = json_body()
    extra["requestBody"]["content"][_MULTIPART] = {"schema": {"type": "object"}}
    return extra


def _is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower() == _MULTIPART


async def read_input(request: Request, host: Host, access: Access) -> Body:
    """A body that is a valid form or valid JSON. Its files are in memory once."""
    if _is_form(request):
        return await _read_form(request, host, access)
    require_json(request)
    # Not `request.body()`, which would keep the base64 until the request ends.
    with io.BytesIO() as received:
        async for chunk in request.stream():
            received.write(chunk)
        text = received.getvalue().removeprefix(codecs.BOM_UTF8)
    if len(text) > _SLICE:
        text = await asyncio.wrap_future(_DECODER.submit(with_files_apart, text))
    await parse_body(request, bytes(text))
    return text


async def as_input(request: Request, body: Body, host: Host, call: Call, target: Target) -> bytes:
    """What the skill is given. Where that has many bytes, it waits for `limits.file-memory`."""
    limits = host.settings.limits
    caller = Caller(target.namespace, str(id(request)), call.token)
    description = None
    if isinstance(body, _FormWithFiles):
        description = await host.runner.metadata(target, call)
        form, schema, run = body.form, description.input_schema, host.services.workers.run
        if form.is_quick:
            text = await asyncio.to_thread(form.as_input, schema, limits)
        else:
            text = await run("Reading the form", form.as_input, schema, limits, caller=caller)
        body = InputWithFiles.of(text, body.files)
    elif isinstance(body, InputWithFiles):
        # A skill that cannot describe itself may still run.
        with suppress(SkillAborted, SkillMisbehaved, SkillRaised):
            description = await host.runner.metadata(target, call)
    size = len(body)
    if isinstance(body, InputWithFiles):
        if description and description.takes_held_files and is_quick(body):
            place = SchemaPlace.of(description.input_schema)
            if body.fits(parse_json(body, limits, "The input"), place):
                body.as_sent = None
                return body
        size = 2 * body.inlined_size
    if size < MIB:
        return inlined(body)
    await take_file_memory(request, host, caller, size)
    return await asyncio.to_thread(inlined, body)


def fingerprint(body: Body, skill: str) -> str:
    """It ignores a form's boundary, and the spaces and the order of members in a small JSON."""
    if isinstance(body, _FormWithFiles):

        def content(part: File) -> tuple[str, str]:
            data = body.files[part.data] if isinstance(part, _HeldPart) else part.data
            return part.name, hashlib.sha256(data).hexdigest()

        parts = sorted(body.form.parts, key=lambda part: part[0])
        text = json.dumps(parts, default=content).encode()
    elif is_quick(text := with_files_hashed(body)):
        # Numbers stay text, or two that round to one float would be the same.
        value = json.loads(text, parse_int=_numeral, parse_float=_numeral)
        text = json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(f"{skill}\0".encode() + text).hexdigest()


def _numeral(text: str) -> list[float | str]:
    return [0, text]  # No other value has a number in it.


async def take_file_memory(request: Request, host: Host, caller: Caller, size: int) -> None:
    """Wait for room for the copies of an input of `size` bytes. It is kept until the reply ends."""
    if size >= MIB:
        memory = host.services.capacity.queue("file_memory")
        await memory.take(caller, COPIES * size)
        request.state.at_end.callback(memory.give_back, caller, COPIES * size)


async def _read_form(request: Request, host: Host, access: Access) -> _FormWithFiles:
    # A browser lets any page post a form, but makes a CORS preflight for JSON or a token.
    if access.token is None and (refusal := foreign_origin(request.headers, host.settings)):
        raise Forbidden(refusal)
    most = host.settings.limits.batch_size
    parser = _Parser(
        request.headers,
        _slices(request),
        max_files=most,
        max_fields=most,
        max_part_size=sys.maxsize,
    )
    try:
        parsed = await parser.parse()
    except MultiPartException as error:
        raise InvalidRequest(f"The multipart body cannot be read: {error.message}") from None
    if not parser.complete:
        raise InvalidRequest("The multipart body is cut off before its closing boundary.")
    parts: list[tuple[str, File | str]] = []
    files: dict[str, bytes] = {}
    for name, part in parsed.multi_items():
        if isinstance(part, str):
            parts.append((name, part))
            continue
        data = await part.read()
        await part.close()
        if not (part.filename or data):
            continue  # A browser sends an empty part if no file was chosen.
        if name == _WHOLE:
            parts.append((name, File(part.filename or name, data)))
        else:
            files[reference := new_reference()] = data
            parts.append((name, _HeldPart(part.filename or name, reference)))
    return _FormWithFiles(Form(parts), files)


async def _slices(request: Request) -> AsyncGenerator[bytes, None]:
    """The parser is written in Python, so other requests get their turn between slices."""
    async for chunk in request.stream():
        for start in range(0, len(chunk), _SLICE):
            yield chunk[start : start + _SLICE]
            await asyncio.sleep(0)
