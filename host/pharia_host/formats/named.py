"""The formats that a setting can name. Each says something that no template shows."""

from dataclasses import replace

from ..errors import InvalidRequest
from .format import (
    ARGUMENTS,
    ID,
    NAME,
    TYPES,
    CallSyntax,
    Entries,
    Format,
    IdShape,
    Notation,
    ThinkingSyntax,
    ValueMarkup,
)

NINE_CHARACTERS = IdShape("[a-zA-Z0-9]{9}", "", 9)
MISTRAL_THINKING = ThinkingSyntax("[THINK]", "[/THINK]", inside="", padding="", after="")

_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'


def _listed(open: str, close: str = "", call: str = _OBJECT) -> CallSyntax:
    return CallSyntax(call, open.strip(), open + "[", ", ", "]" + close)


HERMES = Format(
    "hermes", (CallSyntax(f"<tool_call>\n{_OBJECT}\n</tool_call>", "<tool_call>", separator="\n"),)
)

# The prompt teaches it to a model that has never seen the tag, and tends to misspell it.
FALLBACK = replace(HERMES, name="fallback", call_stem="<tool_")

QWEN_XML = Format(
    "qwen3-xml",
    (
        CallSyntax(
            f"<tool_call>\n<function={NAME}>\n{ARGUMENTS}</function>\n</tool_call>",
            "<tool_call>",
            separator="\n",
            entries=Entries("<parameter=", (ValueMarkup(TYPES, ">\n", "\n</parameter>\n"),)),
        ),
    ),
)

MISTRAL = Format(
    "mistral",
    (
        CallSyntax(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}", "[TOOL_CALLS]"),
        CallSyntax(f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]{ARGUMENTS}", "[TOOL_CALLS]"),
        # A sentencepiece vocabulary puts a space after each special token.
        *(
            _listed(open, call=call)
            for open in ("[TOOL_CALLS]", "[TOOL_CALLS] ")
            for call in (_OBJECT, f'{_OBJECT[:-1]}, "id": "{ID}"}}')
        ),
    ),
    NINE_CHARACTERS,
    MISTRAL_THINKING,
)

# The template shows only the first of these.
LLAMA3 = Format(
    "llama3",
    tuple(
        CallSyntax(f'{{{kind}"name": "{NAME}", "parameters": {ARGUMENTS}}}', tag, tag, "; ")
        for tag in ("", "<|python_tag|>")
        for kind in ("", '"type": "function", ')
    ),
    stop_markers=("<|eot_id|>", "<|eom_id|>"),
)

# The template leaves the think and answer tags to the model.
HUNYUAN = Format(
    "hunyuan",
    (_listed("<tool_calls>", "</tool_calls>"),),
    thinking=ThinkingSyntax(after="\n"),
    thinks=True,
    always_thinks=True,
    reply_open="<answer>\n",
    answer_close="\n</answer>",
    prose_prefix="助手：",
)

# The model ends an answer with `<|flush|>`, which the template never writes.
SOLAR = Format(
    "solar",
    (
        CallSyntax(
            f"<|tool_call:begin|>{ID}<|tool_call:name|>{NAME}<|tool_call:args|>{ARGUMENTS}"
            "<|tool_call:end|>",
            "<|tool_calls|>",
            open="<|tool_calls|>",
            close="<|calls|>",
        ),
    ),
    IdShape("[a-z0-9]{10}", "", 10),
    ThinkingSyntax("<|think|>", "<|end|>", inside="", padding="", after="<|begin|>assistant"),
    thinks=True,
    always_thinks=True,
    answer_open="<|content|>",
    answer_close="<|end|>",
    stop_markers=("<|flush|>", "<|calls|>"),
    noise=(
        *("<|think|>", "<|end|>", "<|begin|>assistant", "<|begin|>"),
        *("<|content|>", "<|flush|>", "<|calls|>"),
    ),
)

# gpt-oss names the function before or after the channel, and its template shows one way.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = Format(
    "harmony",
    tuple(
        CallSyntax(
            f"{address}{kind}<|message|>{ARGUMENTS}",
            trigger=open,
            open=open,
            separator=_NEXT_MESSAGE,
            close="<|call|>",
            pads=() if open else ("",),
        )
        for open in ("", _NEXT_MESSAGE)
        for address in (
            f" to=functions.{NAME}<|channel|>commentary",
            f"<|channel|>commentary to=functions.{NAME}",
        )
        for kind in (" json", " <|constrain|>json", " <|constrain|> json", "")
    ),
    thinking=ThinkingSyntax(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        inside="",
        padding="",
        after="<|start|>assistant",
    ),
    thinks=True,
    answer_open="<|channel|>final<|message|>",
    preamble_open="<|channel|>commentary<|message|>",
    stop_markers=("<|return|>", "<|call|>"),
    noise=(_NEXT_MESSAGE, "<|channel|>final<|message|>", "<|end|>", "<|return|>", "<|call|>"),
)

# The earlier templates of these two list the tools, but leave the calls to the model.
GRANITE3 = Format("granite3", (_listed("<|tool_call|>"),))
LFM2 = Format(
    "lfm2",
    (
        CallSyntax(
            f"{NAME}({ARGUMENTS})",
            "<|tool_call_start|>",
            "<|tool_call_start|>[",
            ", ",
            "]<|tool_call_end|>",
            Entries("", (ValueMarkup(TYPES, "=", ""),), ", ", bare=False),
            Notation(python=True),
        ),
    ),
)

NAMED = (SOLAR, HUNYUAN, HARMONY, QWEN_XML, HERMES, MISTRAL, LLAMA3, GRANITE3, LFM2, FALLBACK)


def named_format(name: str) -> Format:
    for format in NAMED:
        if format.name == name:
            return format
    known = ", ".join(format.name for format in NAMED)
    raise InvalidRequest(f"There is no reply format called '{name}'. Use one of: {known}.")
