"""Tables that are the same in SQLite and in PostgreSQL, with the version of their format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..config.settings import Settings
from ..errors import Conflict, Unavailable
from . import Database, Transaction, first
from .sqlite import SqliteFile

# The database's own clock in seconds since 1970, since those of replicas may differ.
SQLITE_NOW = "((julianday('now') - 2440587.5) * 86400)"
POSTGRES_NOW = "extract(epoch FROM clock_timestamp())::float8"


@dataclass(frozen=True)
class Schema:
    """They are kept in the PostgreSQL of `store-url`, or else in `NAME.sqlite`."""

    name: str
    subject: str
    format: int
    statements: str

    @property
    def format_table(self) -> str:
        return f"pharia_{self.name}_format"

    def file(self, settings: Settings) -> Path | None:
        shared = settings.store_url or settings.index_url
        return None if shared else settings.data_dir / f"{self.name}.sqlite"

    def open(
        self,
        settings: Settings,
        file: Path | None,
        on_postgres: Callable[[Transaction], None] = lambda db: None,
    ) -> Database:
        """Nothing is created before the first transaction.

        `file` is that of SQLite, and `on_postgres` runs on each first contact with PostgreSQL.
        """
        if file:
            readable = partial(self.require_format, where=str(file))
            return SqliteFile(file, self.subject, self.format_table, self.create, readable)
        url = str(settings.store_url or settings.index_url)
        setting = "store-url" if settings.store_url else "index-url"
        try:
            from .postgres import PostgresDatabase
        except ImportError as error:
            raise Unavailable(
                f"{setting} needs the package {error.name}. "
                "Install pharia-local with its `cluster` extra."
            ) from None

        def check(db: Transaction) -> None:
            self.require_format(db, f"PostgreSQL ({setting})")
            on_postgres(db)

        return PostgresDatabase(url, setting, self.subject, self.format_table, self.create, check)

    def create(self, db: Transaction) -> None:
        db.execute(f"CREATE TABLE {self.format_table} (version INTEGER NOT NULL)")
        db.execute(f"INSERT INTO {self.format_table} VALUES (?)", (self.format,))
        for statement in self.statements.split(";"):
            db.execute(statement)

    def require_format(self, db: Transaction, where: str) -> None:
        (version,) = first(db.execute(f"SELECT max(version) FROM {self.format_table}"))
        if version != self.format:
            raise Conflict(
                f"{self.subject} in {where} has format {version}, and this release reads only "
                f"format {self.format}. Use the release that wrote it."
            )
