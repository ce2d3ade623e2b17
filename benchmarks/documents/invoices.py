"""Model-written invoices in English and German, put together from a seed."""

import random
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

from babel.dates import format_date
from babel.numbers import format_currency, format_decimal

from .layout import Block, Heading, Table

_CENT = Decimal("0.01")


@dataclass(frozen=True)
class Invoice:
    blocks: list[Block]
    issued: date
    total: Decimal
    lines: list[tuple[str, Decimal]]


@dataclass(frozen=True)
class _Wording:
    """Each field has its alternatives, with `|` between them."""

    sellers: str
    buyers: str
    goods: str
    kinds: str
    title: str
    number: str
    issued: str
    others: str
    columns: str
    net: str
    tax: str
    total: str
    terms: str


_ENGLISH = _Wording(
    sellers="Harrow & Pike Supplies Ltd\n14 Canal Street|Northfield Electrical Inc.\n880 Mill Road|"
    "Tern Office Services\nUnit 6, Quay Park|Bramble Catering Equipment\n3 Station Yard",
    buyers="Bill to:\nOakhurst Dental Practice\n27 Elm Grove|Customer: Lumen Studios, 5 Dock Lane|"
    "Sold to\nWestbrook Primary School\nAttn. Accounts Payable",
    goods="Copper cable|Desk lamp|Shelf bracket|Toner cartridge|Safety gloves|Steel hinge|"
    "Floor cleaner|Network switch|Storage box|Wall socket|Paper towels|Drill bit set|Door handle|"
    "Extension lead|Whiteboard|Filter cartridge|Cable duct|Work trousers",
    kinds="black|white|large|small|type B|heavy duty|pack of 10|2.5 m|grey|series 400",
    title="Invoice|INVOICE|Tax invoice",
    number="Invoice no.|Invoice number|Reference",
    issued="Invoice date|Date|Date of issue|Issued on",
    others="Order date;Due date|Delivered;Payment due|Your order of;Pay by",
    columns="Description;Qty;Unit price;Amount|Item;Quantity;Price;Line total|"
    "Product;Units;Rate;Net amount",
    net="Subtotal|Net total|Total before tax",
    tax="VAT 20%|Sales tax 8%|Tax 10%",
    total="Total|Total due|Amount due|Grand total|Balance due",
    terms="Please quote the invoice number with your payment. Late payments bear interest of 1.5% a"
    " month.|Goods remain our property until paid in full. Account 40218876, sort code 20-45-77.|"
    "Thank you for your business. Orders over 500.00 are delivered free of charge.",
)
_GERMAN = _Wording(
    sellers="Kessler Werkzeuge GmbH\nIndustriestraße 12|Bürobedarf Lindner KG\nAm Markt 4|"
    "Elektro Faßbender e.K.\nRheinallee 71|Nordlicht Gastrotechnik AG\nHafenweg 9",
    buyers="Praxis am Stadtpark\nGartenstraße 8|Rechnungsempfänger: Tischlerei Brandt, Mühlweg 2|"
    "An\nGrundschule Sonnenhang\nz. Hd. Buchhaltung",
    goods="Kupferkabel|Schreibtischleuchte|Regalwinkel|Tonerkartusche|Schutzhandschuhe|Scharnier|"
    "Bodenreiniger|Netzwerkdose|Lagerbox|Steckdose|Papierhandtücher|Bohrersatz|Türgriff|"
    "Verlängerung|Magnettafel|Filtereinsatz|Kabelkanal|Arbeitshose",
    kinds="schwarz|weiß|groß|klein|Typ B|verstärkt|10er-Pack|2,5 m|grau|Serie 400",
    title="Rechnung|RECHNUNG",
    number="Rechnungsnummer|Rechnung Nr.|Belegnummer",
    issued="Rechnungsdatum|Datum|Ausgestellt am|Belegdatum",
    others="Bestelldatum;Fällig am|Lieferdatum;Zahlbar bis|Ihr Auftrag vom;Zahlungsziel",
    columns="Bezeichnung;Menge;Einzelpreis;Gesamtpreis|Artikel;Anzahl;Preis;Betrag|"
    "Leistung;Stück;Stückpreis;Summe",
    net="Zwischensumme|Nettobetrag|Summe netto",
    tax="MwSt. 19 %|zzgl. USt. 19 %|Umsatzsteuer 7 %",
    total="Gesamtbetrag|Rechnungsbetrag|Endbetrag|Zu zahlen|Summe brutto",
    terms="Bitte geben Sie bei der Zahlung die Rechnungsnummer an. Bei Verzug berechnen wir 5,00 € "
    "je Mahnung.|Die Ware bleibt bis zur Bezahlung unser Eigentum. Amtsgericht Kassel, HRB 4471.|"
    "Vielen Dank für Ihren Auftrag. Ab 500,00 € liefern wir frei Haus.",
)


def invoice(seed: str, language: str, length: int) -> Invoice:
    """An invoice with `length` lines. Its other dates and sums are there to be mistaken."""
    seeded = random.Random(seed)
    wording = _GERMAN if language == "de" else _ENGLISH
    locale = "de_DE" if language == "de" else seeded.choice(["en_GB", "en_US"])
    currency = {"de_DE": "EUR", "en_GB": "GBP", "en_US": "USD"}[locale]
    style, has_signs = seeded.choice(["medium", "long"]), seeded.random() < 0.5

    def pick(options: str) -> str:
        return seeded.choice(options.split("|"))

    def money(amount: Decimal, signed: bool = True) -> str:
        if signed:
            return format_currency(amount, currency, locale=locale)
        return format_decimal(amount, "#,##0.00", locale=locale)

    issued = date(2026, 1, 1) + timedelta(seeded.randrange(365))
    earlier, later = pick(wording.others).split(";")
    dates = [(pick(wording.issued), 0), (earlier, -seeded.randrange(2, 20)), (later, 30)]
    facts = [(name, format_date(issued + timedelta(n), style, locale)) for name, n in dates]
    seeded.shuffle(facts)
    facts.insert(0, (pick(wording.number), f"{pick('R|INV|2026')}-{seeded.randrange(100, 9999)}"))

    rows, lines = [pick(wording.columns).split(";")], []
    for _ in range(length):
        name, count = f"{pick(wording.goods)}, {pick(wording.kinds)}", seeded.randrange(1, 25)
        price = seeded.randrange(90, seeded.choice([3_000, 30_000])) * _CENT
        rows.append([name, str(count), money(price, has_signs), money(count * price, has_signs)])
        lines.append((name, count * price))
    if seeded.random() < 0.5:
        rows = [[str(n or ("Pos." if language == "de" else "No.")), *r] for n, r in enumerate(rows)]
    net, tax_label = sum((amount for _, amount in lines), Decimal()), pick(wording.tax)
    tax = (net * int("".join(filter(str.isdigit, tax_label))) / 100).quantize(_CENT)
    sums = [(pick(wording.net), net), (tax_label, tax), (pick(wording.total), net + tax)]

    def pairs(given: list[tuple[str, str]]) -> Block:
        if seeded.random() < 0.5:
            return Table(given, ruled=False)
        return "\n".join(f"{name}: {value}" for name, value in given)

    head: list[Block] = [pick(wording.buyers), pairs(facts)]
    seeded.shuffle(head)
    blocks = [pick(wording.sellers), Heading(pick(wording.title)), *head, Table(rows)]
    blocks += [pairs([(name, money(amount)) for name, amount in sums]), pick(wording.terms)]
    return Invoice(blocks, issued, net + tax, lines)
