"""The host's half of an approval: it belongs to its caller, and has an id that nobody can guess.

The SDK's `Ledger` keeps approvals in the store, and every built component has its own copy of
it. So the host keeps these rules in its answers to that ledger's keys, where they hold for all.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from pharia_skill.csi.approval import DECLINED
from pharia_skill.csi.store import StoreRequest, StoreResult

from ..calls.call import Call

PREFIX = "pharia/approval-"
# The keys that the ledger asks for, and those under which the host keeps its entries.
_LEDGER, _NEXT_ID = f"{PREFIX}1/", f"{PREFIX}1.ids"
_OWNED = f"{PREFIX}2/"
# An id of the host's, or one in Mistral's shape: its servers draw those, and accept no other.
_RANDOM_ID = re.compile(r"c[0-9]{30}|[A-Za-z0-9]{9}")
# The version of an answer that is not from the store, so that committing it writes nothing.
_SYNTHETIC = "synthetic"
# In seconds. A call that has no result by then has most likely died with its host.
_WAIT, _POLL = 60, 0.1


def is_ledger_key(key: str) -> bool:
    return key.startswith(_LEDGER) or key == _NEXT_ID


async def answer(
    ask: Callable[[StoreRequest], Awaitable[StoreResult]], call: Call, request: StoreRequest
) -> StoreResult:
    """Answer a request of the ledger. `ask` reaches the store of the call's namespace."""
    if request.version == _SYNTHETIC:
        return StoreResult(written=request.action == "commit")
    if request.key == _NEXT_ID:
        # The ledger adds one to this, and names the call after it.
        return StoreResult(10**29 + secrets.randbelow(8 * 10**29), _SYNTHETIC)
    approves = request.action == "commit" and _entry(request).get("answer", DECLINED) != DECLINED
    call.acts.approved |= approves
    # Version 1 did not record an owner. Its entries are used where they are until they expire.
    if (await ask(StoreRequest("get", request.key))).value is None:
        id = request.key.removeprefix(_LEDGER)
        if request.action == "begin" and not _RANDOM_ID.fullmatch(id):
            # The ledger takes the id for that of another call, and asks for a new one.
            return StoreResult({"call": None}, _SYNTHETIC)
        request = replace(request, key=f"{_OWNED}{quote(call.token or '', safe='')}/{id}")
    if approves and "answer" not in _entry(await ask(StoreRequest("get", request.key))):
        # The ledger overwrites this when it has the call's result.
        request = replace(request, value={**request.value, "started": time.time()})
    result = await ask(request)
    # Whoever repeats a decision while its call runs, on any replica, waits for the result.
    while request.action == "begin" and time.time() - _entry(result).get("started", 0) < _WAIT:
        await ask(StoreRequest("abort", request.key, version=result.version))
        await asyncio.sleep(_POLL)
        result = await ask(request)
    return result


def _entry(holder: StoreRequest | StoreResult) -> dict[str, Any]:
    return holder.value if isinstance(holder.value, dict) else {}
