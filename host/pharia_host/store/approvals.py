"""The host's half of an approval: whose it is, who may decide it, and an id that nobody can guess.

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

from pharia_skill.csi.approval import DECLINED, Approver
from pharia_skill.csi.store import StoreRequest, StoreResult

from ..calls.audit import AuditLog, NotAudited
from ..calls.call import Call
from ..errors import Forbidden

PREFIX = "pharia/approval-"
# The keys that the ledger asks for, and those under which the host keeps its entries.
_LEDGER, _NEXT_ID = f"{PREFIX}1/", f"{PREFIX}1.ids"
_OWNED = f"{PREFIX}2/"
# By id, who has asked for an approval that someone else may give.
_ASKERS = f"{PREFIX}2.askers/"
# An id of the host's, or one in Mistral's shape: its servers draw those, and accept no other.
_RANDOM_ID = re.compile(r"c[0-9]{30}|[A-Za-z0-9]{9}")
# The version of an answer that is not from the store, so that committing it writes nothing.
_SYNTHETIC = "synthetic"
# In seconds. A call that has no result by then has most likely died with its host.
_WAIT, _POLL = 60, 0.1

Ask = Callable[[StoreRequest], Awaitable[StoreResult]]
"""Reaches the store of the call's namespace."""
Entry = dict[str, Any]


def owned_by(caller: str | None) -> str:
    """The prefix of the approvals that a caller has asked for."""
    return f"{_OWNED}{quote(caller or '', safe='')}/"


async def answer(ask: Ask, audit: AuditLog, call: Call, request: StoreRequest) -> StoreResult:
    """Answer a request for a key that begins with `PREFIX`."""
    if not (request.key.startswith(_LEDGER) or request.key == _NEXT_ID):
        raise Forbidden(f"The store's keys that begin with {PREFIX} are the host's own.")
    if request.version == _SYNTHETIC:
        return StoreResult(written=request.action == "commit")
    if request.key == _NEXT_ID:
        # The ledger adds one to this, and names the call after it.
        return StoreResult(10**29 + secrets.randbelow(8 * 10**29), _SYNTHETIC)
    id = request.key.removeprefix(_LEDGER)
    key, stored = await _find(ask, call, id)
    if request.action == "begin" and key != request.key and not _RANDOM_ID.fullmatch(id):
        # The ledger takes the id for that of another call, and asks for a new one.
        return StoreResult({"call": None}, _SYNTHETIC)
    askers = _askers(stored)
    if call.token not in askers and _refusal(stored, call):
        return StoreResult({"call": None, **_demands(stored)}, _SYNTHETIC)
    call.acts.askers += [name for name in askers if name not in (call.token, *call.acts.askers)]
    request = replace(request, key=key)
    if request.action in ("set", "commit"):
        return await _write(ask, audit, call, request, id, stored)
    result = await ask(request)
    # Whoever repeats a decision while its call runs, on any replica, waits for the result.
    while request.action == "begin" and time.time() - _entry(result).get("started", 0) < _WAIT:
        await ask(StoreRequest("abort", request.key, version=result.version))
        await asyncio.sleep(_POLL)
        result = await ask(request)
    if call.token in askers and (entry := _entry(result)):
        # A ledger knows of one asker only.
        return replace(result, value=entry | {"asked_by": call.token})
    return result


async def _find(ask: Ask, call: Call, id: str) -> tuple[str, Entry]:
    """The key of the approval, and what it holds. A new one is the caller's own."""
    own = owned_by(call.token) + id
    # Version 1 did not record an owner. Its entries are used where they are until they expire.
    for key in (_LEDGER + id, own):
        if entry := _entry(await ask(StoreRequest("get", key))):
            return key, entry
    if asker := _entry(await ask(StoreRequest("get", _ASKERS + id))):
        key = owned_by(asker["asked_by"]) + id
        if "approver" in (entry := _entry(await ask(StoreRequest("get", key)))):
            return key, entry
    return own, {}


async def _write(
    ask: Ask, audit: AuditLog, call: Call, request: StoreRequest, id: str, stored: Entry
) -> StoreResult:
    if not (entry := _entry(request)):
        return await ask(request)
    approves = entry.get("answer", DECLINED) != DECLINED
    decides = "answer" in entry and "answer" not in stored
    # What was demanded when the call was shown stands, whatever a ledger writes later.
    entry = entry | _demands(stored)
    if approves and decides:
        if refusal := _refusal(stored, call):
            raise Forbidden(refusal)
        # The ledger overwrites this when it has the call's result.
        entry |= {"started": time.time()}
    if "approver" in entry and not stored:
        asker = {"asked_by": call.token}
        # A model that is told no may try again in the approver's call, for whoever asked first.
        entry |= asker | {"also_asked_by": [*call.acts.askers]}
        await ask(StoreRequest("set", _ASKERS + id, asker, request.ttl))
    call.acts.approved |= approves
    if approves and decides and call.job:
        # Its queue must refuse a cancel from now on, or that would waste the approval.
        await call.announce("store", request)
    result = await ask(replace(request, value=entry))
    if result.written and (decides or not stored):
        outcome = "approved" if approves else "declined" if decides else "asked"
        about = {"approval": id, "asked_by": entry.get("asked_by", call.token)}
        try:
            await audit.require("approval", outcome, call, tool=_tool(entry), **about)
        except NotAudited:
            # The tool has not run, so the decision can be made again.
            await ask(StoreRequest("set", request.key, stored or None, request.ttl))
            raise
    return result


def _refusal(entry: Entry, call: Call) -> str | None:
    demands = entry.get("approver", {})
    approver = Approver(demands.get("group"), demands.get("second_person", False))
    refusals = (approver.refusal(name, call.token, call.user) for name in _askers(entry) or [None])
    return next(filter(None, refusals), None)


def _askers(entry: Entry) -> list[str | None]:
    """They are recorded only where the approval demands someone."""
    return [entry["asked_by"], *entry.get("also_asked_by", ())] if "asked_by" in entry else []


def _demands(entry: Entry) -> Entry:
    return {key: entry[key] for key in ("approver", "asked_by", "also_asked_by") if key in entry}


def _tool(entry: Entry) -> str | None:
    match entry.get("call"):
        case [str(name), _]:
            return name
    return None


def _entry(holder: StoreRequest | StoreResult) -> Entry:
    return holder.value if isinstance(holder.value, dict) else {}
