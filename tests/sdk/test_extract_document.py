import json
import random
import re
from datetime import date
from decimal import Decimal

import jsonschema
import pytest
from pydantic import BaseModel, Field, model_validator

from pharia_host.config.models import DEFAULT_MODEL
from pharia_host.config.settings import Settings
from pharia_host.constraints.written.source import Source
from pharia_host.inference.service import Inference
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import ChatParams, Csi, CsiError, File, Message, Quote
from pharia_skill.csi import ChatResponse, FinishReason, TokenUsage
from pharia_skill.csi.inference import Assessment
from pharia_skill.testing import RecordingCsi, ReplayCsi, ScriptedCsi, StubCsi
from tests.support.model_servers import Plain, model_server, says


class Line(BaseModel):
    name: Quote
    amount: Decimal


class Terms(BaseModel):
    notice: Quote | None = Field(description="The period of notice")


class Bill(BaseModel):
    terms: Terms
    lines: list[Line]
    total: Decimal | None


PATTERNS = {"notice": r"notice of (\d+ days)", "total": r"Total (\d+\.\d\d)"}


class Reader(Csi):
    """A faultless model with a small context, behind a CSI that can only chat."""

    def __init__(self, context=5_000, most_items=1_000):
        self.context, self.most_items, self.requests = context, most_items, []

    def chat_concurrent(self, requests):
        return list(map(self.reply, requests))

    def reply(self, request):
        text, schema = request.messages[-1].content, request.params.response_format.schema
        if len(text) > self.context:
            raise CsiError("The prompt is too long.")
        self.requests.append(request)
        confidence = {}
        answer = self.fill(schema, text, "", confidence)
        jsonschema.validate(answer, schema)
        reason = "length" if len(confidence) > 2 * self.most_items else "stop"
        message, usage = Message.assistant(json.dumps(answer)), TokenUsage(len(text), 1)
        return ChatResponse(message, FinishReason(reason), [], usage, confidence=confidence)

    def fill(self, schema, text, at, confidence):
        if fields := schema.get("properties"):
            return {n: self.fill(own, text, f"{at}/{n}", confidence) for n, own in fields.items()}
        if "items" in schema:
            found = re.findall(r"Item: (.*?)\s+costs (\d+\.\d\d)", text)
            for index, (_, amount) in enumerate(found):
                confidence |= {f"{at}/{index}/name": 1, f"{at}/{index}/amount": float(amount) / 1e3}
            return [{"name": name, "amount": amount} for name, amount in found]
        found = re.search(PATTERNS[at.rpartition("/")[2]], text)
        confidence[at] = 0.3 if "perhaps" in text else 0.9
        return found and found[1]


def prose(pages):
    sentence = "The supplier keeps its records in good order and shows them on request."
    return ["\n\n".join([f"{sentence} {sentence}"] * 12) for _ in range(pages)]


def test_a_file_that_fits_is_one_extraction_whose_quotes_name_their_page():
    csi, pages = Reader(), ["Item: Nut costs 1.50", "", "We give notice of 30 days.\nTotal 1.50"]
    csi.read_concurrent = StubCsi().read_concurrent
    found = csi.extract_document("m", File("a.txt", "\f".join(pages).encode()), Bill)
    assert len(csi.requests) == 1
    notice = found.value.terms.notice
    assert (notice, notice.source, notice.page, notice.start, notice.end) == (
        "30 days",
        2,
        3,
        18,
        25,
    )
    assert found.pages == {
        "/terms/notice": 3,
        "/lines/0/name": 1,
        "/lines/0/amount": 1,
        "/total": 3,
    }
    assert found.confidence["/terms/notice"] == 0.9


@pytest.mark.parametrize("seed", range(12))
def test_a_list_has_each_line_once_and_at_its_own_place_wherever_the_seams_fall(seed):
    seeded = random.Random(seed)
    # Few names and amounts make many equal lines. A record may also cross a line or a page.
    names, amounts = ["Nut", "Wing Nut", "Nut 12", "Bolt"], ["1.50", "20.00", "15.00"]
    lines = [(seeded.choice(names), seeded.choice(amounts)) for _ in range(400)]
    lines = lines[:1] * 400 if seed < 4 else lines
    inner, outer = [(" ", "\n"), ("\t", "\n"), ("\n", "\n\n"), (" ", ". ")][seed % 4]
    pages, places = [""], []
    for name, amount in lines:
        places.append((len(pages) - 1, len(pages[-1]) + len("Item: ")))
        pages[-1] += f"Item: {name}"
        if inner == "\n" and seeded.random() < 0.03:
            pages.append("")
        pages[-1] += f"{inner}costs {amount}{outer}"
        pages += [""] * (seeded.random() < 0.02)
    found = Reader(most_items=seeded.choice([50, 1_000])).extract_document("m", pages, list[Line])
    assert [(line.name, str(line.amount)) for line in found.value] == lines
    assert [(line.name.source, line.name.start) for line in found.value] == places
    confidences = [found.confidence[f"/{index}/amount"] for index in range(400)]
    assert confidences == [float(amount) / 1e3 for _, amount in lines]


@pytest.mark.parametrize(
    ("head", "gap"),
    [("Service\tPrice", "\t"), ("For our service:\nWhat\tPrice", "\t"), ("Our service", " ")],
)
def test_a_line_is_not_mistaken_for_a_title_that_has_its_word(head, gap):
    rows = [f"Item: Service{gap}costs {n}.25\n" for n in range(101, 301)]
    pages = [f"{head}\n{''.join(rows[start : start + 50])}" for start in range(0, 200, 50)]
    found = Reader().extract_document("m", pages, list[Line]).value
    assert [int(line.amount) for line in found] == list(range(101, 301))
    for line in found:
        text = pages[line.name.source][line.name.end :]
        assert text.startswith(f"{gap}costs {line.amount}")


@pytest.mark.parametrize("seed", range(6))
def test_rows_that_share_words_and_digits_with_their_neighbours_count_once(seed):
    seeded, names = random.Random(seed), ["Travel", "Service", "Travel to the Service"]
    rows = [(seeded.choice(names), seeded.choice(["1.00", "100.00", "20.00"])) for _ in range(150)]
    page = "Service\tPrice\n" + "".join(f"Item: {name}\tcosts {n}\n" for name, n in rows)
    found = Reader(context=2_000).extract_document("m", [page], list[Line]).value
    assert [(line.name, str(line.amount)) for line in found] == rows
    assert [line.name.start for line in found] == [at.end() for at in re.finditer("Item: ", page)]


@pytest.mark.parametrize(
    "kept", [slice(7), slice(-7, None), slice(None, None, 3)], ids=["first", "last", "some"]
)
def test_a_model_that_skips_rows_of_a_table_is_shown_them_again(kept):
    class Tired(Reader):
        def fill(self, *given):
            return super().fill(*given)[kept]

    pages = ["What\tPrice\n" + "".join(f"Item: Nut\tcosts {n}.50\n" for n in range(300))]
    found = Tired().extract_document("m", pages, list[Line])
    assert [int(line.amount) for line in found.value] == list(range(300))


class Small(Reader):
    """Like the default model, it has a window, and hesitantly finds items where there are none."""

    failure = "The model gave nonsense."

    def _document_window_concurrent(self, requests):
        return [2_000]

    def fill(self, schema, text, at, confidence):
        if "items" not in schema:
            return super().fill(schema, text, at, confidence)
        if "§" in text:
            raise CsiError(self.failure)
        found = re.findall(r"(?m)^(Item: |Sum\t|Dear )([^\t\n]*)\t?\D*(\d+\.\d\d)", text)
        found = found[: schema.get("maxItems")]
        for index, (kind, _, _) in enumerate(found):
            confidence[f"{at}/{index}"] = 0.9 if kind == "Item: " else 0.05
        return [{"name": name or "Sum", "amount": amount} for _, name, amount in found]


def table(rows):
    return "What\tKind\tPrice\n" + "".join(
        f"Item: Nut\tsteel\t{n}.50\n" for n in range(1, rows + 1)
    )


@pytest.mark.parametrize(("rows", "terms"), [(3, 0), (3, 2), (16, 0), (90, 2)])
def test_what_a_small_model_squeezes_out_of_the_text_around_a_table_is_no_item(rows, terms):
    letter = "Dear customer 77.00\n\n" * bool(terms) + f"{table(rows)}Sum\t\t999.00"
    pages = [letter, *prose(terms), "§ 1" * bool(terms)]
    csi = Small()
    found = csi.extract_document("m", pages, list[Line]).value
    assert [int(line.amount) for line in found] == list(range(1, rows + 1))
    is_at_once = csi.requests[0].params.response_format.name == "list"
    assert is_at_once is (rows <= 15 and not terms)


def test_an_item_outside_a_table_is_kept_in_its_place_if_the_model_is_sure_of_it():
    pages = ["Item: Fee\t0.50", *prose(2), table(2), *prose(2), "Item: Tip\t3.50\nItem: Tax\t4.50"]
    found = Small().extract_document("m", pages, list[Line]).value
    assert [line.name for line in found] == ["Fee", "Nut", "Nut", "Tip", "Tax"]


def test_a_failure_is_not_passed_over_where_no_table_has_given_the_list():
    with pytest.raises(CsiError, match="nonsense"):
        Small().extract_document("m", ["Item: Fee\t0.50", *prose(2), "§ 1"], list[Line])


def test_an_outage_is_never_passed_over():
    csi = Small()
    csi.failure = "The server is down."
    with pytest.raises(CsiError, match="down"):
        csi.extract_document("m", [table(3), *prose(2), "§ 1"], list[Line])


@pytest.mark.parametrize("head", ["# Order 7\nWhat\tKind\tPrice", "Ref\tA-1\n\tKind\tPrice"])
def test_a_table_is_shown_with_its_heading_and_its_own_head(head):
    csi = Small()
    csi.extract_document("m", [table(90).replace("What\tKind\tPrice", head)], list[Line])
    shown = [request.messages[-1].content for request in csi.requests]
    assert all("Kind\tPrice\n" in text for text in shown if "Item" in text)
    assert shown[0].startswith("# Order 7\nWhat") is ("Order" in head)


def test_a_value_that_stands_twice_in_its_row_makes_no_row_seem_skipped():
    class Amounts(Reader):
        def fill(self, schema, text, at, confidence):
            return re.findall(r"(?m)\t(\S+)$", text)

    page = "".join(f"Part A\t1\t{n}.50\t{n}.50\n" for n in range(11, 71))
    assert len(Amounts(context=1_000).extract_document("m", [page], list[Decimal]).value) == 60


def test_a_sum_is_first_looked_for_below_the_table_and_a_zero_that_is_not_there_is_none():
    class Sum(BaseModel):
        due: Decimal

    class Unsure(Small):
        def fill(self, schema, text, at, confidence):
            found = re.search(r"Total (\S+)", text)
            confidence["/due"] = 0.2 if found else 0.9
            return {"due": found[1] if found else "0"}

    pages = [*prose(3), f"{table(5)}\nTotal 17.50", *prose(3)]
    assert Unsure().extract_document("m", pages, Sum).value.due == Decimal("17.50")


def test_a_single_value_is_looked_for_where_it_is_likeliest_and_the_surest_answer_wins():
    csi, pages = Reader(), prose(300)
    pages[40] += "\n\n# Ending\n\nThe period is perhaps a notice of 5 days."
    pages[217] += "\n\n# Ending\n\nThe period is surely a notice of 90 days."
    notice = csi.extract_document("m", pages, Terms).value.notice
    assert (notice, notice.source) == ("90 days", 217)
    assert pages[217][notice.start : notice.end] == notice
    assert len(csi.requests) == 3


def test_a_value_is_found_where_no_word_points_to_it():
    class Brief(BaseModel):
        notice: Quote = Field(validation_alias="zzz")

    pages = prose(9)
    pages[5] += " They give notice of 7 days."
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PATTERNS, "zzz", PATTERNS["notice"])
        assert Reader().extract_document("m", pages, Brief).value.notice.page == 6


@pytest.mark.parametrize("pages", [[], [" "], prose(1), prose(9)], ids=len)
def test_a_value_that_is_nowhere_is_none_or_its_default_or_an_error(pages):
    class Lenient(BaseModel):
        terms: Terms | None
        total: Decimal = Decimal(7)

    class Strict(BaseModel):
        total: Decimal

    assert Reader().extract_document("m", pages, Lenient).value == Lenient(terms=None)
    with pytest.raises(CsiError, match="does not give 'total', which Strict requires"):
        Reader().extract_document("m", pages, Strict)


def test_an_unsure_number_that_the_text_lacks_is_not_taken():
    replies = [['{"total": "99"}', Assessment({"/total": sure})] for sure in (0.1, 0.9)]
    csi = ScriptedCsi(*replies)
    totals = [csi.extract_document("m", ["Ninety-nine."], Bill).value.total for _ in replies]
    assert totals == [None, 99]


@pytest.mark.parametrize(("given", "confidence"), [("Acme", 0.1), ("", 0.9)])
def test_a_required_string_is_not_made_up(given, confidence):
    csi = ScriptedCsi([json.dumps(given), Assessment({"": confidence})])
    with pytest.raises(CsiError, match="does not give"):
        csi.extract_document("m", ["No seller."], str)


def test_a_string_is_found_in_a_script_without_spaces():
    csi = ScriptedCsi(['"山田商事"', Assessment({"": 0.3})])
    assert csi.extract_document("m", ["請求書", "売主は山田商事です。"], str).pages == {"": 2}


def test_a_quote_that_the_model_was_forced_to_is_not_taken():
    csi = ScriptedCsi(['{"notice": "Title"}', Assessment({"/notice": 1e-5})])
    assert csi.extract_document("m", ["Title"], Terms).value.notice is None


def test_the_work_grows_with_the_length():
    work = [Reader().extract_document("m", prose(n), Bill).usage.prompt for n in (5, 50)]
    assert 9 < work[1] / work[0] < 11


def test_validators_see_the_whole_and_no_part():
    class Checked(BaseModel):
        lines: list[Line] = Field(min_length=300)
        total: Decimal

        @model_validator(mode="after")
        def adds_up(self):
            assert sum(line.amount for line in self.lines) == self.total, "it does not add up"
            return self

    pages = ["Item: Nut costs 1.50\n" * 100] * 3
    assert Reader().extract_document("m", [*pages, "Total 450.00"], Checked).value.total == 450
    with pytest.raises(CsiError, match="does not add up"):
        Reader().extract_document("m", [*pages, "Total 451.00"], Checked)


def test_a_reply_that_no_part_is_small_enough_for_names_the_setting():
    with pytest.raises(CsiError, match=r"limits\.default-max-tokens"):
        Reader(most_items=2).extract_document("m", ["Item: Nut costs 1.50\n" * 100], list[Line])


def test_a_runaway_reply_for_a_single_value_counts_only_if_its_passage_is_the_likelier():
    pages = ["# Notice\n\nThe period of notice is 30 days.", *prose(2)]
    answer, runaway = '{"notice": "30 days"}', ["{", FinishReason.LENGTH]
    csi = ScriptedCsi(CsiError("Too long."), answer, runaway, runaway)
    assert csi.extract_document("m", pages, Terms).value.notice == "30 days"
    csi = ScriptedCsi(CsiError("Too long."), runaway, *['{"notice": "records"}'] * 9)
    with pytest.raises(CsiError, match="Raise max_tokens"):
        csi.extract_document("m", pages, Terms)


def test_a_failure_on_a_less_likely_passage_does_not_cost_the_answer():
    class Erring(Reader):
        def reply(self, request):
            if "records" in request.messages[-1].content:
                raise CsiError("The model gave nonsense.")
            return super().reply(request)

    pages = ["# Notice\n\nThe period is a notice of 30 days. " + "Yes. " * 9, "# Rest", *prose(9)]
    assert Erring().extract_document("m", pages, Terms).value.notice == "30 days"
    with pytest.raises(CsiError, match="nonsense"):
        Erring().extract_document("m", pages[1:], Terms)


def test_a_failure_that_is_not_about_length_comes_through_after_a_few_tries():
    csi = ScriptedCsi(*[CsiError("No such model.")] * 6)
    with pytest.raises(CsiError, match="No such model"):
        csi.extract_document("m", prose(300), Bill)


def test_a_part_reads_a_doubtful_spelling_as_the_whole_document_would():
    csi, pages = Reader(), prose(30)
    pages[3] += " A fee of 12,50 € is due on 25/04/2026."
    pages[20] += "\n\n# Sum\n\nThe total is 1.234, as of 03/04/2026."
    csi.extract_document("m", pages, Bill)
    asked = next(r for r in csi.requests if "1.234" in r.messages[-1].content)
    source = Source(asked.params.sources, one_document=True)
    assert source.amount("1.234") == 1234
    assert source.moment("03/04/2026", set()) == (date(2026, 4, 3), None)
    assert "12,50" not in asked.messages[-1].content


def test_a_part_gets_the_instructions_its_share_of_each_example_and_its_tables_head():
    example = Bill(terms=Terms(notice=None), lines=[Line(name="Pin", amount=2)], total=2)
    csi, pages = Reader(), ["What\tPrice\n" + "Item: Nut\tcosts 1.50\n" * 300]
    options = {"instructions": "Be exact.", "examples": [("Pin 2", example)], "locale": "de_DE"}
    csi.extract_document("m", pages, Bill, ChatParams(seed=1), **options)
    system, _, shown, text = csi.requests[2].messages
    assert system.content.startswith("Be exact.")
    assert json.loads(shown.content) == {"lines": [{"name": "Pin", "amount": "2"}]}
    assert text.content.startswith("What\tPrice\nItem: Nut\t")
    assert (csi.requests[2].params.locale, csi.requests[2].params.seed) == ("de_DE", 1)


def test_a_dict_gathers_its_keys_and_a_class_may_hold_itself():
    class Node(BaseModel):
        prices: dict[str, int]
        child: "Node | None" = None

    class Prices(StubCsi):
        def _document_window_concurrent(self, requests):
            return [100]

        def chat_concurrent(self, requests):
            found = (re.findall(r"(\S+)=(\d+)", r.messages[-1].content) for r in requests)
            texts = (json.dumps({"prices": {k: int(v) for k, v in own}}) for own in found)
            return ScriptedCsi(*texts).chat_concurrent(requests)

    pages = [f"a/{n}={n} {page}" for n, page in enumerate(prose(3))]
    found = Prices().extract_document("m", pages, Node)
    assert found.value == Node(prices={"a/0": 0, "a/1": 1, "a/2": 2})
    assert found.pages["/prices/a~12"] == 3


def test_a_recording_replays_a_document_that_was_read_in_parts(tmp_path):
    pages = [*prose(3), "Item: Nut costs 1.50\nTotal 1.50"]
    recording = RecordingCsi(Reader())
    found = recording.extract_document("m", pages, Bill)
    recording.save(tmp_path / "calls.json")
    assert ReplayCsi(tmp_path / "calls.json").extract_document("m", pages, Bill) == found
    assert found.value.lines == [Line(name="Nut", amount="1.50")]


def test_one_text_in_place_of_the_pages_is_refused():
    with pytest.raises(TypeError, match=r"write \[text\]"):
        Reader().extract_document("m", "Total 1.50", Bill)


def test_the_alias_says_how_much_is_read_at_once():
    models = {"default": DEFAULT_MODEL, "big": "any/other"}
    models["whole"] = {"source": DEFAULT_MODEL, "document-window": 0}
    inference = Inference(Settings(models=models))
    assert list(map(inference.document_window, models)) == [2_000, 0, 0]


def test_a_host_reads_in_parts_what_another_server_finds_too_long(tmp_path):
    class Sum(BaseModel):
        total: Decimal

    def answer(body):
        text = body["messages"][-1]["content"]
        if len(text) > 5_000:
            return Plain(400, {"error": {"message": "Long.", "code": "context_length_exceeded"}})
        return says(json.dumps({"total": "1.234" if "1.234" in text else None}))

    pages = prose(30)
    pages[3] += " A fee is 12,50 €."
    pages[20] += "\n\n# Sum\n\nThe total is 1.234."
    with model_server() as server:
        server.script(answer)
        settings = Settings(models={"big": {"source": "big", "url": server.url}}, data_dir=tmp_path)
        with EmbeddedHost.open(settings) as host, host.csi() as csi:
            found = csi.extract_document("big", pages, Sum)
    assert (found.value.total, found.pages) == (1234, {"/total": 21})
