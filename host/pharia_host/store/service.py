"""The key-value store as the CSI uses it."""

import asyncio
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from pharia_skill.csi.numerals import loads
from pharia_skill.csi.store import PAGE, RESERVED, StoreRequest, StoreResult, version_of
from pharia_skill.csi.wire import dumps

from ..calls.audit import AuditLog
from ..calls.call import Call
from ..calls.operation import HostOperation, needs_no_grant
from ..config.settings import Settings
from ..errors import InvalidRequest, TooLarge
from . import approvals
from .tables import StoreTables

_LONGEST_KEY = 1024
_THREADS = 4
# How long an update holds up the next of its key. Its skill may be slow, or may have ended.
LEASE_SECONDS = 1.0


class KeyValueStore:
    def __init__(self, settings: Settings) -> None:
        self._limits = settings.limits
        self.audit = AuditLog(settings.audit_log)
        self._tables = StoreTables(settings)
        self._leases = _Leases()
        # Apart, so that a read never queues behind writes that wait for the disk.
        self._readers = ThreadPoolExecutor(_THREADS, "store-read")
        self._writers = ThreadPoolExecutor(_THREADS, "store-write")

    async def close(self) -> None:
        for threads in (self._readers, self._writers):
            await asyncio.to_thread(threads.shutdown, cancel_futures=True)
        self._tables.close()

    async def answer(self, namespace: str, request: StoreRequest) -> StoreResult:
        check_name(namespace, "namespace")
        if request.action == "list":
            return await self._list(namespace, request)
        check_name(request.key, "key")
        if request.action == "get":
            return await self._read(namespace, request.key)
        if request.action == "set":
            return await self._write(namespace, request, None)
        if request.action == "begin":
            return await self._begin(namespace, request.key)
        try:
            if request.action == "abort":
                return StoreResult()
            return await self._write(namespace, request, request.version)
        finally:
            self._leases.finish((namespace, request.key), request.version)

    async def _list(self, namespace: str, request: StoreRequest) -> StoreResult:
        for key in filter(None, (request.key, request.after)):
            check_name(key, "key")
        if not 0 < request.limit <= PAGE:
            raise InvalidRequest(f"A page holds 1 to {PAGE:,} keys, not {request.limit}.")
        page = (namespace, request.key, request.after, request.limit, RESERVED)
        loop = asyncio.get_running_loop()
        return StoreResult(await loop.run_in_executor(self._readers, self._tables.keys, *page))

    async def _begin(self, namespace: str, key: str) -> StoreResult:
        await self._leases.acquire((namespace, key))
        try:
            read = await self._read(namespace, key)
        except BaseException:
            self._leases.release((namespace, key))
            raise
        self._leases.hold((namespace, key), read.version)
        return read

    async def _read(self, namespace: str, key: str) -> StoreResult:
        loop = asyncio.get_running_loop()
        text = await loop.run_in_executor(self._readers, self._tables.read, namespace, key)
        return StoreResult(None if text is None else loads(text), version_of(text))

    async def _write(
        self, namespace: str, request: StoreRequest, version: str | None
    ) -> StoreResult:
        if request.ttl is not None and not request.ttl > 0:
            raise InvalidRequest(f"ttl must be above 0 seconds, not {request.ttl}.")
        text = None if request.value is None else dumps(request.value)
        if text and len(text.encode()) > self._limits.store_value:
            raise TooLarge(f"The value is over {self._limits.describe('store_value')}.")
        arguments = (namespace, request.key, text, request.ttl, version)
        loop = asyncio.get_running_loop()
        written = await loop.run_in_executor(self._writers, self._tables.write, *arguments)
        return StoreResult(written=written)


def check_name(name: str, what: str) -> None:
    try:
        # PostgreSQL's text cannot hold NUL.
        valid = 0 < len(name.encode()) <= _LONGEST_KEY and "\0" not in name
    except UnicodeError:
        valid = False
    if not valid:
        raise InvalidRequest(
            f"A {what} in the store is 1 to {_LONGEST_KEY:,} bytes of UTF-8 text, without NUL."
        )


@dataclass
class _Queue:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    length: int = 0
    version: str | None = None
    """What the update at its head has read."""
    timer: asyncio.TimerHandle | None = None


class _Leases:
    """Lines up this process's updates of one key.

    Only the database's check of the version makes an update atomic. But of N updates that read at
    once, all but one would fail that check and start again, which is N² work in all.
    """

    def __init__(self) -> None:
        self._queues: dict[Hashable, _Queue] = {}

    async def acquire(self, key: Hashable) -> None:
        """Follow it with `hold` or `release`."""
        queue = self._queues.setdefault(key, _Queue())
        queue.length += 1
        try:
            await queue.lock.acquire()
        except asyncio.CancelledError:
            self._leave(key)
            raise

    def hold(self, key: Hashable, version: str) -> None:
        queue = self._queues[key]
        queue.version = version
        queue.timer = asyncio.get_running_loop().call_later(LEASE_SECONDS, self.release, key)

    def finish(self, key: Hashable, version: str) -> None:
        """An update that outlasted its lease must not end that of a later one."""
        if key in self._queues and self._queues[key].version == version:
            self.release(key)

    def release(self, key: Hashable) -> None:
        queue = self._queues[key]
        if queue.timer:
            queue.timer.cancel()
        queue.version = queue.timer = None
        queue.lock.release()
        self._leave(key)

    def _leave(self, key: Hashable) -> None:
        self._queues[key].length -= 1
        if not self._queues[key].length:
            del self._queues[key]


async def _answer(store: KeyValueStore, call: Call, request: StoreRequest) -> StoreResult:
    ask = partial(store.answer, call.namespace)
    if request.key.startswith(approvals.PREFIX) and request.action != "list":
        return await approvals.answer(ask, store.audit, call, request)
    return await ask(request)


OPERATIONS: list[HostOperation[KeyValueStore]] = [
    HostOperation(
        "store",
        _answer,
        "tools",
        needs_no_grant,
        in_turn=True,
        result_size=lambda result: len(dumps(result.value)),
        acts=lambda request: request.action in ("set", "commit"),
        audited=lambda request: {"action": "delete" if request.value is None else "write"},
        admin_only=True,
    )
]
