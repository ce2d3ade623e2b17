"""From requests with their right answers to an adapter.

Each becomes the prompt that serving would send, and the tokens in which the model would write the
answer under that request's grammar.
"""

import asyncio
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pharia_skill.children import Guard
from pharia_skill.csi.decisions import DecisionRequest
from pharia_skill.csi.inference import ChatRequest
from pharia_skill.csi.wire.decisions import as_text

from ..caller import Caller
from ..constraints.json.grammar import spell
from ..constraints.json.schema import Schema
from ..constraints.json.shapes import Array, CountedArray, Object, Shape, leaves
from ..engine.client import ENVIRONMENT, describe_exit
from ..engine.grammars import Grammars
from ..engine.jobs import Adapter, AdapterRefused, Example, Training
from ..engine.jobs import Progress as Progress
from ..engine.wire import frame, read_frames
from ..errors import HostError, InvalidRequest, Unavailable
from ..formats.format import Thinking
from .decisions import QuestionRequest
from .local import ChatModel
from .plan import Plan
from .service import Inference

_TRAINER = "pharia_host.engine.trainer"
# Each step frees its activations, and the system would have to clear them again for the next.
_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
_LOOKAHEAD = 128
"""The bytes that are tokenised to find the first token among them."""


@dataclass(frozen=True)
class Lesson:
    """For a chat, `answer` is the whole JSON value. For a decision, it has the index of the right
    option for each question that is to be learnt."""

    request: ChatRequest | DecisionRequest
    answer: Any


@dataclass(frozen=True)
class Trained:
    """`skipped` says, by their index, why some lessons could not be learnt."""

    adapter: Adapter
    skipped: dict[int, str]


async def train_adapter(
    inference: Inference,
    lessons: Sequence[Lesson],
    folder: Path,
    progress: Callable[[Progress], None] = lambda _: None,
) -> Trained:
    """`folder` keeps the work, so that the same lessons go on from there after an interruption."""
    names = {lesson.request.model for lesson in lessons}
    if len(names) != 1:
        raise AdapterRefused(f"An adapter is for one model, but the cases name {len(names)}.")
    if not importlib.util.find_spec("peft"):
        raise AdapterRefused('Training an adapter needs peft: pip install ".[tune]"')
    model = await inference.trainable(names.pop())
    examples, skipped = await examples_of(model, lessons)
    if not examples:
        cause = next(iter(skipped.values()), "The schema leaves the model nothing to choose.")
        raise AdapterRefused(f"An adapter can learn none of the cases. {cause}")
    job = Training(model.spec, inference.engine_settings, examples, folder)
    return Trained(await _run(job, progress), skipped)


async def examples_of(
    model: ChatModel, lessons: Sequence[Lesson]
) -> tuple[list[Example], dict[int, str]]:
    grammars = Grammars(model.spec.folder, model.info.vocab_size)
    examples, skipped = [], {}
    for index, lesson in enumerate(lessons):
        try:
            if isinstance(request := lesson.request, DecisionRequest):
                examples += await asyncio.to_thread(_decisions, model, request, lesson.answer)
            elif any(message.images for message in request.messages):
                raise InvalidRequest("It has an image, and an adapter learns only from text.")
            else:
                plan = await model.plan_chat(request, Caller())
                end = model.planner.answer_end
                examples.append(await asyncio.to_thread(_reply, grammars, plan, lesson.answer, end))
        except InvalidRequest as error:
            skipped[index] = str(error)
    return [example for example in examples if example.chosen], skipped


def _decisions(
    model: ChatModel, request: DecisionRequest, right: Mapping[str, int]
) -> list[Example]:
    examples, state = [], as_text(request.state)
    for name, option in right.items():
        asked = QuestionRequest(request.model, state, request.questions[name], Caller())
        prompt, answers = model.likelihoods.shortest_answers(asked)
        examples.append(Example(prompt, answers[option], list(range(len(answers[option])))))
    return examples


def _reply(grammars: Grammars, plan: Plan, answer: object, end: int) -> Example:
    """Walks the grammar as the engine does. Where that leaves a choice, the tokenizer makes it."""
    schema, format, tokenizer = plan.contract.answer, plan.format, plan.tokenizer
    if not (isinstance(schema, Schema) and format and plan.grammar):
        raise InvalidRequest("It asks for no JSON.")
    no_thoughts = {Thinking.MUST: format.thinking.empty, Thinking.UNDER_WAY: format.thinking.end}
    opening = no_thoughts.get(plan.thinking, plan.lead) + format.reply_open + format.answer_open
    text = (opening + _spelled(answer, [schema.shape])).encode(errors="replace")
    # Only before the answer does a marker's text stand for the marker.
    first = tokenizer.encode(opening)
    starts = itertools.accumulate((len(tokenizer.token_bytes(t)) for t in first), initial=0)
    markers = {
        at: t for at, t in zip(starts, first, strict=False) if t in tokenizer.markers.values()
    }
    matcher = grammars.matcher(plan.grammar, plan.stop_tokens).result()
    reply: list[int] = []
    chosen: list[int] = []
    at = 0

    def refusal() -> InvalidRequest:
        near = text[max(at - 40, 0) : at + 40].decode(errors="ignore")
        return InvalidRequest(f"The schema does not allow its answer, near: {near}")

    def write(token: int) -> None:
        nonlocal at
        if not text.startswith(written := tokenizer.token_bytes(token), at):
            raise refusal()
        if len(reply) == plan.max_tokens:
            raise InvalidRequest(f"Its answer takes more than {plan.max_tokens:,} tokens.")
        reply.append(token)
        at += len(written)

    while True:
        for token in matcher.fast_forward(plan.max_tokens):
            write(token)
        if matcher.finished:
            if at < len(text):
                raise refusal()
            return Example(plan.prompt, reply, chosen)
        mask = matcher.allowed()
        sizes = range(min(_LOOKAHEAD, len(text) - at), 0, -1)
        spellings = (grammars.vocabulary.first_token(text[at : at + size]) for size in sizes)
        options = itertools.chain([end if at == len(text) else markers.get(at)], spellings)
        allowed = (t for t in options if t is not None and mask[t // 8] >> t % 8 & 1)
        if (choice := next(allowed, None)) is None:
            raise refusal()
        chosen.append(len(reply))
        if at == len(text):
            return Example(plan.prompt, [*reply, choice], chosen)
        write(choice)
        matcher.consume(choice)


def _spelled(value: Any, shapes: Sequence[Shape]) -> str:
    """JSON with the grammar's spacing, and each object's keys in the order of its schema."""
    options = [leaf for shape in shapes for leaf in leaves(shape)]
    if isinstance(value, list | tuple):
        items = (
            _spelled(item, [shape for leaf in options for shape in _items(leaf, at)])
            for at, item in enumerate(value)
        )
        return f"[{', '.join(items)}]"
    if not isinstance(value, dict):
        return spell(value)
    objects = [leaf for leaf in options if isinstance(leaf, Object)]
    shape = min(
        objects, key=lambda o: len({m.name for m in o.members} ^ {*value}), default=Object()
    )
    members = {member.name: [member.value] for member in shape.members if member.name in value}
    members |= {key: [own for _, own in shape.extras] for key in value if key not in members}
    entries = (f"{spell(key)}: {_spelled(value[key], own)}" for key, own in members.items())
    return f"{{{', '.join(entries)}}}"


def _items(shape: Shape, at: int) -> Sequence[Shape]:
    if isinstance(shape, CountedArray):
        return [item for moves in shape.moves.values() for item, _ in moves]
    if isinstance(shape, Array):
        return shape.fixed[at : at + 1] or list(filter(None, [shape.rest]))
    return []


async def _run(job: Training, progress: Callable[[Progress], None]) -> Adapter:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-Wignore::FutureWarning", "-m", _TRAINER),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
        env={**ENVIRONMENT, **_HEAP, **os.environ},
    )
    assert process.stdin and process.stdout
    outcomes: list[Adapter | HostError] = []

    def receive(message: Progress | Adapter | HostError) -> None:
        progress(message) if isinstance(message, Progress) else outcomes.append(message)

    with closing(Guard(process.pid)):
        try:
            process.stdin.write(frame(job))
            await read_frames(process.stdout, receive)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
    if not outcomes:
        raise Unavailable(
            f"The training process {describe_exit(await process.wait())}, perhaps for lack of "
            "memory. Run the command again to go on from its last checkpoint."
        )
    if isinstance(outcomes[0], HostError):
        raise outcomes[0]
    return outcomes[0]
