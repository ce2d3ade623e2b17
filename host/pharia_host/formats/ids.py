"""Ids for tool calls, in the shape that a family's template demands."""

import hashlib
from collections.abc import Iterable

from .format import Format


class CallIds:
    """Keeps an id that is well-formed and new, and derives any other from `salt`."""

    def __init__(self, format: Format, salt: str = "", taken: Iterable[str] = ()) -> None:
        self._format = format
        self._salt = salt
        self._taken = set(taken)
        self._count = 0

    def __call__(self, id: str | None) -> str:
        while not id or id in self._taken or not self._format.id_pattern.fullmatch(id):
            self._count += 1
            digest = hashlib.sha256(f"{self._salt}{self._count}".encode()).hexdigest()
            id = self._format.id_prefix + digest[: self._format.id_length]
        self._taken.add(id)
        return id
