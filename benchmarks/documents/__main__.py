"""Invoices and contracts, from a folder to a spreadsheet: `python -m benchmarks.documents`.

It runs `pharia-host batch` on the default model, and scores the workbook that this writes. With
`--only length`, it measures the time and the memory for one contract of 30 pages and one of 300.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import openpyxl
import psutil

from pharia_host.datasets.metrics import wilson_interval

from ..hosts import PHARIA_HOST
from .cases import write_contracts, write_invoices, write_long_contract
from .contracts import Contract
from .invoices import Invoice

INVOICE = Path(__file__).parents[2] / "skills/invoice.py"
TERMS = Path(__file__).with_name("terms_skill.py")

Rows = list[dict[Any, Any]]
Scores = defaultdict[str, list[bool]]


def batch(skill: Path, folder: Path, flags: list[str]) -> tuple[dict[str, Rows], float, int]:
    """The workbook's rows by file, the seconds, and the peak memory of all processes together."""
    output, started, peak = folder.with_suffix(".xlsx"), time.monotonic(), 0
    command = [*PHARIA_HOST, "batch", str(skill), str(folder), "-o", str(output), "--restart"]
    process = psutil.Popen([*command, *flags], cwd=folder.parent)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            every = [process, *process.children(recursive=True)]
            peak = max(peak, sum(one.memory_info().rss for one in every))
        time.sleep(0.2)
    seconds = time.monotonic() - started
    if not output.exists():
        sys.exit(f"The batch ended with status {process.returncode}.")
    titles, *rows = openpyxl.load_workbook(output).worksheets[0].values
    by_file = defaultdict[str, Rows](list)
    for row in rows:
        cells = dict(zip(titles, row, strict=True))
        by_file[str(cells["file"])].append(cells)
    return by_file, seconds, peak


def amount(cell: object) -> Decimal | None:
    return Decimal(str(cell)) if isinstance(cell, int | float) else None


def day(cell: object) -> object:
    return cell.date() if isinstance(cell, datetime) else None


def plain(cell: object) -> str:
    return " ".join(str(cell).split())


def score_invoice(case: Invoice, rows: Rows, scores: Scores) -> None:
    """A line is right if its whole description and its amount are."""
    scores["totals"].append(amount(rows[0]["total"]) == case.total)
    scores["dates"].append(day(rows[0]["issued"]) == case.issued)
    lines = (row for row in rows if row["lines.description"])
    given = Counter((plain(row["lines.description"]), amount(row["lines.amount"])) for row in lines)
    right = (given & Counter(case.lines)).total()
    scores["line items found"] += [n < right for n in range(len(case.lines))]
    scores["line items given that are right"] += [n < right for n in range(given.total())]
    scores["invoices whose lines add up"].append(bool(rows[0]["adds_up"]))


def score_contract(case: Contract, rows: Rows, scores: Scores) -> None:
    """A clause is right if its quote has the key words, and is no longer than a long sentence."""
    (row,) = rows
    scores["dates"].append(day(row["signed"]) == case.signed)
    for name, words in case.clauses.items():
        if words is None:
            scores["missing clauses left empty"].append(not row["error"] and row[name] is None)
        else:
            quote = plain(row[name])
            scores["planted clauses"].append(words in quote and len(quote) <= 150)


def accuracy(root: Path, which: str, flags: list[str]) -> None:
    scores = Scores(list)
    (root / "invoices").mkdir()
    invoices = write_invoices(root / "invoices", which)
    rows = batch(INVOICE, root / "invoices", flags)[0]
    for name, invoice in invoices.items():
        score_invoice(invoice, rows[name], scores)
    (root / "contracts").mkdir()
    contracts = write_contracts(root / "contracts", which)
    rows = batch(TERMS, root / "contracts", flags)[0]
    for name, contract in contracts.items():
        score_contract(contract, rows[name], scores)
    print(f"{len(invoices)} invoices and {len(contracts)} contracts ({which})")
    for name, own in ((name, own) for name, own in scores.items() if own):
        low, high = wilson_interval(sum(own), len(own))
        share = f"{sum(own) / len(own):.0%} ({low:.0%} to {high:.0%})"
        print(f"{name:<34}{sum(own):>4} of {len(own):<5}{share}")


def length(root: Path, flags: list[str]) -> None:
    """The first run, of 3 pages, fills the caches. The second shows what a start costs."""
    for number, pages in enumerate((3, 3, 30, 300)):
        (folder := root / f"run-{number}").mkdir()
        case, scores = write_long_contract(folder / "contract.pdf", pages), Scores(list)
        rows, seconds, peak = batch(TERMS, folder, flags)
        score_contract(case, rows["contract.pdf"], scores)
        right = sum(map(sum, scores.values()))
        if number:
            print(
                f"{pages:>3} pages: {seconds:5.0f} s, {peak / 2**20:,.0f} MiB, {right} of 4 right"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "length"])
    parser.add_argument("--cases", choices=["published", "development"], default="published")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="A new folder for all the files.")
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(PHARIA_DATA_DIR=name, METRICS_ADDRESS="")
        (root := (given.keep or Path(name) / "work").resolve()).mkdir()
        if given.only != "length":
            accuracy(root, given.cases, ["--concurrency", "4", *flags])
        if given.only != "accuracy":
            length(root, flags)


if __name__ == "__main__":
    main()
