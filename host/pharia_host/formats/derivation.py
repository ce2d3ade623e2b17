"""Derives how a model writes reasoning, calls and arguments from its template's probe replies."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pharia_skill.csi.inference import ToolCall

from .format import (
    ARGUMENTS,
    ID,
    INDEX,
    JSON,
    KEY,
    NAME,
    TYPES,
    CallSyntax,
    Entries,
    Format,
    Notation,
    ThinkingSyntax,
    ValueMarkup,
    leading_space,
    split_slots,
    to_json,
    trailing_space,
)
from .named import MISTRAL_THINKING
from .probe import (
    ANSWER,
    IDS,
    KEYS,
    NAMES,
    NUMBERS,
    OFF,
    ON,
    ONE_CALL,
    THOUGHT,
    TWO_CALLS,
    WORD,
    Atoms,
    Replies,
    Underivable,
    between,
    calls_with,
)

# For templates that only mention their tags, or leave them to the vocabulary.
_KNOWN = (
    ThinkingSyntax(),
    MISTRAL_THINKING,
    ThinkingSyntax("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", after="\n"),
)


def derive_thinking(replies: Replies, markers: Collection[str]) -> tuple[ThinkingSyntax, bool]:
    """The syntax, and whether the template shows that the model reasons."""
    source = replies.probe.template.source
    mentioned = next((known for known in _KNOWN if known.close in source), None)
    syntax = _from_replies(replies) or _from_prompts(replies) or mentioned
    if syntax is None:
        return next((known for known in _KNOWN if known.open in markers), _KNOWN[0]), False
    return replace(syntax, skipped=_skipped(replies, syntax)), True


def _from_replies(replies: Replies) -> ThinkingSyntax | None:
    """Many templates show past reasoning, if only in front of calls."""
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    answer = replies.reply(ANSWER, reasoning=THOUGHT)
    if THOUGHT not in answer and "type" not in (in_parts := replies.reply(parts)):
        answer = in_parts
    pairs = [(answer, replies.reply(ANSWER), ANSWER)]
    if replies.probe.writes_calls:
        pairs.append((replies.reply("", ONE_CALL, THOUGHT), replies.reply("", ONE_CALL), NAMES[0]))
    pairs = [pair for pair in pairs if THOUGHT in pair[0].partition(pair[2])[0]]
    if not pairs:
        return None
    opener, _, rest = pairs[0][0].partition(THOUGHT)
    close = replies.atoms.first_marker(rest.partition(pairs[0][2])[0])
    if not opener.strip():
        prompted = replies.prompt(**ON)
        opener = prompted if prompted.strip() else _last_tag(replies, close) + opener
    if not (opener.strip() and close):
        return None

    afters = []
    for thoughtful, plain, word in pairs:
        # What a reply has without reasoning too is no part of it.
        text = thoughtful.partition(THOUGHT)[2].partition(close)[2].partition(word)[0]
        own = plain.partition(word)[0]
        own = own if word == ANSWER and own.strip() else own.lstrip()
        afters.append(text if close in own else text.removesuffix(own))
    if pairs[0][2] != ANSWER and close in pairs[0][1]:
        afters.append(leading_space(afters[0]))
    return _syntax(opener, leading_space(rest), close, replies.atoms.prefix(*afters))


def _last_tag(replies: Replies, close: str) -> str:
    """The opening tag is part of the header if the template writes it in every turn."""
    last = replies.atoms.split(replies.header.rstrip())[-1:]
    if last and replies.atoms.is_tag(last[0]) and close in replies.reply(ANSWER):
        return last[0] + trailing_space(replies.header)
    return ""


def _from_prompts(replies: Replies) -> ThinkingSyntax | None:
    """Others open the reasoning in the prompt, or close it there to turn it off."""
    on, off = replies.prompt(**ON), replies.prompt(**OFF)
    plain = replies.reply(ANSWER).partition(ANSWER)[0]
    if not on.strip() and off.strip() and not plain.strip().startswith(off.strip()):
        on = leading_space(off) + replies.atoms.first_marker(off)
    elif not on.strip() and off.strip():
        on = _last_tag(replies, off.strip())
        off = on + off
    if not on.strip() or not off.lstrip().startswith(on.strip()):
        return None
    rest = off.partition(on.strip())[2]
    close = replies.atoms.first_marker(rest) or on.strip()[0] + "/" + on.strip()[1:]
    if close not in rest + replies.probe.template.source:
        return None
    space = leading_space(rest) if close in rest else trailing_space(on)
    inside = trailing_space(on) or space[:1]
    # Where no turn shows it, the model most likely leaves an empty line, as nearly all do.
    after = plain.partition(close)[2] if close in plain else rest.partition(close)[2] or "\n\n"
    return _syntax(on.rstrip() + inside, space[len(inside) :] or inside, close, after)


def _skipped(replies: Replies, syntax: ThinkingSyntax) -> str:
    """What stands for no reasoning in a past turn, or else in a prompt that turns it off."""
    plain = replies.reply(ANSWER).partition(ANSWER)[0]
    for text in (plain, replies.prompt(**OFF)):
        head, close, rest = text.partition(syntax.close)
        if close and head.strip() in ("", syntax.open):
            if not head.strip() and replies.header.rstrip().endswith(syntax.open):
                head = syntax.open + trailing_space(replies.header) + head
            return head + close + (syntax.after if syntax.after.strip() else leading_space(rest))
    return ""


def _syntax(opener: str, padding: str, close: str, after: str) -> ThinkingSyntax:
    before, inside = leading_space(opener), trailing_space(opener)
    return ThinkingSyntax(opener.strip(), close, before, inside, padding, after)


def derive_calls(replies: Replies, format: Format) -> tuple[CallSyntax, ...]:
    """`format` has all but the calls. Raises `Underivable`."""
    return _CallProbe(replies, format).derive()


def after_thinking(text: str, format: Format) -> str:
    """A rendered reply without its reasoning, or what stands in the place of that."""
    thinking = format.thinking
    if THOUGHT in text:
        return text.partition(THOUGHT)[2].partition(thinking.close)[2].removeprefix(thinking.after)
    head, close, rest = text.partition(thinking.close)
    if close and head.strip() in ("", thinking.open):
        return rest.removeprefix(thinking.skipped.partition(close)[2])
    # A template may open the reasoning of the last turn as it does in a prompt.
    return text.removeprefix(thinking.open + thinking.inside).removeprefix(format.indent)


class _CallProbe:
    """Compares replies with one call, with two, and with prose in front."""

    def __init__(self, replies: Replies, format: Format) -> None:
        self._replies = replies
        self._atoms = replies.atoms
        self._format = format
        self._arguments = _derive_arguments(
            lambda arguments: replies.reply("", calls_with(arguments)), replies.atoms
        )
        self._first_index = 0
        self._prose_open = (format.preamble_open or format.answer_open).strip()

    def derive(self) -> tuple[CallSyntax, ...]:
        one = self._pattern(ONE_CALL)
        single = self._replies.probe.conventions.one_call_per_turn
        two = "" if single else self._pattern(TWO_CALLS)
        one, two = self._with_indexes(one, two)
        opener, *middle, closer = split_slots(one)
        if NAME not in middle or middle.count(ARGUMENTS) != 1:
            raise Underivable("does not write a call's name and its arguments once")
        syntax = self._split(opener, "".join(middle), closer, two)
        syntaxes = [syntax]
        if not closer.endswith(syntax.close):
            # It closes the calls only if there are several.
            syntaxes.append(replace(syntax, close=""))
        syntaxes = [placed for syntax in syntaxes for placed in self._placed(syntax, opener)]
        return tuple(variant for syntax in syntaxes for variant in _with_optional_id(syntax))

    def _pattern(self, calls: Sequence[ToolCall], content: str = "", reasoning: str = "") -> str:
        text = after_thinking(self._replies.reply(content, calls, reasoning), self._format)
        text = text.replace(self._arguments.written, ARGUMENTS)
        return re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))

    def _with_indexes(self, one: str, two: str) -> tuple[str, str]:
        """A number that goes up from the first call to the second becomes a slot."""
        first, both = self._atoms.split(one), self._atoms.split(two)
        for index in (0, 1):
            pair = str(index), str(index + 1)
            if pair[0] in first and pair[1] in both and pair[1] not in first:
                self._first_index = index
                one, two = ("".join(INDEX if a in pair else a for a in t) for t in (first, both))
                break
        return one, two

    def _split(self, opener: str, core: str, closer: str, two: str) -> CallSyntax:
        """What repeats with each call belongs to it. The rest frames the calls."""
        arguments = self._arguments
        syntax = CallSyntax(
            opener.lstrip() + core + closer.rstrip(),
            separator=None,
            close=trailing_space(closer),
            entries=arguments.entries,
            notation=arguments.notation,
            first_index=self._first_index,
        )
        if not two:
            return syntax
        if len(parts := two.split(core)) != 3:
            raise Underivable("writes a second call in another way than the first")
        _, joint, closer = parts
        head = self._atoms.suffix(opener, joint).lstrip()
        tail = self._atoms.prefix(closer, joint.removesuffix(head)).rstrip()
        return replace(
            syntax,
            call=head + core + tail,
            open=opener.removesuffix(head).lstrip(),
            separator=joint.removesuffix(head)[len(tail) :],
            close=closer[len(tail) :],
        )

    def _placed(self, syntax: CallSyntax, opener: str) -> list[CallSyntax]:
        """The syntax at the start of a reply, and after prose."""
        format = self._format
        thoughtful = self._pattern(ONE_CALL, reasoning=THOUGHT)
        pads = tuple(dict.fromkeys(map(leading_space, [opener, thoughtful or opener])))
        opening = replace(syntax, pads=pads)
        before, prose, rest = self._pattern(ONE_CALL, ANSWER).partition(ANSWER)
        joint, found, _ = rest.partition(opener.lstrip() + NAME)
        if not found and opener.strip():
            joint, found, _ = rest.partition(opener.strip())
        follows_prose = prose and found and before.strip() == self._prose_open
        if any(stop in joint for stop in format.stop_markers):
            follows_prose = False
        if follows_prose and joint.strip():
            later = replace(syntax, open=joint.lstrip() + syntax.open, pads=())
            return [opening, self._triggered(later)]
        if follows_prose or not format.answer_open.strip():
            return [self._triggered(opening)]
        return [opening]

    def _triggered(self, syntax: CallSyntax) -> CallSyntax:
        format = self._format
        markup = re.split(r'\{\s*"', syntax.open + syntax.head)[0]
        rivals = [format.answer_close, format.answer_open, format.thinking.open]
        trigger = self._atoms.first_marker(markup, rivals)
        return replace(syntax, trigger="" if trigger == "[" else trigger)


def _with_optional_id(syntax: CallSyntax) -> list[CallSyntax]:
    """Ids in past calls are often the server's, so the model may leave out one after the name."""
    parts = split_slots(syntax.call)
    if ID not in parts or parts.index(ID) < parts.index(NAME):
        return [syntax]
    at = parts.index(ID)
    if syntax.object:
        call = re.sub(rf',\s*"[^"]+"\s*:\s*"{ID}"', "", syntax.call)
    elif "/" not in parts[at + 1] and parts[at + 2 : at + 3] == [ARGUMENTS]:
        call = "".join(parts[: at - 1] + parts[at + 1 :])
    else:
        return [syntax]
    return [syntax, replace(syntax, call=call)]


Render = Callable[[dict[str, Any]], str]

_ONE, _TWO = map(str, NUMBERS)
# Its keys are out of order, to see whether the template sorts them.
_NESTED = {KEYS[1]: list(NUMBERS), KEYS[0]: WORD}
_SAMPLES = {"boolean": True, "null": None, "object": {KEYS[1]: NUMBERS[1]}, "array": [NUMBERS[1]]}


@dataclass(frozen=True)
class _DerivedArguments:
    """`written` is how the arguments of `ONE_CALL` come out."""

    written: str
    notation: Notation
    entries: Entries | None = None


def _derive_arguments(render: Render, atoms: Atoms) -> _DerivedArguments:
    """`render` gives the text of one call with these arguments."""
    one = render(ONE_CALL[0].arguments)
    start = one.rfind("{", 0, one.find(KEYS[0]))
    with suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(one, max(start, 0))
        if value == ONE_CALL[0].arguments:
            return _DerivedArguments(one[start:end], _notation(render(_NESTED)))
    return _EntryProbe(render, atoms, one).derive()


def _notation(text: str) -> Notation:
    """From a text that holds `_NESTED`."""
    comma = between(text, _ONE, _TWO)
    quote, colon = between(text, KEYS[1], "[").partition(":")[::2]
    if comma.strip() != ",":
        raise Underivable("writes lists and objects in a notation that is no relative of JSON")
    sorted_keys = text.find(WORD) < text.index(_ONE)
    if "\n" in comma:
        return Notation(indented=True, sorted_keys=sorted_keys)
    string_quote = between(text, KEYS[0], WORD).partition(":")[2].strip()
    raw_quote = "" if string_quote in ('"', "'") else string_quote
    return Notation(
        comma, ":" + colon, False, sorted_keys, not quote, string_quote != '"', raw_quote
    )


class _EntryProbe:
    """Compares calls that differ only in their arguments, where those are no JSON object."""

    def __init__(self, render: Render, atoms: Atoms, one: str) -> None:
        self._render = render
        self._atoms = atoms
        self._one = one

    def derive(self) -> _DerivedArguments:
        atoms, none = self._atoms, self._render({})
        one = self._one.replace(KEYS[0], KEY)
        two = self._render(dict(zip(KEYS, NUMBERS, strict=False)))
        two = two.replace(KEYS[0], KEY).replace(KEYS[1], KEY)
        middle = between(one, KEY, _ONE)
        # If a list is written as entries too, its item shows where an entry begins.
        around_item = rf"{KEYS[0]}{re.escape(middle)}(.*?\W)(\w+){re.escape(middle)}{_ONE}"
        item = re.search(around_item, self._render({KEYS[0]: [NUMBERS[0]]}), re.DOTALL)
        self._before = atoms.prefix(
            none, one.partition(KEY)[0].removesuffix(item[1] if item else "")
        )
        self._after = atoms.suffix(none[len(self._before) :], one.partition(_ONE)[2])
        empty = none.removeprefix(self._before).removesuffix(self._after)
        written = one.removeprefix(self._before).removesuffix(self._after)
        first, last = written.partition(KEY)[0], written.partition(_ONE)[2]
        joint = between(two, _ONE, _TWO).removesuffix(KEY + middle)
        key_open = atoms.suffix(first, joint)
        closer = atoms.prefix(last, joint.removesuffix(key_open))
        separator = joint.removesuffix(key_open)[len(closer) :]
        if separator.isspace() and last == closer and self._after.startswith(separator):
            # It follows the last entry too, so it is a part of each.
            closer = last = closer + separator
            written, empty = written + separator, empty + separator
            self._after, separator = self._after[len(separator) :], ""
        self._before += first + KEY
        self._after = last[len(closer) :] + self._after
        values, quote = self._values(ValueMarkup(TYPES, middle, closer))
        entries = Entries(
            key_open,
            values,
            separator=separator,
            open=first.removesuffix(key_open),
            close=last[len(closer) :],
            empty=empty,
            bare=not quote,
        )
        written = written.replace(KEY, KEYS[0])
        if item:
            return _DerivedArguments(written, JSON, replace(entries, item_key=item[2]))
        notation = _notation(self._entry(_NESTED))
        listed = self._entry([WORD])
        notation = replace(notation, python=notation.python or bool(quote) or f"'{WORD}'" in listed)
        if quote not in ("", '"', "'", notation.raw_quote):
            raise Underivable("quotes strings in more than one way")
        return _DerivedArguments(written, notation, entries)

    def _entry(self, value: object) -> str:
        """All that follows the key, up to the end of the entry."""
        text = self._render({KEYS[3]: value}).replace(KEYS[3], KEY)
        return text.removeprefix(self._before).removesuffix(self._after)

    def _values(self, number: ValueMarkup) -> tuple[tuple[ValueMarkup, ...], str]:
        """The markup for each type, and the quote if strings have one."""
        opener, _, closer = self._entry(WORD).partition(WORD)
        quote = opener.removeprefix(number.open)
        if quote and (opener, closer) == (number.open + quote, quote + number.close):
            return (number,), quote
        if not (closer and number.open):
            raise Underivable("writes nothing between a key and its value, or after a string")
        kinds = {(opener, closer): {"string"}}
        kinds.setdefault((number.open, number.close), set()).add("number")
        for name, sample in _SAMPLES.items():
            spelled = "|".join(map(re.escape, (to_json(sample), repr(sample))))
            parts = re.fullmatch(f"(.*)(?:{spelled})(.*)", self._entry(sample), re.DOTALL)
            kinds.setdefault(
                (parts[1], parts[2]) if parts else (number.open, number.close), set()
            ).add(name)
        values = [ValueMarkup(frozenset(types), *around) for around, types in kinds.items()]
        # A string with characters that are special in markup may get a wrapper, such as CDATA.
        wrapper, found, rest = self._entry(f"{WORD}<&\n{WORD}").partition(f"{WORD}<&\n{WORD}")
        if found and (wrapper, rest) not in kinds:
            values.append(ValueMarkup(frozenset({"string"}), wrapper, rest))
        return tuple(values), ""
