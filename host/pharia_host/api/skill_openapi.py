"""One skill as an OpenAPI document, from which clients can be generated."""

import re
from typing import Any
from urllib.parse import quote

from pharia_skill.csi.subschemas import rewritten

from ..calls.skill import SkillDescription, Target
from .state import ENDPOINTS

Schema = dict[str, Any]


_OWN, _SHARED = "#/$defs/", "#/components/schemas/"
_TEXT = {"schema": {"type": "string"}}
_EVENTS = "Server-sent events: `message`, `reasoning`, `tool` and `error`."


def openapi_document(target: Target, description: SkillDescription, *, tokens: bool) -> Schema:
    schemas: dict[str, Schema] = {}
    input = _share(description.input_schema, "Input", schemas)
    output = _share(description.output_schema, "Output", schemas)
    answer: Schema
    if description.skill_type == "function":
        answer = {"description": "The skill's output.", "content": _json(output)}
    else:
        payload = f" A message's `end` has a `payload` of {output['$ref']}." if output else ""
        answer = {"description": _EVENTS + payload, "content": {"text/event-stream": _TEXT}}
    operation = {
        "operationId": target.name,
        "tags": [target.namespace],
        "description": description.description or "",
        "requestBody": {"required": True, "content": _json(input)},
        "responses": {
            "200": answer,
            "default": {"description": "Why the call failed.", "content": {"text/plain": _TEXT}},
        },
    }
    path = f"/v1/skills/{quote(str(target))}/{ENDPOINTS[description.skill_type]}"
    document: Schema = {
        "openapi": "3.1.0",
        "info": {"title": target.name, "version": target.skill.digest or "built-in"},
        "paths": {path: {"post": operation}},
        "components": {"schemas": schemas},
    }
    if tokens:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return document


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
