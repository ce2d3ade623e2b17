"""Function skills, seen as MCP tools."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import mcp_types as types
from fastapi import Response
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from pharia_skill.csi import CsiError
from pharia_skill.csi.subschemas import resolve
from pharia_skill.csi.wire import dumps

from ..calls.call import Call
from ..errors import NotFound, Overloaded
from ..json_text import keep
from .state import Host
from .transport import until_hang_up

log = logging.getLogger(__name__)
Schema = dict[str, Any]


class SkillTools:
    """A skill in `local` goes by its name, any other by `namespace__name`.

    MCP takes only objects, so another input is wrapped as `input` and another output as `result`.
    """

    def __init__(self, host: Host, call: Call, names: list[str], arguments: dict[str, Any]) -> None:
        """`arguments` are those of the request's call, with the digits that it was sent with."""
        self._host, self._call, self._arguments = host, call, arguments
        paths = (path.split("/", 1) for path in names)
        self._skills = {
            name if namespace == "local" else f"{namespace}__{name}": (namespace, name)
            for namespace, name in paths
        }

    async def list_tools(self, context: object, params: object) -> types.ListToolsResult:
        tools = [await self._describe(name) for name in self._skills]
        return types.ListToolsResult(tools=[tool for tool in tools if tool])

    async def call_tool(
        self, context: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        meta: dict[str, Any] = {}
        try:
            if params.name not in self._skills:
                audit = self._host.services.audit
                audit.record("refusal", "refused", self._call, route="POST /mcp", status=404)
                raise NotFound(f"There is no tool '{params.name}'.")
            target = await self._host.find(self._call, *self._skills[params.name], "function")
            meta = {"digest": target.skill.digest}
            metadata = await self._host.runner.metadata(target, self._call)
            arguments = self._arguments
            input = arguments if _is_object(metadata.input_schema) else arguments.get("input")
            output = await self._host.runner.run(target, dumps(input).encode(), self._call)
            value = await self._host.runner.read_output(output, keep, self._call.caller)
        except CsiError as error:
            said = types.TextContent(text=str(error))
            meta |= {"acted": True} if self._call.acts.begun else {}
            return types.CallToolResult(content=[said], is_error=True, _meta=meta or None)
        is_plain = _is_object(metadata.output_schema) and isinstance(value, dict)
        return types.CallToolResult(
            content=[types.TextContent(text=output.decode())],
            structured_content=value if is_plain else {"result": value},
            _meta=meta,
        )

    async def _describe(self, name: str) -> types.Tool | None:
        try:
            target = await self._host.find(self._call, *self._skills[name])
            if target.skill.kind != "function":
                return None
            metadata = await self._host.runner.metadata(target, self._call)
        except Overloaded:
            raise
        except CsiError as error:
            log.warning("%s is not offered over MCP: %s", name, error)
            return None
        output = metadata.output_schema
        return types.Tool(
            name=name,
            description=metadata.description,
            input_schema=_as_object(metadata.input_schema or {"type": "object"}, "input"),
            output_schema=output and _as_object(output, "result"),
        )


def _is_object(schema: Schema | None) -> bool:
    if not schema:
        return True
    # A recursive model is a reference to its own definition.
    named = resolve(schema, schema.get("$ref"))
    return (named if isinstance(named, dict) else schema).get("type") == "object"


def _as_object(schema: Schema, key: str) -> Schema:
    if _is_object(schema):
        return {**schema, "type": "object"}
    inner = dict(schema)
    definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    return {"type": "object", "properties": {key: inner}, "required": [key], **definitions}


class Exchange(Response):
    """Answers one request with a server of its own, so nothing outlives it or its caller."""

    def __init__(self, tools: SkillTools, body: bytes) -> None:
        super().__init__()
        self._tools, self._request = tools, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        server = Server(
            "pharia-host", on_list_tools=self._tools.list_tools, on_call_tool=self._tools.call_tool
        )
        manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=len(self._request)
        )
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": self._request})
        # The declared length would count a byte order mark that the body has lost.
        headers = [header for header in scope["headers"] if header[0] != b"content-length"]

        async def answer() -> None:
            async with manager.run():
                await manager.handle_request({**scope, "headers": headers}, unread.get, send)

        with suppress(ClientDisconnect):
            await until_hang_up(receive, answer())
