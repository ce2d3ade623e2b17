"""Hunyuan A13B: think and answer tags, and one JSON array that holds every call."""

from collections.abc import Sequence

from pharia_skill.csi.inference import ToolCall

from .calls import Calls, read_call_list
from .format import Format
from .grammar import ReplyGrammar, call_head, to_json
from .reader import Reader, Reading


class Hunyuan(Format):
    name = "hunyuan"
    after_thinking = "\n"
    always_thinks = True
    reply_open = "<answer>\n"
    reply_close = "\n</answer>"
    prose_prefix = "助手："
    call_open = "<tool_calls>"
    call_markers = ("</tool_calls>",)

    @classmethod
    def recognises(cls, template: str) -> bool:
        return "<|extra_0|>" in template and "<|extra_4|>" in template

    def read_calls(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from read_call_list(reader, calls, "</tool_calls>")

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        objects = grammar.repeated((f'{call} "}}"' for call in grammar.call_objects()), ", ")
        return f'"[" {objects} {grammar.text("]</tool_calls>")}'

    def spell(self, calls: Sequence[ToolCall]) -> str:
        objects = (call_head(call.name) + to_json(call.arguments) + "}" for call in calls)
        return f"<tool_calls>[{', '.join(objects)}]</tool_calls>"
