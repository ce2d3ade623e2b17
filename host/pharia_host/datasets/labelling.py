"""Runs a skill over its cases, to find the requests that it makes and the right answers to them.

The labels answer each request in the model's place, so most cases need no model at all.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from pharia_skill.cli.progress import progress_bar
from pharia_skill.csi import ChatResponse, Decision, DecisionRequest, FinishReason, Message
from pharia_skill.csi.inference import TokenUsage
from pharia_skill.csi.numerals import loads
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json, dumps

from ..calls.call import ActRefused, Acts, Call
from ..errors import HostError, InvalidRequest
from ..inference.model import changed
from ..inference.service import Inference
from ..tasks import run_all
from ..tuning import serving
from ..tuning.format import TunedCall
from ..tuning.signature import Request, Signature, rejections, signature_of, text_of
from .batch import Batch
from .callee import LocalCallee
from .dataset import DataRow, DataSet
from .guarantee import likeness
from .rendering import count
from .schemas import label, loosely

Values = dict[str, Json]
"""An answer's values by their pointers. That of a question is the key of an option."""

_RUN_TO_THE_END = 3
_FAILURES_SHOWN = 3
_SECONDS_BETWEEN_LINES = 5
_NO_TOKENS = TokenUsage(0, 0)


@dataclass(frozen=True, eq=False)
class LabelledRequest:
    row: DataRow
    request: Request
    labels: Values
    by_teacher: bool = False

    @property
    def likeness(self) -> bytes:
        """Inputs that differ only in what no model sees, such as an id, are duplicates too."""
        if isinstance(self.request, DecisionRequest):
            return likeness(self.request.state)
        if any(message.images for message in self.request.messages):
            return likeness(loads(self.row.input))
        return likeness([message.content for message in self.request.messages])


@dataclass
class SeenCall:
    signature: Signature
    cases: list[LabelledRequest] = field(default_factory=list)

    @property
    def labelled(self) -> list[str]:
        """The pointers of the fields that have labels."""
        found = {at for case in self.cases for at in case.labels}
        return [at for at in self.signature.fields if at in found]


class _Enough(ActRefused):
    """Ends a run that has nothing more to teach."""


@dataclass
class Labelling:
    """`teacher` is the alias that labels the cases which have no labels."""

    batch: Batch
    callee: LocalCallee
    teacher: str | None = None
    calls: dict[str, SeenCall] = field(default_factory=dict)
    """By the keys of their signatures."""
    repeats: set[str] = field(default_factory=set)
    """The calls that a case made about several texts, so that its labels fit none of them."""
    taught: dict[str, list[str]] = field(default_factory=dict)
    """The fields that the teacher labels in each call. If there are none, it labels all."""
    unlabelled: list[DataRow] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)

    async def run(self, rows: DataSet) -> None:
        await self._run_each("Reading the skill's calls", iter(rows), len(rows), None)
        for call in self.calls.values():
            self._drop_misfits(call)
        if self.unlabelled and self.teacher:
            self.taught = {key: call.labelled for key, call in self.calls.items() if call.cases}
            title, left = f"'{self.teacher}' is labelling", self.unlabelled
            await self._run_each(title, iter(left), len(left), self.teacher)
        elif self.unlabelled:
            left_out = count(len(self.unlabelled), "case")
            self.batch.say(f"Left out for want of labels: {left_out}. --teacher would label them.")
        for what, cases in self.tally.items():
            self.batch.say(f"{count(cases, 'case')} {what}.")

    async def _run_each(
        self, title: str, rows: Iterator[DataRow], total: int, teacher: str | None
    ) -> None:
        done = 0
        with progress_bar(title, _SECONDS_BETWEEN_LINES) as show:

            async def one(row: DataRow, to_the_end: bool) -> None:
                nonlocal done
                await self._run(_Run(self, row, teacher, to_the_end))
                show(f"{title}: {(done := done + 1):,} of {total:,} cases", done / total)

            at_once = self.batch.concurrency or self.callee.concurrency()
            # These show which other calls the skill makes, and whether it repeats one.
            await run_all((one(row, True) for row in islice(rows, _RUN_TO_THE_END)), at_once)
            await run_all((one(row, bool(self.repeats)) for row in rows), at_once)

    async def _run(self, run: "_Run") -> None:
        row = run.row
        if row.problem:
            return self._failed(row, row.problem)
        if not (run.teacher or run.unused):
            return self.unlabelled.append(row)

        async def refuse(call: Call, operation: str, request: object) -> None:
            if not run.found:
                self.tally[f"ended at `{operation}`, since tuning lets no skill act"] += 1
            raise _Enough("Tuning lets no skill act.")

        call = Call(admin=True, acts=Acts([refuse]), stand_in=run.answer)
        try:
            async for _ in self.callee.runner.stream(self.callee.target, row.input, (), call):
                pass
        except _Enough:
            pass
        except HostError as error:
            # What fails later may only have stumbled over a label.
            if not run.found:
                self._failed(row, str(error))
        for key, case in run.found.items():
            if case:
                self.calls[key].cases.append(case)
            else:
                self.repeats.add(key)
                what = f"made {self.calls[key].signature} about several texts, and are left out"
                self.tally[what] += 1
        if self.teacher and not run.teacher and not run.found and run.has_blanks:
            self.unlabelled.append(row)
        return None

    def _failed(self, row: DataRow, cause: str) -> None:
        self.tally[failed := "failed, and are left out"] += 1
        if self.tally[failed] <= _FAILURES_SHOWN:
            self.batch.say(f"Row {row.number} failed. {cause}")

    def _drop_misfits(self, call: SeenCall) -> None:
        """A label that is no option counts as wrong, unless the name matches only by chance."""
        signature = call.signature
        for at in signature.choices.keys() & call.labelled:
            given = [case.labels[at] for case in call.cases if at in case.labels]
            misfits = [value for value in given if option_of(signature, at, value) is None]
            if not misfits:
                continue
            drops = 2 * len(misfits) > len(given)
            self.batch.note(
                f"In {count(len(misfits), 'case')}, '{signature.fields[at]}' expects what is no "
                f"option of {signature}, such as {dumps(misfits[0])[:80]}. "
                + ("That field is not tuned." if drops else "Those count as wrong.")
            )
            for case in call.cases if drops else ():
                case.labels.pop(at, None)
        call.cases = sorted((c for c in call.cases if c.labels), key=lambda c: c.row.number)


class _Run:
    """One case's run. `found` has `None` for a call that was repeated."""

    def __init__(
        self, labelling: Labelling, row: DataRow, teacher: str | None, to_the_end: bool
    ) -> None:
        self.labelling, self.row, self.teacher = labelling, row, teacher
        self.to_the_end, self.has_blanks = to_the_end, False
        self.found: dict[str, LabelledRequest | None] = {}
        expected = row.written.expected
        self.expected = _by_name(expected) if isinstance(expected, dict) else {"": expected}
        leaves = (name for name, value in self.expected.items() if not isinstance(value, dict))
        self.unused = set() if expected is None else set(leaves)

    async def answer(self, call: Call, request: Request) -> ChatResponse | Decision | None:
        signature = signature_of(request)
        if signature:
            self.labelling.calls.setdefault(signature.key, SeenCall(signature))
        if self.teacher:
            return await self._teach(signature, request, call)
        labels = self._labels(signature) if signature else {}
        if not (signature and labels):
            await self._end_if(not self.unused)
            return None
        await self._keep(signature, LabelledRequest(self.row, request, labels))
        if not is_whole(signature, labels):
            await self._end_if(not self.unused)
            inference = self.labelling.callee.inference
            labels = completed(signature, labels, await ask(inference, signature, request, call))
        return _reply(signature, request, labels)

    async def _teach(
        self, signature: Signature | None, request: Request, call: Call
    ) -> ChatResponse | Decision | None:
        wanted, inference = self.labelling.taught, self.labelling.callee.inference
        if not signature or (wanted and signature.key not in wanted):
            await self._end_if(bool(wanted) and wanted.keys() <= self.found.keys())
            return None
        values = await ask(inference, signature, changed(request, model=self.teacher), call)
        labels = {at: values[at] for at in wanted.get(signature.key, values) if at in values}
        await self._keep(signature, LabelledRequest(self.row, request, labels, by_teacher=True))
        return _reply(signature, request, values)

    async def _keep(self, signature: Signature, case: LabelledRequest) -> None:
        first = self.found.setdefault(signature.key, case)
        if not first or text_of(first.request) != text_of(case.request):
            self.found[signature.key] = None
            raise _Enough("The call is repeated.")
        if not isinstance(case.request, DecisionRequest) and rejections(case.request):
            self.labelling.tally["had labels that the skill's validators reject"] += 1
            raise _Enough("The labels were rejected.")

    async def _end_if(self, is_done: bool) -> None:
        if is_done and not self.to_the_end:
            await asyncio.sleep(0)  # The other requests of a batch are seen first.
            raise _Enough("All labels have found their calls.")

    def _labels(self, signature: Signature) -> Values:
        labels = {}
        for at in signature.fields:
            if (name := self._name_for(signature, at)) is None:
                continue
            value = self.expected[name]
            if (option := option_of(signature, at, value)) is not None:
                labels[at] = signature.choices[at][option].value
            elif value is None and self.labelling.teacher and at in signature.choices:
                self.has_blanks = True  # An empty cell.
            else:
                labels[at] = value
            # A label that a nameless call cannot use may be meant for a later one.
            if option is not None or name == signature.fields[at] or not name:
                self.unused -= {name, *(_by_name(value) if isinstance(value, dict) else ())}
        return labels

    def _name_for(self, signature: Signature, at: str) -> str | None:
        """A lone choice has no name, so it takes the expected text that is among its options."""
        if (name := signature.fields[at] if at else "") in self.expected:
            return name
        if at not in ("", "/question") or at not in signature.choices:
            return None
        texts = {n: value for n, value in self.expected.items() if isinstance(value, str | None)}
        fit = [n for n, value in texts.items() if option_of(signature, at, value) is not None]
        return found[0] if len(found := fit or list(texts)) == 1 else None


def _by_name(expected: Mapping[str, Json]) -> dict[str, Json]:
    """The expected values at any depth. The outermost of a name counts, if it has no equal."""
    found: dict[str, Json] = {}
    level, taken = [expected], set[str]()
    while level:
        pairs = [(name, value) for holder in level for name, value in holder.items()]
        names = Counter(name for name, _ in pairs)
        found |= {name: value for name, value in pairs if names[name] == 1 and name not in taken}
        taken |= names.keys()
        level = [value for _, value in pairs if isinstance(value, dict)]
    return found


def option_of(signature: Signature, at: str, value: Json) -> int | None:
    """Which option a label means: the one spelled so, or else the only one that reads like it."""
    options = signature.choices.get(at, [])
    text = label(int(value) if isinstance(value, float) and value.is_integer() else value)
    spellings: list[Callable[[Any], bool]] = [
        lambda option: label(option.value) == text,
        lambda option: loosely(label(option.value)) == loosely(text),
        lambda option: loosely(option.description or "\0") == loosely(text),
    ]
    for fits in spellings:
        if len(found := [n for n, option in enumerate(options) if fits(option)]) == 1:
            return found[0]
    return None


def fitting(signature: Signature, labels: Values) -> Values:
    """Without the labels that are no option, which nothing can learn."""
    return {
        at: value
        for at, value in labels.items()
        if at not in signature.choices or option_of(signature, at, value) is not None
    }


def place_of(signature: Signature, at: str) -> SchemaPlace:
    root = SchemaPlace.of(signature.asked if signature.kind == "extract" else None)
    return root.member(signature.fields[at]) if at else root


def is_whole(signature: Signature, labels: Values) -> bool:
    def has_all(value: Json, place: SchemaPlace) -> bool:
        return not isinstance(value, dict) or all(
            name in value and has_all(value[name], place.member(name)) for name in place.names
        )

    labels = fitting(signature, labels)
    return all(
        at in labels and has_all(labels[at], place_of(signature, at)) for at in signature.fields
    )


def completed(signature: Signature, labels: Values, given: Values) -> Values:
    """The labels, and what a model has given wherever they say nothing."""

    def merged(ours: Json, theirs: Json) -> Any:
        if not (isinstance(ours, dict) and isinstance(theirs, dict)):
            return ours
        return theirs | {name: merged(value, theirs.get(name)) for name, value in ours.items()}

    return dict(merged(fitting(signature, labels), given))


def as_json(signature: Signature, values: Values) -> Json:
    """As the model writes it, or for a decision each question's key by its name."""
    named = {name: values[at] for at, name in signature.fields.items() if at in values}
    return values.get("", named)


def values_of(signature: Signature, request: Request, reply: ChatResponse | Decision) -> Values:
    if isinstance(reply, Decision):
        assert isinstance(request, DecisionRequest)
        keys = {
            name: dict(zip(answer.probabilities, request.questions[name].criteria, strict=True))
            for name, answer in reply.items()
        }
        return {at: keys[n][reply[n].choice] for at, n in signature.fields.items() if n in reply}
    if reply.finish_reason != FinishReason.STOP:
        raise InvalidRequest(f"The {signature.name} was not finished ({reply.finish_reason}).")
    value = loads(reply.message.content or "")
    if "" in signature.fields:
        return {"": value}
    found = value if isinstance(value, dict) else {}
    return {at: found[name] for at, name in signature.fields.items() if name in found}


async def ask(inference: Inference, signature: Signature, request: Request, call: Call) -> Values:
    """The untuned answer of the model that the request names."""
    reply = await serving.answer(inference, TunedCall(signature), request, call.caller)
    return values_of(signature, request, reply)


def _reply(signature: Signature, request: Request, values: Values) -> ChatResponse | Decision:
    """It is sure, so that the skill does not turn to its fallback."""
    if not isinstance(request, DecisionRequest):
        message = Message.assistant(dumps(as_json(signature, values)))
        certain = dict.fromkeys(values, 1.0)
        return ChatResponse(
            message, FinishReason.STOP, [], _NO_TOKENS, confidence=certain, sure=True
        )
    answers = {}
    for at, name in signature.fields.items():
        question = request.questions[name]
        answer = question.answer([float(key == values[at]) for key in question.criteria])
        answers[name] = replace(answer, sure=True)
    return Decision(answers, _NO_TOKENS, sure=True)
