import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.api.conftest import SECRETS, TEAM
from tests.api.playground.conftest import MARKUP, PHONE, field, output, press, run, run_json
from tests.support.hosts import NO_MODEL, running_host
from tests.support.model_servers import SILENCE, delta, says

pytestmark = pytest.mark.services


def test_a_skill_is_chosen_filled_in_and_run_by_keyboard_alone(served, page):
    page.goto(f"{served.url}/#local/talk")
    expect(page.locator("#name")).to_have_text("local/talk")

    def tab_to(target):
        for _ in range(50):
            page.keyboard.press("Tab")
            if target.evaluate("node => node === document.activeElement"):
                return
        raise AssertionError(f"{target} cannot be reached")

    tab_to(page.get_by_role("link", name="local/act", exact=True))
    page.keyboard.press("Enter")
    tab_to(field(page, "do"))
    page.keyboard.type("chat")
    tab_to(field(page, "text"))
    page.keyboard.type("default")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#status")).to_contain_text("Done")
    expect(page.locator("#output")).to_contain_text('"value": "')
    expect(page.locator(".call .label")).to_have_text("chat default: cut off by max_tokens")
    expect(page.locator(".call .tokens")).to_contain_text(", 4 out")


def test_everything_that_a_call_gives_is_shown_and_as_text(served, page):
    page.goto(f"{served.url}/#local/talk")
    steps = ["begin", "think", "append", "tools", "end", "loop", "print", "raise"]
    run_json(page, json.dumps({"steps": steps, "text": MARKUP}))
    expect(page.locator("#status")).to_contain_text("Failed")
    for place in (".reasoning", ".text:not(.reasoning) >> nth=0", "#printed", "#error"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("#traceback")).to_contain_text("raise KeyError(input.text)")
    expect(page.locator("#output")).to_contain_text("saboteur failed: Out of cheese.")
    expect(page.locator("#output")).to_contain_text('→ shout({"word"')


def test_a_request_to_the_store_is_listed_with_its_key_as_text(served, page):
    shutil.copy(Path(__file__).parents[2] / "acting" / "skills" / "doer.py", served.skills)
    page.goto(f"{served.url}/#local/doer")
    inner = {"do": "refuse", "number": 404}
    run_json(page, json.dumps({"do": "meet", "text": MARKUP, "inner": inner}))
    expect(page.locator("#status")).to_contain_text("Failed")
    labels = [f"store {action} {MARKUP}" for action in ("begin", "commit", "get")]
    expect(page.locator(".call .label")).to_have_text([*labels, "call_skill doer: 404"])


def test_output_arrives_while_it_is_written_and_escape_stops_it(served, page):
    page.goto(f"{served.url}/#local/talk")
    run_json(page, '{"steps": ["ramble"]}')
    expect(page.locator("#output")).to_contain_text("4, 5, 6")
    expect(page.locator("#status")).to_contain_text("Running")
    page.keyboard.press("Escape")
    expect(page.locator("#status")).to_contain_text("Stopped")


def test_the_page_follows_light_and_dark(host, page):
    page.goto(host.url)

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    assert brightness("dark") < 60 < 200 < brightness("light")


def test_the_page_asks_for_a_token_and_shows_only_what_it_may_see(guarded, page):
    page.goto(guarded.url)
    expect(page.locator("#notice")).to_contain_text("needs a token")
    page.get_by_label("Token").fill(TEAM)
    page.keyboard.press("Enter")
    expect(page.locator("#skills a")).to_have_text(["team/act", "team/talk"])
    run_json(page, '{"do": "raise", "text": "no"}')
    expect(page.locator("#error")).to_contain_text("ValueError (the host's log has more on request")
    expect(page.locator("#traceback")).to_be_hidden()
    expect(page.locator("#prints")).to_be_hidden()


def test_a_token_of_another_namespace_is_told_why_it_sees_no_skill(guarded, page):
    page.goto(guarded.url)
    page.get_by_label("Token").fill(SECRETS["chat"])
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("namespaces that this token may use")


def test_run_means_the_skill_that_was_clicked_even_while_it_loads(scripted, page):
    held = []
    page.route("**/defaults/metadata", lambda route: held.append(route), times=1)
    page.goto(f"{scripted.url}/#local/act")
    field(page, "do").fill("echo")
    with page.expect_request("**/defaults/metadata"):
        page.get_by_role("link", name="local/defaults").click()
    press(page, "Run")
    held[0].continue_()
    expect(page.locator("#status")).to_contain_text("Done")
    assert output(page)["greeting"] == "Hello"


@pytest.mark.parametrize(
    ("address", "message"), [("100%", "There is no skill '100%'"), ("local/gone", "gone")]
)
def test_an_address_that_names_no_skill_gets_an_error_and_the_list(
    scripted, page, address, message
):
    page.goto(f"{scripted.url}/#{address}")
    expect(page.locator("#notice")).to_contain_text(message)
    expect(page.locator("#name")).to_have_text(address)
    page.get_by_role("link", name="local/defaults").click()
    run(page)


def test_a_host_that_is_down_is_named_and_the_input_stays(scripted, page, tmp_path):
    (tmp_path / "skills").mkdir()
    shutil.copy(scripted.skills / "defaults.py", tmp_path / "skills")
    with running_host(tmp_path, config=NO_MODEL) as host:
        page.goto(host.url)
        field(page, "greeting").fill("Moin")
    run(page, "Failed")
    expect(page.locator("#error")).to_contain_text(f"{host.url[7:]} does not answer")
    expect(page.locator("#skills a")).to_have_text(["local/defaults"])
    expect(field(page, "greeting")).to_have_value("Moin")


def test_a_reply_that_is_left_for_another_skill_keeps_its_message(scripted, page):
    scripted.model.script([delta(content="Let me"), SILENCE])
    page.goto(f"{scripted.url}/#local/assistant")
    field(page, "Message").fill("Hello")
    press(page, "Send")
    expect(page.locator("#turns")).to_contain_text("Let me")
    page.get_by_role("link", name="local/defaults").click()
    assert scripted.model.left.wait(60)
    page.go_back()
    expect(field(page, "Message")).to_have_value("Hello")
    expect(page.locator("#status")).to_contain_text("Stopped")


@pytest.mark.parametrize("size", [PHONE, {"width": 1280, "height": 500}], ids=["phone", "laptop"])
def test_the_result_of_a_long_form_is_in_view(scripted, page, size):
    page.set_viewport_size(size)
    page.goto(f"{scripted.url}/#local/defaults")
    for _ in range(12):
        press(page, "Add to tags")
    run(page)
    expect(page.locator("#status")).to_be_in_viewport()
    expect(page.locator("#output")).to_be_in_viewport(ratio=0.5)


def test_a_phone_needs_no_sideways_scrolling_and_no_zoom(scripted, browser):
    scripted.model.script(says(json.dumps({"item": "a", "places": [], "remark": "b" * 300})))
    page = browser.new_page(viewport=PHONE, is_mobile=True)
    page.goto(f"{scripted.url}/#local/quoter")
    field(page, "text").fill("a " + "b" * 300)
    run(page)
    page.locator(".call > summary").click()
    expect(page.locator(".inside")).to_be_visible()
    assert page.locator(".call .label").bounding_box()["height"] < 30
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.get_by_role("link", name="API").click()
    expect(page.locator("article")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.close()
