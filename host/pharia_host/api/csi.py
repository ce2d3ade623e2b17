"""The CSI over HTTP, for skills that run in their author's own interpreter."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from pharia_skill.csi import CsiError
from pharia_skill.csi.wire import OPERATIONS, STREAMS, Json, WireError, decode

from ..csi.host import HostCsi
from ..errors import Forbidden, NotFound, Overloaded
from .auth import AccessDep
from .state import HostDep
from .transport import (
    EventStream,
    error_response,
    json_body,
    json_response,
    named_frames,
    read_json,
    until_hang_up,
)

router = APIRouter(tags=["csi"])

Version = Literal["v1", "v2"]


@router.post("/csi/{version}/{function}", openapi_extra=json_body())
async def call_csi(
    version: Version, function: str, request: Request, host: HostDep, access: AccessDep
) -> Response:
    """One CSI function: an array of requests in and one of results out, or else a stream."""
    if function not in OPERATIONS and function not in STREAMS:
        known = ", ".join([*OPERATIONS, *STREAMS])
        raise NotFound(f"There is no CSI function '{function}' (there are: {known}).")
    body = await read_json(request)
    try:
        namespace, body = _in_namespace(function, body)
        csi = HostCsi(host.services, access.call(host.settings, namespace))
        if function in STREAMS:
            asked = decode(STREAMS[function].request, body)
            return EventStream(named_frames(_events(csi, function, asked, version)))
        operation = OPERATIONS[function]
        arguments = operation.arguments(body)
        results = await until_hang_up(request.receive, getattr(csi, operation.method)(*arguments))
    except WireError as error:
        return error_response(error, 422)
    except (Forbidden, Overloaded):
        raise
    except CsiError as error:
        # PhariaEngine's status for every failure of the CSI.
        return error_response(error, 500)
    reply = operation.reply(arguments, results)
    _leave_out(reply, body, function, version)
    return json_response(reply)


def _in_namespace(function: str, body: Json) -> tuple[str | None, Json]:
    if function not in ("list_tools", "invoke_tool"):
        return None, body
    if not isinstance(body, dict) or not isinstance(body.get("namespace"), str):
        raise WireError("The body must be an object with a 'namespace'.")
    return body["namespace"], body.get("requests")


def _leave_out(reply: Json, body: Json, function: str, version: Version) -> None:
    if function == "chat" and version == "v1":
        for response in reply:
            del response["message"]["reasoning_content"]
    elif function == "chunk_with_offsets":
        for asked, chunks in zip(body, reply, strict=True):
            for chunk in () if asked.get("character_offsets") else chunks:
                chunk["character_offset"] = None


async def _events(
    csi: HostCsi, function: str, request: Any, version: Version
) -> AsyncGenerator[tuple[str, Json], None]:
    async with aclosing(getattr(csi, function)(request)) as events:
        async for event in events:
            name, data = STREAMS[function].encode_event(event)
            if version == "v1" and name == "reasoning":
                continue
            if version == "v2" and name == "message_append" and not data["logprobs"]:
                del data["logprobs"]
            yield name, data
