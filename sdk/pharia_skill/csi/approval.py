"""Tool calls that wait for a yes, and the record that lets each run only once."""

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import Any, overload

from .errors import CsiError
from .inference.message import Message, Role, ToolCall
from .inference.tool import ToolError, ToolResult
from .skills import SkillError, User
from .store import Store

KEPT_DAYS = 30
DECLINED = "The user did not approve this call, so it was not run."

_PREFIX = "pharia/approval-1/"
_KEPT_SECONDS = KEPT_DAYS * 24 * 3600
_STARTED = ToolError(
    "Another request has already started this call, so it was not run again. "
    "Its outcome is not known here."
)


@dataclasses.dataclass(frozen=True)
class Approver:
    """Who may say yes. With no demand, that is the caller who asked, and nobody else."""

    group: str | None = None
    second_person: bool = False

    def refusal(self, asker: str | None, caller: str | None, user: User | None) -> str | None:
        if self.group is not None and not (user and self.group in user.groups):
            return f"Only a user in the group '{self.group}' may approve this call."
        # Whoever asked without a name could be anyone.
        if self.second_person and (asker == caller or None in (asker, caller)):
            return "This call needs a second person: one signed-in caller asks, another approves."
        return None


class NeedsApproval:
    """What `needs_approval` returns. Only a model's calls wait, and not those in your own code."""

    def __init__(self, tool: str | Callable[..., object], approver: Approver) -> None:
        if not isinstance(tool, str):
            functools.update_wrapper(self, tool, updated=())
        self.tool: str | Callable[..., object] = tool
        self.approver = approver

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if isinstance(self.tool, str):
            raise TypeError(f"Run the namespace's tool with csi.invoke_tool({self.tool!r}).")
        return self.tool(*arguments, **named)


@overload
def needs_approval(
    tool: str | Callable[..., object], *, group: str | None = None, second_person: bool = False
) -> NeedsApproval: ...
@overload
def needs_approval(
    *, group: str | None = None, second_person: bool = False
) -> Callable[[Callable[..., object]], NeedsApproval]: ...
def needs_approval(
    tool: Any = None, *, group: str | None = None, second_person: bool = False
) -> Any:
    """Mark a function, or the name of a namespace's tool, to run only once the caller agrees.

    With `group`, the yes must come from a user in that group. With `second_person`, it must come
    from someone other than who asked.
    """
    if group is not None and not (isinstance(group, str) and group):
        raise TypeError(f"group is the name of one group, not {group!r}.")
    if tool is None:
        return functools.partial(needs_approval, group=group, second_person=second_person)
    # To mark a tool again takes no demand away.
    tool, before = unmarked(tool)
    before = before or Approver()
    if group and before.group not in (None, group):
        raise ValueError(f"This tool already needs the approval of the group '{before.group}'.")
    approver = Approver(group or before.group, bool(second_person) or before.second_person)
    return NeedsApproval(tool, approver)


def unmarked(
    tool: str | Callable[..., object],
) -> tuple[str | Callable[..., object], Approver | None]:
    """The tool itself, and who must approve it. Binding an argument keeps the mark."""
    if isinstance(tool, functools.partial):
        inner, approver = unmarked(tool.func)
        if approver and not isinstance(inner, str):
            return functools.partial(inner, *tool.args, **tool.keywords), approver
    return (tool.tool, tool.approver) if isinstance(tool, NeedsApproval) else (tool, None)


def last_round(messages: Sequence[Message]) -> int | None:
    """The position of the last message that calls tools."""
    return next((at for at in reversed(range(len(messages))) if messages[at].tool_calls), None)


def pending_calls(messages: Sequence[Message]) -> list[ToolCall]:
    """The calls that the conversation waits on: those of its last round that have no result."""
    if (at := last_round(messages)) is None:
        return []
    answered = {message.tool_call_id for message in messages[at:] if message.role == Role.Tool}
    return [call for call in messages[at].tool_calls or () if call.id not in answered]


class Ledger:
    """What was shown and how it ended. It is in the store, so that all replicas share it."""

    def __init__(
        self, store: Store, who: Callable[[], tuple[str | None, User | None]], trusts_unseen: bool
    ) -> None:
        self._store, self._who, self._trusts_unseen = store, who, trusts_unseen

    def show(self, call: ToolCall, approver: Approver, taken: Container[str]) -> ToolCall:
        """The call under an id of its own. Some servers begin every reply with `call_0`."""
        while call.id in taken or not self._add(call, approver):
            number = self._store.update(f"{_PREFIX[:-1]}.ids", lambda last: (last or 0) + 1)
            call = dataclasses.replace(call, id=f"c{number:08d}")
        return call

    def decide(
        self,
        call: ToolCall,
        approver: Approver,
        approved: bool,
        run: Callable[[ToolCall], ToolResult],
    ) -> str:
        """The tool's answer. The first decision stands, and any later one gets its answer."""
        key = _PREFIX + call.id
        before: Any = None
        answer = _STARTED.as_message(call.id).content if approved else DECLINED

        def claim(entry: Any) -> Any:
            nonlocal before
            unseen = {**_entry(call), "asked_by": "someone else"}
            before = entry or (unseen if self._trusts_unseen else None)
            if before is not None:
                self._require(approver, before, approved)
                self._require(Approver(**before.get("approver", {})), before, approved)
            if before is None or before["call"] != _entry(call)["call"]:
                before = None
                return entry
            return {"answer": answer, **before}

        self._store.update(key, claim, ttl=_KEPT_SECONDS)
        if before is None and approved:
            raise ValueError(
                f"The call '{call.id}' of {call.name} was not run: it is not a call that was shown "
                f"for approval in the last {KEPT_DAYS} days, or it has been changed since."
            )
        if before is None or "answer" in before or not approved:
            return str((before or {}).get("answer", DECLINED))
        answer = run(ToolCall(call.id, *before["call"])).as_message(call.id).content or ""
        # The call has had its effect, so its answer must reach the model even if it is not kept.
        with suppress(CsiError):
            self._store.set(key, {**before, "answer": answer}, _KEPT_SECONDS)
        return answer

    def _require(self, approver: Approver, entry: dict[str, Any], approved: bool) -> None:
        """The host checks this too, but could not tell the skill's caller why it refuses."""
        if approver == Approver():
            return
        caller, user = self._who()
        asker = entry.get("asked_by", caller)
        # Who asked may take the request back, and may learn how it ended.
        if asker == caller and ("answer" in entry or not approved):
            return
        if refusal := approver.refusal(asker, caller, user):
            raise SkillError(403, refusal)

    def _add(self, call: ToolCall, approver: Approver) -> bool:
        new = _entry(call)
        if approver != Approver():
            new |= {"approver": dataclasses.asdict(approver), "asked_by": self._who()[0]}
        return self._store.update(_PREFIX + call.id, lambda e: e or new, ttl=_KEPT_SECONDS) is new


def _entry(call: ToolCall) -> dict[str, Any]:
    return {"call": [call.name, call.arguments]}
