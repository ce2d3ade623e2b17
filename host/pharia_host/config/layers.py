"""Settings from `config.toml`, then `.env`, then the environment, then flags. The later wins.

PhariaEngine's variables have no prefix, and neither has a key inside a table (`LIMITS__TIMEOUT`).
Our other top-level keys need `PHARIA_`, since `PORT` or `INDEX_URL` is as likely someone else's.
"""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from pharia_skill.csi import CsiError
from pharia_skill.environment import read_dotenv

from ..errors import HostError
from .section import split_address
from .settings import Settings
from .tables import Location, Table, closest, conform, kebab, merge, parse_toml, problems, respell

log = logging.getLogger(__name__)
# The keys of PhariaEngine's configuration that are not settings here.
_HOSTED = {
    "authorization-url": "Instead, give your callers tokens under [access.tokens.NAME].",
    "inference-url": (
        "Run models here with `--model ALIAS=ID`, or give an OpenAI-compatible server's `url` "
        "under [openai-inference]."
    ),
    "document-index-url": (
        "The index is built in: fill it with `pharia-host index add`, "
        "and set `index-url` to share it through PostgreSQL."
    ),
}
_WITHOUT_EFFECT = {
    "pharia-ai-feature-set": "every feature is on",
    "use-pooling-allocator": "instances are allocated on demand",
}
# Of each pair, the first that is set counts.
_MEMORY = ("memory-request", "memory-limit")
_DISK = ("wasmtime-cache-size-request", "wasmtime-cache-size-limit")
PHARIA_ENGINE_KEYS = frozenset(
    {*_HOSTED, *_WITHOUT_EFFECT, *_MEMORY, *_DISK, "kernel-address", "wasmtime-cache-dir"}
)
_PREFIX = "pharia_"
_UNPREFIXED = PHARIA_ENGINE_KEYS | {
    "log-level",
    "metrics-address",
    "namespace-update-interval",
    "otel-endpoint",
    "otel-gen-ai-content-capture",
    "otel-sampling-ratio",
}


class ConfigError(HostError):
    """The host cannot start with these settings."""


@dataclass(frozen=True)
class _SettingsLayer:
    origin: str
    table: Table

    def depth(self, location: Location) -> int:
        """How many steps of `location` this layer has."""
        value: Any = self.table
        for steps, key in enumerate(location):
            if not isinstance(value, dict) or key not in value:
                return steps
            value = value[key]
        return len(location)


def load_settings(file: Path | None = None, overrides: dict[str, Any] | None = None) -> Settings:
    """Without `file`, `./config.toml` is read if it exists. `overrides` is nested like the file.

    A relative path counts from the file that it is written in, else from the working directory.
    """
    here = Path.cwd()
    layers = []
    if file is None and Path("config.toml").exists():
        file = Path("config.toml")
    if file is not None:
        layers.append(_layer(str(file), _read(file), here / file.parent))
    try:
        variables = list(_variables(Path(".env")))
    except CsiError as error:
        raise ConfigError(str(error)) from None
    for origin, key, value in variables:
        try:
            table = _variable_table(key, value, _merged(layers))
        except ValueError as error:
            raise ConfigError(f"In {origin}: {error}") from None
        layers.append(_layer(origin, table, here))
    flags = _layer("the flags", overrides or {}, here)
    for alias, model in _entries(flags.table, "models").items():
        # Another model: the old one's `url`, `format` and `revision` do not carry over.
        for layer in layers if "source" in model else ():
            if alias in _entries(layer.table, "models"):
                del layer.table["models"][alias]
    layers.append(flags)

    try:
        settings = Settings.model_validate(_merged(layers))
    except ValidationError as error:
        lines = [
            f"In {_origin(location, layers)}: {problem}" if location else problem
            for location, problem in problems(error, Settings)
        ]
        # Not chained: pydantic's own message quotes the values.
        raise ConfigError("\n".join(lines)) from None
    settings._file = file and here / file
    return settings


def _read(file: Path) -> Table:
    try:
        return parse_toml(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"Cannot read {file}: {error}.") from None


def _layer(origin: str, given: Table, base: Path) -> _SettingsLayer:
    try:
        table = _from_pharia_engine(conform(given, Settings, base), origin, base)
    except (ValueError, RuntimeError) as error:  # `expanduser` raises the latter.
        raise ConfigError(f"In {origin}: {error}") from None
    if isinstance(models := table.get("models"), dict):
        # Spelled out, so that a variable can add a key to `ALIAS = "ID"`.
        models |= {alias: {"source": id} for alias, id in models.items() if isinstance(id, str)}
    _anchor_texts(table, base)
    return _SettingsLayer(origin, table)


def _anchor_texts(table: Table, base: Path) -> None:
    """Anchor the kinds of text that are only sometimes a path."""
    for model in _entries(table, "models").values():
        key = "tokenizer" if "url" in model else "source"
        if isinstance(text := model.get(key), str) and text:
            folder = base / (Path.home() / text[2:] if text.startswith("~/") else text)
            if text.startswith(("./", "../", "~/")) or folder.is_dir():
                model[key] = str(folder)
    for namespace in _entries(table, "namespaces").values():
        url = namespace.get("config-url")
        if isinstance(url, str) and url.startswith("file://") and not url.startswith("file:///"):
            namespace["config-url"] = (base / url.removeprefix("file://")).as_uri()
        if isinstance(keys := namespace.get("trusted-keys"), list):
            namespace["trusted-keys"] = [
                key if "-----" in str(key) else str(base / Path(str(key)).expanduser())
                for key in keys
            ]


def _entries(table: Table, key: str) -> dict[str, Table]:
    named = table.get(key)
    entries = named.items() if isinstance(named, dict) else ()
    return {name: entry for name, entry in entries if isinstance(entry, dict)}


def _merged(layers: list[_SettingsLayer]) -> Table:
    return reduce(merge, (layer.table for layer in layers), {})


def _origin(location: Location, layers: list[_SettingsLayer]) -> str:
    """The layers that say most about `location`: one for a value, maybe several for a table."""
    deepest = max(layer.depth(location) for layer in layers)
    origins = [layer.origin for layer in layers if layer.depth(location) == deepest]
    if deepest == 0:
        return "the defaults"
    value: Any = _merged(layers)
    for key in location[:deepest]:
        value = value[key]
    return " and ".join(origins) if isinstance(value, dict) else origins[-1]


def _from_pharia_engine(given: Table, origin: str, base: Path) -> Table:
    """`given` in our own keys. Raises `ValueError` for a key that we cannot honour."""
    theirs = {
        key: value
        for key, value in given.items()
        if key in PHARIA_ENGINE_KEYS and value not in ("", {})
    }
    for key in sorted(theirs.keys() & _HOSTED.keys()):
        raise ValueError(f"`{key}` names a service that this host does not use. {_HOSTED[key]}")
    for key in given.keys() - PHARIA_ENGINE_KEYS:
        if meant := closest(key, PHARIA_ENGINE_KEYS, cutoff=0.85):
            raise ValueError(f"`{key}` is not a setting. Did you mean `{meant}`?")
    for key in sorted(theirs.keys() & _WITHOUT_EFFECT.keys()):
        log.warning("`%s` in %s has no effect here: %s.", key, origin, _WITHOUT_EFFECT[key])
    ours: Table = {}
    if "kernel-address" in theirs:
        try:
            ours["bind"], ours["port"] = split_address(str(theirs["kernel-address"]))
        except ValueError:
            raise ValueError(
                '`kernel-address`: write a host and a port, such as "127.0.0.1:8081".'
            ) from None
    if key := next((key for key in _MEMORY if key in theirs), ""):
        ours["skill-cache"] = {"memory": _quantity(key, str(theirs[key])) // 4}
    if key := next((key for key in _DISK if key in theirs), ""):
        ours["limits"] = {"compile-cache": _quantity(key, str(theirs[key]))}
    if "wasmtime-cache-dir" in theirs:
        ours["cache-dir"] = base / str(theirs["wasmtime-cache-dir"])
    merged: Table = merge(
        ours, {key: value for key, value in given.items() if key not in PHARIA_ENGINE_KEYS}
    )
    return merged


def _quantity(key: str, text: str) -> int:
    """The bytes in a Kubernetes quantity such as `512Mi`."""
    try:
        return TypeAdapter(ByteSize).validate_python(re.sub("i$", "iB", text))
    except ValueError:
        raise ValueError(f'`{key}`: write a size such as "4Gi".') from None


class _Shape(Settings, BaseSettings):
    model_config = SettingsConfigDict(env_nested_delimiter="__")


def _variables(dotenv: Path) -> Iterator[tuple[str, str, str]]:
    """The origin, key and value of each variable that is meant for us, the weakest first."""
    for place, given in ((f" in {dotenv}", read_dotenv(dotenv)), ("", os.environ)):
        # In this order `memory-request` wins over `memory-limit`, and ours over `kernel-address`.
        for name, value in sorted({name.lower(): given[name] for name in given}.items()):
            if key := _variable_key(name, value):
                yield f"the variable {name.upper()}{place}", key, value


def _variable_table(key: str, value: str, below: Table) -> Table:
    """One variable as a table. `below` has the names that it may refer to."""
    path = key.split("__")
    if path[0] in Settings.model_fields:
        source = EnvSettingsSource(_Shape)
        source.env_vars = {key: value}
        try:
            nested = {kebab(head): rest for head, rest in source().items()}
        except SettingsError:
            raise ValueError('a list or a table is written as JSON, such as ["a", "b"].') from None
    else:
        nested = {path[0]: value}
    named: Table = respell(nested, Settings, below) if len(path) > 1 else nested
    return named


def _variable_key(name: str, value: str) -> str | None:
    key = name.removeprefix(_PREFIX)
    head, nested, _ = key.partition("__")
    if key == name:
        if not (kebab(head) in _UNPREFIXED or (nested and head in Settings.model_fields)):
            return None
    elif head not in Settings.model_fields:
        # The prefix is shared with clients: PHARIA_KERNEL_ADDRESS, PHARIA_AI_TOKEN.
        if meant := closest(head, Settings.model_fields, cutoff=0.85):
            log.warning("%s is not a setting. Did you mean PHARIA_%s?", name.upper(), meant.upper())
        return None
    # Kubernetes sets PHARIA_PORT=tcp://... for a service called `pharia`.
    if key == "port" and value.startswith("tcp://"):
        return None
    # Deployment templates leave unused variables empty. An empty address turns metrics off.
    return key if value or key == "metrics_address" else None
