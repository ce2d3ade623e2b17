"""What `pharia-host run` says once it is ready."""

import asyncio
import json
import shlex
from typing import Any

from pharia_skill.csi.subschemas import SchemaPlace, resolve

from ..api.state import ENDPOINTS, Host
from ..calls.call import Call
from ..calls.inputs import takes_files
from ..errors import HostError
from ..telemetry import without_control_codes


async def banner(host: Host, url: str) -> str:
    inference = host.services.inference
    skills, call, operator = [], None, Call(admin=True)
    loaded = host.catalog.cached()
    for path in await asyncio.to_thread(host.catalog.names):
        namespace, _, name = path.partition("/")
        try:
            # After the first, a skill that is not in memory is not loaded just to be listed.
            target = (
                await host.find(operator, namespace, name) if path in loaded or not call else None
            )
            if target and not call:
                metadata = await host.runner.metadata(target, operator)
                route = ENDPOINTS[metadata.skill_type]
                call = f"/v1/skills/{path}/{route}", curl_body(metadata.input_schema or {})
            skills.append(path)
        except HostError as error:
            skills.append(f"{path} (failed: {str(error).splitlines()[0]})")
    route, body = call or (
        "/v1/chat/completions",
        _as_json({"model": next(iter(host.settings.models), "default"), "messages": _GREETING}),
    )
    headers = ""
    if host.settings.access.knows_callers and not host.settings.access.no_auth:
        headers += ' -H "Authorization: Bearer $PHARIA_AI_TOKEN"'
    rows = {
        "Device": [inference.device or "none in use"],
        "Models": [f"{card.name} = {card.source}" for card in inference.models()],
        "Skills": skills or ["none"],
        "Playground": [url],
        "Try": [f"curl {shlex.quote(url + route)}{headers} {body}"],
    }
    lines = [
        f"  {'' if number else label:<12}{without_control_codes(value)}"
        for label, values in rows.items()
        for number, value in enumerate(values)
    ]
    return "\n".join([f"Ready on {url}", *lines])


def curl_body(schema: dict[str, Any]) -> str:
    """curl's flags for an example of the input. Files go as the parts of a form."""
    value, place = example(schema, schema), SchemaPlace.of(schema)
    names = [name for name in schema.get("required", ()) if takes_files(place.member(name))]
    if not names or not isinstance(value, dict):
        return _as_json(value)
    flags = [f"-F {shlex.quote(f'{name}=@FILE')}" for name in names]
    for name in (name for name in value if name not in names):
        text = value[name] if isinstance(value[name], str) else json.dumps(value[name])
        flags.append(f"--form-string {shlex.quote(f'{name}={text}')}")
    return " ".join(flags)


def _as_json(body: object) -> str:
    return f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"


_GREETING = [{"role": "user", "content": "Hello"}]
_FORMATS = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T12:00:00Z",
    "time": "12:00:00",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "uri": "https://example.org",
}


def example(schema: Any, root: dict[str, Any], depth: int = 0) -> Any:
    """A plausible value for `schema`, with the required properties only."""
    if not isinstance(schema, dict) or depth > 8:
        return None
    for key in ("examples", "enum"):
        if schema.get(key):
            return schema[key][0]
    for key in ("const", "default"):
        if key in schema:
            return schema[key]
    if reference := schema.get("$ref"):
        return example(resolve(root, reference), root, depth + 1)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return example(options[0], root, depth + 1)
    match schema.get("type"):
        case "string":
            return _FORMATS.get(schema.get("format", ""), "Hello")
        case "integer" | "number":
            return schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
        case "boolean":
            return True
        case "array":
            return [example(schema.get("items"), root, depth + 1)]
        case "null":
            return None
    properties = schema.get("properties", {})
    return {
        name: example(properties.get(name), root, depth + 1) for name in schema.get("required", [])
    }
