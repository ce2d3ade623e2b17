"""The routes that run and describe skills, offer them over MCP, and list their tools."""

import asyncio
import dataclasses
import importlib
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response

from pharia_skill.csi import CsiError
from pharia_skill.csi.wire import OPERATIONS

from ..calls.access import Access, Grants
from ..calls.call import Call
from ..calls.skill import SkillDescription, SkillKind, Target
from ..config.limits import Limits
from ..csi.dependencies import version
from ..errors import TooLarge
from ..jobs.job import Job, Key
from ..json_text import has_more_values
from . import jobs
from .forms import Body, as_input, fingerprint, json_or_form_body, read_input, take_file_memory
from .skill_openapi import openapi_document
from .state import AccessDep, CallDep, Host, HostDep
from .transport import (
    ERROR_KIND,
    EventStream,
    error_frame,
    error_kind,
    error_status,
    json_body,
    json_response,
    named_frames,
    read_json_text,
    until_hang_up,
)

router = APIRouter(tags=["skills"])
tools_router = APIRouter(tags=["skills"])
mcp_router = APIRouter(tags=["mcp"])

_SKILL = "/v1/skills/{namespace}/{name}"


@dataclasses.dataclass(frozen=True)
class _SkillRequest:
    """A request to one skill's routes, from a caller who may use its namespace."""

    request: Request
    host: Host
    access: Access
    call: Call
    namespace: str
    name: str

    async def target(self, kind: SkillKind | None = None) -> Target:
        target = await self.host.find(self.call, self.namespace, self.name, kind)
        self.request.state.skill_digest = target.skill.digest
        return target

    async def body(self) -> Body:
        # Before the body is read, and before a stream has answered 200.
        self.host.runner.check_capacity(self.access.token, self.namespace)
        return await read_input(self.request, self.host, self.access)

    async def prepare(self, body: Body, kind: SkillKind | None) -> tuple[Target, bytes]:
        target = await self.target(kind)
        return target, await as_input(self.request, body, self.host, self.call, target)

    async def run_stored(self, key: str | None, *, awaited: bool) -> Response:
        """A plain call with a key is a job too, for which the request waits."""
        body = await read_input(self.request, self.host, self.access)

        async def answer() -> Response:
            job, replayed = await self._job(body, key, awaited)
            self.request.state.skill_digest = job.digest
            self.call.acts.audited = True  # A job has its own lines, also if it fails.
            if awaited:
                job = await self.host.jobs.finished(job)
                self.call.acts.begun = bool(job.acted)
            response = await (jobs.as_plain_call if awaited else jobs.accepted)(self.host, job)
            if replayed:
                response.headers[jobs.REPLAYED] = "true"
            return response

        return await until_hang_up(self.request.receive, answer())

    async def _job(self, body: Body, text: str | None, awaited: bool) -> tuple[Job, bool]:
        """The request's job, and whether an earlier request made it."""
        key, skill = None, f"{self.namespace}/{self.name}"
        if text is not None:
            key = Key(text, await asyncio.to_thread(fingerprint, body, skill))
            # Before the skill is looked for, which may have changed or gone since.
            if earlier := await self.host.jobs.earlier(self.access, key):
                return earlier, True
        target, input = await self.prepare(body, "function")
        submit = self.host.jobs.submit
        return await submit(self.access, self.call, target, input, key, awaited=awaited)

    async def stream(self, kind: SkillKind | None, shown: set[str], tracebacks: bool) -> Response:
        jobs.refuse_for_stream(self.request.headers)
        body = await self.body()
        try:
            target, input = await until_hang_up(self.request.receive, self.prepare(body, kind))
        except CsiError as error:
            # PhariaEngine's clients expect this failure, too, as an event.
            headers = {ERROR_KIND: error_kind(error)}
            self.request.state.refused_with = error_status(error)
            return Response(error_frame(error, tracebacks), 200, headers, EventStream.media_type)
        events = self.host.runner.stream(target, input, shown, self.call)
        return EventStream(named_frames(events, tracebacks=tracebacks))


async def _skill_request(
    namespace: str, name: str, request: Request, host: HostDep, access: AccessDep, call: CallDep
) -> _SkillRequest:
    access.require_namespace(namespace)
    return _SkillRequest(request, host, access, call, namespace, name)


_Asked = Annotated[_SkillRequest, Depends(_skill_request)]


@router.get("/v1/skills")
async def list_skills(
    host: HostDep, access: AccessDep, type: Literal["chat", "programmable"] | None = None
) -> list[str]:
    """The skills that the caller may run, as `namespace/name`."""
    return access.visible(await asyncio.to_thread(host.catalog.names, type))


@router.post(f"{_SKILL}/run", openapi_extra=json_or_form_body())
async def run_skill(asked: _Asked) -> Response:
    """Run a function skill: its input in, its output out. Errors are plain text.

    With `Prefer: respond-async`, the call is stored as a job, and the answer is 202. With an
    `Idempotency-Key`, a repeated request gets the first one's answer.
    """
    headers = asked.request.headers
    if (as_job := jobs.prefers_job(headers)) or jobs.KEY in headers:
        return await asked.run_stored(jobs.key_of(headers), awaited=not as_job)
    body = await asked.body()

    async def run() -> Response:
        output = await asked.host.runner.run(*await asked.prepare(body, "function"), asked.call)
        return Response(output, media_type="application/json")

    return await until_hang_up(asked.request.receive, run())


@router.post(
    f"{_SKILL}/message-stream", openapi_extra=json_or_form_body(), response_class=EventStream
)
async def stream_skill(asked: _Asked) -> Response:
    """Run a streaming skill. The events are `message`, `reasoning`, `tool` and `error`."""
    return await asked.stream("message_stream", {"tool"}, tracebacks=False)


@router.post(f"{_SKILL}/debug", openapi_extra=json_or_form_body(), response_class=EventStream)
async def debug_skill(asked: _Asked, details: bool = False, uses: bool = False) -> Response:
    """Run a skill of either kind as a stream, with a function's output as a `result` event.

    An admin also gets `print` and `csi` events, and a `traceback` in the `error`. With
    `details`, a `csi` event holds its request and result, and a model's prompt and raw reply.
    With `uses`, an event of that name tells of each model, collection, tool and skill it uses,
    and a `pages` event has the page of each quote from a document in the output.
    """
    shown = {"tool", "uses", "pages"} if uses else {"tool"}
    if asked.access.admin:
        shown |= {"print", "csi", "details", "progress"} if details else {"print", "csi"}
    return await asked.stream(None, shown, tracebacks=asked.access.admin)


@router.get(f"{_SKILL}/metadata", response_model=SkillDescription)
async def skill_metadata(asked: _Asked) -> Response:
    """The skill's kind, description and JSON Schemas, and its scorecard if it is tuned."""
    shown = dataclasses.asdict(await asked.host.runner.metadata(await asked.target(), asked.call))
    del shown["takes_held_files"]
    if scorecard := shown.pop("scorecard"):
        shown["scorecard"] = scorecard.model_dump()
    return json_response(shown)


@router.get("/v1/versions/{namespace}")
async def dependency_version(namespace: str, host: HostDep, access: AccessDep, of: str = "") -> str:
    """A hash that changes with what a `uses` event names, as the namespace's skills see it."""
    access.require_namespace(namespace)
    with Call(admin=access.admin).answering():
        return await version(host.services, Grants.of(host.settings, [namespace]), of)


@router.get(f"{_SKILL}/openapi.json")
async def skill_openapi(asked: _Asked) -> Response:
    """An OpenAPI document with the skill's own input and output, to generate a client from."""
    target, tokens = await asked.target(), asked.access.token is not None
    description = await asked.host.runner.metadata(target, asked.call)
    return json_response(openapi_document(target, description, tokens=tokens))


@router.get("/cached_skills")
async def list_cached_skills(host: HostDep, access: AccessDep) -> list[str]:
    """The skills that are loaded in memory."""
    return access.visible(await host.cached_skills())


@router.delete("/cached_skills/{namespace}/{name}")
async def drop_cached_skill(namespace: str, name: str, host: HostDep, access: AccessDep) -> str:
    """Unload a skill. Its next call loads it again."""
    access.require_admin()
    if await host.evict(namespace, name):
        return "Skill removed from cache."
    return "Skill was not present in cache."


@mcp_router.post("/mcp", openapi_extra=json_body())
async def skills_as_tools(
    request: Request, host: HostDep, access: AccessDep, call: CallDep
) -> Response:
    """Function skills as tools of the Model Context Protocol: Streamable HTTP, with no session."""
    body, arguments = await read_json_text(request, partial(_mcp_arguments, host.settings.limits))
    await until_hang_up(request.receive, take_file_memory(request, host, call.caller, len(body)))
    # Loaded on first use and off the loop: `mcp` takes about as long as the rest of the server.
    await asyncio.to_thread(importlib.import_module, ".mcp", __package__)
    from .mcp import Exchange, SkillTools

    names = await asyncio.to_thread(host.catalog.names)
    return Exchange(SkillTools(host, call, access.visible(names), arguments), body)


def _mcp_arguments(limits: Limits, message: object) -> dict[str, Any]:
    """The `mcp` package parses the body again, on the event loop, and rounds its numbers."""
    if has_more_values(message, limits.mcp_values):
        raise TooLarge(
            f"The MCP request holds more JSON values than {limits.describe('mcp_values')}. "
            "Send it to the skill's own route."
        )
    match message:
        case {"params": {"arguments": dict(arguments)}}:
            return arguments
    return {}


@tools_router.get("/v1/tools/{namespace}")
async def list_tools(namespace: str, host: HostDep, access: AccessDep) -> Response:
    """The tools that the namespace's skills can call, by name."""
    csi = host.csi(access, namespace)
    if namespace not in host.catalog.namespaces():
        return _no_such(namespace)
    return json_response(OPERATIONS["list_tools"].reply((), await csi.one("list_tools")))


@tools_router.get("/v1/mcp_servers/{namespace}")
async def list_mcp_servers(namespace: str, host: HostDep, access: AccessDep) -> Response:
    """The addresses of the namespace's MCP servers."""
    access.require_namespace(namespace)
    if namespace not in host.catalog.namespaces():
        return _no_such(namespace)
    return json_response(host.services.tools.server_urls(namespace))


def _no_such(namespace: str) -> Response:
    return json_response(f"There is no namespace '{namespace}'.", 404)
