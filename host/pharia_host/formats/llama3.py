"""Llama 3: the whole reply is a call as a JSON object, often with no marker in front."""

from collections.abc import Sequence

from pharia_skill.csi.inference import ToolCall

from ..constraints.matching import may_start
from ..constraints.rules import ANY_TEXT, literal, one_of
from .calls import Calls, read_call_object
from .format import Format
from .grammar import ReplyGrammar, call_head, to_json
from .reader import Reader, Reading

_KEYS = ("name", "type", "id", "parameters", "arguments")


class Llama3(Format):
    name = "llama3"
    call_open = "<|python_tag|>"
    stop_markers = ("<|eot_id|>", "<|eom_id|>")
    one_call_per_turn = True

    @classmethod
    def recognises(cls, template: str) -> bool:
        return "<|start_header_id|>" in template and "ipython" in template

    def read_calls(self, reader: Reader, calls: Calls) -> Reading[None]:
        more = True
        while more:
            yield from read_call_object(reader, calls, calls.schemas)
            calls.end()
            more = bool((yield from reader.token(";")))

    def read_bare_calls(self, reader: Reader, calls: Calls) -> Reading[None]:
        if (yield from reader.peek("{")):
            yield from self.read_calls(reader, calls)

    def could_pass_for_call(self, answer_grammar: str) -> bool:
        starts = (self.call_open, *(f'{{"{key}":' for key in _KEYS))
        return any(may_start(answer_grammar, start) for start in starts)

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        calls = []
        for name, schema in grammar.contract.tools.items():
            if grammar.contract.answer:
                # In the terminals of a JSON answer, so that the lexer can follow both.
                pieces = ("{", '"name": ', to_json(name), ", ", '"parameters": ')
                head = " ".join(map(literal, pieces))
            else:
                plain = call_head(name, "parameters")
                head = grammar.rules.terminal(one_of([plain, '{"type": "function", ' + plain[1:]]))
            calls.append(f'{head} {schema.rule(grammar.rules)} "}}"')
        return grammar.repeated(calls, "; ")

    def body_rule(self, grammar: ReplyGrammar) -> str:
        contract = grammar.contract
        options = []
        if contract.answer:
            options.append(contract.answer.rule(grammar.rules))
        elif not contract.offered:
            options.append(grammar.prose())
        elif not contract.forced:
            # JSON that names a tool is a call, so it has to be a valid one.
            names = one_of(map(to_json, contract.offered))
            call = grammar.rules.terminal(
                rf'/\s*\{{/ {ANY_TEXT} /"name"\s*:\s*/ {names} {ANY_TEXT}'
            )
            options.append(grammar.prose(self.call_open, also_not=call))
        if contract.tools:
            options.append(f"({grammar.text(self.call_open)})? {self.calls_rule(grammar)}")
        return grammar.rules.either(options)

    def spell(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(
            call_head(c.name, "parameters") + to_json(c.arguments) + "}" for c in calls
        )
