"""Hermes, Qwen2.5 and Qwen3: each call is a JSON object between `<tool_call>` tags."""

from collections.abc import Sequence

from pharia_skill.csi.inference import ToolCall

from .calls import Calls, expect, read_call_object
from .format import Format
from .grammar import ReplyGrammar, call_head, to_json
from .reader import Reader, Reading


class Hermes(Format):
    name = "hermes"
    call_open = "<tool_call>"
    call_markers = ("</tool_call>",)

    @classmethod
    def recognises(cls, template: str) -> bool:
        return "<tool_call>" in template and '"arguments' in template

    def read_calls(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from read_call_object(reader, calls)
        yield from expect(reader, "</tool_call>")
        calls.end()

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        before, after = grammar.text("\n"), grammar.text("}\n</tool_call>")
        call = grammar.rules.either(grammar.call_objects())
        return grammar.repeated([f"{before} {call} {after}"], "\n<tool_call>")

    def spell(self, calls: Sequence[ToolCall]) -> str:
        objects = (call_head(call.name) + to_json(call.arguments) + "}" for call in calls)
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


class Fallback(Hermes):
    """For every other model. The prompt teaches it Hermes's way, whatever its template knows."""

    name = "fallback"
    # Such a model has never seen the tag, and tends to misspell it.
    call_stem = "<tool_"

    @classmethod
    def recognises(cls, template: str) -> bool:
        return True
