"""An answer's schema as fields that can be asked for apart, and their values joined again."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .subschemas import SchemaPlace, Table, list_at, resolve, subschemas

Path = tuple[str | int, ...]

_NULL = {"type": "null"}
_NOWHERE = SchemaPlace.of(None)
_NUMERALS = (
    "number",
    "integer",
    "decimal",
    "date",
    "date-time",
    "iso-date-time",
    "date-time-local",
)
# A part may well have fewer items than the whole must.
_OF_THE_WHOLE = ("minItems", "minProperties", "default")


@dataclass(frozen=True)
class Field:
    """A single value, a list, a dict, or an object with `members`. `schema` is without null."""

    path: Path
    schema: Table
    place: SchemaPlace
    about: str
    """Its names and descriptions."""
    required: bool
    nullable: bool
    members: list["Field"]

    @property
    def is_list(self) -> bool:
        """Whether it gathers items from all over a document. A dict's are its pairs."""
        return self._is_dict or ("items" in self.schema and "prefixItems" not in self.schema)

    @property
    def has_numerals(self) -> bool:
        parts = _with_definitions(self.schema, self.place.root)
        return any(p.get("format", p.get("type")) in _NUMERALS for p in subschemas(parts))

    def items(self, given: Any, at: str) -> dict[str, Any]:
        """By their JSON pointers. A single value is its own only item."""
        if self._is_dict and isinstance(given, dict):
            return {at + pointer((key,)): [key, value] for key, value in given.items()}
        if self.is_list and isinstance(given, list):
            return {f"{at}/{index}": item for index, item in enumerate(given)}
        return {} if self.is_list else {at: given}

    def step(self, index: int, item: Any) -> str:
        """The pointer from the field to an item."""
        return pointer((item[0] if self._is_dict else index,)) if self.is_list else ""

    def content(self, item: Any) -> tuple[Any, SchemaPlace]:
        if self._is_dict:
            return item[1], self.place.member(item[0])
        return item, self.place.item(0) if self.is_list else self.place

    def value(self, items: Sequence[Any]) -> Any:
        return dict(items) if self._is_dict else list(items) if self.is_list else items[0]

    @property
    def _is_dict(self) -> bool:
        return self.schema.get("type") == "object" and "properties" not in self.schema


class Fields:
    def __init__(self, schema: Table) -> None:
        self._schema = schema
        self._root = self._field(schema, (), "", True, [])
        self.all = list(_innermost(self._root))

    def schema(self, fields: Sequence[Field], first_items: bool = False) -> Table:
        """For these fields alone. Each single value may be null, so that none is made up."""

        def narrowed(field: Field) -> Table:
            own = {key: value for key, value in field.schema.items() if key not in _OF_THE_WHOLE}
            own.pop("$defs", None)
            if field.members:
                members = {m.path[-1]: narrowed(m) for m in _leading_to(fields, field.members)}
                return own | {"properties": members, "required": list(members)}
            if field.is_list:
                return own | {"maxItems": 1} if first_items else own
            notes = {key: own.pop(key) for key in ("description", "title") if key in own}
            return notes | {"anyOf": [*(own["anyOf"] if [*own] == ["anyOf"] else [own]), _NULL]}

        return _with_definitions(narrowed(self._root), self._schema)

    def narrowed(self, answer: Any, fields: Sequence[Field]) -> Any:
        """An example's answer as it fits `schema(fields)`."""

        def value(field: Field) -> Any:
            if field.members:
                return {m.path[-1]: value(m) for m in _leading_to(fields, field.members)}
            given = value_at(answer, field.path)
            return field.value([]) if given is None and field.is_list else given

        return value(self._root)

    def joined(self, items: Mapping[Path, Sequence[Any]]) -> Any:
        """The whole answer. Raises `LookupError` with the name of a missing required value."""

        def has(field: Field) -> bool:
            return any(items.get(inner.path) for inner in _innermost(field))

        def value(field: Field) -> Any:
            if field.nullable and not has(field):
                return None
            if field.members:
                return {m.path[-1]: value(m) for m in field.members if m.required or has(m)}
            if not (field.is_list or has(field)):
                raise LookupError(
                    f"'{'.'.join(map(str, field.path))}'" if field.path else "a value"
                )
            return field.value(items.get(field.path, ()))

        return value(self._root)

    def _field(
        self, given: Table, path: Path, about: str, required: bool, within: list[Table]
    ) -> Field:
        own, nullable = dict(given), False
        if _NULL in (options := list_at(own, "anyOf")):
            others, nullable = [option for option in own.pop("anyOf") if option != _NULL], True
            own = (others[0] if len(options) == 2 else {"anyOf": others}) | own
        # A class that holds itself is one value from there on.
        if (target := resolve(self._schema, own.get("$ref"))) and target not in within:
            del own["$ref"]
            own, within = target | own, [*within, target]
        if path:
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(path[-1]))
            described = ": ".join(filter(None, [name, own.get("description")]))
            about = ", ".join(filter(None, [about, described]))
        members = [
            self._field(member, (*path, name), about, name in list_at(own, "required"), within)
            for name, member in own.get("properties", {}).items()
        ]
        place = SchemaPlace(self._schema, [given])
        return Field(path, own, place, about, required, nullable, members)


def pointer(path: Path) -> str:
    return "".join(f"/{str(step).replace('~', '~0').replace('/', '~1')}" for step in path)


def value_at(value: Any, path: Path) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def leaves(
    value: Any, place: SchemaPlace = _NOWHERE, path: Path = ()
) -> Iterator[tuple[Path, Any, SchemaPlace]]:
    """Every value but null that is no object or list, in order."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from leaves(member, place.member(name), (*path, name))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, place.item(index), (*path, index))
    elif value is not None:
        yield path, value, place


def _innermost(field: Field) -> Iterator[Field]:
    for member in field.members:
        yield from _innermost(member)
    if not field.members:
        yield field


def _leading_to(fields: Sequence[Field], members: Sequence[Field]) -> list[Field]:
    return [m for m in members if any(field.path[: len(m.path)] == m.path for field in fields)]


def _with_definitions(schema: Table, root: Table) -> Table:
    """With those definitions of `root` that it uses. Any other would distract a model."""
    used: Table = {}
    waiting = [schema]
    while waiting:
        for part in subschemas(waiting.pop()):
            name = str(part.get("$ref")).removeprefix("#/$defs/")
            if name in root.get("$defs", ()) and name not in used:
                used[name] = root["$defs"][name]
                waiting.append(used[name])
    return schema | {"$defs": used} if used else schema
