import csv
import io
import json
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest
from click.testing import CliRunner
from openpyxl.utils.escape import unescape
from pydantic import BaseModel

from pharia_host.cli import main
from pharia_host.datasets import spreadsheets
from pharia_host.datasets.callee import CalleeLost, LocalCallee
from pharia_skill.csi.numerals import loads
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.definition import _written_schema
from tests.support.model_servers import model_server, says
from tests.support.small_skills import answering


class Address(BaseModel):
    city: str


class Line(BaseModel):
    name: str
    amount: Decimal


class Order(BaseModel):
    address: Address | None = None
    lines: list[Line] = []
    tags: list[str] = []
    error: str | None = None
    confidence: dict[str, float] = {}


def cells_of(path):
    if path.suffix == ".csv":
        return list(csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")))
    book = openpyxl.load_workbook(path, data_only=True)
    return [list(row) for sheet in book for row in sheet.values]


@pytest.fixture
def written(tmp_path):
    def write(ending, model, *results):
        path, place = tmp_path / f"out{ending}", SchemaPlace.of(model and _written_schema(model))
        numbered = [{"row": row, **result} for row, result in enumerate(results, 1)]
        with path.open("wb") as file:
            spreadsheets.write_spreadsheet(file, path, numbered, place)
        return cells_of(path)

    return write


def test_nested_fields_are_columns_records_are_rows_and_a_failure_is_a_row(written, tmp_path):
    lines = [{"name": "Tür", "amount": "-1.50"}, {"name": "Nut", "amount": "2"}]
    full = {"address": {"city": "Oslo"}, "lines": lines, "tags": ["a", "b"], "error": "mine"}
    assert [
        ",".join(row)
        for row in written(
            ".csv",
            Order,
            {
                "output": full | {"confidence": {"/lines/1/amount": 0.5}},
                "pages": {"/lines/0/name": 3},
            },
            {"error": "It broke.", "acted": True},
            {"output": {"address": None, "lines": [], "tags": ["a;b"], "confidence": {}}},
        )
    ] == [
        "row,error,acted,address.city,lines.name,lines.name.page,lines.amount,"
        "lines.amount.confidence,tags,output.error",
        "1,,,Oslo,Tür,3,-1.50,,a; b,mine",
        "1,,,Oslo,Nut,,2,0.5,a; b,mine",
        "2,It broke.,TRUE,,,,,,,",
        '3,,,,,,,,["a;b"],',
    ]
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfrow,")


def test_two_lists_follow_one_another_and_quotes_get_a_row_each(written):
    output = {"a": [{"x": 1}, {"x": 2}], "quotes": ["p", "q"]}
    rows = written(".xlsx", None, {"output": output, "pages": {"/quotes/0": 4, "/quotes/1": 9}})
    assert [row[2:] for row in rows] == [
        ["a.x", "quotes", "quotes.page"],
        *([1, None, None], [2, None, None], [None, "p", 4], [None, "q", 9]),
    ]


@pytest.mark.parametrize(
    ("kind", "given", "cell"),
    [
        (Decimal, '"1468.20"', 1468.2),
        (Decimal, '"1234567890123456.78"', "1234567890123456.78"),
        (Decimal, '"NaN"', "NaN"),
        (Decimal, '"1E+400"', "1E+400"),
        (int, "123456789012345", 123456789012345),
        (int, "1234567890123456789", "1234567890123456789"),
        (float, "0.1234567890123456789012", "0.1234567890123456789012"),
        (float, "2.50", 2.5),
        (float, "1.234567890123456e-7", 1.234567890123456e-7),
        (float, "1e-40", 1e-40),
        (bool, "false", False),
        (date, '"2026-04-03"', datetime(2026, 4, 3)),
        (date, '"1850-04-03"', "1850-04-03"),
        (datetime, '"2026-04-03T10:30:00Z"', datetime(2026, 4, 3, 10, 30)),
        (datetime, '"2026-04-03T10:30:00+02:00"', "2026-04-03 10:30:00+02:00"),
        (str, '"007"', "007"),
        (str, '"2026-04-03"', "2026-04-03"),
        (Decimal | str, '"007"', "007"),
    ],
)
def test_a_value_keeps_its_type_unless_excel_would_change_it(written, kind, given, cell):
    class Output(BaseModel):
        value: kind

    _, (_, _, found) = written(".xlsx", Output, {"output": {"value": loads(given)}})
    assert (found, type(found)) == (cell, type(cell))


@pytest.mark.parametrize("text", ["=1+1", "{=A1}", " @SUM(1)", "-2+3", "\tx", "+49 30"])
def test_a_text_is_no_formula(written, text):
    result = {"output": {text: text}}
    assert [row[2] for row in written(".xlsx", None, result)] == [text, text]
    expected = text if text.startswith("{") else f"'{text}"
    assert [row[2] for row in written(".csv", None, result)] == [expected, expected]


def test_no_formula_appears_where_semicolons_part_the_cells(written):
    assert written(".csv", None, {"output": "a;=1+1; b"})[1][2] == "a;'=1+1; b"


@pytest.mark.parametrize("text", ["a\0\x1b\r\nb", "_x0041_", "<r>&</r>", 'a,"b"', "http://a.test"])
def test_odd_characters_come_back(written, text):
    assert unescape(written(".xlsx", None, {"output": text})[1][2]) == text
    assert written(".csv", None, {"output": text})[1][2] == text


@pytest.mark.parametrize("text", ["ab" * 40_000, "\U0001f600" * 20_000], ids=["ascii", "emoji"])
def test_a_long_text_goes_on_in_further_cells(written, text):
    _, (_, _, *pieces) = written(".xlsx", None, {"output": text})
    assert "".join(pieces) == text
    assert max(len(piece.encode("utf-16-le")) // 2 for piece in pieces) <= 32_767


def test_more_rows_than_a_sheet_holds_go_on_in_the_next(written, monkeypatch):
    monkeypatch.setattr(spreadsheets, "_ROWS", 3)
    rows = written(".xlsx", None, *({"output": n} for n in range(5)))
    assert [row[2] for row in rows] == ["output", 0, 1, "output", 2, 3, "output", 4]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PHARIA_DATA_DIR", str(tmp_path / "data"))
    Path("in").mkdir()
    return lambda *given: CliRunner().invoke(main, ["batch", *given], catch_exceptions=False)


@pytest.mark.parametrize("name", ["out.xls", "out.json", "out"])
def test_an_unknown_ending_is_refused_before_any_work(batch, name):
    result = batch("missing.py", "in", "-o", name)
    assert (result.exit_code, ".jsonl, .csv or .xlsx" in result.stderr) == (2, True)
    assert not Path(name).exists()


@pytest.mark.parametrize("out", [Path("in/out.csv"), Path("in/out.xlsx")], ids=str)
def test_a_batch_goes_on_after_a_kill_and_replaces_no_edited_spreadsheet(batch, out):
    Path("it.wasm").write_bytes(answering("yes"))
    for name in "abc":
        Path(f"in/{name}.txt").write_text(name)
    arguments = ("it.wasm", "in", "-o", str(out), "--field", "text")
    assert batch(*arguments).exit_code == 0
    whole = cells_of(out)
    assert [row[1::2] for row in whole[1:]] == [[f"{name}.txt", "yes"] for name in "abc"]

    rows = Path(f"{out}.jsonl")
    rows.write_text(rows.read_text()[:-9])
    assert "Ran 1 in" in batch(*arguments).stderr
    assert cells_of(out) == whole

    # As after a kill while all rows are run again.
    rows.write_text("")
    assert "Ran 3 in" in batch(*arguments).stderr
    assert cells_of(out) == whole

    out.write_bytes(b"mine")
    assert "it has been edited" in batch(*arguments, "--retry-failed").stderr
    assert out.read_bytes() == b"mine"
    assert "Ran 3 in" in batch(*arguments, "--restart").stderr
    assert cells_of(out) == whole


def test_a_restart_keeps_the_old_spreadsheet_until_the_new_one_is_ready(batch, monkeypatch):
    async def lost(*given):
        raise CalleeLost("The host is gone.")

    Path("it.wasm").write_bytes(answering("yes"))
    Path("in/a.txt").write_text("a")
    (out := Path("out.csv")).write_text("mine")
    arguments = ("it.wasm", "in", "-o", str(out), "--field", "text")
    with monkeypatch.context() as patch:
        patch.setattr(LocalCallee, "call", lost)
        assert "The host is gone" in batch(*arguments, "--restart").stderr
    assert out.read_text() == "mine"
    assert batch(*arguments).exit_code == 0
    assert cells_of(out)[1][-1] == "yes"


SKILL = """
from pydantic import BaseModel
from pharia_skill import Csi, File, Quote, skill

class Input(BaseModel):
    file: File

class Terms(BaseModel):
    notice: Quote

@skill
def terms(csi: Csi, input: Input) -> Terms:
    return csi.extract_document("default", input.file.data.decode().split("|"), Terms).value
"""


def test_a_quote_in_a_skills_output_has_its_page_beside_it(batch):
    Path("terms.py").write_text(SKILL)
    Path("in/a.txt").write_text("Title|Notice is 30 days.")
    with model_server() as model:
        model.script(says(json.dumps({"notice": "30 days"})))
        Path("config.toml").write_text(f'[models.default]\nsource = "big"\nurl = "{model.url}"')
        result = batch("terms.py", "in", "-o", "out.xlsx")
    assert cells_of(Path("out.xlsx")) == [
        ["row", "file", "error", "notice", "notice.page"],
        [1, "a.txt", None, "30 days", 2],
    ], result.stderr
