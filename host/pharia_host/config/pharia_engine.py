"""The keys of PhariaEngine's configuration that are not settings here."""

import logging
import re
from pathlib import Path

from pydantic import ByteSize, TypeAdapter

from .tables import Table, closest, merge
from .values import split_address

log = logging.getLogger(__name__)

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

KEYS = frozenset(
    {*_HOSTED, *_WITHOUT_EFFECT, *_MEMORY, *_DISK, "kernel-address", "wasmtime-cache-dir"}
)


def translate(given: Table, origin: str, base: Path) -> Table:
    """`given` in our own keys. Raises `ValueError` for a key that we cannot honour."""
    theirs = {key: value for key, value in given.items() if key in KEYS and value not in ("", {})}
    for key in sorted(theirs.keys() & _HOSTED.keys()):
        raise ValueError(f"`{key}` names a service that this host does not use. {_HOSTED[key]}")
    for key in given.keys() - KEYS:
        if meant := closest(key, KEYS, cutoff=0.85):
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
    merged: Table = merge(ours, {key: value for key, value in given.items() if key not in KEYS})
    return merged


def _quantity(key: str, text: str) -> int:
    """The bytes in a Kubernetes quantity such as `512Mi`."""
    try:
        return TypeAdapter(ByteSize).validate_python(re.sub("i$", "iB", text))
    except ValueError:
        raise ValueError(f'`{key}`: write a size such as "4Gi".') from None
