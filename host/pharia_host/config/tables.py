"""Normalises raw TOML tables by the `Section` that they become, and words their errors."""

import difflib
import re
import tomllib
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pharia_skill.csi.errors import field_path

Table = dict[str, Any]
Location = tuple[int | str, ...]


def parse_toml(content: bytes) -> Table:
    """Raises `ValueError` with the line and column, and without the text there."""
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid TOML: {error}") from None


def kebab(name: str) -> str:
    return name.replace("_", "-")


def conform(value: Any, annotation: Any, base: Path) -> Any:
    """`value` with its keys in kebab-case and its paths anchored at `base`.

    Names that the operator chose, such as a model's alias, stay as they are.
    """
    if isinstance(value, str | Path) and Path in _choices(annotation):
        return base / Path(value).expanduser()
    if isinstance(value, list):
        return [conform(item, _child(annotation, 0), base) for item in value]
    if isinstance(value, Mapping):
        rename = kebab if _keys(annotation) else str
        return {rename(k): conform(v, _child(annotation, k), base) for k, v in value.items()}
    return value


def respell(value: Any, annotation: Any, below: Any) -> Any:
    """`value` with the names that a variable cannot spell.

    `llama_3_1` stands for a `Llama-3.1` in `below`, and else for `llama-3-1`.
    """
    if not isinstance(value, dict):
        return value
    below = below if isinstance(below, dict) else {}
    known = {re.sub(r"\W", "_", name).lower(): name for name in below}
    respelled = {}
    for key, item in value.items():
        child = _child(annotation, key)
        name = known.get(key, kebab(key)) if _keys(child) else key
        respelled[name] = respell(item, child, below.get(name))
    return respelled


def merge(lower: Any, upper: Any) -> Any:
    """Tables are merged key by key. Any other value of `upper` replaces that of `lower`."""
    if not (isinstance(lower, dict) and isinstance(upper, dict)):
        return upper
    return lower | {key: merge(lower.get(key), value) for key, value in upper.items()}


def problems(error: ValidationError, section: type[BaseModel]) -> Iterator[tuple[Location, str]]:
    """Each fault with its place. None quotes the value, which may be a secret."""
    for fault in error.errors(include_input=False):
        if fault["type"] == "default_factory_not_called":
            continue
        location = tuple(part for part in fault["loc"] if part != "[key]")
        name = field_path(location)
        yield location, _sentence(fault, f"`{name}`" if name else "The configuration", section)


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), 1, cutoff)), None)


def _sentence(fault: ErrorDetails, name: str, annotation: Any) -> str:
    if fault["type"] == "missing":
        return f"{name} is missing."
    if fault["type"] in ("model_type", "dict_type"):
        return f"{name} should be a table."
    if fault["type"] == "list_type":
        return f'{name} should be a list, such as ["a", "b"].'
    if fault["type"] == "value_error" and not _raised_by_us(fault["ctx"]["error"]):
        return f"{name} is malformed."
    if fault["type"] != "extra_forbidden":
        cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        return f"{name}: {cause.rstrip('.')}."
    *parents, key = fault["loc"]
    for parent in parents:
        annotation = _child(annotation, parent)
    known = _keys(annotation)
    # A key under the wrong heading is as common a slip as a wrong letter.
    nested = [f"{k}.{key}" for k, child in known.items() if key in _keys(child)]
    if suggestion := next(iter(nested), None) or closest(str(key), known):
        return f"{name} is not a setting. Did you mean `{suggestion}`?"
    return f"{name} is not a setting. The keys here are: {', '.join(known)}."


def _raised_by_us(error: BaseException) -> bool:
    """Others quote what they refuse. `urlsplit` does, and a URL may hold a password."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not frames or frames[-1].f_globals["__name__"].startswith("pharia_")


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _choices(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [choice for member in get_args(annotation) for choice in _choices(member)]
    return [annotation]


def _keys(annotation: Any) -> Table:
    """The keys of a section, each with its type. Nothing else has any."""
    return {
        field.alias or name: field.annotation
        for choice in _choices(annotation)
        if isinstance(choice, type) and issubclass(choice, BaseModel)
        for name, field in choice.model_fields.items()
    }


def _child(annotation: Any, key: int | str) -> Any:
    for choice in _choices(annotation):
        if get_origin(choice) is (list if isinstance(key, int) else dict):
            return get_args(choice)[-1]
    return _keys(annotation).get(kebab(str(key)))
