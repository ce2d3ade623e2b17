import copy
import functools

import pytest

from pharia_skill import (
    ChatParams,
    FinishReason,
    Message,
    SkillError,
    ToolCall,
    User,
    needs_approval,
    pending_calls,
)
from pharia_skill.csi.approval import DECLINED, Approver
from pharia_skill.testing import RecordingCsi, ReplayCsi, ScriptedCsi

REFUND = ToolCall("r", "refund", {"amount": 5})
LOOK = ToolCall("l", "look", {})


class Desk:
    """A conversation on a CSI that, like a host's, trusts only what it has shown."""

    def __init__(self, *replies, **script):
        self.script = ScriptedCsi(*replies, **script)
        self.csi = RecordingCsi(self.script)
        self.messages, self.ran, self.meanwhile = [Message.user("Hi")], [], lambda: None

        @needs_approval
        def refund(amount: int) -> str:
            """Pay it back."""
            self.ran.append(amount)
            self.meanwhile()
            return f"paid {amount}"

        def look() -> str:
            self.ran.append("look")
            return "seen"

        self.tools = [refund, look]

    def chat(self, approvals=None, messages=None, **options):
        options = {"tools": self.tools, "approvals": approvals, **options}
        return self.csi.chat("m", messages or self.messages, **options)

    def asked(self):
        return self.script.requests[-1]

    def results(self):
        return [(m.tool_call_id, m.content) for m in self.asked().messages if m.tool_call_id]


@pytest.mark.parametrize(("yes", "ran", "result"), [(True, [5], "paid 5"), (False, [], DECLINED)])
def test_a_marked_call_waits_while_the_others_run(yes, ran, result):
    desk = Desk([REFUND, LOOK], "Done.")
    reply = desk.chat(params=ChatParams(tool_choice="required"))
    assert reply.finish_reason == FinishReason.TOOL_CALLS
    assert reply.message.tool_calls == pending_calls(desk.messages) == [REFUND]
    assert (desk.ran, desk.asked().params.tools[0].description) == (["look"], "Pay it back.")

    reply = desk.chat({"r": yes}, params=ChatParams(tool_choice="required"))
    assert (reply.message.content, desk.ran) == ("Done.", ["look", *ran])
    assert desk.results() == [("r", result), ("l", "seen")]
    assert (desk.asked().params.tool_choice, pending_calls(desk.messages)) == ("auto", [])


def test_the_model_is_not_asked_until_every_call_is_decided():
    second = ToolCall("s", "refund", {"amount": 6})
    desk = Desk([REFUND, second], "Done.")
    desk.chat()
    assert desk.chat().message.tool_calls == [REFUND, second]
    assert desk.chat({"s": True}).message.tool_calls == [REFUND]
    assert (desk.chat({"r": True}).message.content, desk.ran) == ("Done.", [6, 5])
    assert desk.results() == [("r", "paid 5"), ("s", "paid 6")]


@pytest.mark.parametrize(("first", "ran", "result"), [(True, [5], "paid 5"), (False, [], DECLINED)])
@pytest.mark.parametrize("second", [True, False])
def test_a_copy_of_the_conversation_gets_the_first_decisions_result(first, ran, result, second):
    desk = Desk(REFUND, "One.", "Two.")
    desk.chat()
    stale = copy.deepcopy(desk.messages)
    desk.chat({"r": first})
    desk.chat({"r": second}, stale)
    assert (desk.ran, desk.results()) == (ran, [("r", result)])


def test_a_call_that_is_under_way_is_not_started_again():
    desk = Desk(REFUND, "Inner.", "Outer.")
    desk.chat()
    stale = copy.deepcopy(desk.messages)
    desk.meanwhile = lambda: desk.chat({"r": True}, stale)
    desk.chat({"r": True})
    assert desk.ran == [5]
    assert "already started" in stale[-1].content


@pytest.mark.parametrize(
    "changed", [ToolCall("r", "refund", {"amount": 500}), ToolCall("x", "refund", {"amount": 5})]
)
def test_a_call_that_was_not_shown_does_not_run(changed):
    desk = Desk(REFUND, "Done.")
    desk.chat()
    with pytest.raises(ValueError, match="not a call that was shown"):
        desk.chat({changed.id: True}, [Message.user("Hi"), Message.assistant(None, [changed])])
    assert desk.ran == []
    desk.chat({"r": True})
    assert desk.ran == [5]


def test_a_yes_is_for_one_call_even_if_the_model_uses_its_id_again():
    again = ToolCall("r", "refund", {"amount": 500})
    desk = Desk(REFUND, again, REFUND, "Done.")
    desk.chat()
    (waiting,) = desk.chat({"r": True}).message.tool_calls
    assert (desk.chat({"r": True}).message.tool_calls, desk.ran) == ([waiting], [5])
    (elsewhere,) = desk.chat(messages=(other := [Message.user("Hi")])).message.tool_calls
    assert len({"r", waiting.id, elsewhere.id}) == 3
    desk.chat({elsewhere.id: True}, other)
    assert desk.ran == [5, 5]


def test_a_new_message_in_place_of_a_decision_is_a_no():
    desk = Desk(REFUND, "Fine.")
    desk.chat()
    desk.messages.append(Message.user("Never mind."))
    assert (desk.chat().message.content, desk.ran) == ("Fine.", [])
    assert [message.content for message in desk.asked().messages[2:]] == [DECLINED, "Never mind."]


def test_the_waiting_reply_may_be_appended_like_any_other():
    desk = Desk([LOOK, REFUND], "Done.")
    desk.messages.append(desk.chat().message)
    desk.chat({"r": True})
    assert [m.role for m in desk.asked().messages] == ["user", "assistant", "tool", "tool"]


@pytest.mark.parametrize(
    ("approvals", "options", "cause"),
    [
        ({"q": True}, {}, r"no call 'q' \(waiting: r\)"),
        ({"r": "no"}, {}, "must be True or False"),
        ({"r": True}, {"tools": None}, "needs refund among the `tools`"),
    ],
)
def test_a_mistaken_approval_is_refused(approvals, options, cause):
    desk = Desk(REFUND)
    desk.chat()
    with pytest.raises((ValueError, TypeError), match=cause):
        desk.chat(approvals, **options)
    assert (desk.ran, pending_calls(desk.messages)) == ([], [REFUND])


def test_a_stream_stops_and_goes_on_too():
    desk = Desk(["I will ask.", REFUND], "Done.")
    with desk.csi.chat_stream("m", desk.messages, tools=desk.tools) as reply:
        assert reply.consume_message() == Message.assistant("I will ask.", [REFUND])
        assert (reply.finish_reason(), desk.ran) == (FinishReason.TOOL_CALLS, [])
    with desk.csi.chat_stream("m", desk.messages, tools=desk.tools, approvals={"r": True}) as reply:
        assert (reply.consume_message().content, desk.ran) == ("Done.", [5])


@pytest.mark.parametrize("form", ["name", "bound inside", "bound outside"])
def test_any_kind_of_tool_can_be_marked(form, tmp_path):
    def refund(amount: int, currency: str = "EUR") -> str:
        return f"{amount} {currency}"

    tool = {
        "name": needs_approval("refund"),
        "bound inside": needs_approval(functools.partial(refund, currency="EUR")),
        "bound outside": functools.partial(needs_approval(refund), currency="EUR"),
    }[form]

    def converse(csi):
        messages = [Message.user("Hi")]
        assert csi.chat("m", messages, tools=[tool]).message.tool_calls == [REFUND]
        csi.chat("m", messages, tools=[tool], approvals={"r": True})
        assert messages[-1] == Message.tool("5 EUR", "r")

    converse(recorder := RecordingCsi(ScriptedCsi(REFUND, "Done.", tools=[refund])))
    recorder.save(tmp_path / "calls.json")
    converse(ReplayCsi(tmp_path / "calls.json"))


def test_a_test_may_begin_with_a_conversation_that_waits():
    desk = Desk("Done.")
    desk.csi = desk.script
    desk.chat({"r": True}, [Message.user("Hi"), Message.assistant(None, [REFUND])])
    assert desk.ran == [5]


ANN, BOB, EVE = User("ann", ["finance"]), User("bob", ["finance"]), User("eve", ["sales"])


def asked_by(user, **demands):
    desk = Desk(REFUND, "Done.", "Done.", user=user)
    desk.csi, desk.tools = desk.script, [needs_approval(desk.tools[0], **demands)]
    desk.chat()
    return desk


@pytest.mark.parametrize(
    ("demands", "refused", "allowed"),
    [
        ({"group": "finance"}, [EVE, None], ANN),
        ({"second_person": True}, [ANN, None], EVE),
        ({"group": "finance", "second_person": True}, [ANN, EVE, None], BOB),
    ],
)
def test_only_the_demanded_person_approves(demands, refused, allowed):
    desk = asked_by(ANN, **demands)
    for desk.csi.user in refused:
        with pytest.raises(SkillError, match=r"group 'finance'|second person") as refusal:
            desk.chat({"r": True})
        assert (refusal.value.status, desk.ran) == (403, [])
    desk.csi.user = allowed
    desk.chat({"r": True})
    assert desk.ran == [5]


def test_who_asked_may_take_a_request_back_but_an_outsider_may_not():
    desk = asked_by(EVE, group="finance")
    desk.csi.user = User("mallory")
    with pytest.raises(SkillError):
        desk.chat({"r": False})
    desk.csi.user = EVE
    desk.chat({"r": False})
    assert (desk.ran, desk.results()) == ([], [("r", DECLINED)])


def test_marking_a_tool_again_keeps_its_demands():
    @needs_approval(group="finance")
    def refund(amount: int, note: str) -> str:
        return "paid"

    again = needs_approval(functools.partial(refund, note=""), second_person=True)
    assert needs_approval(again).approver == Approver("finance", second_person=True)
