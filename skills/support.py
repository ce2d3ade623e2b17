"""An agent that looks up orders, remembers the conversation, and asks before it refunds.

It needs a shop's API as the HTTP service `shop`. config.toml names shop.py as a stand-in.
"""

import re
from datetime import timedelta
from functools import partial

from pydantic import BaseModel, Field

from pharia_skill import (
    ChatParams,
    Csi,
    Message,
    Quote,
    Role,
    SkillError,
    ToolCall,
    ToolError,
    needs_approval,
    pending_calls,
    skill,
)

INSTRUCTIONS = "You help the customers of a shop. Look an order up before you speak about it."
WHICH_ORDER = "Please tell me the number of your order."
REMEMBERED = timedelta(days=7)
ATTEMPTS = 3


class Turn(BaseModel):
    conversation: str = Field(min_length=1, max_length=100, examples=["first-try"])
    message: str = Field("", examples=["Please refund order 7."])
    approvals: dict[str, bool] = Field({}, description="Yes or no, by the id of a pending call.")


class Reply(BaseModel):
    text: str
    pending: list[ToolCall] = Field(description="The calls that wait for your approval.")


@skill
def support(csi: Csi, input: Turn) -> Reply:
    """Answer questions about orders, and refund one once the caller has approved.

    A turn with no message gives the last reply again.
    """
    # With the caller in the key, nobody can read or approve another token's conversation.
    key = f"support/{csi.caller!r}/{input.conversation}"
    for _ in range(ATTEMPTS):
        before = csi.store.get(key, list[Message])
        after = take_turn(csi, list(before or [Message.system(INSTRUCTIONS)]), input)
        # If another turn has ended meanwhile, this one is taken again on top of it. That is safe,
        # since an approved call runs only once.
        save = partial(unless_changed, before, after)
        if csi.store.update(key, save, list[Message], ttl=REMEMBERED) is after:
            said = next(message for message in reversed(after) if message.role == Role.Assistant)
            return Reply(text=said.content or "", pending=pending_calls(after))
    raise SkillError(409, "Other turns of this conversation keep coming first. Send one at a time.")


def unless_changed(before: object, after: object, now: object) -> object:
    return after if now == before else now


def take_turn(csi: Csi, messages: list[Message], turn: Turn) -> list[Message]:
    known = {call.id for message in messages for call in message.tool_calls or ()}
    if turn.approvals.keys() - known:
        raise SkillError(409, "This conversation has no such call.")
    if turn.message:
        messages.append(Message.user(turn.message))
    elif len(messages) == 1:
        raise SkillError(422, "Send a message.")
    elif not turn.approvals.keys() & {call.id for call in pending_calls(messages)}:
        return messages

    # A `Quote` can only be copied from `sources`, so the model cannot invent an order's number.
    written = " ".join(m.content or "" for m in messages if m.role == Role.User)
    numbers = re.findall(r"[0-9]+", written)
    if not numbers:
        return [*messages, Message.assistant(WHICH_ORDER)]
    params = ChatParams(max_tokens=256, sources=numbers)
    tools = (partial(look_up_order, csi), needs_approval(partial(refund_order, csi)))
    reply = csi.chat("default", messages, params, tools, max_rounds=4, approvals=turn.approvals)
    if not pending_calls(messages):
        return [*messages, Message.assistant(reply.message.content or "")]

    # Nobody is asked to approve a refund that cannot be made.
    reasons = []
    for call in pending_calls(messages):
        number = call.arguments["number"]
        if reason := objection(csi, number) if number in numbers else WHICH_ORDER:
            messages.append(Message.tool(reason, call.id))
            reasons.append(reason)
    return (
        messages if pending_calls(messages) else [*messages, Message.assistant(" ".join(reasons))]
    )


def look_up_order(csi: Csi, number: Quote) -> str:
    """Get an order's items, total and state."""
    response = csi.http("shop").get(f"/orders/{int(number)}")
    if response.status_code == 404:
        raise ToolError(f"There is no order {number}.")
    return response.raise_for_status().text


def refund_order(csi: Csi, number: Quote) -> str:
    """Pay an order's total back to the customer."""
    # The order is claimed before it is paid, since two conversations may each have an approval.
    key, claim = f"refund/{int(number)}", {"caller": csi.caller}
    if csi.store.update(key, lambda earlier: earlier or claim) is not claim:
        raise ToolError(f"A refund of order {number} has already been sent.")
    response = csi.http("shop").post("/refunds", json={"order": int(number)})
    # After any other failure the shop may have paid, so the claim stays.
    if 400 <= response.status_code < 500:
        csi.store.delete(key)
    return response.raise_for_status().text


def objection(csi: Csi, number: str) -> str | None:
    if csi.store.get(f"refund/{int(number)}"):
        return f"A refund of order {number} has already been sent."
    if csi.http("shop").get(f"/orders/{int(number)}").status_code == 404:
        return f"There is no order {number}."
    return None
