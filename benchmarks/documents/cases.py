"""The benchmark's documents. Only those for development may be looked at to change the method."""

from pathlib import Path

from . import layout
from .contracts import Contract, contract
from .invoices import Invoice, invoice

# A language, a kind of file and a length: an invoice's lines, or a contract's sections.
# An invoice may be followed by a page or two of terms.
_INVOICES = {
    "development": "en.pdf.4 de.docx.3 de.pdf.6 en.xlsx.5 en.docx.2 de.pdf.45 en.pdf.4.terms",
    "published": "en.pdf.3 de.pdf.5 en.docx.4 de.docx.2 en.xlsx.6 de.xlsx.3 en.pdf.8 de.pdf.1 "
    "en.docx.7 de.xlsx.5 de.pdf.30 en.pdf.70 en.docx.18 en.pdf.5.terms de.docx.3.terms",
}
# A contract may also name the clause that it lacks.
_CONTRACTS = {
    "development": "en.pdf.20 de.docx.12 de.pdf.8.governing_law en.docx.8.liability_cap",
    "published": "en.pdf.4 de.docx.4 en.docx.30 de.pdf.40 en.pdf.100 de.docx.70 en.xlsx.10 "
    "de.pdf.10.liability_cap en.pdf.12.notice_period de.pdf.120",
}


def write_invoices(folder: Path, which: str) -> dict[str, Invoice]:
    cases = {}
    for number, case in enumerate(_INVOICES[which].split()):
        language, kind, length, *has_terms = case.split(".")
        name, seed = f"{number:02}-{language}.{kind}", f"{which} invoice {number}"
        cases[name] = invoice(seed, language, int(length))
        if has_terms:
            terms = contract(seed, language, 6, development=which == "development")
            cases[name].blocks.extend(terms.blocks)
        layout.write(folder / name, cases[name].blocks, number)
    return cases


def write_contracts(folder: Path, which: str) -> dict[str, Contract]:
    cases = {}
    for number, case in enumerate(_CONTRACTS[which].split()):
        language, kind, length, *lacks = case.split(".")
        name, is_tuned_on = f"{number:02}-{language}.{kind}", which == "development"
        seed = f"{which} {number}"
        cases[name] = contract(seed, language, int(length), *lacks, development=is_tuned_on)
        layout.write(folder / name, cases[name].blocks, number)
    return cases


def write_long_contract(path: Path, pages: int) -> Contract:
    """A PDF of so many pages, or of the nearest number that its sections allow."""
    sections = 4 * pages
    for _ in range(4):
        case = contract("long", "en", sections)
        if (file := layout.pdf(case.blocks, 0)).pages_count == pages:
            break
        sections = round(sections * (pages - 0.5) / (file.pages_count - 0.5))
    file.output(str(path))
    return case
