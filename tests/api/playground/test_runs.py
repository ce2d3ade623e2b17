import io
import json
import random
import subprocess

import pytest
from PIL import Image
from playwright.sync_api import expect

from pharia_skill.csi.files import to_base64
from tests.api.playground.conftest import MARKUP, field, press, run, run_json
from tests.support.hosts import PHARIA_HOST
from tests.support.model_servers import SILENCE, Plain, delta, says

pytestmark = pytest.mark.services


def part(page, title):
    found = page.locator(".part", has=page.get_by_text(title, exact=True))
    if found.get_attribute("open") is None:
        found.locator("summary").click()
    return found


def test_a_chat_opens_to_its_messages_its_prompt_and_the_raw_reply(served, page):
    page.goto(f"{served.url}/#local/talk")
    run_json(page, '{"steps": ["loop"]}')
    expect(page.locator("#status")).to_contain_text("Done")
    page.locator(".call > summary").first.click()
    expect(part(page, "Messages")).to_contain_text("Shout the word hello.")
    expect(part(page, "Rendered prompt")).to_contain_text("Shout the word hello.<|im_end|>")
    expect(part(page, "Raw reply")).to_contain_text("<tool_call>")


def test_a_search_opens_to_its_passages_and_a_tool_to_its_result(served, page):
    document = "/v1/collections/playground/notes/docs/a.txt"
    assert served.http.put(document, json={"text": f"A lamp. {MARKUP}"}).is_success
    page.goto(f"{served.url}/#local/act")
    run_json(page, '{"do": "search", "text": "playground"}')
    page.locator(".call > summary").click()
    expect(part(page, "Passages found")).to_contain_text("a.txt, score")
    expect(part(page, "Passages found")).to_contain_text(f"A lamp. {MARKUP}")

    run_json(page, '{"do": "add", "number": 7}')
    page.locator(".call > summary").nth(2).click()
    expect(part(page, "Result").locator("pre")).to_have_text("21")


def test_quotes_are_highlighted_in_the_text_that_the_model_copied_from(scripted, page):
    text = f"😀 No lampshade: a lamp for New York. {MARKUP}"
    order = {"item": "lamp", "places": ["New York", "York. <img"], "remark": "No"}
    scripted.model.script(says(json.dumps(order)))
    page.goto(f"{scripted.url}/#local/quoter")
    field(page, "subject").fill("A lamp")
    field(page, "text").fill(text)
    run(page)
    expect(page.locator("#sources figcaption")).to_contain_text("Quoted from text")
    source = page.locator("#sources blockquote")
    expect(source).to_have_text(text)
    marked = source.locator("mark").evaluate_all(
        "marks => marks.map(mark => [mark.textContent, mark.title])"
    )
    assert marked == [
        ["lamp", "item"],
        ["New ", "places[0]"],
        ["York", "places[0], places[1]"],
        [". <img", "places[1]"],
    ]
    assert source.evaluate("node => node.firstChild.data") == "😀 No lampshade: a "


def test_earlier_runs_stay_and_are_compared_word_by_word(scripted, page):
    page.goto(f"{scripted.url}/#local/defaults")
    for greeting in ("Good morning to you all", "Good evening to all"):
        field(page, "greeting").fill(greeting)
        run(page)
    page.reload()
    press(page, "Compare with run 1")
    changes = page.locator("#differences pre").last
    expect(changes.locator("del")).to_have_text(["morning", "you"])
    expect(changes.locator("ins")).to_have_text(["evening"])

    page.locator(".run", has_text="Run 1").click()
    expect(page.locator("#output")).to_contain_text("Good morning")
    press(page, "Use this input")
    expect(field(page, "greeting")).to_have_value("Good morning to you all")


def score(host, skill, download, folder):
    download.save_as(folder / "cases.jsonl")
    command = ["eval", skill, "cases.jsonl", "--url", host.url, "--report", "report.json"]
    subprocess.run([*PHARIA_HOST, *command], cwd=folder, check=True)
    return [case["right"] for case in json.loads((folder / "report.json").read_text())["cases"]]


def test_runs_are_saved_as_cases_with_a_corrected_output(scripted, page, tmp_path):
    page.goto(f"{scripted.url}/#local/defaults")
    inputs = []
    for count, expected in (("1234567890123456789", None), ("2", '{\n"count": 3}')):
        field(page, "count").fill(count)
        inputs.append(json.loads(run(page)))
        press(page, "Save as a case")
        if expected:
            page.get_by_label("Expected output").fill(expected)
        press(page, "Save")
        # Until it is stored, the dialog is open and the form takes no typing.
        expect(page.locator("#download-cases")).to_be_focused()
    with page.expect_download() as saved:
        press(page, "Download 2 cases")
    assert saved.value.suggested_filename == "defaults.cases.jsonl"
    assert [json.loads(line) for line in saved.value.path().read_text().splitlines()] == [
        {"input": inputs[0], "expected": {**inputs[0], "count": 1234567890123456789, "extra": {}}},
        {"input": inputs[1], "expected": {"count": 3}},
    ]
    assert score(scripted, "local/defaults", saved.value, tmp_path) == [True, False]


def test_a_stream_is_right_on_the_case_that_was_saved_from_it(scripted, page, tmp_path):
    page.goto(f"{scripted.url}/#local/talk")
    run_json(page, json.dumps({"steps": ["begin", "append", "end"] * 2, "text": "a\u2028b"}))
    press(page, "Save as a case")
    press(page, "Save")
    with page.expect_download() as saved:
        press(page, "Download 1 case")
    assert json.loads(saved.value.path().read_text())["expected"]["payload"] == {"steps": 6}
    assert score(scripted, "local/talk", saved.value, tmp_path) == [True]


def test_runs_are_compared_in_the_order_that_their_calls_were_made(scripted, page):
    def chat(start, prompt):
        details = {"request": {}, "attempts": [{"prompt": prompt, "reply": "Yes."}]}
        call = {"function": "chat", "subject": prompt, "start": start, "seconds": 1}
        return f"event: csi\ndata: {json.dumps({**call, 'details': details})}\n\n"

    north, south = chat(0.1, "north"), chat(0.2, "south")
    result = 'event: result\ndata: {"output": {}}\n\n'
    streams = [north + south + result, south + north + result]
    page.route("**/debug*", lambda route: route.fulfill(body=streams.pop(0)))
    page.goto(f"{scripted.url}/#local/defaults")
    run(page)
    run(page)
    expect(page.locator(".call .label")).to_have_text(["chat north", "chat south"])
    press(page, "Compare with run 1")
    expect(page.locator("#differences p")).to_contain_text("the calls are the same")


def upload(name, data):
    return {"name": name, "data": to_base64(data)}


def test_a_name_that_recurs_is_marked_on_each_page_that_it_was_read_from(scripted, page):
    scripted.model.script(*(says(json.dumps({"name": name})) for name in ("Ann", "Bob", "Ann")))
    page.goto(f"{scripted.url}/#local/pages")
    run_json(page, json.dumps({"pages": ["Ann signs.", "Bob signs for Ann.", "So does Ann."]}))
    expect(page.locator("#sources figcaption")).to_have_text(
        [f"Quoted from pages[{at}]signers[{at}].name" for at in range(3)]
    )
    expect(page.locator("#sources mark")).to_have_text(["Ann", "Bob", "Ann"])


def test_a_quote_from_the_middle_of_a_long_text_gets_its_place_or_the_reason(scripted, page):
    text = f"{'Terms apply. ' * 3000}Signed by Ann. {'More terms. ' * 3000}"
    scripted.model.script(says('{"name": "Ann"}'))
    page.goto(f"{scripted.url}/#local/pages")
    run_json(page, json.dumps({"pages": [text]}))
    expect(page.locator("#sources blockquote")).to_contain_text("Signed by Ann.")
    run_json(page, json.dumps({"file": upload("terms.txt", text.encode())}))
    expect(page.locator("#sources figcaption")).to_contain_text("part of a long text")


def test_a_caller_who_sees_no_calls_is_told_why_a_quote_from_a_file_has_no_place(scripted, page):
    result = 'event: result\ndata: {"output": {"signers": [{"name": "Ann"}]}}\n\n'
    page.route("**/debug*", lambda route: route.fulfill(body=result))
    page.goto(f"{scripted.url}/#local/pages")
    run_json(page, json.dumps({"file": upload("terms.txt", b"Ann signs.")}))
    expect(page.locator("#sources figcaption")).to_contain_text("Only an admin is shown")


def test_a_reply_that_is_stopped_stays_listed_with_its_start(scripted, page):
    scripted.model.script([delta(content="On and on"), SILENCE])
    page.goto(f"{scripted.url}/#local/pages")
    run_json(page, '{"asked": ["Go on."]}')
    page.locator(".call > summary").click()
    expect(page.locator(".inside")).to_contain_text("On and on")
    page.keyboard.press("Escape")
    expect(page.locator("#status")).to_contain_text("Stopped")
    page.reload()
    expect(page.locator(".call .label")).to_have_text("chat default: not finished")


@pytest.mark.parametrize("side", [20, 640], ids=["sent by the host", "found in the input"])
def test_a_picture_that_a_model_was_sent_is_shown(scripted, page, side):
    noise = Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side))
    noise.save(png := io.BytesIO(), "PNG")
    scripted.model.script(says("Noise."))
    page.goto(f"{scripted.url}/#local/pages")
    page.get_by_label("photo", exact=True).set_input_files(
        {"name": "noise.png", "mimeType": "image/png", "buffer": png.getvalue()}
    )
    run(page)
    page.locator(".call > summary").click()
    shown = page.locator(".inside").get_by_role("img", name="noise.png")
    expect(shown).to_be_visible()
    corner = shown.evaluate("canvas => [...canvas.getContext('2d').getImageData(0, 0, 1, 1).data]")
    assert tuple(corner[:3]) == noise.getpixel((0, 0))


def test_a_failed_run_becomes_a_case_only_with_the_right_answer(scripted, page):
    scripted.model.script(Plain(400, "No."))
    page.goto(f"{scripted.url}/#local/quoter")
    run(page, "Failed")
    press(page, "Save as a case")
    for typed, problem in (("", "Type the right answer"), ("{}", "at least one field")):
        page.get_by_label("Expected output").fill(typed)
        press(page, "Save")
        expect(page.locator("#case-problem")).to_contain_text(problem)
    page.get_by_label("Expected output").fill('{"item": "lamp"}')
    press(page, "Save")
    expect(page.locator("#download-cases")).to_have_text("Download 1 case")


def test_large_cases_outlive_a_reload_and_are_forgotten_only_after_a_question(scripted, page):
    large = {"name": "large.txt", "mimeType": "text/plain", "buffer": b"x" * 6_000_000}
    result = 'event: result\ndata: {"output": {"signers": []}}\n\n'
    page.route("**/debug*", lambda route: route.fulfill(body=result))
    page.goto(f"{scripted.url}/#local/pages")
    page.get_by_label("file", exact=True).set_input_files(large)
    run(page)
    press(page, "Save as a case")
    press(page, "Save")
    expect(page.locator("#cases")).to_be_visible()
    page.reload()
    page.once("dialog", lambda question: question.dismiss())
    press(page, "Forget them")
    with page.expect_download() as saved:
        press(page, "Download 1 case")
    case = json.loads(saved.value.path().read_text())
    assert case["input"]["file"] == upload("large.txt", large["buffer"])
    page.once("dialog", lambda question: question.accept())
    press(page, "Forget them")
    expect(page.locator("#cases")).to_be_hidden()
