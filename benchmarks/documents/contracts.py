"""Model-written contracts in English and German, with clauses planted among others."""

import random
from dataclasses import dataclass
from datetime import date, timedelta

from babel.dates import format_date

from .layout import Block, Heading


@dataclass(frozen=True)
class Contract:
    blocks: list[Block]
    signed: date
    clauses: dict[str, str | None]
    """The words that a quote of each clause must hold, or `None` if the contract lacks it."""


# A heading, and a sentence with its key words in brackets. The first of each is for development.
_PLANTED = {
    "en": {
        "notice_period": [
            "Termination|Either party may terminate this Agreement by giving [{n} days]' notice.",
            "Term|The Agreement continues until one party ends it on [{n} days]' written notice.",
            "Ending the Agreement|The period of notice for termination is [{n} weeks].",
        ],
        "governing_law": [
            "Governing law|This Agreement is governed by the laws of [{place}].",
            "Final provisions|The law of [{place}] applies to this Agreement and to any dispute.",
            "Law and venue|These terms shall be construed under the laws of [{place}].",
        ],
        "liability_cap": [
            "Liability|The Supplier's total liability is limited to EUR [{n},000].",
            "Damages|In no event shall the Supplier be liable for more than $[{n},000] a year.",
            "Limitation|Aggregate liability under this Agreement shall not exceed £[{n},000].",
        ],
    },
    "de": {
        "notice_period": [
            "Kündigung|Jede Partei kann den Vertrag mit einer Frist von [{n} Tagen] kündigen.",
            "Laufzeit|Die Kündigungsfrist beträgt [{n} Wochen] zum Monatsende.",
            "Vertragsende|Eine ordentliche Kündigung muss [{n} Tage] vor Ablauf zugehen.",
        ],
        "governing_law": [
            "Anwendbares Recht|Dieser Vertrag unterliegt dem Recht von [{place}].",
            "Schlussbestimmungen|Es gilt ausschließlich das Recht von [{place}].",
            "Rechtswahl|Auf alle Streitigkeiten ist das Recht von [{place}] anzuwenden.",
        ],
        "liability_cap": [
            "Haftung|Die Haftung des Auftragnehmers ist auf [{n}.000] Euro begrenzt.",
            "Schadensersatz|Der Auftragnehmer haftet höchstens bis zu [{n}.000] € je Jahr.",
            "Haftungsumfang|Die Gesamthaftung übersteigt in keinem Fall [{n}.000] EUR.",
        ],
    },
}
_PLACES = {
    "en": "Ireland|Scotland|New York|Singapore|Ontario",
    "de": "Österreich|Luxemburg|Liechtenstein|Deutschland",
}
_OPENINGS = {
    "en": "Services Agreement|This Agreement is made on {day} between Halden Systems Ltd (the "
    "Supplier) and Marlow Freight plc (the Customer). It follows the offer of {earlier}.",
    "de": "Dienstleistungsvertrag|Dieser Vertrag wird am {day} zwischen der Halden Systeme GmbH "
    "(Auftragnehmer) und der Marlow Fracht AG (Auftraggeber) geschlossen. Er folgt dem Angebot vom "
    "{earlier}.",
}
_TOPICS = {
    "en": "maintenance|training|hosting|support|documentation|testing|data migration|reporting|"
    "security|spare parts|monitoring|backups|installation|audits",
    "de": "Wartung|Schulung|Hosting|Support|Dokumentation|Abnahme|Datenübernahme|Berichtswesen|"
    "Sicherheit|Ersatzteile|Überwachung|Datensicherung|Installation|Prüfungen",
}
# Some speak of notices, periods, laws and sums, as the planted clauses do.
_OTHERS = {
    "en": [
        "The Supplier shall provide {topic} with the skill and care that is usual in its trade.",
        "The Customer shall name a contact for {topic} within {n} days of a request.",
        "Work on {topic} is done on business days, unless the parties agree otherwise in writing.",
        "The Supplier shall give notice of planned work on {topic} at least {n} hours ahead.",
        "Records of {topic} are kept for {n} months and are shown to the Customer on request.",
        "Each party shall comply with the laws on data protection that apply to {topic}.",
        "Expenses for {topic} above EUR {n}0 need the Customer's prior approval.",
        "The Supplier may engage subcontractors for {topic}, and shall supervise their work.",
        "A change to the scope of {topic} takes effect once both project managers have signed it.",
        "The Customer shall grant access to its premises and systems as far as {topic} requires.",
        "Defects in {topic} shall be reported without delay and remedied within {n} days.",
        "The parties review the quality of {topic} every quarter and record the outcome.",
    ],
    "de": [
        "Der Auftragnehmer erbringt den Bereich {topic} mit der branchenüblichen Sorgfalt.",
        "Der Auftraggeber benennt binnen {n} Tagen einen Ansprechpartner für {topic}.",
        "Arbeiten im Bereich {topic} erfolgen an Werktagen, sofern nichts anderes vereinbart ist.",
        "Geplante Arbeiten im Bereich {topic} sind mindestens {n} Stunden vorher anzukündigen.",
        "Unterlagen über {topic} werden {n} Monate aufbewahrt und auf Verlangen vorgelegt.",
        "Beide Parteien beachten im Bereich {topic} die Vorschriften des Datenschutzrechts.",
        "Auslagen für {topic} über {n}0 Euro bedürfen der vorherigen Zustimmung.",
        "Der Auftragnehmer darf für {topic} Dritte einsetzen und überwacht deren Arbeit.",
        "Änderungen im Bereich {topic} gelten, sobald beide Projektleiter unterzeichnet haben.",
        "Der Auftraggeber gewährt Zugang zu Räumen und Systemen, soweit {topic} dies erfordert.",
        "Mängel im Bereich {topic} sind sofort zu melden und in einer Frist von {n} Tagen zu "
        "beheben.",
        "Die Parteien prüfen vierteljährlich die Qualität im Bereich {topic}.",
    ],
}


def contract(
    seed: str, language: str, sections: int, lacks: str = "", *, development: bool = False
) -> Contract:
    seeded = random.Random(seed)

    def filled(text: str, topic: str = "") -> str:
        place = seeded.choice(_PLACES[language].split("|"))
        return text.format(n=seeded.randrange(10, 95), place=place, topic=topic)

    def others(topic: str, count: int) -> list[str]:
        return [filled(text, topic) for text in seeded.sample(_OTHERS[language], count)]

    topics = seeded.choices(_TOPICS[language].split("|"), k=sections)
    body = [(topic.capitalize(), others(topic, seeded.randrange(4, 9))) for topic in topics]
    clauses: dict[str, str | None] = dict.fromkeys(_PLANTED[language])
    for name, wordings in _PLANTED[language].items():
        if name != lacks:
            wording = wordings[0] if development else seeded.choice(wordings[1:])
            heading, sentence = filled(wording).split("|")
            clauses[name] = sentence[sentence.index("[") + 1 : sentence.index("]")]
            sentences = others(seeded.choice(topics), 2)
            sentences.insert(seeded.randrange(3), sentence.replace("[", "").replace("]", ""))
            body.insert(seeded.randrange(1, len(body)), (heading, sentences))

    signed = date(2026, 1, 1) + timedelta(seeded.randrange(365))
    locale = "de_DE" if language == "de" else seeded.choice(["en_GB", "en_US"])
    style = seeded.choice(["medium", "long"])
    day, earlier = (format_date(signed - timedelta(n), style, locale) for n in (0, 23))
    title, opening = _OPENINGS[language].format(day=day, earlier=earlier).split("|")
    blocks: list[Block] = [Heading(title), opening]
    for number, (heading, sentences) in enumerate(body, 1):
        blocks.append(
            Heading(f"§ {number} {heading}" if language == "de" else f"{number}. {heading}")
        )
        for index in range(0, len(sentences), 3):
            blocks.append(f"{number}.{index // 3 + 1} {' '.join(sentences[index : index + 3])}")
    return Contract(blocks, signed, clauses)
