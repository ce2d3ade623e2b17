"""Run skills, and list them and their tools."""

import dataclasses
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from fastapi import APIRouter, Request, Response

from pharia_skill.csi.wire import OPERATIONS

from ..catalog.outbox import Event
from ..catalog.runner import Target
from ..csi.host import HostCsi
from ..errors import InvalidRequest
from ..sandbox.skill import SkillKind, SkillMetadata
from .auth import Access, AccessDep
from .state import Host, HostDep
from .transport import (
    EventStream,
    json_body,
    json_response,
    named_frames,
    read_json_text,
    until_hang_up,
)

router = APIRouter(tags=["skills"])

_SKILL = "/v1/skills/{namespace}/{name}"
_ENDPOINTS: dict[SkillKind, str] = {"function": "run", "message_stream": "message-stream"}


@router.get("/v1/skills")
async def list_skills(
    host: HostDep, access: AccessDep, type: Literal["chat", "programmable"] | None = None
) -> list[str]:
    """The skills that the caller may run, as `namespace/name`."""
    return visible(host.catalog.names(type), access)


@router.post(f"{_SKILL}/run", openapi_extra=json_body())
async def run_skill(
    namespace: str, name: str, request: Request, host: HostDep, access: AccessDep
) -> Response:
    """Run a function skill: its input in, its output out. Errors are plain text."""
    input = await _input(request, host, access, namespace)

    async def run() -> bytes:
        return await host.runner.run(await find(host, namespace, name, "function"), input)

    return Response(await until_hang_up(request.receive, run()), media_type="application/json")


@router.post(f"{_SKILL}/message-stream", openapi_extra=json_body(), response_class=EventStream)
async def stream_skill(
    namespace: str, name: str, request: Request, host: HostDep, access: AccessDep
) -> Response:
    """Run a streaming skill. The events are `message`, `reasoning`, `tool` and `error`."""
    input = await _input(request, host, access, namespace)
    events = _events(host, namespace, name, input, "message_stream", frozenset({"tool"}))
    return EventStream(named_frames(events))


@router.post(f"{_SKILL}/debug", openapi_extra=json_body(), response_class=EventStream)
async def debug_skill(
    namespace: str, name: str, request: Request, host: HostDep, access: AccessDep
) -> Response:
    """Run a skill of either kind as a stream, with a function's output as a `result` event.

    An admin also gets `print` and `csi` events, and a `traceback` in the `error`.
    """
    input = await _input(request, host, access, namespace)
    shown = frozenset({"tool", "print", "csi"} if access.admin else {"tool"})
    events = _events(host, namespace, name, input, None, shown)
    return EventStream(named_frames(events, tracebacks=access.admin))


@router.get(f"{_SKILL}/metadata", response_model=SkillMetadata)
async def skill_metadata(namespace: str, name: str, host: HostDep, access: AccessDep) -> Response:
    """The skill's kind, description and JSON Schemas."""
    access.require_namespace(namespace)
    metadata = await host.runner.metadata(await find(host, namespace, name))
    return json_response(dataclasses.asdict(metadata))


@router.get("/v1/tools/{namespace}")
async def list_tools(namespace: str, host: HostDep, access: AccessDep) -> Response:
    """The tools that the namespace's skills can call, by name."""
    csi = HostCsi(host.services, access.call(host.settings, namespace))
    if namespace not in host.catalog.namespaces():
        return _no_such(namespace)
    return json_response(OPERATIONS["list_tools"].reply((), await csi.list_tools()))


@router.get("/v1/mcp_servers/{namespace}")
async def list_mcp_servers(namespace: str, host: HostDep, access: AccessDep) -> Response:
    """The addresses of the namespace's MCP servers."""
    access.require_namespace(namespace)
    if namespace not in host.catalog.namespaces():
        return _no_such(namespace)
    return json_response(host.services.tools.server_urls(namespace))


@router.get("/cached_skills")
async def list_cached_skills(host: HostDep, access: AccessDep) -> list[str]:
    """The skills that are loaded in memory."""
    return visible(host.catalog.cached(), access)


@router.delete("/cached_skills/{namespace}/{name}")
async def drop_cached_skill(namespace: str, name: str, host: HostDep, access: AccessDep) -> str:
    """Unload a skill. Its next call loads it again."""
    access.require_admin()
    if await host.catalog.evict(namespace, name):
        return "Skill removed from cache."
    return "Skill was not present in cache."


def visible(paths: list[str], access: Access) -> list[str]:
    return [path for path in paths if access.allows(path.partition("/")[0])]


async def find(host: Host, namespace: str, name: str, kind: SkillKind | None = None) -> Target:
    target = Target(namespace, name, await host.catalog.get(namespace, name))
    if kind not in (None, target.skill.kind):
        raise InvalidRequest(
            f"'{target}' is a {target.skill.kind.replace('_', ' ')} skill. "
            f"Call it at /v1/skills/{target}/{_ENDPOINTS[target.skill.kind]}."
        )
    return target


async def _input(request: Request, host: Host, access: Access, namespace: str) -> bytes:
    access.require_namespace(namespace)
    # Before the body is read, and before a stream has answered 200.
    host.runner.check_capacity()
    return (await read_json_text(request))[0]


async def _events(
    host: Host,
    namespace: str,
    name: str,
    input: bytes,
    kind: SkillKind | None,
    shown: frozenset[str],
) -> AsyncGenerator[Event, None]:
    target = await find(host, namespace, name, kind)
    async with aclosing(host.runner.stream(target, input, shown)) as events:
        async for event in events:
            yield event


def _no_such(namespace: str) -> Response:
    return json_response(f"There is no namespace '{namespace}'.", 404)
