"""Mistral: after `[TOOL_CALLS]` comes a JSON array or, in newer models, `NAME[ARGS]JSON`."""

import re
from collections.abc import Sequence

from pharia_skill.csi.inference import ToolCall

from ..constraints.rules import literal
from .calls import Calls, expect, read_arguments, read_call_list, read_up_to
from .format import Format
from .grammar import ReplyGrammar, call_head, to_json
from .reader import Reader, Reading


class Mistral(Format):
    name = "mistral"
    think_open = "[THINK]"
    think_close = "[/THINK]"
    think_padding = ""
    after_thinking = ""
    call_open = "[TOOL_CALLS]"
    call_markers = ("[CALL_ID]", "[ARGS]")
    id_pattern = re.compile("[a-zA-Z0-9]{9}")
    id_prefix = ""
    id_length = 9

    @classmethod
    def recognises(cls, template: str) -> bool:
        return cls.call_open in template

    def read_calls(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.spaces()
        if (yield from reader.peek("[")):
            yield from read_call_list(reader, calls)
            return
        name = yield from read_up_to(reader, *self.call_markers, take=False)
        has_id = (yield from expect(reader, *self.call_markers)) == "[CALL_ID]"
        calls.begin(name, (yield from read_up_to(reader, "[ARGS]")) if has_id else None)
        yield from read_arguments(reader, calls.write)
        calls.end()

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        id = f"/{self.id_pattern.pattern}/"
        if "[ARGS]" not in self.template:
            end = grammar.rules.terminal(rf'(", \"id\": \"" {id} "\"")? "}}"')
            objects = grammar.repeated((f"{call} {end}" for call in grammar.call_objects()), ", ")
            # A sentencepiece vocabulary puts a space after each special token.
            return f'/ ?\\[/ {objects} "]"'
        calls = []
        for name, schema in grammar.contract.tools.items():
            heads = [grammar.up_to(literal(name), "[ARGS]")]
            if "[CALL_ID]" in self.template:
                heads.append(
                    f"{grammar.up_to(literal(name), '[CALL_ID]')} {id} {grammar.text('[ARGS]')}"
                )
            calls.append(f"{grammar.rules.either(heads)} {schema.rule(grammar.rules)}")
        return grammar.repeated(calls, self.call_open)

    def spell(self, calls: Sequence[ToolCall]) -> str:
        if "[ARGS]" in self.template:
            return "".join(f"[TOOL_CALLS]{c.name}[ARGS]{to_json(c.arguments)}" for c in calls)
        objects = (call_head(call.name) + to_json(call.arguments) + "}" for call in calls)
        return f"[TOOL_CALLS][{', '.join(objects)}]"
