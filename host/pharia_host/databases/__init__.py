"""Connections, transactions and backups on SQLite and PostgreSQL."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Transaction(Protocol):
    """What SQL for both databases may rely on. Parameters are written `?`."""

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Iterable[Any]: ...

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object: ...


class Database(Protocol):
    def transaction(self, *, write: bool = False) -> AbstractContextManager[Transaction]:
        """One that only reads sees a single state of the database from start to end."""

    def close(self) -> None: ...


def first(rows: Iterable[Any]) -> Any:
    found = list(rows)
    return found[0] if found else None
