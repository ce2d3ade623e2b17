"""Solar Open: special tokens frame every part, and a reply is either content or calls."""

import re
from collections.abc import Sequence

from pharia_skill.csi.inference import ToolCall

from ..constraints.rules import literal
from .calls import Calls, expect, read_arguments, read_up_to
from .format import Format
from .grammar import ReplyGrammar, to_json
from .reader import Reader, Reading

_BEGIN, _NAME, _ARGS, _END = (f"<|tool_call:{part}|>" for part in ("begin", "name", "args", "end"))


class Solar(Format):
    name = "solar"
    think_open = "<|think|>"
    think_close = "<|end|>"
    think_padding = ""
    after_thinking = "<|begin|>assistant"
    always_thinks = True
    answer_open = "<|content|>"
    call_open = "<|tool_calls|>"
    call_markers = (_BEGIN, _NAME, _ARGS, _END)
    stop_markers = ("<|flush|>", "<|calls|>")
    markers = ("<|begin|>",)
    noise = (think_open, think_close, after_thinking, answer_open, *markers, *stop_markers)
    id_pattern = re.compile("[a-z0-9]{10}")
    id_prefix = ""
    id_length = 10

    @classmethod
    def recognises(cls, template: str) -> bool:
        return _BEGIN in template

    def read_calls(self, reader: Reader, calls: Calls) -> Reading[None]:
        while (yield from expect(reader, _BEGIN, "<|calls|>")) == _BEGIN:
            id = yield from read_up_to(reader, _NAME)
            calls.begin((yield from read_up_to(reader, _ARGS)), id)
            yield from read_arguments(reader, calls.write)
            yield from expect(reader, _END)
            calls.end()

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        text = grammar.text
        tool = grammar.rules.either(
            f"{grammar.up_to(literal(name), _ARGS)} {schema.rule(grammar.rules)}"
            for name, schema in grammar.contract.tools.items()
        )
        call = f"{text(_BEGIN)} /{self.id_pattern.pattern}/ {text(_NAME)} {tool} {text(_END)}"
        return f"{grammar.repeated([call], '')} {text('<|calls|>')}"

    def body_rule(self, grammar: ReplyGrammar) -> str:
        contract, opener = grammar.contract, grammar.text(self.answer_open)
        options = []
        if contract.answer:
            options.append(
                f"{opener} {contract.answer.rule(grammar.rules)} {grammar.text('<|flush|>')}"
            )
        elif not contract.forced:
            # Its history ends an answer with `<|end|>`, so the model sometimes does too.
            prose = grammar.prose(*sorted(self.all_markers))
            options += [f"{opener} {grammar.up_to(prose, end)}" for end in ("<|flush|>", "<|end|>")]
        if contract.tools:
            options.append(f"{grammar.text(self.call_open)} {self.calls_rule(grammar)}")
        return grammar.rules.either(options)

    def spell(self, calls: Sequence[ToolCall]) -> str:
        spelled = (
            f"{_BEGIN}{c.id}{_NAME}{c.name}{_ARGS}{to_json(c.arguments)}{_END}" for c in calls
        )
        return self.call_open + "".join(spelled)
