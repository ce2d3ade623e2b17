"""Slots (Snips), answers in a text (XQuAD), intents (Banking77) and whole schemas."""

import json
import re
from collections import Counter, defaultdict
from statistics import mean

from ..schemas import PROMPT, fault
from .cases import Answered, DataSet, Json, Problem, content, extraction, first_object, record, turn

EXAMPLES = 4
QUOTE = {"format": "quote", "type": "string"}


def slot_cases(rows: list[Json]) -> list[Problem]:
    """The first rows of each intent are its examples, and are not asked."""
    examples: dict[str, list[Json]] = defaultdict(list)
    found = []
    for row in rows:
        shown, question = examples[row["intent"]], turn("user", row["text"])
        if len(shown) < 2 * EXAMPLES:
            shown += [question, turn("assistant", json.dumps(row["slots"], ensure_ascii=False))]
            continue
        schema = record({slot: {"anyOf": [QUOTE, {"type": "null"}]} for slot in row["slots"]})
        body = extraction([*shown, question], schema, 200, sources=[row["text"]], confidence=True)
        found.append(Problem(row["intent"], row, body))
    return found


def score_slots(answered: Answered) -> dict[str, float]:
    wanted, verdicts, invented, rated = 0, [], [], []
    for case, choice in answered:
        slots = case.row["slots"]
        wanted += sum(value is not None for value in slots.values())
        for slot, value in first_object(choice).items():
            if value not in (None, ""):
                text = str(value).lower()
                verdicts.append(text == (slots.get(slot) or "").lower())
                invented.append(text not in case.row["text"].lower())
                if f"/{slot}" in choice.get("confidence", ()):
                    rated.append((choice["confidence"][f"/{slot}"], verdicts[-1]))
    figures = {
        "slot F1": 2 * sum(verdicts) / max(wanted + len(verdicts), 1),
        "values not in the text": float(mean(invented or [0])),
    }
    return figures | auroc(rated)


def auroc(rated: list[tuple[float, bool]]) -> dict[str, float]:
    """How often a right value has more confidence than a wrong one, if there are both."""
    right, wrong = ([p for p, verdict in rated if verdict is side] for side in (True, False))
    pairs = [(a > b) + (a == b) / 2 for a in right for b in wrong]
    return {"AUROC of confidence": mean(pairs)} if pairs else {}


def answer_cases(rows: list[Json]) -> list[Problem]:
    """Each question is asked twice: after its text, and before it."""

    def case(row: Json, order: str) -> Problem:
        parts = [row["context"], f"Answer with a few words from the text: {row['question']}"]
        messages = [turn("user", "\n\n".join(parts if order == "last" else parts[::-1]))]
        schema = record({"answer": QUOTE})
        body = extraction(messages, schema, 64, sources=[row["context"]], on_limit="close")
        return Problem(f"question {order}", row, body)

    return [case(row, order) for row in rows for order in ("last", "first")]


def score_answers(answered: Answered) -> dict[str, float]:
    """A reply without JSON counts as the answer itself."""
    scores = defaultdict(list)
    for case, choice in answered:
        text = str(first_object(choice).get("answer", content(choice)))
        scores["verbatim"].append(float(bool(text) and text in case.row["context"]))
        scores[f"F1, {case.group}"].append(word_f1(text, case.row["answer"]))
    return {name: mean(own) for name, own in scores.items()}


def word_f1(given: str, wanted: str) -> float:
    """SQuAD's: without case, punctuation and English articles."""
    first, second = (
        Counter(w for w in re.sub(r"[^\w\s]", "", t.lower()).split() if w not in ("a", "an", "the"))
        for t in (given, wanted)
    )
    return 2 * (first & second).total() / max(first.total() + second.total(), 1)


def intent_cases(rows: list[Json]) -> list[Problem]:
    schema = record({"intent": {"enum": sorted({row["intent"] for row in rows})}})
    return [Problem("", row, extraction([turn("user", row["text"])], schema, 32)) for row in rows]


def score_intents(answered: Answered) -> dict[str, float]:
    verdicts = (first_object(c).get("intent") == case.row["intent"] for case, c in answered)
    return {"right": float(mean(verdicts))}


def schema_cases(rows: list[Json]) -> list[Problem]:
    messages = [turn("user", PROMPT)]
    return [Problem("", r, extraction(messages, r["schema"], 300, on_limit="close")) for r in rows]


def score_schemas(answered: Answered) -> dict[str, float]:
    def verdict(case: Problem, choice: Json) -> str:
        if not choice or choice["finish_reason"] == "length":
            return "cut off" if choice else "refused"
        fenced = re.search(r"(?s)\A[^{\[\"]*```(?:json)?(.*?)```", content(choice))
        text = fenced[1] if fenced else content(choice)
        return "invalid" if fault(case.row["schema"], text) else "valid"

    counts = Counter(verdict(*pair) for pair in answered)
    counts["closed"] = sum(bool(choice.get("closed")) for _, choice in answered)
    names = ("valid", "invalid", "cut off", "refused", "closed")
    return {name: counts[name] / len(answered) for name in names}


SNIPS = DataSet("Snips", frozenset({"text", "intent", "slots"}), slot_cases, score_slots)
XQUAD = DataSet("XQuAD", frozenset({"context", "question", "answer"}), answer_cases, score_answers)
BANKING = DataSet("Banking77", frozenset({"text", "intent"}), intent_cases, score_intents)
SCHEMAS = DataSet("JSON Schemas", frozenset({"schema"}), schema_cases, score_schemas)
