import functools
import io

import docx
import pytest
from PIL import Image

from pharia_host.files import word
from pharia_host.files.readers import read_pages
from pharia_host.files.text import MayBeScan, Unreadable
from tests.files.archives import NAMESPACES, THREE_QUARTERS, changed, saved

STYLES = """
<w:style w:styleId="Note"><w:rPr><w:vanish/></w:rPr></w:style>
<w:style w:styleId="Aside"><w:basedOn w:val="Note"/></w:style>
<w:style w:styleId="Up"><w:rPr><w:vertAlign w:val="superscript"/></w:rPr></w:style>
<w:style w:type="paragraph" w:styleId="H"><w:name w:val="heading 1"/>
<w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr></w:style>"""
LEVELS = [("decimal", "%1."), ("decimal", "%1.%2"), ("lowerLetter", "(%3)"), ("upperRoman", "%4.")]
NUMBERING = "".join(
    f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/>'
    f'<w:lvlText w:val="{label}"/></w:lvl>'
    for n, (kind, label) in enumerate(LEVELS)
)
blank = functools.cache(lambda: saved(docx.Document()))


def read(body, **more):
    parts = {
        "document": f"<w:body>{body}</w:body>",
        "styles": STYLES,
        "numbering": f'<w:abstractNum w:abstractNumId="0">{NUMBERING}</w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
        '<w:num w:numId="2"><w:abstractNumId w:val="0"/></w:num>'
        '<w:num w:numId="3"><w:abstractNumId w:val="0"/><w:lvlOverride w:ilvl="0">'
        '<w:startOverride w:val="1"/></w:lvlOverride></w:num>',
        **more,
    }
    whole = {f"word/{n}.xml": f"<w:{n} {NAMESPACES}>{xml}</w:{n}>" for n, xml in parts.items()}
    (page,) = read_pages("a.docx", changed(blank(), whole))
    return page


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{text if text.startswith('<') else run(text)}</w:p>"


def clause(text, level=0, more="", numbering=1):
    number = f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{numbering}"/></w:numPr>'
    return paragraph(text, number + more)


def field(code, result="", settings=""):
    return (
        f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{settings}</w:ffData></w:fldChar></w:r>'
        f"<w:r><w:instrText>{code}</w:instrText></w:r>"
        + (f'<w:r><w:fldChar w:fldCharType="separate"/></w:r>{run(result)}' if result else "")
        + '<w:r><w:fldChar w:fldCharType="end"/></w:r>'
    )


def row(*cells, properties=""):
    inner = "".join(f"<w:tc>{c if c.startswith('<') else paragraph(c)}</w:tc>" for c in cells)
    return f"<w:tr><w:trPr>{properties}</w:trPr>{inner}</w:tr>"


UP = '<w:vertAlign w:val="superscript"/>'
RUNS = {
    "$250^12": run("$250") + run("1", UP) + run("2", '<w:rStyle w:val="Up"/>'),
    "~~800~~ 950": run("8", "<w:strike/>") + run("00", "<w:dstrike/>") + run("950"),
    "ac": run("a") + run("b", "<w:vanish/>") + run("c", '<w:vanish w:val="0"/>'),
    "shown": run("shown") + run("not", '<w:rStyle w:val="Aside"/>'),
    "12\n34": '<w:r><w:t>12</w:t><w:br w:type="page"/><w:t>34</w:t></w:r>',
    "10-12\tdays": "<w:r><w:t>10</w:t><w:noBreakHyphen/><w:t>12</w:t><w:tab/></w:r>" + run("days"),
    "new": f"<w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins>{run('new')}</w:ins>",
    "Dear Kim": run("Dear ") + field("MERGEFIELD Name", "Kim"),
    "4 May": f'<w:fldSimple w:instr="DATE">{run("4 May")}</w:fldSimple>',
    "see here": run("see ") + f'<w:hyperlink w:anchor="a">{run("here")}</w:hyperlink>',
    "☒ No": f"<w:sdt><w:sdtPr/><w:sdtContent>{run('☒')}</w:sdtContent></w:sdt>" + run(" No"),
    "☒☐": field("FORMCHECKBOX", settings="<w:checkBox><w:checked/></w:checkBox>")
    + field("FORMCHECKBOX", settings='<w:checkBox><w:default w:val="0"/></w:checkBox>'),
    "Blue": field(
        "FORMDROPDOWN",
        settings='<w:ddList><w:result w:val="1"/><w:listEntry w:val="Red"/>'
        '<w:listEntry w:val="Blue"/></w:ddList>',
    ),
    "☑☐": '<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>'
    + run("\uf0a8", '<w:rFonts w:ascii="Wingdings"/>'),
    "5 μm ± 1": run("5 ")
    + '<w:r><w:sym w:font="Symbol" w:char="F06D"/><w:t xml:space="preserve">m </w:t>'
    + '<w:sym w:font="Symbol" w:char="F0B1"/></w:r>'
    + run(" 1"),
    "Take $\\frac{3}{4}$": run("Take ") + THREE_QUARTERS,
    "می\u200cخواهم שלום\u200f 12": run("می\u200cخواهم שלום\u200f 12", "<w:rtl/>"),
    "Out\n\nIn": run("Out")
    + "<w:r><w:pict><v:shape><v:textbox><w:txbxContent>"
    + paragraph(run("In") + run("visible", "<w:vanish/>"))
    + "</w:txbxContent></v:textbox></v:shape></w:pict></w:r>",
}


@pytest.mark.parametrize(("text", "runs"), RUNS.items(), ids=range(len(RUNS)))
def test_a_paragraph_reads_as_it_is_shown(text, runs):
    assert read(paragraph(runs)) == text


def test_clauses_and_headings_have_the_numbers_that_word_shows():
    deleted = clause("<w:del/>", more="<w:rPr><w:del/></w:rPr>")
    body = [paragraph("Scope", '<w:pStyle w:val="H"/>'), paragraph("Aside."), deleted]
    body += [clause("Pay"), clause("Soon", 1), clause("x", 2), clause("y", 2), clause("z", 3)]
    body += [paragraph("Aside."), clause("Late", 1), clause("End", numbering=2)]
    body += [clause("Annex", numbering=3), paragraph("More", '<w:pStyle w:val="H"/>')]
    assert [line.strip() for line in read("".join(body)).split("\n\n")] == [
        *("# 1. Scope", "Aside.", "2. Pay", "2.1 Soon", "(a) x", "(b) y", "I. z"),
        *("Aside.", "2.2 Late", "3. End", "1. Annex", "# 2. More"),
    ]


def test_every_cell_stays_in_its_column():
    rows = [
        row("Region", "Town", "Sum"),
        row('<w:tcPr><w:vMerge w:val="restart"/></w:tcPr>' + paragraph("North"), "Aby", "1"),
        row("<w:tcPr><w:vMerge/></w:tcPr><w:p/>", "Bro", "2"),
        f"<w:sdt><w:sdtContent>{row('South', '', '3')}</w:sdtContent></w:sdt>",
        row("Deleted", "Cel", "9", properties="<w:del/>"),
        row("Dal", "4", properties='<w:gridBefore w:val="1"/>'),
        row('<w:tcPr><w:gridSpan w:val="2"/></w:tcPr>' + paragraph("All"), "10"),
    ]
    assert read(f"<w:tbl>{''.join(rows)}</w:tbl>") == (
        "Region\tTown\tSum\nNorth\tAby\t1\nNorth\tBro\t2\nSouth\t\t3\n\tDal\t4\nAll\t\t10"
    )
    inner = f"<w:tbl>{row('a', 'b')}</w:tbl><w:p/>"
    assert read(f"<w:tbl>{row('Menu', inner)}</w:tbl>") == "Menu\n\na\tb"


def test_a_cell_may_hold_only_its_number():
    rows = row(clause("<w:r/>"), "Pen") + row(clause("<w:r/>"), "Ink")
    assert read(f"<w:tbl>{rows}</w:tbl>") == "1.\tPen\n2.\tInk"


def test_a_contracts_articles_and_sections_keep_their_spelling():
    levels = (
        '<w:lvl w:ilvl="0"><w:start w:val="2"/><w:numFmt w:val="upperRoman"/>'
        '<w:lvlText w:val="Article %1."/></w:lvl><w:lvl w:ilvl="1"><w:start w:val="9"/>'
        '<w:numFmt w:val="decimalZero"/><w:isLgl/><w:lvlText w:val="Section %1.%2"/></w:lvl>'
    )
    numbering = (
        f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    )
    assert read(clause("Fees") + clause("a", 1) + clause("b", 1), numbering=numbering) == (
        "Article II. Fees\n\n  Section 2.09 a\n\n  Section 2.10 b"
    )


def test_a_footnote_is_marked_and_follows_the_body():
    mark = f'<w:r><w:rPr>{UP}</w:rPr><w:footnoteReference w:id="7"/></w:r>'
    note = f'<w:footnote w:id="7">{paragraph(run("Net") + run("to", "<w:vanish/>"))}</w:footnote>'
    assert read(paragraph(run("$250") + mark), footnotes=note) == "$250[^1]\n\n[^1]: Net"


def test_what_is_not_read_is_named():
    assert read(paragraph("a") + "<w:altChunk/>") == "a\n\n[An embedded document is not read.]"
    Image.new("L", (9, 9)).save(picture := io.BytesIO(), "png")
    document = docx.Document()
    document.add_picture(picture)
    with pytest.raises(MayBeScan):
        read_pages("a.docx", saved(document))
    document.add_paragraph("Signed")
    assert read_pages("a.docx", saved(document)) == ["[Picture]\n\nSigned"]


def test_too_many_paragraphs_are_refused(monkeypatch):
    monkeypatch.setattr(word, "_MOST_PARAGRAPHS", 3)
    with pytest.raises(Unreadable, match="more than 3 paragraphs"):
        read(paragraph("a") * 4)


def test_a_header_between_two_pictures_is_read():
    document = docx.Document()
    document.add_paragraph("Body")
    line = document.sections[0].header.paragraphs[0]
    for text in (" Acme, VAT DE123 ", ""):
        Image.new("L", (4, 4)).save(logo := io.BytesIO(), "PNG")
        line.add_run().add_picture(logo)._inline.docPr.set("descr", "Logo [old]")
        line.add_run(text)
    named = "[Picture: Logo (old)]"
    assert read_pages("a.docx", saved(document)) == [f"{named} Acme, VAT DE123 {named}\n\nBody"]
