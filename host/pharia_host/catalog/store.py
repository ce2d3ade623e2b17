"""What was pulled, kept in the data folder so that a restart needs no registry."""

import hashlib
import json
import logging
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .complaint import Complaint

log = logging.getLogger(__name__)

_FORMAT = 1
_ABANDONED_SECONDS = 3600

Record = dict[str, str]


class Store:
    """Components by digest, and small records that say which were good.

    Several hosts may share it, so a file only ever appears whole, by a rename.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self._components = folder / "components"
        self._records = folder / "records"
        self._budget = budget
        self._overfull = Complaint()

    def component(self, digest: str) -> Path:
        return self._components / f"{digest.removeprefix('sha256:')}.wasm"

    def holds(self, digest: str) -> bool:
        """Whether the component is there and intact. If not, its folder is. This blocks."""
        self._components.mkdir(parents=True, exist_ok=True)
        path = self.component(digest)
        try:
            with path.open("rb") as file:
                intact = hashlib.file_digest(file, "sha256").hexdigest() == path.stem
        except FileNotFoundError:
            return False
        with suppress(OSError):
            path.touch()
        return intact

    def read(self, key: str) -> Record | None:
        path = self._record(key)
        try:
            return _parse(path)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            log.warning("Ignoring %s: %s.", path, getattr(error, "strerror", error))
            return None

    def write(self, key: str, record: Record) -> None:
        """A failure is logged and no more: what is loaded can still be served."""
        staged = self._records / f".{uuid.uuid4().hex}.partial"
        try:
            self._records.mkdir(parents=True, exist_ok=True)
            staged.touch(0o600)
            staged.write_text(json.dumps({"format": _FORMAT, "record": record}))
            staged.replace(self._record(key))
        except OSError as error:
            log.error(
                "Cannot write in %s (%s), so a restart will need the network.",
                self._records,
                error.strerror,
            )

    def forget(self, key: str) -> None:
        with suppress(OSError):
            self._record(key).unlink()

    def prune(self, in_use: Collection[str]) -> None:
        """Keep to the budget. Replaced versions go first, the oldest of them before the others."""
        found = {}
        for path in [*self._components.glob("*"), *self._records.glob(".*")]:
            with suppress(OSError):
                status = path.stat()
                if path.suffix == ".wasm":
                    found[path] = status
                elif (
                    path.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_SECONDS
                ):
                    path.unlink()
        excess = sum(status.st_size for status in found.values()) - self._budget
        if excess > 0:
            recorded = self._recorded()
            spare = found.keys() - {self.component(digest) for digest in in_use}
            for path in sorted(spare, key=lambda path: (path in recorded, found[path].st_mtime)):
                if excess > 0:
                    with suppress(OSError):
                        path.unlink(missing_ok=True)
                        excess -= found[path].st_size
        if excess > 0:
            self._overfull.make("The skills in use take more disk than `skill-cache.disk` allows.")
        else:
            self._overfull.withdraw()

    def _recorded(self) -> set[Path]:
        """The components that some host, maybe another, would fall back on."""
        paths = set()
        for path in self._records.glob("*.json"):
            with suppress(OSError, ValueError, KeyError):
                paths.add(self.component(_parse(path)["component"]))
        return paths

    def _record(self, key: str) -> Path:
        return self._records / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def _parse(path: Path) -> Record:
    match json.loads(path.read_bytes()):
        case {"format": found} if found != _FORMAT:
            raise ValueError(f"it has format {found}, and this version reads format {_FORMAT}")
        case {"record": dict(record)} if all(isinstance(value, str) for value in record.values()):
            return record
    raise ValueError("it is damaged")
