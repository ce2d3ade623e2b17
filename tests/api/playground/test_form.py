import json

import pytest
from playwright.sync_api import expect

from tests.api.playground.conftest import MARKUP, field, output, press, run

pytestmark = pytest.mark.services

TEXT = f' "Größe" 😀\\n\n\t{MARKUP} '
DEFAULTS = {"greeting": "Hello", "note": "fragile", "count": 3, "limit": 10, "tags": ["new"]}


def kind(page, name):
    return field(page, f"Type of {name}")


def test_the_skill_receives_what_was_typed_in_every_kind_of_field(scripted, page, tmp_path):
    scan = tmp_path / "Bücher, 2030.bin"
    scan.write_bytes(bytes(range(256)) * 3)
    page.goto(f"{scripted.url}/#local/kinds")
    typed = {
        "text": TEXT,
        "serial": "1234567890123456789",
        "ratio": "-.5e-7",
        "price": "19.90",
        "day": "2030-02-28",
        "point 1": " 007 ",
        "point 2": "",
        "tags item": "only",
        "leaf": "trunk",
        "anything": '[12345678901234567890, {"__proto__": null}]',
    }
    for name, text in typed.items():
        field(page, name).fill(text)
    field(page, "gift").select_option("true")
    field(page, "level").select_option(index=1)
    kind(page, "code").select_option("text")
    field(page, "code").fill("42")
    press(page, "Add to lines")
    field(page, "size").nth(1).select_option("large")
    field(page, "count").nth(1).fill("5")
    press(page, "Add to votes")
    field(page, "votes key").fill("4")
    field(page, "votes value").fill("2.5")
    press(page, "Add to votes")
    field(page, "votes key").last.fill("1")
    field(page, "votes value").last.fill("1e3")
    press(page, "Fill in address")
    expect(field(page, "city")).to_have_accessible_description("Where the parcel goes.")
    field(page, "city").fill("Oslo")
    kind(page, "payment").select_option("Card")
    field(page, "digits").fill("0042")
    press(page, "Add to branches")
    field(page, "leaf").nth(1).fill("twig")
    field(page, "scan").set_input_files(scan)

    sent = run(page)
    assert output(page)["received"] == {
        "text": repr(TEXT),
        "serial": "1234567890123456789",
        "ratio": "-5e-08",
        "price": "Decimal('19.90')",
        "day": "datetime.date(2030, 2, 28)",
        "gift": "True",
        "level": "'1'",
        "code": "'42'",
        "point": "(7, '')",
        "lines": "[Line(size=<Size.SMALL: 'small'>, count=2), "
        "Line(size=<Size.LARGE: 'large'>, count=5)]",
        "tags": "{'only'}",
        "votes": "{4: 2.5, 1: 1000.0}",
        "address": "Address(city='Oslo')",
        "payment": "Card(by='card', digits='0042')",
        "tree": "Tree(leaf='trunk', branches=[Tree(leaf='twig', branches=[])])",
        "anything": "[12345678901234567890, {'__proto__': None}]",
        "scan": "File(name='Bücher, 2030.bin')",
        "constructor": "'as it came'",
    }
    assert (output(page)["serial"], output(page)["price"]) == (1234567890123456789, "19.90")
    with page.expect_download() as saved:
        press(page, "Download Bücher, 2030.bin (768 bytes)")
    assert saved.value.path().read_bytes() == scan.read_bytes()

    page.get_by_label("Edit as JSON").check()
    page.get_by_label("Edit as JSON").uncheck()
    page.reload()
    expect(field(page, "digits")).to_have_value("0042")
    assert json.loads(run(page)) == json.loads(sent)


def test_a_cleared_field_is_sent_empty_and_null_can_be_sent(scripted, page):
    page.goto(f"{scripted.url}/#local/defaults")
    assert json.loads(run(page)) == DEFAULTS
    for name in ("greeting", "count", "limit"):
        field(page, name).clear()
    press(page, "Remove from tags")
    kind(page, "note").select_option("null")
    expect(field(page, "note")).to_have_value("")
    press(page, "Run")
    expect(page.locator("#problem")).to_contain_text("'count' needs a whole number")
    expect(field(page, "count")).to_be_focused()

    kind(page, "count").select_option("leave out")
    assert json.loads(run(page)) == {"greeting": "", "note": None, "limit": None, "tags": []}
    field(page, "limit").fill("0")
    kind(page, "note").select_option("text")
    assert json.loads(run(page)) == {"greeting": "", "note": "fragile", "limit": 0, "tags": []}


@pytest.mark.parametrize(
    "typed",
    [
        '{"greeting":"","note":null,"limit":null,"tags":[]}',
        '{"greeting":"a\\r\\nb","count":1.50,"tags":[null,"x"],"extra":null,"unknown":{"a":1e3}}',
    ],
    ids=["empty values", "values that do not fit"],
)
def test_leaving_the_json_editor_keeps_every_value(scripted, page, typed):
    page.goto(f"{scripted.url}/#local/defaults")
    page.get_by_label("Edit as JSON").check()
    page.get_by_label("Input as JSON").fill(typed)
    page.get_by_label("Edit as JSON").uncheck()
    assert run(page, outcome="") == typed


def test_a_key_that_is_given_twice_is_refused(scripted, page):
    page.goto(f"{scripted.url}/#local/support")
    page.get_by_label("Edit as JSON").check()
    page.get_by_label("Input as JSON").fill('{"conversation": "a", "approvals": {"": true}}')
    page.get_by_label("Edit as JSON").uncheck()
    press(page, "Add to approvals")
    press(page, "Run")
    expect(page.locator("#problem")).to_have_text("'approvals' has the key '' twice.")


def test_unfinished_input_outlives_a_switch_a_reload_a_broken_skill_and_a_new_schema(
    scripted, page
):
    file = scripted.skills / "edited.py"
    source = (scripted.skills / "defaults.py").read_text()
    file.write_text(source)
    page.goto(f"{scripted.url}/#local/edited")
    typed = {"greeting": "Moin", "count": "1-", "extra": '{"a": [1,'}
    for name, text in typed.items():
        field(page, name).fill(text)

    def expect_typed():
        expect(page.locator("#name")).to_have_text("local/edited")
        for name, text in typed.items():
            expect(field(page, name)).to_have_value(text)

    def save(text):
        file.write_text(text)
        page.evaluate("dispatchEvent(new Event('focus'))")

    page.get_by_role("link", name="local/act", exact=True).click()
    expect(field(page, "do")).to_be_visible()
    page.go_back()
    expect_typed()

    save(source.replace("@skill", "@skil"))
    refusal = scripted.http.get("/v1/skills/local/edited/metadata").text
    expect(page.locator("#notice")).to_have_text(refusal)
    expect_typed()
    page.reload()
    expect(page.locator("#notice")).to_have_text(refusal)
    expect_typed()

    save(source.replace('"fragile"', '"upright"\n    more: int = 7'))
    expect(field(page, "more")).to_have_value("7")
    expect(field(page, "note")).to_have_value("upright")
    expect(page.locator("#notice")).to_be_hidden()
    expect_typed()

    field(page, "count").fill("1")
    field(page, "extra").fill("1")
    page.get_by_label("Edit as JSON").check()
    page.get_by_label("Input as JSON").fill('{"half')
    page.reload()
    expect(page.get_by_label("Input as JSON")).to_have_value('{"half')


def test_a_file_too_large_for_the_tabs_storage_does_not_take_the_rest_with_it(scripted, page):
    page.goto(f"{scripted.url}/#local/kinds")
    field(page, "text").fill("kept")
    large = {"name": "large.bin", "mimeType": "text/plain", "buffer": bytes(9_000_000)}
    field(page, "scan").set_input_files(large)
    expect(page.locator(".file")).to_have_text("large.bin (9,000,000 bytes)")
    page.reload()
    expect(field(page, "text")).to_have_value("kept")
    expect(page.locator(".file")).to_contain_text("Choose a file")


def test_an_optional_date_or_decimal_that_is_cleared_is_sent_as_null(scripted, page):
    page.goto(f"{scripted.url}/#local/pages")
    for name in ("day", "price"):
        field(page, name).clear()
    assert json.loads(run(page)).items() >= {"day": None, "price": None}.items()
    field(page, "price").fill("2.50")
    assert json.loads(run(page))["price"] == "2.50"
