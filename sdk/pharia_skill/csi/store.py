"""Values that outlast a call, by key. Each namespace has its own."""

import builtins
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar, Literal, TypeVar, overload

from .errors import CsiError
from .numerals import as_json, as_type

Value = TypeVar("Value")
Seconds = float | timedelta

RESERVED = "pharia/"
"""Keys that begin with this hold approvals. A skill's listing leaves them out."""
PAGE = 1000
"""The most keys that one request lists."""
_ATTEMPTS = 1000


@dataclass
class StoreRequest:
    """An update is a `begin`, which reads, and then a `commit` or an `abort` of that `version`.

    A `commit` writes only if the value is still the one that was read. To write `None` deletes.
    A `list` gives the first `limit` keys that begin with `key` and come `after` another.
    """

    action: Literal["get", "set", "begin", "commit", "abort", "list"]
    key: str
    value: Any = None
    ttl: float | None = None
    version: str = ""
    after: str = ""
    limit: int = PAGE

    namespaced: ClassVar[bool] = True


@dataclass
class StoreResult:
    value: Any = None
    version: str = ""
    written: bool = False


def version_of(text: str | None) -> str:
    """Equal values have one version, since an update depends on nothing but the value."""
    return "" if text is None else hashlib.sha256(text.encode()).hexdigest()[:32]


class Store:
    """`csi.store`. A value is anything that pydantic writes as JSON. A missing one is `None`."""

    def __init__(self, send: Callable[[Sequence[StoreRequest]], list[StoreResult]]) -> None:
        self._send = send

    @overload
    def get(self, key: str) -> Any: ...
    @overload
    def get(self, key: str, type: type[Value]) -> Value | None: ...
    def get(self, key: str, type: Any = None) -> Any:
        """The value as plain JSON, or as a `type` such as `Order` or `list[Message]`."""
        return _typed(self._ask(StoreRequest("get", key)).value, type)

    def set(self, key: str, value: object, ttl: Seconds | None = None) -> None:
        """Keep `value` for `ttl` seconds, or for ever."""
        self._ask(StoreRequest("set", key, as_json(value), _seconds(ttl)))

    def delete(self, key: str) -> None:
        self.set(key, None)

    def update(
        self,
        key: str,
        function: Callable[[Any], Value],
        type: Any = None,
        *,
        ttl: Seconds | None = None,
    ) -> Value:
        """Replace the value by `function(value)` in one atomic step, and return the new one.

        If another call changes the value meanwhile, `function` runs again, so it should do nothing
        but compute. Without `ttl`, the value keeps the expiry that it has.
        """
        seconds = _seconds(ttl)
        for _ in range(_ATTEMPTS):
            read = self._ask(StoreRequest("begin", key))
            try:
                value = function(_typed(read.value, type))
                commit = StoreRequest("commit", key, as_json(value), seconds, read.version)
            except Exception:
                with suppress(CsiError):
                    self._ask(StoreRequest("abort", key, version=read.version))
                raise
            if self._ask(commit).written:
                return value
        raise CsiError(
            f"The value changed under {_ATTEMPTS:,} attempts to update it. "
            "Keep the update's function short, and do not write to the same key in it."
        )

    def list(
        self, prefix: str = "", *, after: str = "", limit: int | None = None
    ) -> builtins.list[str]:
        """The keys that begin with `prefix`, in the order of `sorted`.

        For one page, give a `limit`, and as `after` the last key of the page before.
        """
        if limit is not None and limit < 1:
            raise ValueError(f"limit must be at least 1, or None for all keys, not {limit}.")
        keys: builtins.list[str] = []
        while size := PAGE if limit is None else min(PAGE, limit - len(keys)):
            page = self._ask(StoreRequest("list", prefix, after=after, limit=size)).value
            keys += page
            if len(page) < size:
                break
            after = page[-1]
        return keys

    def _ask(self, request: StoreRequest) -> StoreResult:
        if not isinstance(request.key, str):
            raise TypeError(f"A key is a str, not {type(request.key).__name__}.")
        return self._send([request])[0]


def _typed(value: Any, type: Any) -> Any:
    return value if value is None or type is None else as_type(value, type)


def _seconds(ttl: Seconds | None) -> float | None:
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if seconds is not None and not seconds > 0:
        raise ValueError(f"ttl must be above 0 seconds, or None for no expiry, not {seconds}.")
    return seconds
