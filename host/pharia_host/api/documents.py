"""Managing the document index over HTTP. A write needs an admin token."""

import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from email.message import Message
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response

from pharia_skill.csi.document_index import DocumentPath, SearchRequest
from pharia_skill.csi.wire import decode

from ..caller import Caller
from ..calls.audit import new_act
from ..documents.entries import Collection
from ..documents.ingestion import IngestionReport, ingest
from ..documents.sources import found_records
from ..errors import InvalidRequest
from ..files.readers import RECORD_SUFFIXES, read_content, suffix_of
from ..files.records import record_of
from ..files.scans import read_with_scans
from ..files.text import FileContent, Unreadable
from ..workers.pool import Workers
from .state import AccessDep, CallDep, CsiDep, HostDep
from .transport import (
    EventStream,
    json_body,
    json_response,
    named_frames,
    read_json,
    result_response,
    until_hang_up,
)

router = APIRouter(prefix="/v1/collections", tags=["documents"])

_SEARCH_KEYS = ("query", "max_results", "min_score", "filters", "mode", "rerank")


async def _readable(namespace: str, collection: str, csi: CsiDep) -> Collection:
    csi.call.grants.require_documents(namespace)
    return Collection(namespace, collection)


async def _writable(
    namespace: str,
    collection: str,
    request: Request,
    host: HostDep,
    access: AccessDep,
    call: CallDep,
) -> AsyncIterator[Collection]:
    access.require_admin()
    target, audit = Collection(namespace, collection), host.services.audit
    route = f"{request.method} {request.scope['route'].path}"
    about = {"act": new_act(), "collection": str(target), "route": route}
    await audit.require("index", "started", call, **about)
    with audit.outcome_of("index", call, **about) as request.state.audit_line:
        yield target


Readable = Annotated[Collection, Depends(_readable)]
Writable = Annotated[Collection, Depends(_writable)]


@router.get("")
async def list_collections(host: HostDep, access: AccessDep) -> Response:
    """The collections that the caller may read."""
    return json_response(
        [
            {**dataclasses.asdict(summary), "indexes": list(summary.indexes)}
            for summary in await host.services.documents.summaries()
            if summary.namespace in access.grants.document_namespaces
        ]
    )


@router.delete("/{namespace}/{collection}", status_code=204)
async def remove_collection(target: Writable, host: HostDep) -> None:
    await host.services.documents.remove_collection(target)


@router.get("/{namespace}/{collection}/docs")
async def list_documents(
    target: Readable,
    host: HostDep,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    """Names and metadata, sorted by name. For the next page, give the last name as `after`."""
    return await result_response(await host.services.documents.listing(target, after, limit))


@router.post("/{namespace}/{collection}/docs", openapi_extra=json_body())
async def add_documents(target: Writable, request: Request, host: HostDep, csi: CsiDep) -> Response:
    """Add JSON Lines, or an array of records. `Accept: text/event-stream` shows the progress."""
    data, charset = await request.body(), _content_type(request).get_content_charset()
    reading = host.services.workers.run(
        "Reading the records",
        found_records,
        data,
        "the body",
        None,
        1.0,
        charset,
        caller=csi.call.caller,
    )
    try:
        found = await until_hang_up(request.receive, reading)
    except Unreadable as problem:
        raise InvalidRequest(f"The body cannot be read as JSON Lines: {problem}.") from None
    reports = ingest(host.services.documents, target, found, csi.call.caller)
    events = _events(reports, request.state.audit_line)
    if "text/event-stream" in request.headers.get("accept", ""):
        return EventStream(named_frames(events))

    async def summary() -> Any:
        return [data async for name, data in events if name == "done"][-1]

    result = await until_hang_up(request.receive, summary())
    return json_response(result, 422 if result["failed"] else 200)


@router.get("/{namespace}/{collection}/docs/{name:path}")
async def get_document(namespace: str, collection: str, name: str, csi: CsiDep) -> Response:
    document = await csi.one("documents", DocumentPath(namespace, collection, name))
    return await result_response(document)


@router.put("/{namespace}/{collection}/docs/{name:path}", openapi_extra=json_body())
async def put_document(
    target: Writable, name: str, request: Request, host: HostDep, csi: CsiDep
) -> Response:
    """Add or replace a document. The body is a file, or JSON with `text` and `metadata`."""
    try:
        content = await _content(request, name, host.services.workers, csi.call.caller)
    except Unreadable as problem:
        raise InvalidRequest(f"The body cannot be read as '{name}': {problem}.") from None
    document = content.document(target.namespace, target.name, name)
    adding = host.services.documents.add(target, [document], csi.call.caller)
    (outcome,) = await until_hang_up(request.receive, adding)
    scanned = {"scanned_pages": list(content.scanned_pages)} if content.scanned_pages else {}
    result = {"name": name, "outcome": outcome, **_guess(content.guessed_encoding), **scanned}
    return json_response(result, 201 if outcome == "added" else 200)


@router.delete("/{namespace}/{collection}/docs/{name:path}", status_code=204)
async def remove_document(target: Writable, name: str, host: HostDep) -> None:
    await host.services.documents.remove(target, [name])


@router.post("/{namespace}/{collection}/indexes/{index}/search", openapi_extra=json_body())
async def search(
    namespace: str, collection: str, index: str, request: Request, csi: CsiDep
) -> Response:
    """The body has `query`, and any of `max_results`, `min_score`, `filters`, `mode`, `rerank`."""
    path = {"namespace": namespace, "collection": collection, "index": index}
    asked = await read_json(request, partial(_read_search, path))
    return await result_response(await until_hang_up(request.receive, csi.one("search", asked)))


@router.delete("/{namespace}/{collection}/indexes/{index}", status_code=204)
async def remove_index(target: Writable, index: str, host: HostDep) -> None:
    """Forget an index's vectors. Its next search builds it again from the stored documents."""
    await host.services.documents.remove_index(target, index)


def _read_search(path: dict[str, str], body: object) -> SearchRequest:
    if not isinstance(body, dict):
        raise InvalidRequest('The body must be an object such as {"query": "..."}.')
    if unknown := [key for key in body if key not in _SEARCH_KEYS]:
        raise InvalidRequest(
            f"A search has no '{unknown[0][:80]}' (it has: {', '.join(_SEARCH_KEYS)})."
        )
    return decode(SearchRequest, {**body, "index_path": path})


def _read_document(body: object) -> FileContent:
    if isinstance(body, dict) and isinstance(body.get("path"), dict):
        # A document as GET gave it.
        del body["path"]
    return record_of(body).content


def _content_type(request: Request) -> Message:
    header = Message()
    header["content-type"] = request.headers.get("content-type", "")
    return header


def _guess(encoding: str | None) -> dict[str, str]:
    return {"guessed_encoding": encoding} if encoding else {}


async def _content(request: Request, name: str, workers: Workers, caller: Caller) -> FileContent:
    header = _content_type(request)
    media_type = header.get_content_type()
    if media_type == "application/json":
        return await read_json(request, _read_document)
    if suffix_of(name) in RECORD_SUFFIXES:
        raise Unreadable("JSON Lines hold many documents; POST them to the collection's /docs")
    if media_type.startswith("multipart/"):
        raise Unreadable("it is a form; send the file itself, as `curl -T FILE` does")
    data, charset = await request.body(), header.get_content_charset()
    reading = read_with_scans(
        workers,
        f"Reading '{name[:80]}'",
        read_content,
        name,
        data,
        media_type,
        charset,
        caller=caller,
    )
    return await until_hang_up(request.receive, reading)


async def _events(
    reports: AsyncGenerator[IngestionReport, None], audit_line: dict[str, Any]
) -> AsyncGenerator[tuple[str, Any], None]:
    counts = {"added": 0, "replaced": 0, "unchanged": 0}
    failed, guessed = [], None
    audit_line["outcome"] = "failed"  # A stream that breaks off raises nothing in its route.
    async with aclosing(reports):
        async for report in reports:
            origin, problem = report.found.origin, report.problem
            if report.outcome == "failed":
                failed.append({"origin": origin, "problem": problem})
            else:
                counts[report.outcome] += 1
            guessed = guessed or report.guessed_encoding
            said = {"origin": origin, "name": report.found.name, "outcome": report.outcome}
            yield "document", {**said, "progress": report.progress, "problem": problem}
    audit_line |= {"outcome": "failed" if failed else "ok", **counts, "failed": len(failed)}
    yield "done", {**counts, "failed": failed, **_guess(guessed)}
