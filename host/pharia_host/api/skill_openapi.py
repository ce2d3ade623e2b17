"""One skill as an OpenAPI document, from which clients can be generated."""

import re
from typing import Any, get_args
from urllib.parse import quote

from pharia_skill.csi.subschemas import rewritten

from ..calls.call import ACTED
from ..calls.skill import SkillDescription, Target
from ..errors import ErrorKind
from ..jobs.job import Status
from . import jobs
from .state import ENDPOINTS
from .transport import ERROR_KIND

Schema = dict[str, Any]


_OWN, _SHARED = "#/$defs/", "#/components/schemas/"
_STRING: Schema = {"type": "string"}
_TEXT = {"schema": _STRING}
_EVENTS = "Server-sent events: `message`, `reasoning`, `tool` and `error`."
_ERRORS = {
    400: "The request or its input is wrong, or the skill raised.",
    401: "There is no valid token.",
    403: "The token does not allow this.",
    404: "The caller has no such job, or it has expired.",
    409: "The job was cancelled, or cannot be.",
    413: "The input is too large.",
    422: f"The {jobs.KEY} came with another input before, or a model gave no valid reply.",
    424: "The call failed after it had acted. Repeating it may do something twice.",
    503: "The host or its job queue is busy, or the skill hit a limit.",
}
_ERROR_HEADERS = {
    ERROR_KIND: {"description": "Whose fault it is.", "schema": {"enum": get_args(ErrorKind)}},
    ACTED: {"description": "`true` if the call had begun to act.", **_TEXT},
    "Retry-After": {"description": "The seconds to wait, if the host is busy.", **_TEXT},
}


def openapi_document(target: Target, description: SkillDescription, *, tokens: bool) -> Schema:
    schemas: dict[str, Schema] = {}
    input = _share(description.input_schema, "Input", schemas)
    output = _share(description.output_schema, "Output", schemas)
    operation: Schema = {
        "operationId": target.name,
        "tags": [target.namespace],
        "description": description.description or "",
        "requestBody": {"required": True, "content": _json(input)},
    }
    path = f"/v1/skills/{quote(str(target))}/{ENDPOINTS[description.skill_type]}"
    paths = {path: {"post": operation}}
    if description.skill_type == "function":
        job = jobs.SkillJob.model_json_schema()
        job["properties"]["output"] |= {"anyOf": [output, {"type": "null"}]} if output else {}
        job = _share(job, "Jobs", schemas)
        location = {"Location": {"description": "Where to ask for the job.", **_TEXT}}
        operation["parameters"] = [
            _parameter(jobs.PREFER, "header", f"With `{jobs.ASYNC}`, the call becomes a job."),
            _parameter(jobs.KEY, "header", "A repeated request gets the first one's answer."),
        ]
        operation["responses"] = {
            "200": _answer("The skill's output.", output),
            "202": _answer("The job, which is stored.", job) | {"headers": location},
            **_errors(400, 409, 413, 422, 424),
        }
        paths |= _job_paths(job, _share(jobs.SkillJobPage.model_json_schema(), "Jobs", schemas))
    else:
        payload = f" A message's `end` has a `payload` of {output['$ref']}." if output else ""
        events = {"description": _EVENTS + payload, "content": {"text/event-stream": _TEXT}}
        operation["responses"] = {"200": events, **_errors(400, 413)}
    document: Schema = {
        "openapi": "3.1.0",
        "info": {"title": target.name, "version": target.skill.digest or "built-in"},
        "paths": paths,
        "components": {"schemas": schemas},
    }
    if tokens:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return document


def _job_paths(job: Schema, page: Schema) -> dict[str, Schema]:
    def operation(route: Any, parameters: list[Schema], answer: Schema, *errors: int) -> Schema:
        return {
            "operationId": route.__name__,
            "tags": ["jobs"],
            "description": route.__doc__,
            "parameters": parameters,
            "responses": {"200": answer, **_errors(*errors)},
        }

    one, shown = [_parameter("id", "path", "The job's id.")], _answer("The job.", job)
    size = {"type": "integer", "minimum": 1, "maximum": jobs.LARGEST_PAGE}
    query = [
        _parameter("status", "query", f"One of: {', '.join(get_args(Status))}."),
        _parameter("after", "query", "The `next` of the page before."),
        _parameter("limit", "query", "The most jobs on a page.", size),
    ]
    return {
        jobs.router.prefix: {
            "get": operation(jobs.list_jobs, query, _answer("A page.", page), 400)
        },
        f"{jobs.router.prefix}/{{id}}": {
            "get": operation(jobs.get_job, one, shown, 404),
            "delete": operation(jobs.cancel_job, one, shown, 404, 409),
        },
    }


def _parameter(name: str, place: str, meaning: str, schema: Schema = _STRING) -> Schema:
    required = place == "path"
    return {
        "name": name,
        "in": place,
        "required": required,
        "description": meaning,
        "schema": schema,
    }


def _answer(meaning: str, schema: Schema) -> Schema:
    return {"description": meaning, "content": _json(schema)}


def _errors(*statuses: int) -> Schema:
    meanings = {str(status): _ERRORS[status] for status in sorted([401, 403, 503, *statuses])}
    meanings["default"] = "Another failure, such as one whose status the skill has chosen."
    error = {"headers": _ERROR_HEADERS, "content": {"text/plain": _TEXT}}
    return {status: {"description": meaning, **error} for status, meaning in meanings.items()}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _share(schema: Schema | None, role: str, shared: dict[str, Schema]) -> Schema:
    """Add a schema and its definitions to `shared`, and give a reference to it."""
    if not schema:
        return {}
    root = {key: value for key, value in schema.items() if key not in ("$defs", "$schema")}
    own = dict(schema.get("$defs", {}))
    # A recursive model is a reference to its own definition.
    if root.keys() != {"$ref"}:
        name = re.sub(r"[^A-Za-z0-9._-]", "_", str(root.get("title", role)))
        while name in own:
            name += role
        own[name], root = root, {"$ref": _OWN + name}
    names = {name: name for name in own}

    def moved(reference: str) -> str:
        name, slash, below = reference.removeprefix(_OWN).partition("/")
        known = reference.startswith(_OWN) and name in names
        return f"{_SHARED}{names[name]}{slash}{below}" if known else reference

    def relink(part: Schema) -> Schema:
        if "$ref" in part:
            part["$ref"] = moved(part["$ref"])
        if mapping := part.get("discriminator", {}).get("mapping"):
            mapping = {tag: moved(reference) for tag, reference in mapping.items()}
            part["discriminator"] = part["discriminator"] | {"mapping": mapping}
        return part

    def clashes(name: str) -> bool:
        return names[name] in shared and shared[names[name]] != rewritten(own[name], relink)

    # A class may write other fields than it reads. Renaming it changes those that refer to it.
    while clashing := list(filter(clashes, own)):
        names |= {name: f"{names[name]}-{role}" for name in clashing}
    for name, definition in own.items():
        renamed = {"title": names[name]} if names[name] != name else {}
        shared[names[name]] = rewritten(definition, relink) | renamed
    return {"$ref": moved(root["$ref"])}
