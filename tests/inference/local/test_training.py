"""An adapter learns the very tokens that serving uses."""

import json

import pytest

from pharia_host.caller import Caller
from pharia_host.config.settings import Settings
from pharia_host.engine.jobs import Adapter, AdapterRefused, Step
from pharia_host.engine.tasks import Generating
from pharia_host.inference.service import Inference
from pharia_host.inference.training import Lesson, examples_of, train_adapter
from pharia_skill import ChatParams, ChatRequest, Message
from pharia_skill.csi.decisions import Choice, DecisionRequest
from pharia_skill.csi.inference import JsonSchema
from pharia_skill.csi.inference.streams import join_chat
from tests.support.checkpoints import hub_folder
from tests.support.families import FAMILIES
from tests.support.replies import scripted

pytestmark = pytest.mark.anyio


def closed(**properties):
    fields = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "object", **fields}


ORDER = closed(
    name={"type": ["string", "null"]},
    city={"type": ["string", "null"]},
    lines={
        "type": "array",
        "items": closed(size={"enum": ["big", "bigger"]}, n={"type": "number"}),
    },
)
LABEL = {"lines": [{"n": 1150.5, "size": "bigger"}], "city": None, "name": 'Zoë "🦀" <|im_end|>'}
SPELLED = (
    '{"name": "Zoë \\"🦀\\" <|im_end|>", "city": null, "lines": [{"size": "bigger", "n": 1150.5}]}'
)


def asking(schema, text="Zoë pays EUR 1,150.50", **params):
    wanted = JsonSchema("order", schema=schema, strict=True)
    return ChatRequest("model", [Message.user(text)], ChatParams(response_format=wanted, **params))


async def served(backend, request, **named):
    return join_chat(
        [event async for event in await backend.chat_stream(request, Caller(), **named)]
    )


def written(engine, example):
    """What the engine makes of a model that picks the example's chosen tokens."""
    job = engine.jobs[-1]
    task = Generating(0, job, 4096)
    task.begin(engine.matcher(job))
    for token in (example.reply[at] for at in example.chosen):
        (draw,) = task.draws()
        assert draw.allowed[token // 8] >> token % 8 & 1
        step = task.accept([token], [])
    assert step.finish == "stop"
    return task.tokens


@pytest.mark.parametrize(
    ("family", "schema", "label", "text"),
    [
        *((name, ORDER, LABEL, SPELLED) for name in ("smol", "solar", "hunyuan", "qwen3-xml")),
        *((name, {"type": "integer"}, 12, "12") for name in ("hunyuan", "qwen3", "llama3")),
    ],
    ids=lambda value: str(value)[:9],
)
async def test_an_example_is_the_served_prompt_and_what_the_engine_would_write(
    folders, family, schema, label, text
):
    backend, engine = scripted(folders.get(family) or hub_folder())
    request = asking(schema)
    [example], skipped = await examples_of(backend, [Lesson(request, label)])
    assert not skipped

    async def replay(job):
        engine.jobs.append(job)
        assert written(engine, example) == job.prompt + example.reply
        yield Step(example.reply, None, "stop")

    engine.generate = replay
    assert (await served(backend, request)).message.content == text
    assert example.prompt == engine.jobs[0].prompt
    assert schema is not ORDER or len(example.chosen) < len(example.reply) - 3


async def test_a_reply_has_the_tokenizers_own_tokens():
    backend, engine = scripted(hub_folder())
    label = {"name": "The Middle East", "city": None, "lines": []}
    [example], _ = await examples_of(backend, [Lesson(asking(ORDER), label)])
    assert example.reply == engine.tokenizer.encode(json.dumps(label))


async def test_answers_that_cannot_be_served_are_skipped_with_the_cause(folders):
    backend, _ = scripted(folders["plain"])
    lessons = [
        Lesson(asking(ORDER), LABEL | {"lines": [{"size": "tiny", "n": 1}]}),
        Lesson(asking(ORDER), {"name": "Ann"}),
        Lesson(asking(ORDER, max_tokens=9), LABEL),
        Lesson(ChatRequest("model", [Message.user("Hi")]), LABEL),
        Lesson(asking(ORDER), LABEL),
    ]
    examples, skipped = await examples_of(backend, lessons)
    assert len(examples) == 1
    for at, cause in enumerate(['"size": "tiny"', "does not allow", "than 9 tokens", "no JSON"]):
        assert cause in skipped[at]


async def test_a_trained_adapter_gives_its_answers_and_only_to_who_names_it(tmp_path):
    folder = FAMILIES["plain"].write_checkpoint(tmp_path / "model")
    models = {"model": str(folder), "far": {"source": "big", "url": "http://localhost/v1"}}
    inference, seen = Inference(Settings(models=models)), []
    chat = asking(closed(word={"type": "string", "maxLength": 4}), "Go")
    # One option begins the other, and only the end of the answer tells them apart.
    decision = DecisionRequest("model", "Go", {"q": Choice("Which?", ["card fee", "card", "cash"])})
    lessons = [Lesson(chat, {"word": "yes"}), Lesson(decision, {"q": 1})] * 8
    try:
        before = await served(inference, chat), await inference.decide(decision, Caller())
        adapter = (await train_adapter(inference, lessons, tmp_path / "work", seen.append)).adapter
        assert seen[-1].step == seen[-1].steps == len(seen)
        reply = await served(inference, chat, adapter=adapter)
        assert reply.message.content == '{"word": "yes"}' != before[0].message.content
        tuned = await inference.decide(decision, Caller(), adapter=adapter)
        assert tuned["q"].probabilities["card"] > 0.9 > before[1]["q"].probabilities["card"]
        assert (await served(inference, chat)).message == before[0].message
        with pytest.raises(AdapterRefused, match="damaged"):
            await served(inference, chat, adapter=Adapter.of(b"junk"))
        with pytest.raises(AdapterRefused, match="remote"):
            await inference.check_adapter("far", adapter)
    finally:
        await inference.close()
