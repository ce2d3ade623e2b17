import json
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, WithJsonSchema, create_model

from pharia_host.config.limits import Limits
from pharia_host.errors import Conflict, HostError
from pharia_skill import File

Team = Literal["billing", "second_line"]


class Address(BaseModel):
    city: str


class Ticket(BaseModel):
    full_text: str
    count: int = 1
    address: Address | None = None


class Verdict(BaseModel):
    team: Team | None
    words: list[str]
    price: float


class Note(BaseModel):
    text: str


class Scan(BaseModel):
    scan: File
    hint: str = ""


def inputs(rows):
    return [row.problem or json.loads(row.input) for row in rows]


CSV = 'full_text,count\n"Grüße, ""du""\nda",3\nzwei,12\n'
JSONL = '{"full_text": "Grüße, \\"du\\"\\nda", "count": 3}\n{"full_text": "zwei", "count": 12}\n'
MEANT = [{"full_text": 'Grüße, "du"\nda', "count": 3}, {"full_text": "zwei", "count": 12}]


def separated(separator):
    return (
        CSV.replace(",c", f"{separator}c")
        .replace(",3", f"{separator}3")
        .replace(",1", f"{separator}1")
    )


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        *(("a.csv", CSV.encode(name)) for name in ("utf-8-sig", "utf-16")),
        *(("a.csv", CSV.replace("\n", end)) for end in ("\r\n", "\r")),
        *(("a.CSV", separated(separator)) for separator in (";", "\t", "|", ", ")),
        ("a.csv", "sep=;\n" + separated(";")),
        ("a.csv", "Tickets, March\n\n" + CSV.replace("zwei", "\n,\n  \nzwei") + ",\n\n"),
        ("a.csv", CSV.replace("full_text,count", "Full Text ,input.COUNT,")),
        ("a.csv", CSV.replace("zwei", "\ufefffull_text,count\n zwei ").rstrip()),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.txt", JSONL.replace("}\n", "},\n")),
        ("a.json", json.dumps(MEANT, indent=2)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in MEANT)),
        ("a.csv", "sep=:\n" + separated(":")),
        ("a.jsonl", "\n".join(json.dumps({"input": row, "expected": 1}) for row in MEANT)),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(dataset, name, saved):
    rows = dataset(saved, Ticket, name=name)
    assert inputs(rows) == MEANT
    assert rows.digest == dataset(JSONL, Ticket, name="clean.jsonl").digest


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_very_late(dataset, notes, encoding):
    last = "Schöne Grüße für die Bäckerei an der Straße"
    rows = dataset(f"text\n{('a' * 999 + chr(10)) * 400}{last}\n".encode(encoding), Note)
    assert inputs(rows)[-1] == {"text": last}
    assert any("--encoding" in note for note in notes) == (encoding == "cp1252")


def test_a_long_line_of_another_script_is_read_whole(dataset):
    text = "a" + "発" * 200_000
    assert inputs(dataset(f"text\n{text}\n", Note)) == [{"text": text}]


def test_in_a_file_of_one_column_a_comma_is_text(dataset):
    assert inputs(dataset('Text\na, b; c\n"d, e"\n', Note)) == [
        {"text": "a, b; c"},
        {"text": "d, e"},
    ]


@pytest.mark.parametrize(
    ("kind", "cell", "meant"),
    [
        (str, "007", "007"),
        (str, "", ""),
        (int | None, "", None),
        (int, "12345678901234567890", 12345678901234567890),
        (int, "12.0", 12),
        (float, "1299,5", 1299.5),
        (float, "1.299,50", 1299.5),
        (float, "1,299.50", 1299.5),
        (float, "1\u00a0299,5", 1299.5),
        (float, "0,125", 0.125),
        (float, "-3E-05", -0.00003),
        (Decimal, "19,90", "19.90"),
        (bool, "TRUE", True),
        (bool, "no", False),
        (Team, "Second Line", "second_line"),
        (Literal[1, 2], "2", 2),
        (list[Team], "billing, Second_line", ["billing", "second_line"]),
        (list[int], "1|2", [1, 2]),
        (list[str], '["a, b"]', ["a, b"]),
        (list[str], "", []),
        (Address, '{"city": "Oslo"}', {"city": "Oslo"}),
        (date, "2030-01-31", "2030-01-31"),
        (date, "2026/01/13", "2026-01-13"),
        (date, "13 Jan 2026", "2026-01-13"),
        (date, "13.01.2026", "2026-01-13"),
        (datetime, "Jan 13, 2026 3:30 pm", "2026-01-13T15:30:00"),
        (str | float, "007", "007"),
        (str | float, "1,299", "1,299"),
        (float | str, "007", "007"),
        (Annotated[str | None, WithJsonSchema({"type": ["string", "null"]})], "1,5", "1,5"),
    ],
)
def test_a_cell_is_read_by_its_fields_type(dataset, kind, cell, meant):
    model = create_model("Row", value=kind, other=int)
    (row,) = inputs(dataset(f"value;other\n{cell};1\n", model))
    assert (row["value"], type(row["value"])) == (meant, type(meant))


@pytest.mark.parametrize(
    ("kind", "cell", "cause"),
    [
        (float, "1,299", "could be 1299 or 1.2990"),
        (int, "1.000", "could be 1000 or"),
        (int, "1.5", "not a whole number"),
        (int, "10²", "not a number"),
        (float, "NaN", "not a number"),
        (float, "1e999", "not a number"),
        (bool, "maybe", "not true or false"),
        (date, "46085", "not a date"),
        (date, "03/04/2026", "could be 2026-03-04 or 2026-04-03"),
        (list[str], "Paris, Texas", "one item or several"),
        (Address, "Oslo", "not valid JSON"),
    ],
)
def test_a_cell_that_is_unclear_is_refused_by_line_and_column(dataset, kind, cell, cause):
    model = create_model("Row", value=kind, other=int)
    (problem,) = inputs(dataset(f"value;other\n\n{cell};1\n", model))
    assert problem.startswith(f"Line 3: In the column 'value', '{cell}' ")
    assert cause in problem


def test_a_bad_row_costs_only_itself(dataset):
    table = 'full_text,count,address.city\n"open,1,\nb,2,Oslo\nc,d,3,x\n"e",,\n'
    unclosed, b, wide, e = inputs(dataset(table, Ticket))
    assert unclosed.startswith("Line 2: Its quotation marks")
    assert wide.startswith("Line 4: The header has 3 cells, and this row has 4.")
    assert [b, e] == [
        {"full_text": "b", "count": 2, "address": {"city": "Oslo"}},
        {"full_text": "e"},
    ]
    saved = b'\xef\xbb\xbf{"text": \n{"text": "\xff"}\n{"text": "\xe2\x80\xa8"}'
    cut, damaged, good = inputs(dataset(saved, Note, name="a.jsonl", encoding="utf-8"))
    assert cut.startswith("Line 1: It is not valid JSON")
    assert damaged.startswith("Line 2: It has bytes")
    assert good == {"text": "\u2028"}


@pytest.mark.parametrize(
    ("saved", "output", "cause"),
    [
        ("", None, "has no rows"),
        ("text\n", None, "has no rows"),
        ("txet,b\na,b\n", None, r"no column for 'text' \(its columns: 'txet', 'b'\)"),
        ("text,Text\na,b\n", None, "fill the same field"),
        ("{\n" + '"text": "a",\n' * 100, None, "over 1,000 characters; write one row a line"),
        (b"PK\x03\x04" + bytes(range(256)), None, "not text"),
        ("text\n" + "a" * 2000, None, "limits.request-body"),
        ("text,team\na,billing\n", Verdict, "no column called expected.FIELD"),
        ("text,expected.taem\na,billing\n", Verdict, "'expected.taem' names no field"),
        ('{"text": "a"}', Verdict, 'Line 1: It is not {"input"'),
        ('{"input": {}, "expected": {"taem": 1}}', Verdict, "'taem', which the output lacks"),
        ('{"input": {}, "expected": {}}', Verdict, "expects nothing"),
    ],
)
def test_a_file_of_no_use_is_refused_with_the_cause(dataset, saved, output, cause):
    with pytest.raises(HostError, match=cause):
        dataset(saved, Note, output, limits=Limits(request_body=1000))


def test_labels_are_read_by_the_outputs_types(dataset, notes):
    table = "id,text,Expected.Team,expected.words,expected.price\n1,a,BILLING,x;y,2.5\n2,b,,,\n"
    assert [row.written.expected for row in dataset(table, Note, Verdict)] == [
        {"team": "billing", "words": ["x", "y"], "price": 2.5},
        {"team": None, "words": []},
    ]
    assert set(notes) == {"The skill has no field for these columns: 'id'."}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/.DS_Store").write_text("hidden")
    (tmp_path / "in/b.txt").write_bytes("é\r\n".encode("utf-16"))
    (tmp_path / "in/sub/a.bin").write_bytes(bytes(range(256)))
    return tmp_path / "in"


def test_a_folders_files_feed_a_text_or_a_file_field(dataset, folder):
    assert inputs(dataset(None, Note, name="in")) == [
        {"text": "é\n"},
        "sub/a.bin: The skill takes text, and it is not text.",
    ]
    rows = list(dataset(None, Scan, name="in"))
    assert [row.written.file for row in rows] == ["b.txt", "sub/a.bin"]
    assert Scan.model_validate_json(rows[1].input).scan == File("a.bin", bytes(range(256)))
    with pytest.raises(HostError, match="fills 'hint', and the skill also needs scan"):
        dataset(None, Scan, name="in", field="hint")


def test_a_cell_names_a_file_whose_bytes_are_part_of_the_data(dataset, folder):
    rows = dataset("scan\nin\\sub\\a.bin\ngone.pdf\n", Scan)
    found, missing = rows
    assert Scan.model_validate_json(found.input).scan.data == bytes(range(256))
    assert "gone.pdf: No such file" in missing.problem
    (folder / "sub/a.bin").write_text("edited")
    assert dataset(None, Scan).digest != rows.digest
    with pytest.raises(Conflict, match="changed while"):
        list(rows)


@pytest.mark.parametrize("name", ["../secret.txt", "{}/secret.txt", "link.txt", ".env"])
def test_a_data_set_names_only_files_below_its_folder_unless_more_are_allowed(
    dataset, folder, name
):
    (folder.parent / "secret.txt").write_text("secret")
    (folder / ".env").write_text("secret")
    (folder / "link.txt").symlink_to("../secret.txt")
    content = f"scan\n{name.format(folder.parent)}\n"
    (refused,) = dataset(content, Scan, name="in/data.csv")
    assert (refused.input, "--allow-files" in refused.problem) == (b"", True)
    (read,) = dataset(content, Scan, name="in/data.csv", allowed=[folder.parent.resolve()])
    assert Scan.model_validate_json(read.input).scan.data == b"secret"


def test_a_link_out_of_a_folder_of_texts_is_not_followed(dataset, folder):
    (folder.parent / "secret.txt").write_text("secret")
    (folder / "a.txt").symlink_to("../secret.txt")
    assert "--allow-files" in inputs(dataset(None, Note, name="in"))[0]


def test_a_row_that_equals_the_header_is_kept_unless_it_cannot_be_data(dataset, notes):
    assert inputs(dataset("text\na\ntext\n", Note)) == [{"text": "a"}, {"text": "text"}]
    assert inputs(dataset("n\n1\nn\n2\n", create_model("Row", n=int))) == [{"n": 1}, {"n": 2}]
    assert "Line 3 repeats the header, and is left out." in notes


def test_json_keeps_its_digits_and_a_row_that_no_host_would_take_costs_only_itself(dataset):
    saved = ["1.10", "NaN", "Infinity", "1e999", '"\\ud800"', "[[[1]]]", "7"]
    rows = list(dataset("\n".join(saved), name="a.jsonl", limits=Limits(json_nesting=2)))
    assert [row.input for row in rows] == [b"1.10", b"null", b"", b"", b"", b"", b"7"]
    assert [row.problem[:7] for row in rows[2:6]] == [f"Line {n}:" for n in (3, 4, 5, 6)]
