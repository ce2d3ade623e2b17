"""What needs no token: probes, the playground's files and the API's description."""

import re
from collections import defaultdict
from html import escape
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, PlainTextResponse

from pharia_skill.build.libraries import wit_folder

from .state import HostDep

router = APIRouter()

_STATIC = Path(__file__).with_name("static")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


@router.get("/health", response_class=PlainTextResponse, tags=["probes"])
async def health() -> str:
    """The process lives."""
    return "ok"


@router.get("/ready", response_class=PlainTextResponse, tags=["probes"])
async def ready(host: HostDep) -> Response:
    """200 while the models can answer, once the skills are compiled or have failed; else 503."""
    if not host.started.done():
        return PlainTextResponse("starting", 503)
    if host.started.cancelled() or host.started.exception():
        return PlainTextResponse("failed to start", 503)
    if fault := await host.fault():
        return PlainTextResponse(fault, 503)
    return PlainTextResponse("ok")


@router.get("/.well-known/oauth-protected-resource/mcp", include_in_schema=False)
async def protected_resource(request: Request, host: HostDep) -> Response:
    """RFC 9728: an MCP client that gets a 401 asks here where its user can sign in."""
    if (oidc := host.settings.access.oidc) is None:
        return PlainTextResponse("This host has no [access.oidc].", 404)
    resource = f"{request.base_url}mcp"
    return JSONResponse({"resource": resource, "authorization_servers": [oidc.issuer]})


@router.get("/", include_in_schema=False)
async def playground() -> Response:
    return FileResponse(_STATIC / "index.html", headers=_PAGE_HEADERS)


@router.get("/static/{file}", include_in_schema=False)
async def static(file: str) -> Response:
    if file not in {path.name for path in _STATIC.iterdir()}:
        return PlainTextResponse("There is no such file.", 404)
    return FileResponse(_STATIC / file, headers=_PAGE_HEADERS)


@router.get("/skill.wit", include_in_schema=False)
async def skill_wit() -> Response:
    files = sorted(wit_folder("pharia-0.3").glob("*.wit"))
    return PlainTextResponse("\n".join(file.read_text("utf-8") for file in files))


@router.get("/api-docs", include_in_schema=False)
async def api_docs(request: Request) -> Response:
    # Rendered here: the usual viewers load scripts from elsewhere, next to the playground's token.
    groups: dict[str, str] = defaultdict(str)
    for path, operations in request.app.openapi()["paths"].items():
        for method, operation in operations.items():
            tag = operation.get("tags", ["other"])[0]
            groups[tag] += _route(method, path, operation.get("description", ""))
    routes = "".join(f"<h2>{escape(tag)}</h2><dl>{items}</dl>" for tag, items in groups.items())
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>pharia-host API</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<link rel="icon" href="static/icon.svg"><link rel="stylesheet" href="static/style.css">'
        '<article><h1>pharia-host API</h1><p>Try a skill in <a href="./">the playground</a>. '
        f'Schemas are in <a href="openapi.json">openapi.json</a>.</p>{routes}</article>'
    )
    return HTMLResponse(page, headers=_PAGE_HEADERS)


def _route(method: str, path: str, docstring: str) -> str:
    text = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(docstring))
    paragraphs = "".join(f"<p>{paragraph}</p>" for paragraph in text.split("\n\n"))
    return f"<dt><code>{method.upper()} {escape(path)}</code></dt><dd>{paragraphs}</dd>"
