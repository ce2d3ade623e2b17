"""The audit log: one JSON line for each thing that happened, with names and never with content."""

import asyncio
import getpass
import json
import logging
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..config.layers import ConfigError
from ..errors import HostError
from ..telemetry import request_id
from .call import ActRefused, Call

log = logging.getLogger(__name__)

FORMAT = 1
# A name may be made up by a caller or a model.
_LONGEST_TEXT = 512


class NotAudited(ActRefused):
    public = True


@dataclass(frozen=True)
class AuditLog:
    """It opens the file for each line, and appends that in one write.

    So it has no state, any number of processes can share the file, and rotation needs no signal.
    """

    file: Path | None = None

    def check(self) -> None:
        try:
            self._append(b"", sync=False)
        except OSError as error:
            raise ConfigError(
                f"The `audit-log` {self.file} cannot be written: {error.strerror}. "
                "Make its folder, and let the host's account write there."
            ) from None

    def record(self, event: str, outcome: str, call: Call | None = None, **fields: Any) -> None:
        """For what has happened. If the line cannot be written, the ordinary log gets it."""
        with suppress(NotAudited):
            self._write(event, outcome, call, fields, sync=False)

    async def require(self, event: str, outcome: str, call: Call, **fields: Any) -> None:
        """For what is about to happen. Raises `NotAudited` unless the line is on the disk."""
        if self.file:
            await asyncio.to_thread(self._write, event, outcome, call, fields, sync=True)

    @contextmanager
    def outcome_of(self, event: str, call: Call | None, **fields: Any) -> Iterator[dict[str, Any]]:
        """Records how the block ends. It may add fields, and another `outcome`, to what it gets."""
        fields["outcome"] = "ok"
        try:
            yield fields
        except HostError as error:
            # Its message may quote an input.
            refused = isinstance(error, ActRefused) or error.status in (401, 403)
            fields |= {"outcome": "refused" if refused else "failed", "status": error.status}
            raise
        except BaseException as error:
            fields["outcome"] = "failed" if isinstance(error, Exception) else "cancelled"
            raise
        finally:
            self.record(event, call=call, **fields)

    @contextmanager
    def command(self, event: str, **fields: Any) -> Iterator[dict[str, Any]]:
        """For a write from the command line, whose caller is an account of the machine."""
        if self.file:
            fields |= {"act": new_act(), "account": _account()}
        self._write(event, "started", None, fields, sync=True)
        with self.outcome_of(event, None, **fields) as line:
            yield line

    def _write(
        self, event: str, outcome: str, call: Call | None, fields: dict[str, Any], *, sync: bool
    ) -> None:
        if self.file is None:
            return
        entry = {
            "version": FORMAT,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "event": event,
            "outcome": outcome,
            "request": request_id.get(),
        }
        if call:
            call.acts.audited = True
            entry |= {"caller": call.token, "address": call.address, "job": call.job}
            entry |= {"skill": call.skill, "digest": call.digest}
        line = json.dumps({k: _cut(v) for k, v in (entry | fields).items() if v is not None})
        try:
            self._append(f"{line}\n".encode(), sync=sync)
        except OSError as error:
            log.error("Cannot write to the audit log %s (%s): %s", self.file, error.strerror, line)
            raise NotAudited(
                "Nothing more was done, since the audit log cannot be written. "
                "The host's log has the cause."
            ) from None

    def _append(self, line: bytes, *, sync: bool) -> None:
        if self.file is None:
            return
        # A pipe that nobody reads must fail a write, and not hold up the event loop.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        with os.fdopen(os.open(self.file, flags, 0o640), "ab", buffering=0) as file:
            if (written := file.write(line) or 0) < len(line):
                # The part would spoil the next line.
                file.truncate(file.tell() - written)
                raise OSError(0, "there is no room for the line")
            if sync and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                os.fsync(file.fileno())


def new_act() -> str:
    """The id that an act's two lines share."""
    return uuid.uuid4().hex[:16]


def _cut(value: Any) -> Any:
    return value[:_LONGEST_TEXT] if isinstance(value, str) else value


def _account() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return str(os.getuid())
