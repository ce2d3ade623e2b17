import pytest

from pharia_skill import HttpResponse, SkillError, ToolCall
from pharia_skill.testing import ScriptedCsi
from skills.support import Turn, support

SHOP = {"GET /orders/7": {"total": "19.90"}, "POST /refunds": {"refunded": True}}
LOOK_UP = ToolCall("a", "look_up_order", {"number": "7"})
REFUND, AGAIN = (ToolCall(id, "refund_order", {"number": "7"}) for id in "bc")


def script(*replies, routes=None):
    return ScriptedCsi(*replies, http={"shop": SHOP | (routes or {})})


def turn(csi, message="", conversation="c", **approvals):
    return support(csi, Turn(conversation=conversation, message=message, approvals=approvals))


def refunds(csi):
    return [r.json() for r in csi.requests if getattr(r, "path", "") == "/refunds"]


def last_prompt(csi):
    return [m.content for m in [r for r in csi.requests if hasattr(r, "messages")][-1].messages]


@pytest.mark.parametrize(("approved", "made"), [(True, [{"order": 7}]), (False, [])])
def test_a_refund_waits_for_the_answer(approved, made):
    csi = script(LOOK_UP, REFUND, "Done.")
    assert turn(csi, "Refund order 7.").pending == [REFUND]
    assert refunds(csi) == []

    reply = turn(csi, b=approved)
    assert (reply.text, reply.pending, refunds(csi)) == ("Done.", [], made)
    assert '{"total":"19.90"}' in last_prompt(csi)


def test_a_lost_reply_can_be_read_again():
    csi = script(REFUND, "Done.")
    assert turn(csi, "Refund order 7.") == turn(csi)
    assert turn(csi, b=True) == turn(csi, b=True) == turn(csi, b=False) == turn(csi)
    assert len(refunds(csi)) == 1


@pytest.mark.parametrize(
    ("message", "number", "text"),
    [
        ("Refund order 17.", "7", "Please tell me the number of your order."),
        ("Refund order 8.", "8", "There is no order 8."),
    ],
)
def test_no_refund_is_proposed_for_an_order_that_is_made_up(message, number, text):
    reply = turn(script(ToolCall("b", "refund_order", {"number": number})), message)
    assert (reply.text, reply.pending) == (text, [])


def test_the_model_can_name_only_an_order_that_the_customer_has_written():
    csi = script("I see.")
    assert turn(csi, "I want my money back.").text == "Please tell me the number of your order."
    turn(csi, "It is no. 7.")
    assert csi.requests[-1].params.sources == ["7"]


def test_an_order_is_not_proposed_for_a_second_refund():
    csi = script(REFUND, "Done.", AGAIN)
    turn(csi, "Refund order 7."), turn(csi, b=True)
    reply = turn(csi, "Refund order 7.", "another")
    assert (reply.pending, "already" in reply.text) == ([], True)


@pytest.mark.parametrize(("status", "sent"), [(201, 1), (500, 1), (422, 2)])
def test_a_second_approval_for_an_order_pays_only_if_the_shop_refused_the_first(status, sent):
    csi = script(REFUND, AGAIN, "One.", "Two.", routes={"POST /refunds": HttpResponse(status)})
    turn(csi, "Refund order 7."), turn(csi, "Refund order 7.", "another")
    turn(csi, b=True), turn(csi, "", "another", c=True)
    assert len(refunds(csi)) == sent


def test_a_slow_turn_does_not_erase_a_refund_that_was_paid_meanwhile():
    def slowly(request):
        if not others:
            others.append("begun")
            turn(csi, "Refund order 7."), turn(csi, b=True)
        return {"total": "19.90"}

    others = []
    replies = (LOOK_UP, REFUND, "Done.", "A teapot.", "A teapot, refunded.", "Bye.")
    csi = script(*replies, routes={"GET /orders/7": slowly})
    assert turn(csi, "What is in order 7?").text == "A teapot, refunded."
    turn(csi, "Thanks.")
    assert {'{"refunded":true}', "What is in order 7?"} <= set(last_prompt(csi))


def test_the_model_hears_of_an_unknown_order():
    csi = script(ToolCall("a", "look_up_order", {"number": "8"}), "Sorry.")
    turn(csi, "Where is order 8?")
    assert "There is no order 8." in last_prompt(csi)[-1]


def test_an_approval_of_nothing_is_refused():
    with pytest.raises(SkillError) as refusal:
        turn(script(), b=True)
    assert refusal.value.status == 409
