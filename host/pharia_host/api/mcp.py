"""The MCP endpoint."""

import asyncio
import importlib
from functools import partial

from fastapi import APIRouter, Request, Response

from ..errors import TooLarge
from ..json_text import has_more_values
from .state import AccessDep, HostDep
from .transport import json_body, read_json_text

router = APIRouter(tags=["mcp"])


@router.post("/mcp", openapi_extra=json_body())
async def skills_as_tools(request: Request, host: HostDep, access: AccessDep) -> Response:
    """Function skills as tools of the Model Context Protocol: Streamable HTTP, with no session."""
    limits = host.settings.limits
    # The `mcp` package parses the body again, on the event loop.
    body, too_many = await read_json_text(request, partial(has_more_values, most=limits.mcp_values))
    if too_many:
        raise TooLarge(
            f"The MCP request holds more JSON values than {limits.describe('mcp_values')}. "
            "Send it to the skill's own route."
        )
    # Loaded on first use and off the loop: `mcp` takes about as long as the rest of the server.
    await asyncio.to_thread(importlib.import_module, ".mcp_tools", __package__)
    from .mcp_tools import Exchange, SkillTools

    names = await asyncio.to_thread(host.catalog.names)
    return Exchange(SkillTools(host, access, names), body)
