from datetime import datetime, time

from benchmarks.documents.__main__ import Scores, score_invoice
from benchmarks.documents.cases import write_contracts, write_invoices
from pharia_host.files.readers import read_pages


def text_of(path):
    return " ".join(" ".join(read_pages(path.name, path.read_bytes())).split())


def test_the_files_hold_what_their_labels_say(tmp_path):
    for name, case in write_invoices(tmp_path, "development").items():
        digits = text_of(tmp_path / name).translate(str.maketrans("", "", ".,"))
        amounts = [case.total, *(amount for _, amount in case.lines)]
        assert [n for n in amounts if str(n).replace(".", "") not in digits] == [], name
    for name, case in write_contracts(tmp_path, "development").items():
        text = text_of(tmp_path / name)
        assert [words for words in case.clauses.values() if words and words not in text] == []


def test_a_doubled_line_and_a_missing_one_both_count(tmp_path):
    case, scores = write_invoices(tmp_path, "development")["00-en.pdf"], Scores(list)
    head = {
        "total": float(case.total),
        "issued": datetime.combine(case.issued, time()),
        "adds_up": 0,
    }
    given = [case.lines[0], *case.lines[:2]]
    rows = [head | {"lines.description": name, "lines.amount": float(n)} for name, n in given]
    score_invoice(case, rows, scores)
    assert [(sum(own), len(own)) for own in scores.values()] == [
        (1, 1),
        (1, 1),
        (2, 4),
        (2, 3),
        (0, 1),
    ]
