"""Walks a JSON Schema and its `$ref`s, for the SDK and the host alike.

A schema may come from a caller, so a part of the wrong type is passed over, and a circle ends.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self
from urllib.parse import unquote

Table = dict[str, Any]

BY_NAME = (
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependentSchemas", "dependentRequired", "dependencies"),
)
"""The keywords of tables whose keys are names, and not keywords."""
DATA = ("const", "enum", "default", "examples")
"""The keywords that hold values, and not schemas."""


def subschemas(schema: object) -> Iterator[Table]:
    """A schema and every schema that is written inside it, outermost first."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in BY_NAME and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif key not in (*DATA, "discriminator"):
                yield from subschemas(value)


def rewritten(schema: Any, rewrite: Callable[[Table], Table]) -> Any:
    """A copy in which each subschema has passed through `rewrite`, innermost first.

    `rewrite` gets a copy, and may change it.
    """
    if isinstance(schema, list):
        return [rewritten(item, rewrite) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for key, value in schema.items():
        if key in BY_NAME and isinstance(value, dict):
            copy[key] = {name: rewritten(part, rewrite) for name, part in value.items()}
        else:
            copy[key] = value if key in (*DATA, "discriminator") else rewritten(value, rewrite)
    return rewrite(copy)


def resolve(root: Table, reference: object) -> Any:
    """What a `$ref` names inside `root`, by a JSON pointer, an `$id` or an anchor, or `None`."""
    if not isinstance(reference, str):
        return None
    pointer = unquote(reference.partition("#")[2])
    if not pointer.startswith("/") and reference != "#":
        return next((part for part in subschemas(root) if _is_called(part, reference)), None)
    target: Any = root
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def list_at(schema: Table, keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def table_at(schema: Table, keyword: str) -> Table:
    return found if isinstance(found := schema.get(keyword), dict) else {}


class SchemaPlace:
    """A place in a value. `parts` are all the subschemas of `root` that may speak of it, through
    references, unions and conditions, in the order in which they are written."""

    def __init__(self, root: Table, schemas: Iterable[object]) -> None:
        self.root = root
        found: dict[int, Table] = {}
        stack = list(schemas)[::-1]
        while stack:
            if isinstance(part := stack.pop(), dict) and id(part) not in found:
                found[id(part)] = part
                stack += list(self._beside(part))[::-1]
        self.parts = list(found.values())

    @classmethod
    def of(cls, root: Table | None) -> Self:
        """The place of the whole value. Without a schema, it has no parts."""
        return cls(root or {}, [root])

    @property
    def names(self) -> list[str]:
        """The properties that an object here may declare."""
        return list(dict.fromkeys(n for part in self.parts for n in table_at(part, "properties")))

    def takes(self, kind: str) -> bool:
        """Whether a part names `kind` as its type or as its format."""
        return any(
            kind in (part.get("type"), part.get("format"), *list_at(part, "type"))
            for part in self.parts
        )

    def member(self, name: str | None) -> Self:
        """The place of a property or, with `None`, of those that are not declared."""
        schemas = []
        for part in self.parts:
            if name is not None and name in (declared := table_at(part, "properties")):
                schemas.append(declared[name])
            else:
                schemas += table_at(part, "patternProperties").values()
                schemas.append(part.get("additionalProperties"))
        return type(self)(self.root, schemas)

    def item(self, index: int) -> Self:
        schemas = []
        for part in self.parts:
            fixed = list_at(part, "items") or list_at(part, "prefixItems")
            rest = [part.get(key) for key in ("items", "additionalItems", "contains")]
            schemas += [fixed[index]] if index < len(fixed) else rest
        return type(self)(self.root, schemas)

    def _beside(self, part: Table) -> Iterator[object]:
        """The schemas that apply to the same value as `part`."""
        yield resolve(self.root, part.get("$ref"))
        for keyword in ("allOf", "anyOf", "oneOf"):
            yield from list_at(part, keyword)
        yield from (part.get("then"), part.get("else"))
        for keyword in ("dependentSchemas", "dependencies"):
            yield from table_at(part, keyword).values()


def _is_called(part: Table, reference: str) -> bool:
    return reference in (part.get("$id"), part.get("id"), f"#{part.get('$anchor')}")
