"""The pieces from which each format builds the grammar of a whole reply."""

import json
import re
from collections.abc import Iterable, Mapping

from ..constraints.contract import Contract
from ..constraints.rules import ANY_TEXT, Rules, literal


class ReplyGrammar:
    """A format's markers are tokens where the vocabulary has them, and text where it does not."""

    def __init__(self, contract: Contract, tokens: Mapping[str, int], not_first: str = "") -> None:
        """Free text may not begin with `not_first`."""
        self.contract = contract
        self.rules = Rules()
        self._tokens = tokens
        self._not_first = not_first
        self._marker = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")

    def text(self, text: str) -> str:
        parts = filter(None, self._marker.split(text))
        return " ".join(
            f"<[{self._tokens[p]}]>" if p in self._tokens else literal(p) for p in parts
        )

    def without(self, *markers: str) -> str:
        """The body of a terminal for any text that spells none of `markers`."""
        banned = (self.rules.terminal(f"{ANY_TEXT} {literal(m)} {ANY_TEXT}") for m in markers)
        return " & ~".join([ANY_TEXT, *banned])

    def prose(self, *markers: str, also_not: str | None = None) -> str:
        """Free text without `markers`, which does not match the terminal `also_not` either."""
        banned = [also_not] if also_not else []
        if self._not_first:
            banned.append(self.rules.terminal(rf"/\s*/ {literal(self._not_first)} {ANY_TEXT}"))
        return self.rules.terminal(" & ~".join([self.without(*markers), *banned]))

    def up_to(self, text: str, marker: str) -> str:
        """The terminal `text`, then `marker`. As text they are one terminal, so that it ends."""
        if marker in self._tokens:
            return f"{text} {self.text(marker)}"
        return self.rules.terminal(f"{text} {literal(marker)}")

    def repeated(self, calls: Iterable[str], separator: str) -> str:
        """One of `calls`, and more if the contract allows."""
        call = self.rules.either(calls)
        more = f"({self.text(separator)} {call})*" if self.contract.parallel else ""
        return f"{call} {more}"

    def call_objects(self, key: str = "arguments") -> list[str]:
        """For each tool, its call as a JSON object that still lacks the closing brace."""
        return [
            f"{literal(call_head(name, key))} {schema.rule(self.rules)}"
            for name, schema in self.contract.tools.items()
        ]


def call_head(name: str, key: str = "arguments") -> str:
    return f'{{"name": {to_json(name)}, "{key}": '


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
