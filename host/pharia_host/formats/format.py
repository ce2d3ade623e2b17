"""The description of a model's replies, from which come its grammar, parser and spelling."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from pharia_skill.csi.inference import ToolCall

# Stands for the key, where a value's markup repeats it.
KEY = "\ue004"
TYPES = frozenset({"string", "number", "boolean", "null", "object", "array"})
# A key that needs no quotes where keys have none.
BARE_KEY = r"[\w$@.-]+( [\w$@.-]+)*"


@dataclass(frozen=True)
class Notation:
    """JSON, or a relative of it. With `python`, its constants and single quotes are allowed too.

    Nothing is escaped between two of `raw_quote`, which then encloses every string.
    """

    comma: str = ", "
    colon: str = ": "
    indented: bool = False
    sorted_keys: bool = False
    bare_keys: bool = False
    python: bool = False
    raw_quote: str = ""

    def spell(self, value: object) -> str:
        if isinstance(value, Mapping):
            entries = (self.spell_key(k) + self.colon + self.spell(v) for k, v in self.items(value))
            return f"{{{self.comma.join(entries)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.spell, value))}]"
        if isinstance(value, str) and self.raw_quote:
            return self.raw_quote + value + self.raw_quote
        return to_json(value)

    def spell_key(self, key: str) -> str:
        return key if self.bare_keys and re.fullmatch(BARE_KEY, key) else self.spell(key)

    def items(self, value: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        items = value.items()
        return sorted(items, key=lambda item: item[0].lower()) if self.sorted_keys else items


JSON = Notation()


@dataclass(frozen=True)
class ValueMarkup:
    """What stands between a key and a value of one of `types`, and after the value."""

    types: frozenset[str]
    open: str
    close: str

    def for_key(self, key: str) -> "ValueMarkup":
        return ValueMarkup(self.types, self.open.replace(KEY, key), self.close.replace(KEY, key))


@dataclass(frozen=True)
class Entries:
    """Keys and values in tags, or as in a Python call.

    Strings are `bare` if only their markup encloses them. `open` and `close` stand around one or
    more entries, and `empty` stands for none. With an `item_key`, objects and arrays are written
    as entries too, each item under that key.
    """

    key_open: str
    values: tuple[ValueMarkup, ...]
    separator: str = ""
    open: str = ""
    close: str = ""
    empty: str = ""
    bare: bool = True
    item_key: str = ""

    @property
    def literals(self) -> list[str]:
        markup = [text for value in self.values for text in (value.open, value.close)]
        return [self.key_open, self.separator, self.open, self.close, self.empty, *markup]

    def spell(self, arguments: Mapping[str, Any], notation: Notation) -> str:
        def entry(key: str, value: object) -> str:
            markup = next(v for v in self.values if type_of(value) in v.types).for_key(key)
            if self.item_key and isinstance(value, dict):
                text = self.spell(value, notation)
            elif self.item_key and isinstance(value, list):
                text = self.separator.join(entry(self.item_key, item) for item in value)
            else:
                text = value if self.bare and isinstance(value, str) else notation.spell(value)
            return f"{self.key_open}{key}{markup.open}{text}{markup.close}"

        entries = self.separator.join(entry(*item) for item in notation.items(arguments))
        return self.open + entries + self.close if arguments else self.empty


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}
    return names.get(type(value), "number")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


# The slots in the pattern of a call. No template uses these private characters.
NAME, ID, INDEX, ARGUMENTS = _SLOTS = "\ue000", "\ue001", "\ue002", "\ue003"
_SLOT = re.compile(f"([{''.join(_SLOTS)}])")


def split_slots(pattern: str) -> list[str]:
    """Literal text and slots in turn, with literal text, which may be empty, at both ends."""
    return _SLOT.split(pattern)


class Thinking(Enum):
    """How a reply begins."""

    NO = auto()
    MAYBE = auto()
    MUST = auto()
    UNDER_WAY = auto()


@dataclass(frozen=True)
class ThinkingSyntax:
    """Reasoning is written as `before open inside TEXT padding close after`.

    `skipped` is what the template writes in its place when there is none, if it writes anything.
    """

    open: str = "<think>"
    close: str = "</think>"
    before: str = ""
    inside: str = "\n"
    padding: str = "\n"
    after: str = "\n\n"
    skipped: str = ""

    @property
    def end(self) -> str:
        return self.padding + self.close + self.after

    @property
    def empty(self) -> str:
        return self.skipped or self.before + self.open + self.inside + self.end

    @property
    def skips_in_its_own_way(self) -> bool:
        """Whether `skipped` is anything but reasoning with no text."""
        return bool(self.skipped) and not (
            self.open in self.skipped and self.skipped.endswith(self.after)
        )

    def at_end_of(self, prompt: str) -> Thinking:
        """Whether `prompt` has opened the reasoning, has closed it, or has done neither."""
        tail = _squeezed(prompt[-400:])
        if tail.endswith((_squeezed(self.empty), _squeezed(self.open + self.end))):
            return Thinking.NO
        return Thinking.UNDER_WAY if tail.endswith(_squeezed(self.open)) else Thinking.MAYBE


@dataclass(frozen=True)
class CallObject:
    """A JSON object with the name and the arguments, and the pattern on both sides of it."""

    before: str
    after: str
    name_key: str
    arguments_key: str
    id_key: str


@dataclass(frozen=True)
class CallSyntax:
    """Calls are written as `open call separator call close`. With no separator there is only one.

    `call` is a pattern with slots. Its arguments are an object, unless they are `entries`.
    Calls may follow prose if they have a `trigger`, which is the beginning of their markup. At the
    start of a reply, one of `pads` stands in front of them; with no pads they cannot stand there.
    """

    call: str
    trigger: str = ""
    open: str = ""
    separator: str | None = ""
    close: str = ""
    entries: Entries | None = None
    notation: Notation = JSON
    pads: tuple[str, ...] = ("",)
    first_index: int = 0

    @property
    def head(self) -> str:
        return split_slots(self.call)[0]

    @property
    def literals(self) -> list[str]:
        own = [self.open, self.separator or "", self.close, self.notation.raw_quote, self.call]
        return own + (self.entries.literals if self.entries else [])

    @cached_property
    def object(self) -> CallObject | None:
        found = re.search(rf"\{{[^{{}}]*{ARGUMENTS}[^{{}}]*\}}", self.call)
        if not found or self.entries:
            return None
        keys = {slot: key for key, slot in re.findall(r'"([^"]+)"\s*:\s*"?(.)', found[0])}
        if NAME not in keys or ARGUMENTS not in keys:
            return None
        before, after = self.call[: found.start()], self.call[found.end() :]
        return CallObject(before, after, keys[NAME], keys[ARGUMENTS], keys.get(ID, "id"))

    def named(self, name: str) -> str:
        """The pattern of a call to `name`."""
        return self.call.replace(
            f'"{NAME}"', to_json(name) if self.object else f'"{name}"'
        ).replace(NAME, name)

    def spell(self, calls: Sequence[ToolCall]) -> str:
        def one(index: int, call: ToolCall) -> str:
            if self.entries:
                arguments = self.entries.spell(call.arguments, self.notation)
            else:
                arguments = self.notation.spell(call.arguments)
            values = {ID: call.id, INDEX: str(index), ARGUMENTS: arguments}
            return _SLOT.sub(lambda slot: values.get(slot[0], slot[0]), self.named(call.name))

        spelled = (one(*pair) for pair in enumerate(calls, self.first_index))
        if self.separator is None:
            return "\n".join(self.open + call + self.close.rstrip() for call in spelled)
        return self.open + self.separator.join(spelled) + self.close.rstrip()


@dataclass(frozen=True)
class IdShape:
    """The ids that a template accepts, and how to make one."""

    pattern: str = ".+"
    prefix: str = "call_"
    length: int = 24


ANY_ID = IdShape()


@dataclass(frozen=True)
class Format:
    """A reply is its reasoning, if any, and then an answer, calls or both.

    The model may write its calls in any of `calls`. We spell them in the first.
    """

    name: str
    calls: tuple[CallSyntax, ...]
    ids: IdShape = ANY_ID

    thinking: ThinkingSyntax = ThinkingSyntax()
    # Whether the model is known to reason, and whether it does so before every constrained reply.
    thinks: bool = False
    always_thinks: bool = False

    # The whitespace with which a reply without reasoning begins.
    indent: str = ""
    # Before all that follows the reasoning, and around an answer alone.
    reply_open: str = ""
    answer_open: str = ""
    answer_close: str = ""
    # What opens prose in place of `answer_open` when calls are to follow.
    preamble_open: str = ""
    # What the template tells the model to start with when it calls no tool.
    prose_prefix: str = ""
    # Free text that has got this far into a trigger must go on to a call.
    call_stem: str = ""
    # They end the reply, whether or not the checkpoint lists them.
    stop_markers: tuple[str, ...] = ()
    # Dropped from free text wherever it turns up.
    noise: tuple[str, ...] = ()

    @property
    def triggers(self) -> list[str]:
        return list(dict.fromkeys(syntax.trigger for syntax in self.calls if syntax.trigger))

    def spell(self, calls: Sequence[ToolCall]) -> str:
        return self.calls[0].spell(calls)

    def markers(self, vocabulary: Collection[str], *, calls: bool = True) -> set[str]:
        """Those of a vocabulary's special and added tokens that are part of the format."""
        thinking = self.thinking
        texts = [thinking.open, thinking.end, thinking.skipped, *self.noise, *self.stop_markers]
        texts += [self.reply_open, self.answer_open, self.answer_close, self.preamble_open]
        texts += [text for syntax in self.calls for text in syntax.literals] if calls else []
        joined = "\0".join(texts)
        return {marker for marker in vocabulary if marker in joined}

    def lead(self, prompt: str, thinking: Thinking) -> str:
        """The template's whitespace between `prompt` and a reply without reasoning."""
        if self.thinking.at_end_of(prompt) is not Thinking.NO:
            return "" if thinking is Thinking.UNDER_WAY else self.indent
        wanted, written = trailing_space(self.thinking.skipped), trailing_space(prompt)
        return wanted[len(written) :] if wanted.startswith(written) else ""


def any_of(markers: Iterable[str]) -> str:
    """A Python regex for the longest of `markers` that fits."""
    return "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"


def _squeezed(text: str) -> str:
    return "".join(text.split())


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


class CallIds:
    """Keeps an id that is well-formed and new, and derives any other from `salt`.

    A model that must write an id of a fixed shape writes the same one for everyone. Approvals
    take that shape for random, so with a salt it is always derived.
    """

    def __init__(self, shape: IdShape, salt: str = "", taken: Iterable[str] = ()) -> None:
        self._shape = shape
        self._salt = salt
        self._taken = set(taken)
        self._count = 0

    def __call__(self, id: str | None) -> str:
        if self._salt and self._shape != ANY_ID:
            id = None
        while not id or id in self._taken or not re.fullmatch(self._shape.pattern, id):
            self._count += 1
            digest = hashlib.sha256(f"{self._salt}{self._count}".encode()).hexdigest()
            id = self._shape.prefix + digest[: self._shape.length]
        self._taken.add(id)
        return id
