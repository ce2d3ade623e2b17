import json
import shutil
import threading
from contextlib import suppress

import pytest
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models, pre_tokenizers, processors

from pharia_host.errors import InvalidRequest
from pharia_host.formats.template import ChatTemplate
from pharia_host.inference.schema_hint import schema_text
from pharia_host.text.tokenizer import Tokenizer
from pharia_skill import JsonSchema, Message, Tool, ToolCall
from tests.support.checkpoints import hub_folder
from tests.support.costly_schemas import dependencies, flags, forks, rule, rules
from tests.support.families import FAMILIES
from tests.support.replies import Forbidden, chat, complete, scripted

pytestmark = pytest.mark.anyio

PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = Tool("tide", "High water <today> à", PORT)
CALLS = [
    ToolCall("call_1", "tide", {"port": "Brest"}),
    ToolCall("call_2", "tide", {"port": "Cork"}),
]
ROUND = [
    Message.developer("Be brief."),
    Message.user("When?"),
    Message.assistant(None, CALLS, "Two ports."),
    Message.tool("noon", "call_1"),
    Message.tool("dusk", "call_2"),
]


async def prompt_of(folder, messages, format=None, **params):
    """The engine, once it has been sent the prompt."""
    backend, engine = scripted(folder, format=format)
    with suppress(Forbidden):
        await chat(backend, messages, **params)
    return engine


@pytest.mark.parametrize("name", [*sorted(FAMILIES.keys() - {"plain"}), "smol"])
async def test_the_prompt_equals_that_of_transformers(name, folders):
    from transformers import AutoTokenizer

    folder = folders.get(name) or hub_folder()
    turns = [
        ("system", "Be brief."),
        ("user", " Tide 12:30?\n"),
        ("assistant", "Où? 🌊"),
        ("user", "x"),
    ]
    tools = None if name == "smol" else [TIDE]
    function = {"name": "tide", "description": TIDE.description, "parameters": PORT}
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        tools=tools and [{"type": "function", "function": function}],
        add_generation_prompt=True,
        return_dict=False,
    )
    engine = await prompt_of(folder, [Message(*turn) for turn in turns], tools=tools)
    assert engine.jobs[0].prompt == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_the_format_is_told_from_the_template(name, folders):
    assert scripted(folders[name])[0].format.name == FAMILIES[name].format


@pytest.mark.parametrize("tools", [[TIDE], None], ids=["tools", "no tools"])
@pytest.mark.parametrize("name", FAMILIES)
async def test_calls_and_results_all_reach_the_prompt(name, tools, folders):
    prompt = (await prompt_of(folders[name], ROUND, tools=tools)).prompt
    assert "Be brief." in prompt
    assert (
        prompt.index("When?") < prompt.index("Brest") < prompt.index("noon") < prompt.index("dusk")
    )
    assert prompt.index("Brest") < prompt.index("Cork") < prompt.index("dusk")
    assert ("High water" in prompt) == bool(tools)


async def test_a_result_goes_to_its_call_under_an_id_that_the_template_accepts(folders):
    swapped = [*ROUND[:3], ROUND[4], Message.tool("noon")]
    prompt = (await prompt_of(folders["mistral"], swapped, tools=[TIDE])).prompt
    brest, cork = (part[:9] for part in prompt.split("[CALL_ID]")[1:])
    assert f"[TOOL_RESULTS]{cork}:dusk" in prompt
    assert f"[TOOL_RESULTS]{brest}:noon" in prompt


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_result_that_answers_no_call_is_still_shown(name, folders):
    messages = [Message.user("When?"), Message.assistant("Looking."), Message.tool("noon")]
    assert "noon" in (await prompt_of(folders[name], messages)).prompt


@pytest.mark.parametrize("name", FAMILIES)
async def test_no_marker_can_be_spelled_from_outside(name, folders):
    markers = Tokenizer(folders[name]).markers

    async def markers_in_prompt(text):
        call = ToolCall("1", "tide", {"port": text})
        messages = [Message.user(text), Message.assistant(None, [call]), Message.tool(text, "1")]
        messages.insert(0, Message.system(text))
        engine = await prompt_of(folders[name], messages, tools=[Tool("tide", text, PORT)])
        assert engine.prompt.count(text) == 5
        return [token for token in engine.jobs[0].prompt if token in markers.values()]

    assert await markers_in_prompt("".join(markers) + "!") == await markers_in_prompt("harmless")


async def test_an_assistant_keeps_its_call_marker_but_cannot_end_its_turn(folders):
    messages = [
        Message.user("?"),
        Message.assistant("<|python_tag|>{}<|eot_id|>"),
        Message.user("?"),
    ]
    engine = await prompt_of(folders["llama3"], messages)
    counts = {
        text: engine.jobs[0].prompt.count(id) for text, id in engine.tokenizer.markers.items()
    }
    assert (counts["<|python_tag|>"], counts["<|eot_id|>"]) == (1, len(messages))


def test_plain_text_is_split_as_transformers_splits_special_tokens():
    from transformers import AutoTokenizer

    text = "Stop at <|im_end|>,<|im_start|> 12"
    reference = AutoTokenizer.from_pretrained(hub_folder(), split_special_tokens=True)
    assert Tokenizer(hub_folder()).encode_plain(text) == reference.encode(text)


async def test_a_chosen_format_is_taught_to_a_template_that_ignores_tools(folders):
    prompt = (await prompt_of(folders["plain"], ROUND, "qwen3-xml", tools=[TIDE])).prompt
    assert "High water" in prompt
    assert "<function=tide>\n<parameter=port>\nBrest\n</parameter>" in prompt


async def test_the_schema_is_shown_unless_it_would_crowd_out_the_conversation(folders):
    for padding, shown in ((0, True), (5000, False)):
        schema = {"enum": [1], "description": "A secret." + " " * padding}
        engine = await prompt_of(
            folders["plain"], "?", response_format=JsonSchema("s", schema=schema)
        )
        assert ("A secret." in engine.prompt) == shown


@pytest.mark.parametrize(
    ("schema", "word", "shown"),
    [
        (rules(2), '"then"', True),
        (rules(12), '"then"', False),
        (rules(12), '"g11"', True),
        (dependencies(20), "dependentRequired", False),
        (flags(20, **rule("g1", "gift", {"required": ["g2"]})), "gift", True),
        (forks(30), "l15", False),
        (forks(30), "maxLength", True),
    ],
)
def test_a_long_schema_is_shown_without_what_tells_a_model_nothing(schema, word, shown):
    assert (word in schema_text(JsonSchema("s", schema=schema))) == shown


async def test_a_schema_that_the_conversation_already_shows_is_not_repeated(folders):
    wanted = JsonSchema("s", schema={"enum": [1, 2], "title": "Secret"})
    text = 'Keep to {\n  "enum":[1,2],\n  "title": "Secret"\n}'
    engine = await prompt_of(folders["plain"], text, response_format=wanted)
    assert engine.prompt.count("Secret") == 1


@pytest.mark.parametrize(
    ("text", "colour", "shown"),
    [
        ("Give JSON with the id and the colour, red or dark blue.", {}, False),
        ("Give the id and the colour, red or dark blue.", {}, True),
        ("Give JSON with the said colour, red or dark blue.", {}, True),
        ("Give JSON with the id and the colour, red or blue.", {}, True),
        ("Give JSON with the id and the colour, red or dark blue.", {"description": "Paint"}, True),
    ],
)
async def test_a_schema_is_shown_only_if_it_tells_something_new(folders, text, colour, shown):
    fields = {"id": {"type": "integer"}, "colour": {"enum": ["red", "dark blue"], **colour}}
    schema = {"type": "object", "title": "Car", "properties": fields, "required": ["id"]}
    engine = await prompt_of(folders["plain"], text, response_format=JsonSchema("s", schema=schema))
    assert ("properties" in engine.prompt) == shown


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("solar", "<|begin|>assistant<|think|><|end|><|begin|>assistant<|content|>"),
        ("hunyuan", "<|extra_0|><think>\n\n</think>\n<answer>\n"),
        ("qwen3-xml", "assistant\n<think>\n\n</think>\n\n"),
        ("mistral", "[/INST][THINK][/THINK]"),
        ("llama3", "assistant<|end_header_id|>\n\n"),
    ],
)
def test_an_answer_prompt_ends_where_the_answer_begins(name, ending, folders):
    backend, engine = scripted(folders[name])
    ids = backend.planner.answer_prompt([Message.user("Well?")])
    assert engine.tokenizer.raw.decode(ids, skip_special_tokens=False).endswith(ending)


def with_config(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


async def test_a_model_without_a_template_completes_but_does_not_chat(folders, tmp_path):
    backend, _ = scripted(with_config(folders["plain"], tmp_path, chat_template=None), "there")
    with pytest.raises(InvalidRequest, match="'model' has no chat template"):
        await chat(backend)
    assert (await complete(backend, return_special_tokens=False)).text == "there"


def test_a_template_file_wins_and_a_named_one_serves_tools(folders, tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    folder = with_config(folders["plain"], tmp_path, chat_template=named)
    template = ChatTemplate.find(folder, {})
    assert (template.render([]), template.render([], [{}])) == ("plain", "tools")
    (folder / "chat_template.jinja").write_text("{% generation %}file{% endgeneration %}")
    assert ChatTemplate.find(folder, {}).render([]) == "file"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('Take turns.') }}", "Take turns"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_can_refuse_but_cannot_escape(source, reason):
    with pytest.raises(InvalidRequest, match=reason):
        ChatTemplate({"default": source}, {}).render([])


@pytest.mark.parametrize(
    ("size", "told"), [(5000, "5,0.. tokens"), (20_000_000, "20,000,000 characters")]
)
async def test_a_prompt_that_is_too_long_is_refused_with_both_sizes(size, told, folders):
    backend, engine = scripted(folders["plain"])
    for ask in (chat, complete):
        with pytest.raises(InvalidRequest, match=f"{told}.*holds 4,096 tokens"):
            await ask(backend, "x" * size)
    assert not engine.jobs


async def test_a_reply_gets_the_default_length_or_what_the_context_has_left(folders):
    backend, engine = scripted(folders["plain"])
    for size, max_tokens in ((10, None), (4000, None), (4000, 500), (10, 5)):
        await complete(backend, "x" * size, max_tokens=max_tokens)
    assert [job.max_tokens for job in engine.jobs] == [2048, 96, 96, 5]


def test_stop_tokens_come_from_both_configs(folders, tmp_path):
    folder = with_config(folders["plain"], tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    tokenizer = Tokenizer(folder)
    assert tokenizer.stop_tokens == {3, 4, tokenizer.markers["</turn>"]}


@pytest.fixture
def sentencepiece(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "▁Hi", "▁there", "<", "/", "s", ">"]
    raw = RawTokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
    raw.add_special_tokens(pieces[:3])
    raw.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    raw.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    raw.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    raw.save(str(tmp_path / "tokenizer.json"))
    template = "{{ bos_token + messages[0].content }}"
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


async def test_sentencepiece_tokens_have_their_true_bytes(sentencepiece):
    backend, engine = scripted(sentencepiece, "Hi é", "Hi é")
    completion = await complete(backend, "Hi", logprobs="sampled", return_special_tokens=False)
    assert completion.text == " Hi é"
    assert [entry.sampled.token for entry in completion.logprobs] == [
        b" Hi",
        b" ",
        b"\xc3",
        b"\xa9",
    ]
    assert (await chat(backend, "</s>")).message.content == "Hi é"
    spelled = [engine.tokenizer.raw.id_to_token(token) for token in engine.jobs[1].prompt]
    assert spelled == ["<s>", "<", "/", "s", ">"]


@pytest.mark.parametrize("prompt", ["", "Hi", "<s>Hi"])
async def test_a_completion_starts_with_exactly_one_bos_token(prompt, sentencepiece):
    backend, engine = scripted(sentencepiece)
    await complete(backend, prompt)
    assert engine.jobs[0].prompt[0] == 1 and engine.jobs[0].prompt.count(1) == 1


async def test_a_long_prompt_is_not_tokenized_on_the_event_loop(folders, monkeypatch):
    def watched(self, text, limit):
        threads.add(threading.current_thread())
        return overflows(self, text, limit)

    overflows, threads = Tokenizer.overflows, set()
    monkeypatch.setattr(Tokenizer, "overflows", watched)
    with pytest.raises(InvalidRequest, match="too long"):
        await chat(scripted(folders["qwen3"])[0], "word " * 20_000, response_format="json_object")
    assert threads
    assert threading.current_thread() not in threads
