"""How a schema is shown to a model, and whether that is worth the time that its tokens cost."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pharia_skill.csi.inference import JsonSchema, ResponseFormat
from pharia_skill.csi.subschemas import BY_NAME, DATA, Table, rewritten, table_at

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
    if len(text) <= _LONG:
        return text
    return json.dumps(described | rewritten(shown, _brief), ensure_ascii=False)


def schema_instruction(schema: str) -> str:
    return f"Answer in JSON that fits this schema:\n{schema}"


def adds_to(schema: str, conversation: str) -> bool:
    """Whether showing the schema tells the model anything new. It does not if the conversation
    holds it, or asks for JSON and has each of its names, descriptions, options and bounds."""
    told = _words(conversation)
    if _words(schema) in told:
        return False
    root = json.loads(schema)
    kind, single_words = root.get("type", "object"), set(told.split())
    facts = map(_words, ["json", *([] if kind == "object" else _values(kind)), *_facts(root)])
    return not all(fact.strip() in single_words or fact in told for fact in facts)


def _brief(schema: Table) -> Table:
    """Without rules that only relate names which are shown anyway, and definitions that only
    refer to others. The host enforces both, and they can be most of a long prompt."""
    names = schema.get("properties")
    for keywords in _RULES:
        rule = {keyword: schema[keyword] for keyword in keywords if keyword in schema}
        only_relates = isinstance(names, dict) and set(_facts(rule)) <= names.keys()
        if only_relates and '"$ref"' not in json.dumps(rule):
            schema = {keyword: value for keyword, value in schema.items() if keyword not in rule}
    for keyword in ("$defs", "definitions"):
        if defined := table_at(schema, keyword):
            schema[keyword] = {name: one for name, one in defined.items() if not _only_refers(one)}
    return schema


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
            if keyword in BY_NAME and isinstance(value, dict):
                yield from value if keyword == "properties" else ()
                yield from _facts(list(value.values()))
            elif keyword in DATA:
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
