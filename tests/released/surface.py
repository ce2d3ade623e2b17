"""The names, routes, flags and settings that programs rely on.

`python -m tests.released.surface` prints those that the manual shows, and Pharia's. A release
puts that into `surface.txt`, in which each line has a place and the names that it has there.
"""

import dataclasses
import enum
import inspect
import re
from collections import defaultdict
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import Mock

import click
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

from pharia_host import testing
from pharia_host.app import create_app
from pharia_host.config.layers import PHARIA_ENGINE_KEYS
from pharia_host.config.namespaces import NamespaceFile
from pharia_host.config.settings import Settings
from pharia_skill.csi.subschemas import SchemaPlace

EXPORTING = [
    "pharia_skill",
    "pharia_skill.csi",
    "pharia_skill.csi.inference",
    "pharia_skill.message_stream",
    "pharia_skill.testing",
    "pharia_host.formats",
]
# Pharia's SDK has names at these paths too.
PHARIAS = [
    "pharia_skill.csi.chunking",
    "pharia_skill.csi.csi",
    "pharia_skill.csi.document_index",
    "pharia_skill.csi.inference.tool",
    "pharia_skill.csi.inference.types",
    "pharia_skill.csi.language",
    "pharia_skill.message_stream.writer",
    "pharia_skill.testing.dev.client",
    "pharia_skill.testing.dev.csi",
    "pharia_skill.testing.dev.streaming_output",
    "pharia_skill.testing.stub",
    "pharia_skill.bindings.types",
    "pharia_skill.bindings.exports.message_stream",
    "pharia_skill.bindings.exports.skill_handler",
    "pharia_skill.bindings.imports.streaming_output",
]
NAMED = {
    "pharia_host.testing": testing.__all__,
    "pharia_host.config.settings": ["Settings"],
    "pharia_host.cluster.deployment": ["application", "Arguments"],
    "pharia_skill.csi.inference.types": [
        *("ChatEvent", "CompletionEvent", "Logprobs", "NoLogprobs", "SampledLogprobs"),
        *("Message", "ResponseFormat", "Role", "ToolCall", "ToolChoice"),
    ],
    "pharia_skill.csi.inference.tool": ["ToolResult"],
    "pharia_skill.csi.document_index": [
        "FilterCondition",
        "JsonSerializable",
        "Modality",
        "SearchFilter",
    ],
    "pharia_skill.message_stream.writer": ["MessageItem"],
    "pharia_skill.bindings.exports.message_stream": ["Error"],
    "pharia_skill.bindings.exports.skill_handler": ["Error"],
    "pharia_skill.bindings.imports.streaming_output": ["MessageItem"],
}
_PHARIAS_CLASSES = (*PHARIAS, "pharia_skill.csi.inference", "pharia_skill.message_stream")


def surface():
    """Each name as `(place, name, whether it is promised though the manual may not show it)`."""
    return [*_python(), *_commands(), *_routes(), *_settings()]


def _python():
    for module in EXPORTING:
        for name in import_module(module).__all__:
            yield module, name, module.startswith("pharia_skill")
    for module, names in NAMED.items():
        yield from ((module, name, True) for name in names if hasattr(import_module(module), name))
    homes = {}
    for module in (*EXPORTING, *PHARIAS):
        values = vars(import_module(module))
        for name, value in values.items():
            if _ours(value) and (name in values.get("__all__", ()) or module in PHARIAS):
                is_own = value.__module__ == module and not name.startswith("_")
                yield module, name, is_own
                if module in EXPORTING or is_own:
                    homes.setdefault(value, f"{module}.{name}")
    for value, place in homes.items():
        yield from _parameters(place, value)
        if isinstance(value, type):
            yield from _members(place, value, homes)


def _ours(value):
    defined = isinstance(value, type) or inspect.isfunction(value)
    return defined and value.__module__.startswith("pharia_")


def _members(place, cls, exported):
    is_pharias = cls.__module__.startswith(_PHARIAS_CLASSES)
    names = {
        name
        for owner in filter(_ours, cls.__mro__)
        if owner is cls or owner not in exported
        for name in vars(owner)
        if not name.startswith(("_", "model_"))
    }
    if issubclass(cls, BaseModel):
        names |= cls.model_fields.keys()
    elif dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for name in names:
        member = getattr(cls, name, None)
        if isinstance(member, enum.Enum) and isinstance(member, cls):
            yield place, f"{name}={member.value}", True
        else:
            yield place, name, is_pharias
        if inspect.isroutine(member):
            yield from _parameters(f"{place}.{name}", member)
    # As one name, since a further method that a subclass must define breaks all subclasses.
    if is_pharias and not dataclasses.is_dataclass(cls) and hasattr(cls, "__abstractmethods__"):
        yield place, f"abstract({','.join(sorted(cls.__abstractmethods__))})", True


def _parameters(place, value):
    """Those that the manual writes as `name=`. A dataclass's are among its members."""
    function = value.__init__ if isinstance(value, type) else value
    if not dataclasses.is_dataclass(value) and _ours(getattr(function, "__func__", function)):
        yield from ((f"{place}()", f"{n}=", False) for n in inspect.signature(function).parameters)


def _commands():
    for entry in distribution("pharia-local").entry_points:
        yield f"entry point {entry.group}", entry.name, True
        if entry.group == "console_scripts":
            yield from _command(f"$ {entry.name}", entry.load())
    parser = Mock()
    testing.pytest_addoption(parser)
    yield from (("$ pytest", c.args[0], False) for c in parser.getgroup().addoption.mock_calls)


def _command(place, command):
    is_pharias = place in ("$ pharia-skill build", "$ pharia-skill publish")
    for option in command.params:
        if isinstance(option, click.Option):
            yield from ((place, flag, is_pharias) for flag in option.opts + option.secondary_opts)
            choices = getattr(option.type, "choices", ())
            yield from ((f"{place} {option.opts[-1]}", choice, is_pharias) for choice in choices)
    for name, below in getattr(command, "commands", {}).items():
        yield place, name, False
        yield from _command(f"{place} {name}", below)


def _routes():
    for route in iter_route_contexts(create_app(Settings()).routes):
        yield from ((re.sub(r"{[^}]*}", "{}", route.path), verb, True) for verb in route.methods)


def _settings():
    yield from (("config.toml", key, True) for key in PHARIA_ENGINE_KEYS)
    for file, model in (("config.toml", Settings), ("namespace.toml", NamespaceFile)):
        yield from _keys(file, SchemaPlace.of(model.model_json_schema()))


def _keys(place, schema):
    for part in schema.parts:
        yield from ((f"{place} =", choice, False) for choice in part.get("enum", ()))
    for key in schema.names:
        yield place, key, False
        yield from _keys(f"{place} {key}", schema.member(key))
    for entries in (schema.member(None), schema.item(0)):
        if entries.parts:
            yield from _keys(f"{place} *", entries)


def _promised():
    manual = "\n".join(page.read_text() for page in [Path("README.md"), *Path("docs").glob("*.md")])
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    places = defaultdict(set)
    for place, name, anyway in surface():
        end = "" if name.endswith("=") else r"(?![\w-])"
        shown = place not in PHARIAS and re.search(rf"(?<![\w-]){re.escape(name)}{end}", code)
        if anyway or shown:
            places[place].add(name)
    return places


if __name__ == "__main__":
    for place, names in sorted(_promised().items()):
        print(f"{place}:", *sorted(names))
