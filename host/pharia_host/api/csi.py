"""The CSI over HTTP, for skills that run in their author's own interpreter."""

import copy
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from pharia_skill.csi import CsiError
from pharia_skill.csi.wire import OPERATIONS, STREAMS, Json, WireError, decode

from ..calls.call import ActRefused
from ..csi.operations import HOST_OPERATIONS
from ..errors import Forbidden, HostError, NotFound, Overloaded, PromptTooLong, TooLarge
from ..workers.pool import OverBudget
from .state import AccessDep, CallDep, HostDep
from .transport import (
    EventStream,
    error_response,
    json_body,
    named_frames,
    read_json,
    result_response,
    until_hang_up,
)

router = APIRouter(tags=["csi"])

Version = Literal["v1", "v2"]

# Any other failure of the CSI has the status 500, as in PhariaEngine.
_OWN_STATUS = (ActRefused, Forbidden, Overloaded, OverBudget, PromptTooLong, TooLarge)


@router.post("/csi/{version}/{function}", openapi_extra=json_body())
async def call_csi(
    version: Version,
    function: str,
    request: Request,
    host: HostDep,
    access: AccessDep,
    call: CallDep,
) -> Response:
    """One CSI function: an array of requests in and one of results out, or else a stream."""
    if function not in HOST_OPERATIONS:
        known = ", ".join(HOST_OPERATIONS)
        raise NotFound(f"There is no CSI function '{function}' (there are: {known}).")
    access.require(HOST_OPERATIONS[function].use)
    if HOST_OPERATIONS[function].admin_only:
        access.require_admin()
    try:
        namespace, arguments, offsets = await read_json(request, partial(_read, function))
    except WireError as error:
        return error_response(error, 422)
    try:
        csi = host.csi(access, namespace, call.acts)
        if function in STREAMS:
            events = csi.stream(function, *arguments)
            return EventStream(named_frames(events, partial(_event, function, version)))
        work = csi.batch(function, *arguments) if arguments else csi.one(function)
        results = await until_hang_up(request.receive, work)
    except WireError as error:
        return error_response(error, 422)
    except CsiError as error:
        failure = copy.copy(error) if isinstance(error, HostError) else HostError(str(error))
        if not isinstance(failure, _OWN_STATUS):
            failure.status = 500
        return error_response(call.acts.failure(failure))

    def write(results: Any) -> Json:
        reply = OPERATIONS[function].reply(arguments, results)
        _leave_out(reply, offsets, function, version)
        return reply

    return await result_response(results, write)


def _read(function: str, body: Json) -> tuple[str | None, Any, list[bool]]:
    """The namespace, the function's arguments, and which requests ask for character offsets."""
    namespace, body = _in_namespace(function, body)
    if function in STREAMS:
        return namespace, [decode(STREAMS[function].request, body)], []
    arguments = OPERATIONS[function].arguments(body)
    asked = body if function == "chunk_with_offsets" else ()
    return namespace, arguments, [bool(one.get("character_offsets")) for one in asked]


def _in_namespace(function: str, body: Json) -> tuple[str | None, Json]:
    if function in STREAMS or not OPERATIONS[function].namespaced:
        return None, body
    if not isinstance(body, dict) or not isinstance(body.get("namespace"), str):
        raise WireError("The body must be an object with a 'namespace'.")
    return body["namespace"], body.get("requests")


def _leave_out(reply: Json, offsets: list[bool], function: str, version: Version) -> None:
    if function == "chat" and version == "v1":
        for response in reply:
            del response["message"]["reasoning_content"]
    elif function == "chunk_with_offsets":
        for wanted, chunks in zip(offsets, reply, strict=True):
            for chunk in () if wanted else chunks:
                chunk["character_offset"] = None


def _event(function: str, version: Version, event: object) -> tuple[str, Json] | None:
    name, data = STREAMS[function].encode_event(event)
    if version == "v2" and name == "message_append" and not data["logprobs"]:
        del data["logprobs"]
    return None if version == "v1" and name == "reasoning" else (name, data)
