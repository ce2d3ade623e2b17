"""The ways in which one call can learn, and what each then answers to other cases."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from pharia_skill.cli.progress import progress_bar
from pharia_skill.csi import Decision, DecisionRequest
from pharia_skill.csi.wire import dumps

from ..calls.call import Call
from ..errors import InvalidRequest, Unsatisfied
from ..inference.model import changed
from ..inference.service import Inference
from ..inference.training import Lesson, Progress, train_adapter
from ..tasks import in_background, run_all
from ..tuning import serving
from ..tuning.confidence import Calibration, Curve, Verdict
from ..tuning.examples import Examples
from ..tuning.format import MAX_EXAMPLES, TunedCall
from ..tuning.head import Floats, fit_head, option_texts
from ..tuning.signature import Request, Signature, text_of
from .labelling import (
    LabelledRequest,
    Values,
    as_json,
    ask,
    completed,
    fitting,
    is_whole,
    option_of,
    place_of,
    values_of,
)
from .rendering import count, duration
from .scoring import Comparer, Scorer

Cases = Sequence[LabelledRequest]

_MOST_COMPLETED = 200
_SECONDS_BETWEEN_LINES = 5


@dataclass(frozen=True)
class Prediction:
    """What a method answered to a case, by pointers. One that failed has no confidences."""

    right: dict[str, bool]
    """For each field that the case labels."""
    confidence: dict[str, float] = field(default_factory=dict)
    spreads: dict[str, list[float]] = field(default_factory=dict)
    """Each option's probability, where all have one."""

    @property
    def all_right(self) -> bool:
        return all(self.right.values())

    @property
    def score(self) -> float:
        return sum(self.right.values()) / len(self.right)

    def judged(self, calibration: Calibration) -> Verdict:
        """As serving would."""
        tempered = {
            at: max(calibration.fields[at].tempered(spread)) for at, spread in self.spreads.items()
        }
        return calibration.judge(self.confidence | tempered)


@dataclass
class Learner:
    """Fits and tries methods for one call, whose `labelled` fields are named by their pointers."""

    inference: Inference
    signature: Signature
    labelled: list[str]
    comparer: Comparer
    scorer: Scorer | None
    note: Callable[[str], None]
    at_once: Callable[[], int]
    checkpoints: Path
    _vectors: dict[str, Floats] = field(default_factory=dict)
    _completed: dict[LabelledRequest, Values | None] = field(default_factory=dict)
    _call: Call = field(default_factory=Call)

    @cached_property
    def untuned(self) -> TunedCall:
        fields = dict.fromkeys(self.labelled, Curve())
        return TunedCall(self.signature, calibration=Calibration(fields=fields))

    @property
    def choices(self) -> list[str]:
        return [at for at in self.labelled if at in self.signature.choices]

    @property
    def only_choices(self) -> bool:
        return self.choices == self.labelled

    def fit(self, method: str, cases: Cases) -> Awaitable[TunedCall]:
        fits = {"head": self._head, "examples": self._examples, "adapter": self._adapter}
        return fits.get(method, self._nothing)(cases)

    async def _nothing(self, cases: Cases) -> TunedCall:
        return self.untuned

    async def _head(self, cases: Cases) -> TunedCall:
        heads = {}
        for at in self.choices:
            options = (
                (case, option_of(self.signature, at, case.labels[at]))
                for case in cases
                if at in case.labels
            )
            known = {case: option for case, option in options if option is not None}
            names = option_texts(self.signature.choices[at])
            vectors = await self._embed([*(text_of(case.request) for case in known), *names])
            given, named = vectors[: len(known)], vectors[len(known) :]
            heads[at] = await in_background(partial(fit_head, given, list(known.values()), named))
        return replace(self.untuned, heads=heads)

    async def _examples(self, cases: Cases) -> TunedCall:
        answers = await self._answers(cases[:MAX_EXAMPLES])
        shown = [(text_of(c.request), as_json(self.signature, v)) for c, v in answers.items()]
        if not shown:
            return self.untuned
        vectors = await self._embed([text for text, _ in shown])
        return replace(self.untuned, examples=Examples(shown, vectors))

    async def _adapter(self, cases: Cases) -> TunedCall:
        answers = await self._answers(cases)
        lessons = [self._lesson(case.request, values) for case, values in answers.items()]
        title = f"Training an adapter on {count(len(lessons), 'case')}"
        with progress_bar(title, _SECONDS_BETWEEN_LINES) as show:

            def report(now: Progress) -> None:
                text = f"{title}: step {now.step} of {now.steps}, loss {now.loss:.3f}"
                show(f"{text}, {duration(now.seconds_left)} left", now.step / now.steps)

            trained = await train_adapter(self.inference, lessons, self.checkpoints, report)
        if trained.skipped:
            index, cause = next(iter(trained.skipped.items()))
            skipped, row = count(len(trained.skipped), "case"), list(answers)[index].row.number
            self.note(f"The adapter left out {skipped}, such as row {row}. {cause}")
        return replace(self.untuned, adapter=trained.adapter.weights)

    def _lesson(self, request: Request, values: Values) -> Lesson:
        answer = as_json(self.signature, values)
        if isinstance(request, DecisionRequest):
            answer = {n: list(request.questions[n].criteria).index(k) for n, k in answer.items()}
        return Lesson(request, answer)

    async def _answers(self, cases: Cases) -> dict[LabelledRequest, Values]:
        """What to show or teach. The model fills in the fields that have no labels."""
        if self.signature.kind == "decide":
            known = {case: fitting(self.signature, case.labels) for case in cases}
            return {case: values for case, values in known.items() if values}

        async def complete(case: LabelledRequest) -> None:
            try:
                given = await ask(self.inference, self.signature, case.request, self._call)
                self._completed[case] = completed(self.signature, case.labels, given)
            except (InvalidRequest, Unsatisfied):
                self._completed[case] = None

        whole = {case for case in cases if is_whole(self.signature, case.labels)}
        new = [case for case in cases if case not in whole and case not in self._completed]
        if new := new[: _MOST_COMPLETED - len(self._completed)]:
            self.note(
                f"Not every field of {self.signature} has a label, so the model fills in the "
                f"others, for at most {_MOST_COMPLETED} cases."
            )
            await run_all(map(complete, new), self.at_once())
        answers = {c: c.labels if c in whole else self._completed.get(c) for c in cases}
        return {case: values for case, values in answers.items() if values}

    async def _embed(self, texts: list[str]) -> Floats:
        if new := [text for text in dict.fromkeys(texts) if text not in self._vectors]:
            vectors = await serving.embed(self.inference, new, self._call.caller)
            self._vectors.update(zip(new, vectors, strict=True))
        return np.array([self._vectors[text] for text in texts])

    async def predict(self, tuned: TunedCall, case: LabelledRequest) -> Prediction:
        """Only the labelled fields count, so a head that has them all needs no language model."""
        signature, vector, spreads = self.signature, None, {}
        if tuned.heads or tuned.examples:
            vector = (await self._embed([text_of(case.request)]))[0]
            spreads = {at: head.predict(vector).tolist() for at, head in tuned.heads.items()}
        values = {at: signature.choices[at][np.argmax(p)].value for at, p in spreads.items()}
        confidence = {}
        if spreads.keys() != set(self.labelled):
            request = self._labelled_part(case.request)
            try:
                reply = await serving.answer(
                    self.inference, tuned, request, self._call.caller, vector
                )
                values = values_of(signature, request, reply)
            except (InvalidRequest, Unsatisfied) as error:
                self.note(f"An answer failed, which counts as wrong. {error}")
                return Prediction(dict.fromkeys(case.labels, False))
            confidence = serving.confidence_of(reply)
            if isinstance(reply, Decision):
                spreads = {at: self._spread(at, request, reply) for at in self.labelled}
        return Prediction(self._right(case, values), confidence, spreads)

    def _spread(self, at: str, request: Request, reply: Decision) -> list[float]:
        assert isinstance(request, DecisionRequest)
        name = self.signature.fields[at]
        probabilities = reply[name].probabilities.values()
        by_key = dict(zip(request.questions[name].criteria, probabilities, strict=True))
        return [by_key[option.value] for option in self.signature.choices[at]]

    def _labelled_part(self, request: Request) -> Request:
        if not isinstance(request, DecisionRequest):
            return request
        names = [self.signature.fields[at] for at in self.labelled]
        return changed(request, questions={name: request.questions[name] for name in names})

    def _right(self, case: LabelledRequest, values: Values) -> dict[str, bool]:
        signature, right = self.signature, {}
        for at, wanted in case.labels.items():
            if at in signature.choices:
                right[at] = at in values and dumps(wanted) == dumps(values[at])
            else:
                place, name = place_of(signature, at), signature.fields[at]
                right[at] = self.comparer.equal(wanted, values.get(at), place, name)
        if self.scorer:
            wanted, got = as_json(signature, case.labels), as_json(signature, values)
            scores = self.scorer.scores(case.row.number, case.row.written.input, wanted, got)
            pointers = {name: at for at, name in signature.fields.items()}
            right |= {pointers.get(name, name): score == 1 for name, score in scores.items()}
        return right
