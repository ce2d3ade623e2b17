"""Decisions as JSON, in the format of `POST /v1/systemone`."""

import json
from dataclasses import replace

from ..decisions import (
    Answer,
    Choice,
    ChoiceAnswer,
    Decision,
    DecisionRequest,
    Question,
    Score,
    YesNo,
    YesNoAnswer,
)
from ..inference.types import TokenUsage
from .values import Json, WireError


def question_type(question: Question) -> str:
    if isinstance(question, Choice):
        return "choice"
    return "noul" if isinstance(question, YesNo) else "score"


def encode_request(request: DecisionRequest) -> Json:
    questions = {
        name: {
            "type": question_type(question),
            "instructions": question.instructions,
            "criteria": list(question.levels) if isinstance(question, Score) else question.criteria,
        }
        for name, question in request.questions.items()
    }
    return {"model": request.model, "state": request.state, "questions": questions}


def decode_request(data: Json) -> DecisionRequest:
    match data:
        case {"model": str(model), "state": state, "questions": dict(given)}:
            questions = {name: _named_question(name, body) for name, body in given.items()}
            try:
                return DecisionRequest(model, state, questions)
            except ValueError as error:
                raise WireError(f"Invalid decision: {error}.") from None
    raise WireError("A decision needs 'model' (text), 'state' and 'questions' (an object).")


def _named_question(name: str, data: Json) -> Question:
    try:
        return _question(data)
    except ValueError as error:
        raise WireError(f"Invalid question '{name}': {error}.") from None


def _question(data: Json) -> Question:
    if not isinstance(data, dict):
        raise ValueError("it must be an object")
    kind, criteria = data.get("type"), data.get("criteria")
    instructions: Json = data.get("instructions")
    if kind == "choice":
        if not isinstance(criteria, dict):
            raise ValueError("'criteria' must map each option to its description or to null")
        return Choice(instructions, criteria)
    if kind == "score":
        if not isinstance(criteria, list):
            raise ValueError("'criteria' must be an array of descriptions, lowest first")
        return Score(instructions, criteria)
    if kind == "noul":
        criteria = {} if criteria is None else criteria
        if not isinstance(criteria, dict) or criteria.keys() - {"true", "false"}:
            raise ValueError("'criteria' may only describe 'true' and 'false'")
        described = {"true": "Yes", "false": "No"}
        described.update((key, text) for key, text in criteria.items() if text is not None)
        return YesNo(instructions, described["true"], described["false"])
    raise ValueError(f"'type' must be choice, noul or score, not {kind!r}")


def encode_decision(request: DecisionRequest, decision: Decision) -> Json:
    answers = {
        name: _answer(asked, decision[name]) | _tuned(asked, decision[name])
        for name, asked in request.questions.items()
    }
    usage = {"input_tokens": decision.usage.prompt, "output_tokens": decision.usage.completion}
    sure = {} if decision.sure is None else {"sure": decision.sure}
    return {"model": request.model, "answers": answers, "usage": usage, **sure}


def _tuned(question: Question, answer: Answer) -> Json:
    """What a tuning has made of an answer, which does not follow from its probabilities."""
    plain = question.answer(list(answer.probabilities.values()))
    if answer.sure is None and answer.confidence == plain.confidence:
        return {}
    return {"tuned": {"confidence": answer.confidence, "sure": answer.sure}}


def _answer(question: Question, answer: Answer) -> Json:
    if isinstance(answer, YesNoAnswer):
        return {"type": "noul", "noul": answer.probability}
    by_key = dict(zip(question.criteria, answer.probabilities.values(), strict=True))
    spread = {"probabilities": by_key, "confidence": answer.confidence}
    if isinstance(answer, ChoiceAnswer):
        key = dict(zip(answer.probabilities, by_key, strict=True))[answer.choice]
        return {"type": "choice", "choice": key, **spread}
    legend = {key: as_text(level) for key, level in question.criteria.items()}
    return {"type": "score", "score": answer.score, "legend": legend, **spread}


def decode_decision(request: DecisionRequest, data: Json) -> Decision:
    answers: dict[str, Answer] = {}
    for name, question in request.questions.items():
        given = data["answers"][name]
        if isinstance(question, YesNo):
            answers[name] = question.answer([1 - given["noul"], given["noul"]])
        else:
            answers[name] = question.answer([given["probabilities"][k] for k in question.criteria])
        if tuned := given.get("tuned"):
            confidence, sure = tuned["confidence"], tuned["sure"]
            answers[name] = replace(answers[name], confidence=confidence, sure=sure)
    usage = TokenUsage(data["usage"]["input_tokens"], data["usage"]["output_tokens"])
    return Decision(answers, usage, sure=data.get("sure"))


def as_text(value: Json) -> str:
    """Text as it is; anything else as JSON with sorted keys and no spaces."""
    if isinstance(value, str):
        return value
    return json.dumps(
        value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False
    )
