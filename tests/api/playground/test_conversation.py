import json

import pytest
from playwright.sync_api import expect

from tests.api.playground.conftest import MARKUP, field, press, run
from tests.support.model_servers import SILENCE, Plain, call, delta, ending, says

pytestmark = pytest.mark.services


def say(page, text, outcome="Done"):
    field(page, "Message").fill(text)
    return json.loads(run(page, outcome, button="Send"))


def turns(page):
    return page.locator(".turn:not(.approval) > div")


def test_an_agents_replies_stay_and_are_sent_with_the_next_turn(scripted, page):
    multiply = [call("multiply", '{"a": 6, "b": 7}'), *ending("tool_calls")]
    scripted.model.script(multiply, says("It is ", MARKUP), Plain(400, "No."), says("Sure."))
    page.goto(f"{scripted.url}/#local/assistant")
    say(page, "Six times seven?")
    expect(page.locator("#output .tool.answer")).to_have_text("← 42.0")

    say(page, "Sure?", "Failed")
    page.reload()
    expect(field(page, "Message")).to_have_value("Sure?")
    field(page, "Message").press("Enter")
    expect(page.locator("#status")).to_contain_text("Done")
    said = ["Six times seven?", f"It is {MARKUP}", "Sure?"]
    assert [(m["role"], m["content"]) for m in scripted.model.requests[-1]["messages"]] == [
        *zip(["user", "assistant", "user"], said, strict=True)
    ]
    expect(turns(page)).to_have_text([*said, "Sure."])

    press(page, "New conversation")
    assert say(page, "Hi") == {"messages": [{"role": "user", "content": "Hi"}]}


def test_a_call_that_needs_approval_runs_only_once_it_is_approved(scripted, page):
    refund = [call("refund_order", '{"number": "7"}'), *ending("tool_calls")]
    scripted.model.script(refund, says("As you wish."), refund, says("Refunded."))
    page.goto(f"{scripted.url}/#local/support")
    first = say(page, "Refund order 7.")
    expect(page.locator(".approval pre")).to_have_text('refund_order({"number":"7"})')
    run(page, button="Decline")
    say(page, "Do it after all.")
    assert {request.method for request in scripted.shop.requests} == {"GET"}

    page.reload()
    run(page, button="Approve")
    assert [r.target for r in scripted.shop.requests if r.method == "POST"] == ["/api/refunds"]
    expect(turns(page)).to_have_text(
        [
            *("Refund order 7.", "Declined: refund_order", "As you wish."),
            *("Do it after all.", "Approved: refund_order", "Refunded."),
        ]
    )
    press(page, "New conversation")
    assert say(page, "Where is order 7?")["conversation"] != first["conversation"]
    assert len(scripted.model.requests[-1]["messages"]) == 2


def test_an_approval_stands_when_its_run_is_stopped(scripted, page):
    refund = [call("refund_order", '{"number": "9"}'), *ending("tool_calls")]
    scripted.model.script(refund, [delta(content="I have"), SILENCE], says("Refunded."))
    page.goto(f"{scripted.url}/#local/support")
    field(page, "conversation").fill("stopped")
    say(page, "Refund order 9.")
    press(page, "Approve")
    expect(page.locator("#timeline")).to_contain_text("chat default: not finished")
    page.keyboard.press("Escape")
    page.reload()
    expect(page.locator(".approval small")).to_have_text("approved, with no reply yet")
    expect(page.get_by_role("button", name="Decline")).to_have_count(0)
    run(page, button="Get the reply")
    expect(turns(page)).to_have_text(["Refund order 9.", "Approved: refund_order", "Refunded."])


def test_each_conversation_that_is_typed_has_its_own_turns(scripted, page):
    scripted.model.script(says("Hello, Ann."))
    page.goto(f"{scripted.url}/#local/support")
    field(page, "conversation").fill("ann")
    say(page, "I am Ann, of order 7.")
    field(page, "conversation").fill("bob")
    expect(turns(page)).to_have_count(0)
    field(page, "conversation").fill("ann")
    expect(turns(page)).to_have_text(["I am Ann, of order 7.", "Hello, Ann."])
