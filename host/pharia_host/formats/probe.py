"""Renders made-up replies with a chat template, and finds the model's own words in the result."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import product, takewhile
from typing import Any

from pharia_skill.csi.inference import Tool, ToolCall

from ..errors import InvalidRequest
from .format import any_of
from .named import NINE_CHARACTERS
from .template import REASONING_KEYS, ChatTemplate, Conventions, Turn, call_entry, tool_entry

USER, ANSWER, THOUGHT, WORD = "Qzuser", "Qzanswer", "Qzthought", "Qzword"
NAMES = ("qzfirst", "qzsecond")
IDS = ("qzidfirst", "qzidlater")
# In alphabetical order, which some templates insist on.
KEYS = ("qzalpha", "qzbeta", "qzdelta", "qzgamma", "qzkappa")
NUMBERS = (73519, 86420)
ON = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
OFF = {"enable_thinking": False, "thinking": False}

_PROPERTIES: tuple[dict[str, Any], ...] = (
    {"type": "integer", "minimum": 0, "maximum": 99},
    {"type": "string"},
    {"type": "array", "items": {"type": "string"}},
    {
        "type": "object",
        "properties": {
            KEYS[0]: {"type": "array", "items": {"type": "number", "enum": [1, -2.5]}},
            KEYS[1]: {"type": "string"},
        },
        "additionalProperties": {"type": "boolean"},
    },
    {"type": "boolean"},
)
_SCHEMA = {
    "type": "object",
    "properties": {k: p | {"description": "D"} for k, p in zip(KEYS, _PROPERTIES, strict=True)},
    "required": [],
}
TOOLS = [Tool(name, "D", _SCHEMA) for name in NAMES]


def calls_with(*arguments: dict[str, Any]) -> list[ToolCall]:
    return [ToolCall(*call) for call in zip(IDS, NAMES, arguments, strict=False)]


ONE_CALL = calls_with({KEYS[0]: NUMBERS[0]})
TWO_CALLS = calls_with(*[ONE_CALL[0].arguments] * 2)


class Probe:
    """Each text starts right after the user's words, and is empty if the template refuses."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.conventions = Conventions()
        self._tools = [tool_entry(tool) for tool in TOOLS]
        if not self.prompt():
            self._tools = []
        if not self.reply(ANSWER):
            self.conventions = Conventions(needs_reasoning=True)
        self.writes_calls = self._find_call_conventions()

    def prompt(self, **options: object) -> str:
        return self._render([], **options)

    def reply(
        self,
        content: object = "",
        calls: Sequence[ToolCall] = (),
        reasoning: str = "",
        then: Sequence[Turn] = (),
    ) -> str:
        turn: Turn = {"role": "assistant", "content": content}
        turn |= {"tool_calls": [call_entry(call) for call in calls]} if calls else {}
        turn |= dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else {}
        options = ON if reasoning else {}
        return self._render([turn, *then], add_generation_prompt=False, **options)

    def _render(self, turns: list[Turn], **options: Any) -> str:
        conversation = self.conventions.adapt([{"role": "user", "content": USER}, *turns])
        try:
            return self.template.render(conversation, self._tools, **options).partition(USER)[2]
        except InvalidRequest:
            return ""

    def _find_call_conventions(self) -> bool:
        plain, found = self.conventions, []
        for as_text, null in product((False, True), repeat=2):
            self.conventions = replace(plain, arguments_as_text=as_text, null_content=null)
            text = self.reply("", ONE_CALL)
            if KEYS[0] in text:
                # Python's spelling of the whole object shows that the template wanted a string.
                found.append(((repr(ONE_CALL[0].arguments) in text, as_text, len(text)), null))
        if not found:
            self.conventions = plain
            return False
        (_, as_text, _), null = min(found)
        self.conventions = replace(plain, arguments_as_text=as_text, null_content=null)

        def takes_id(id: str) -> bool:
            result = {"role": "tool", "content": WORD, "tool_call_id": id, "name": NAMES[0]}
            return bool(self.reply("", [replace(ONE_CALL[0], id=id)], then=[result]))

        wants_nine = not takes_id("call_" + "0" * 24) and takes_id(IDS[0])
        self.conventions = replace(
            self.conventions,
            ids=NINE_CHARACTERS if wants_nine else plain.ids,
            named_ids=NAMES[0] not in self.reply("", ONE_CALL),
            one_call_per_turn=self.reply("", TWO_CALLS).count(KEYS[0]) < 2 * self._mentions(),
            joins_reasoning=not self.reply(ANSWER, ONE_CALL, THOUGHT),
        )
        return True

    def _mentions(self) -> int:
        return self.reply("", ONE_CALL).count(KEYS[0])


class Replies:
    """The probe's texts without the turn's header, and without the token that ends the turn.

    `markers` are the vocabulary's special and added tokens, and `stops` those that end a reply.
    """

    def __init__(self, probe: Probe, markers: Collection[str], stops: Collection[str]) -> None:
        self.probe = probe
        several = probe.writes_calls and not probe.conventions.one_call_per_turn
        calls = TWO_CALLS if several else ONE_CALL if probe.writes_calls else []
        answers = [probe.reply(ANSWER), probe.reply(ANSWER, reasoning=THOUGHT)]
        called = [probe.reply("", calls), probe.reply("", calls, THOUGHT)] if calls else []
        prompts = [probe.prompt(), probe.prompt(**ON)]
        seen = "\0".join([*answers, *called, *prompts, probe.template.source])
        self.atoms = Atoms([marker for marker in {*markers, *stops} if marker in seen])
        self.header = self._header(prompts, [*answers, *called])
        last_words = [(answers[1] or answers[0], ANSWER)]
        last_words += [(called[1] or called[0], str(NUMBERS[0]))] if calls else []
        self._ends = self._endings(last_words, stops)
        enders = filter(None, map(self.atoms.first_marker, self._ends))
        self.stop_markers = tuple(dict.fromkeys(enders))

    def prompt(self, **options: object) -> str:
        """What the template puts after the header before the model writes."""
        text, header = self.probe.prompt(**options), self.header
        # An option may change the user's turn too, and a template may add a turn of its own.
        while header and header not in text:
            header = header[len(self.atoms.split(header)[0]) :]
        return text.rpartition(header)[2] if header else text

    def reply(
        self, content: object = "", calls: Sequence[ToolCall] = (), reasoning: str = ""
    ) -> str:
        text = self.probe.reply(content, calls, reasoning).removeprefix(self.header)
        for ending in self._ends[::-1] if calls else self._ends:
            if ending and text.endswith(ending):
                return text.removesuffix(ending)
        return re.split(any_of(self.stop_markers), text, maxsplit=1)[0]

    def _header(self, prompts: list[str], replies: list[str]) -> str:
        prompts, replies = list(filter(None, prompts)), list(filter(None, replies))
        header = self.atoms.prefix(*prompts, *replies)
        shared = self.atoms.prefix(*replies)
        rest = shared[len(header) :]
        return shared if rest.strip() and all(p.endswith(rest) for p in prompts) else header

    def _endings(self, replies: list[tuple[str, str]], stops: Collection[str]) -> list[str]:
        """For each reply and its last word, the text from the token on that ends the turn."""
        cuts = [text.removeprefix(self.header).rpartition(word) for text, word in replies]
        inner = {atom for head, _, _ in cuts for atom in self.atoms.split(head)}
        tails = [self.atoms.split(tail) for _, _, tail in cuts]
        tags = [
            [a for a in tail if self.atoms.is_tag(a) and (a in stops or a not in inner)]
            for tail in tails
        ]
        shared = self.atoms.suffix(*map("".join, tails))
        if any(self.atoms.is_tag(atom) and atom in inner for atom in self.atoms.split(shared)):
            shared = ""
        if not all(tags):
            # With no tag to go by, it is a known token or what all replies end with.
            tags = [[tag for tag in own if tag in stops] for own in tags]
        endings = []
        for tail, own in zip(tails, tags, strict=True):
            common = {tag for tag in own if len(tags) > 1 and all(tag in other for other in tags)}
            if ends := [tag for tag in own if tag in stops or tag in common] or own[-1:]:
                endings.append("".join(tail[tail.index(ends[0]) :]))
            else:
                endings.append(shared)
        return endings


_TAG = r"<[^<>\s\ue000-\ue00f]+>|\[/?[A-Za-z_]+\]"


class Underivable(Exception):
    """The message continues a sentence about the template."""


class Atoms:
    """Compares rendered texts without cutting a token, a tag or a word in two."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._tag = re.compile(f"{any_of(tokens)}|{_TAG}")
        self._atom = re.compile(rf"{self._tag.pattern}|[^\W\d]+|\d+|.", re.DOTALL)

    def split(self, text: str) -> list[str]:
        return self._atom.findall(text)

    def is_tag(self, atom: str) -> bool:
        return bool(self._tag.fullmatch(atom))

    def prefix(self, *texts: str) -> str:
        """What all of `texts` begin with."""
        return "".join(_shared(self.split(text) for text in texts))

    def suffix(self, *texts: str) -> str:
        return "".join(_shared(self.split(text)[::-1] for text in texts)[::-1])

    def first_marker(self, text: str, rivals: Iterable[str] = ()) -> str:
        """As much of `text` as marks what follows, and does not begin any of `rivals` too."""
        rivals = [rival.strip() for rival in rivals]
        marker = ""
        for atom in self.split(text.strip()):
            ends_line = atom == "\n" and not re.search(r"[\w:`]$", marker)
            marker += "" if ends_line else atom
            if (ends_line or self.is_tag(atom)) and not any(
                r.startswith(marker.rstrip()) for r in rivals
            ):
                break
            marker += atom if ends_line else ""
        return marker


def _shared(lists: Iterable[list[str]]) -> list[str]:
    columns = zip(*lists, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def between(text: str, start: str, end: str) -> str:
    """The text after the first `start`, up to the next `end`."""
    inner, found, _ = text.partition(start)[2].partition(end)
    if not found:
        raise Underivable("leaves out parts of a call, or writes them in an unknown order")
    return inner
