"""How a schema is shown to a model, and whether that is worth the time that its tokens cost."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pharia_skill.csi.inference import JsonSchema, ResponseFormat

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_LITERAL = ("enum", "const", "default", "examples")
# The grammar sees to these, and a model gains nothing from knowing them ahead.
_STRUCTURE = ("type", "title", "required", "$ref", "discriminator")
_RULES = (("if", "then", "else"), ("not",), ("allOf",), ("dependentRequired", "dependentSchemas"))
_LONG = 1_000
"""A schema of more characters is shown without the parts that tell a model nothing."""

_WORD = re.compile(r"\w+")


def schema_text(wanted: ResponseFormat | None) -> str | None:
    if not isinstance(wanted, JsonSchema) or wanted.schema is None:
        return None
    described = {"description": wanted.description} if wanted.description else {}
    # These tell a model nothing, and a small one copies them into its answer.
    shown = {key: v for key, v in wanted.schema.items() if key not in ("$schema", "$id", "id")}
    text = json.dumps(described | shown, ensure_ascii=False)
    return text if len(text) <= _LONG else json.dumps(described | _brief(shown), ensure_ascii=False)


def schema_instruction(schema: str) -> str:
    return f"Answer in JSON that fits this schema:\n{schema}"


def adds_to(schema: str, conversation: str) -> bool:
    """It does not if the conversation holds it, or asks for JSON and has each of its names,
    descriptions, options and bounds."""
    told = _words(conversation)
    if _words(schema) in told:
        return False
    root = json.loads(schema)
    kind, single_words = root.get("type", "object"), set(told.split())
    facts = map(_words, ["json", *([] if kind == "object" else _values(kind)), *_facts(root)])
    return not all(fact.strip() in single_words or fact in told for fact in facts)


def _brief(schema: Any) -> Any:
    """Without rules that only relate names which are shown anyway, and definitions that only
    refer to others. The host enforces both, and they can be most of a long prompt."""
    if isinstance(schema, list):
        return list(map(_brief, schema))
    if not isinstance(schema, dict):
        return schema
    kept, left_out = {}, set[str]()
    for keywords in _RULES if isinstance(schema.get("properties"), dict) else ():
        rule = {keyword: schema[keyword] for keyword in keywords if keyword in schema}
        if set(_facts(rule)) <= schema["properties"].keys() and '"$ref"' not in json.dumps(rule):
            left_out.update(keywords)
    for keyword, value in schema.items():
        if keyword in left_out:
            continue
        if keyword in _BY_NAME and isinstance(value, dict):
            defines = keyword in ("$defs", "definitions")
            value = {k: _brief(v) for k, v in value.items() if not (defines and _only_refers(v))}
        elif keyword not in _LITERAL:
            value = _brief(value)
        kept[keyword] = value
    return kept


def _only_refers(schema: Any) -> bool:
    if not isinstance(schema, dict) or len(schema) != 1:
        return False
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    return all(map(_only_refers, options)) if isinstance(options, list) else "$ref" in schema


def _facts(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for part in schema:
            yield from _facts(part)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                yield from value if keyword == "properties" else ()
                yield from _facts(list(value.values()))
            elif keyword in _LITERAL:
                yield from _values(value)
            elif keyword not in _STRUCTURE:
                yield from _facts(value)
    elif schema is not None and not isinstance(schema, bool):
        yield str(schema)


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _values(part)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _words(text: str) -> str:
    """So that layout and case do not count, and `id` is not found in `said`."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "
