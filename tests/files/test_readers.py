import codecs
import json
import os
import zlib

import pytest

from pharia_host.documents.sources import find_files, found_records
from pharia_host.files.readers import read_content, read_pages
from pharia_host.files.text import FileContent, Unreadable
from pharia_skill.csi import Image, Text
from tests.files.pdfs import partly_scanned, pdf

PROSE = "Der Käse ist „groß“ – 5 €.\n\nÇa va?\n"
SAVES = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-8 with two marks": lambda text: codecs.BOM_UTF8 + text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "doubled cr": lambda text: text.replace("\n", "\r\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "colour codes": lambda text: f"\x1b[1;32m{text}\x1b[0m".encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}


def text_of(name, data, *more):
    (item,) = read_content(name, data, *more).items
    return item.text


def records(data):
    data = data.encode() if isinstance(data, str) else data
    return [
        (found.name, found.content)
        if isinstance(found.content, FileContent)
        else f"{found.origin}: {found.content}"
        for found in found_records(data, "f", "f.jsonl", 1)
    ]


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_every_format_reads_the_same_however_it_was_saved(save):
    assert read_content("a.txt", save(PROSE)) == FileContent([Text(PROSE)])
    markdown = save(f"---\nby: Zoë\n---\n{PROSE}")
    assert read_content("a.MD", markdown) == FileContent([Text(PROSE)], {"by": "Zoë"})
    page = save(f"<meta charset='utf-8'><p>{PROSE}".replace("\n\n", "\n<p>"))
    assert text_of("a.html", page) == PROSE.strip()
    line = json.dumps({"name": "ä", "text": PROSE}, ensure_ascii=False)
    assert records(save(f"\n{line}\n \n\n")) == [("ä", FileContent([Text(PROSE)]))]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", PROSE.encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.txt", codecs.BOM_UTF8 + b" \r\n", "it is empty"),
        ("a.txt", b"One line of text.\n" * 20 + b"Tw\0o", "line 21 holds a NUL"),
        ("a.txt", b"{\\rtf1\\ansi Hello}", "RTF"),
        ("a.txt", b"\x14\0\0\0\x08\0" + zlib.compress(PROSE.encode()), "not text"),
        ("a.odt", b"PK\x03\x04\x14\0\0\0", "save it as .docx"),
        ("a.docx", b"PK\x03\x04\x14\0\0\0", "damaged, or is no Word file"),
        ("a.xlsx", bytes.fromhex("d0cf11e0a1b11ae1"), "password or an old format"),
        ("a.png", b"\x89PNG\r\n", "no image that can be read"),
        ("a.csv", b'a,b\n1,"open\n2,3\n', "not valid CSV.*quotation marks"),
        ("a.csv", b",,\n,,\n", "all empty"),
        ("a.html", b"<div>" * 2000 + b"Text", "nested too deeply"),
        ("a.md", b"---\ntitle: One: two\n---\nText", "not valid YAML.*quotes"),
        ("a.md", b"---\na: &a [1]\nb: *a\n---\nText", "alias"),
        ("a.html", b"<div id=app></div><script>run()</script>", "shows no text"),
        ("a.pdf", b"<html>Sign in first</html>", "not a PDF"),
        ("a.pdf", pdf("Hello")[:200], "damaged PDF"),
        ("a.pdf", pdf("", ""), "holds no text"),
        ("a.pdf", pdf("Hello", password="secret"), "needs a password"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_right_is_refused_with_its_cause(name, data, cause):
    with pytest.raises(Unreadable, match=cause):
        read_content(name, data)


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html", "a.csv"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Der Käse ist „groß“ – und er kostet 5 €.", "cp1252"),
        ("Привет! Это обычный русский текст.", "cp1251"),
        ("これは普通の日本語の文章です。", "cp932"),
    ],
)
def test_an_old_encoding_is_guessed_and_named_unless_it_is_given(name, text, encoding):
    guessed = read_content(name, text.encode(encoding))
    assert guessed.items == [Text(text)]
    assert codecs.lookup(guessed.guessed_encoding).name == encoding
    for data in (text.encode(encoding), text.encode(), text.encode("utf-16")):
        given = read_content(name, data, encoding=encoding)
        assert (given.items, given.guessed_encoding) == ([Text(text)], None)


def test_a_log_loses_its_terminal_codes_however_many_they_are():
    log = "\x1b[32mok\x1b(B\x1b[m\x1b[K 1\n\x1b[?25l\x1b]0;title\a" * 50
    assert read_pages("a.log", log.encode()) == ["ok 1\n" * 50]


def test_a_given_encoding_overrides_the_guess():
    assert read_content("a.txt", b"Der K\xe4se", encoding="cp1253").items == [Text("Der Kδse")]
    with pytest.raises(Unreadable, match="not valid utf-8"):
        read_content("a.txt", b"Der K\xe4se", encoding="utf-8")
    with pytest.raises(Unreadable, match="no encoding called 'zip'"):
        read_content("a.txt", b"Der K\xe4se", encoding="zip")


@pytest.mark.parametrize("text", ["naïve", "20 °C, 5 µm", "è più così", "Grüße\n" * 50 + "\udcff"])
def test_a_skill_gets_no_text_from_an_unlikely_guess_that_nobody_is_told_of(text):
    data = text.encode("utf-8" if "\udcff" in text else "cp1252", "surrogateescape")
    assert read_content("a.txt", data).guessed_encoding
    with pytest.raises(Unreadable, match=r"not Unicode.*save it as UTF-8"):
        read_pages("a.txt", data)


def test_a_skill_reads_prose_in_an_old_encoding():
    text = (
        "Sehr geehrte Damen und Herren, für die Lieferung der Möbel möchten wir uns bedanken. "
        "Die Größe stimmt, aber die Tür ist beschädigt. Wir würden sie gern zurückgeben, und "
        "wären für eine schnelle Lösung dankbar. Schöne Grüße aus Köln."
    )
    assert read_pages("a.txt", text.encode("cp1252")) == [text]


def test_a_declared_charset_reads_other_scripts():
    page = '<meta http-equiv="Content-Type" content="text/html; charset=windows-1251"><p>Привет'
    assert text_of("a.htm", page.encode("cp1251")) == "Привет"
    assert text_of("a", "<b>文章</b>".encode("shift_jis"), "text/html", "shift_jis") == "文章"
    assert text_of("a.htm", b"<meta charset=zip>caf\xe9") == "café"


def test_front_matter_keeps_what_its_author_meant():
    front = (
        "lang: no\nat: 12:30\nzip: 01234\nn: -3\nx: 1.5\ns: '7'\nok: true\nday: 2024-05-01\nnone:\n"
    )
    assert read_content("a.md", f"---\n{front}tags: [a, 1]\n---\n\n# A".encode()) == FileContent(
        [Text("# A")],
        {"lang": "no", "at": "12:30", "zip": "01234", "n": -3, "x": 1.5, "s": "7", "ok": True}
        | {"day": "2024-05-01", "none": None, "tags": ["a", 1]},
    )


def test_a_placeholder_in_front_matter_stays_text():
    data = b"---\nmade: {{date}}\nby: [{{ user.name }}, Al]\nsize: {w: 1}\n---\nText"
    expected = {"made": "{{date}}", "by": ["{{ user.name }}", "Al"], "size": {"w": 1}}
    assert read_content("a.md", data).metadata == expected


def test_text_between_two_rules_is_no_front_matter():
    text = "---\nA motto, and nothing more.\n---\nText"
    assert read_content("a.md", text.encode()) == FileContent([Text(text)])


def test_html_gives_what_a_browser_shows():
    page = """<html><head><title>A &amp;
        B</title><style>p { color: red }</style>
        <body><!-- note --><h1>Big <i>ne</i>ws</h1>
        <script>document.write("<p>no</p>")</script><svg><title>icon</title></svg>
        <p>One&nbsp;line,
           wrap&shy;ped.<br>Two &lt; three
        <ul><li>first<li>second</ul>
        <table><tr><th>a<th>b<tr><td>1<td>2</table><pre>
if x:
    <b>y</b></pre>end"""
    text = "# Big news\n\nOne line, wrapped.\nTwo < three\n\n- first\n- second\n\na\tb\n1\t2\n\n"
    expected = FileContent([Text(text + "if x:\n    y\n\nend")], {"title": "A & B"})
    assert read_content("a.html", page.encode()) == expected


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ('<i style="color: red; DISPLAY : none">007</i>7<b hidden>no</b>', "7"),
        ('<body style="display:none"><p hidden="until-found">Soon', "Soon"),
        ("2<sup>10</sup> at 10<sup>-3</sup> on the 1<sup>st</sup>", "2^10 at 10^-3 on the 1st"),
        ("<del>4<b>9</b></del><ins>39</ins> or <s>1 </s>2", "~~49~~ 39 or ~~1~~ 2"),
        ('<i style="text-decoration: line-through">49</i>39', "~~49~~ 39"),
        ("H<sub>2</sub>O is 11<sub>2</sub>, <sup>1</sup>25", "H2O is 11_2, ^(1)25"),
        ("<input type=checkbox>Yes<input type=radio checked>No", "☐ Yes ☒ No"),
        ("<select><option>1<option selected>2</select>", "2"),
        ("Sum<input value=12><input type=hidden value=7>", "Sum 12"),
        ("<ol type=a><li>x<li value=4>y<li>z</ol><h2>End</h2>", "a. x\nd. y\ne. z\n\n## End"),
        ("<math><mfrac><mn>3</mn><mn>4</mn></mfrac></math>", "(3)/(4)"),
        ("<?xml version='1.0'?><div>a_b</div><div>*c*</div>", "a_b\n*c*"),
        ("<ol start=3><li>a<ul><li>b</ul><li>c</ol>", "3. a\n   - b\n4. c"),
        ("<table><tr><td><th>A<th>B<tr><td>x<td><td>1<tr><td>y<td>2<td>", "\tA\tB\nx\t\t1\ny\t2\t"),
        (
            "<table><caption>T</caption><tr><th>A<th>B<th>C<tr><td rowspan=2>x<td><p>1<p>2<td>3"
            "<tr><td>4<td>5<tr><td colspan=2>sum<td>8</table>",
            "T\n\nA\tB\tC\nx\t1 2\t3\nx\t4\t5\nsum\t\t8",
        ),
        ("<table><tr><td>Menu<td><table><tr><td>a<td>b</table></table>", "Menu\n\na\tb"),
    ],
)
@pytest.mark.filterwarnings("ignore::bs4.XMLParsedAsHTMLWarning")
def test_html_keeps_what_numbers_and_columns_mean(page, text):
    assert text_of("a.html", page.encode()) == text


def test_a_filled_form_gives_its_answers():
    fields = [
        {"/FT": "/Tx", "/T": "city", "/V": "Lübeck"},
        {"/Parent": {"/FT": "/Tx", "/T": "f2", "/TU": "Street", "/V": "Mill Lane"}},
        {"/FT": "/Btn", "/T": "express", "/V": "/Yes", "/AS": "/Yes"},
        {"/FT": "/Btn", "/T": "gift", "/AS": "/Off"},
        {"/FT": "/Tx", "/T": "unanswered"},
    ]
    assert read_pages("a.pdf", pdf("Order", fields=fields)) == [
        "Order\ncity: Lübeck\nStreet: Mill Lane\nexpress: Yes"
    ]


def test_a_pdf_has_an_item_for_each_page():
    # In the font's standard encoding, this byte is the ligature of f and i.
    data = pdf("The \xaerst page.", "", "The third.", title="Report", password="")
    expected = FileContent(
        [Text("The first page."), Text(""), Text("The third.")], {"title": "Report"}
    )
    assert read_content("a.pdf", data) == read_content("download", data) == expected


@pytest.mark.parametrize(
    ("line", "name", "items", "metadata"),
    [
        ('{"name": "a", "text": "t", "metadata": [1]}', "a", [Text("t")], [1]),
        ('{"id": 7, "content": "t", "year": 2020}', "7", [Text("t")], {"year": 2020}),
        ('{"ID": 7.0, "Text": "t", "n": NaN}', "7", [Text("t")], {"n": None}),
        (
            '{"id": 0, "name": "a", "text": "t", "metadata": {"n": 1}}',
            "a",
            [Text("t")],
            {"id": 0, "n": 1},
        ),
        ('{"page_content": "a\u2028b", "metadata": null}', "f.jsonl#1", [Text("a\u2028b")], None),
        (
            '{"name": "a", "contents": ["t", {"modality": "image"}, {"text": "u"}]}',
            "a",
            [Text("t"), Image(), Text("u")],
            None,
        ),
    ],
)
def test_records_of_the_usual_shapes_are_read(line, name, items, metadata):
    assert records(line) == [(name, FileContent(items, metadata))]


def test_indented_objects_and_arrays_are_read_as_records():
    rows = [{"name": name, "text": "t"} for name in "ab"]
    expected = [(name, FileContent([Text("t")])) for name in "ab"]
    assert records(json.dumps(rows, indent=2)) == expected
    assert records("".join(json.dumps(row, indent=2) for row in rows)) == expected
    assert records(",\n".join(map(json.dumps, rows))) == expected
    assert records("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]") == expected
    with pytest.raises(Unreadable, match=r"not a valid JSON array.*line 5"):
        records(json.dumps(rows, indent=2).replace("},", "};"))


def test_a_record_may_be_wrapped_after_a_nested_object():
    wrapped = '{"name": "a", "metadata": {"year": 2030},\n "text": "t"}\n'
    assert records(wrapped) == [("a", FileContent([Text("t")], {"year": 2030}))]


def test_lines_that_go_down_with_a_bad_one_are_named_too():
    _, lost = records(' {"text": "one"}\n {oops\n {"text": "two"}\n')
    assert lost.startswith("f, lines 2 to 3: it is not valid JSON")


def test_a_bad_line_is_named_and_the_others_are_read():
    lines = ['{"text": "one"}', "", '{"text": "cut', '{"title": "x"}', "7", '{"text": "two"}', "{"]
    one, cut, untitled, number, two, last = records("\n".join(lines))
    assert (one[1].items, two[1].items) == ([Text("one")], [Text("two")])
    assert cut.startswith("f, line 3: it is not valid JSON")
    assert untitled == 'f, line 4: it has no "text" (its keys: title)'
    assert number.startswith("f, line 5: it is not an object")
    assert last.startswith("f, line 7: it is not valid JSON")


def test_a_folder_gives_its_known_files_named_by_their_paths(tmp_path):
    for name in ("a.TXT", "deep/e\u0301.md", "photo.png", ".git/x.txt", "._a.TXT", "notes.log"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Text.")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    (tmp_path / "dangling.txt").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.txt")
    files = find_files([tmp_path, tmp_path / "a.TXT", tmp_path / "notes.log"])
    found = list(files.read())
    assert [
        (f.name, str(f.content) if isinstance(f.content, Unreadable) else None) for f in found
    ] == [
        ("a.TXT", None),
        ("dangling.txt", "no such file or directory"),
        ("deep/é.md", None),
        ("pipe.txt", "it is not a regular file"),
        ("notes.log", None),
    ]
    assert files.ignored == [tmp_path / "photo.png"]
    assert sum(f.weight for f in found) == pytest.approx(1)


def test_a_scanned_page_is_named_and_a_blank_one_stays_blank():
    named = "[Page 2 is an image with no text.]"
    assert read_pages("a.pdf", partly_scanned()) == ["One", named, "", "Four"]
