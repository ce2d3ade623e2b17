import json
import random
import sys

import pytest

from pharia_host.errors import InvalidRequest
from pharia_host.formats import parse_reply
from pharia_host.formats.format import CallIds
from pharia_host.formats.named import NINE_CHARACTERS
from pharia_skill import Tool

TOOLS = [
    Tool("note", None, {"type": "object", "properties": {"text": {"type": "string"}}}),
    Tool("plot", None, {"type": "object", "properties": {"data": {"type": "object"}}}),
    Tool("ping"),
]


def dump(value):
    return json.dumps(value, ensure_ascii=False)


def call_object(name, arguments, key="arguments"):
    return dump({"name": name, key: arguments})


def thought(reasoning, before="<think>\n", after="\n</think>\n\n"):
    return before + reasoning + after if reasoning else ""


def hermes(reasoning, content, calls):
    tags = [f"<tool_call>\n{call_object(*call)}\n</tool_call>" for call in calls]
    return thought(reasoning) + "\n".join(filter(None, [content, *tags]))


def qwen_xml(reasoning, content, calls):
    def tag(name, arguments):
        values = {key: v if isinstance(v, str) else dump(v) for key, v in arguments.items()}
        body = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in values.items())
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"

    return thought(reasoning) + "\n".join(filter(None, [content, *(tag(*c) for c in calls)]))


def hunyuan(reasoning, content, calls):
    block = f"<tool_calls>[{', '.join(call_object(*c) for c in calls)}]</tool_calls>" * bool(calls)
    body = (content and "助手：" + content) + block
    return f"<think>\n{reasoning}\n</think>\n<answer>\n{body}\n</answer>"


def solar(reasoning, content, calls):
    spelled = "".join(
        f"<|tool_call:begin|>a1b2c3d4e5<|tool_call:name|>{name}<|tool_call:args|>{dump(arguments)}"
        "<|tool_call:end|>"
        for name, arguments in calls
    )
    body = f"<|tool_calls|>{spelled}<|calls|>" if calls else f"<|content|>{content}<|flush|>"
    return thought(reasoning, "<|think|>", "<|end|><|begin|>assistant") + body


def llama3(reasoning, content, calls):
    return thought(reasoning) + ("; ".join(call_object(*c, "parameters") for c in calls) or content)


def mistral(reasoning, content, calls):
    spelled = "".join(f"[TOOL_CALLS]{name}[ARGS]{dump(arguments)}" for name, arguments in calls)
    return thought(reasoning, "[THINK]", "[/THINK]") + content + spelled


def mistral_nemo(reasoning, content, calls):
    objects = [{"name": name, "arguments": value, "id": "abcDEF123"} for name, value in calls]
    return mistral(reasoning, content, []) + f"[TOOL_CALLS]{dump(objects)}" * bool(calls)


WRITERS = [
    ("hermes", hermes),
    ("fallback", hermes),
    ("qwen3-xml", qwen_xml),
    ("hunyuan", hunyuan),
    ("solar", solar),
    ("llama3", llama3),
    ("mistral", mistral),
    ("mistral", mistral_nemo),
]
each_writer = pytest.mark.parametrize(("format", "write"), WRITERS)

NEAR_MISSES = [
    "<",
    "<tool_",
    "</thin",
    "<|tool",
    "[TOOL",
    "{",
    "}",
    '"',
    "\\",
    "\n",
    " ",
    "é🦀",
    "name",
]
CALL_TAGS = ["<tool_call>", "</tool_call>", "<tool_calls>", "[TOOL_CALLS]", "<|tool_call:end|>"]
CLOSING_TAGS = ["</think>", "</answer>", "<|end|>", "[/THINK]", "</function>", "]</tool_calls>"]


def random_reply(pick, format):
    def text(pieces):
        return "".join(pick.choices(pieces, k=pick.randint(0, 6)))

    def call():
        data = text(NEAR_MISSES + CALL_TAGS + CLOSING_TAGS)
        nested = {"data": {"name": data, "deep": [{"arguments": {}}, [1.5, None]]}}
        return pick.choice([("note", {"text": data}), ("plot", nested), ("ping", {})])

    calls = [call() for _ in range(pick.randint(0, 3))]
    wordless = calls and (format in ("solar", "llama3") or pick.random() < 0.5)
    reasoning = pick.choice(["", f"So {text(NEAR_MISSES + CALL_TAGS)}".strip()])
    return reasoning, "" if wordless else f"Well {text(NEAR_MISSES)}".strip(), calls


def cut(pick, text):
    places = sorted(pick.choices(range(len(text) + 1), k=pick.randint(1, 12)))
    return [text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True)]


def parts(format, chunks, tools=TOOLS):
    message = parse_reply(format, chunks, tools)
    calls = [(call.name, call.arguments) for call in message.tool_calls or ()]
    return message.reasoning_content or "", message.content or "", calls


@each_writer
def test_a_reply_is_read_back_however_it_is_cut(format, write):
    pick = random.Random(format)
    for _ in range(60):
        reply = random_reply(pick, format)
        text = write(*reply)
        for chunks in ([text], list(text), cut(pick, text)):
            assert parts(format, chunks) == reply, chunks


@each_writer
def test_a_call_that_is_cut_off_is_no_call(format, write):
    calls = [("plot", {"data": {"a": {}}}), ("note", {"text": "}"})]
    text = write("Hm.", "", calls)
    found = [parts(format, [text[:end]]) for end in range(text.index("plot") + 5, len(text) + 1)]
    assert {content for _, content, _ in found} <= {
        "\n<tool_call"[1:n] for n in range(12)
    } | near_ends(text)
    counts = [len(made) for _, _, made in found]
    assert counts == sorted(counts) and set(counts) == {0, 1, 2}
    assert all(made == calls[: len(made)] for _, _, made in found)


def near_ends(text):
    """What only looks like the start of a tag is content, even at the very end."""
    return {
        tag[:size] for tag in ("</answer>", "[TOOL_CALLS]") if tag in text for size in range(12)
    }


@each_writer
def test_mangled_replies_parse_alike_however_they_are_cut(format, write):
    pick = random.Random(format)
    for _ in range(150):
        pieces = cut(pick, write(*random_reply(pick, format)))
        pieces[pick.randrange(len(pieces))] = pick.choice(
            ["", *NEAR_MISSES, *CALL_TAGS, *CLOSING_TAGS]
        )
        text = "".join(pieces)
        whole = parse_reply(format, [text], TOOLS)
        assert parse_reply(format, list(text), TOOLS) == whole, text
        assert parse_reply(format, cut(pick, text), TOOLS) == whole, text


@each_writer
def test_work_grows_with_the_length_of_a_reply_and_no_faster(format, write):
    def steps(size):
        filler = "<tool <|x [T  " * size
        text = write(
            "a" + filler, "b" + filler, [("note", {"text": filler})] + [("ping", {})] * size
        )
        count = 0

        def tally(*_):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            parse_reply(format, [text[at : at + 7] for at in range(0, len(text), 7)], TOOLS)
        finally:
            sys.setprofile(None)
        return count

    steps(1)
    assert steps(160) < 4.5 * steps(40)


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        (
            "hermes",
            '<tool_call>{"arguments":{"text":"a"},"name":"note"}</tool_call>',
            ("", "", [("note", {"text": "a"})]),
        ),
        ("hermes", '<tool_call>{"name": "ping"}</tool_call>', ("", "", [("ping", {})])),
        (
            "hermes",
            '<tool_call>{"name": "note", "arguments": "{\\"text\\": \\"a\\"}"}</tool_call>',
            ("", "", [("note", {"text": "a"})]),
        ),
        (
            "hermes",
            'One.\n<tool_call>{"name": "ping"}</tool_call> Two.',
            ("", "One.\n Two.", [("ping", {})]),
        ),
        ("hunyuan", "No tags at all.", ("", "No tags at all.", [])),
        (
            "hunyuan",
            "<answer>\nEnd with </answer>, always.\n</answer>",
            ("", "End with </answer>, always.", []),
        ),
        (
            "llama3",
            '<|python_tag|>{"type": "function", "name": "ping", "parameters": {}}',
            ("", "", [("ping", {})]),
        ),
        (
            "llama3",
            ' {"parameters": {"text": "a"}, "name": "note"}',
            ("", "", [("note", {"text": "a"})]),
        ),
        ("mistral", "[TOOL_CALLS]ping[CALL_ID]abcDEF123[ARGS]{}", ("", "", [("ping", {})])),
        ("solar", "<|think|>Unfinished<|flush|>", ("Unfinished", "", [])),
    ],
)
def test_the_variants_that_models_write_are_understood(format, text, expected):
    assert parts(format, [text]) == parts(format, list(text)) == expected


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", "  Spaces stay where there is no markup.\n"),
        ("hermes", "Use <tool_call> tags, and <think> later."),
        ("hermes", '<tool_call>\n{"name": "note", "arguments": {"text": oops}}\n</tool_call>'),
        ("hermes", "It ends in <tool_cal"),
        ("hunyuan", '[{"name": "note", "arguments": {}}]'),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"name": "note", "length": 3}'),
        ("llama3", '{"name": "Ad'),
        ("llama3", "{braces} and {}"),
        ("mistral", "[1] and [TOOL"),
    ],
)
def test_what_only_looks_like_a_call_is_content(format, text):
    assert parts(format, [text]) == parts(format, list(text)) == ("", text, [])


def test_call_markup_is_text_when_no_tool_is_offered():
    text = hermes("", "", [("ping", {})])
    assert parts("hermes", [text], tools=[]) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "\n a\n", "\n a\n"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "a\n</parameter> b", "a\n</parameter> b"),
        ({"type": "integer"}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 5}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"$ref": "#/$defs/list"}, "[1]", [1]),
        ({}, "NaN", "NaN"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"list": {"type": "array"}}}
    text = qwen_xml("", "", [("f", {"x": written})])
    tools = [{"name": "f", "parameters": parameters}]
    assert parts("qwen3-xml", list(text), tools)[2] == [("f", {"x": value})]


def test_an_id_from_the_model_is_kept_but_never_used_twice():
    first, second = parse_reply("solar", [solar("", "", [("ping", {})] * 2)], TOOLS).tool_calls
    assert first.id == "a1b2c3d4e5" != second.id
    assert len(second.id) == 10


def test_an_unknown_format_is_refused_with_the_known_ones():
    with pytest.raises(InvalidRequest, match=r"'chatml'.*solar, hunyuan"):
        parse_reply("chatml", [""], [])


def test_an_id_of_a_fixed_shape_is_never_the_one_that_the_model_wrote():
    ids = {CallIds(NINE_CHARACTERS, salt)("abc123def") for salt in ("one", "two")}
    assert len(ids - {"abc123def"}) == 2
