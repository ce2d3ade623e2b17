"""Reads tool calls in any syntax and notation, and passes their arguments on as JSON.

It is lenient about whitespace and the order of keys.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn

from pharia_skill.csi.inference import ToolCallChunk

from ..constraints.json.schema import Schema
from ..constraints.json.shapes import (
    Array,
    CountedArray,
    DistinctArray,
    Leaf,
    Literals,
    Object,
    Shape,
    json_types,
    leaves,
)
from ..constraints.written.amounts import SPACES
from .format import (
    ARGUMENTS,
    ID,
    INDEX,
    KEY,
    NAME,
    CallObject,
    CallSyntax,
    Entries,
    Notation,
    ValueMarkup,
    split_slots,
    to_json,
    trailing_space,
    type_of,
)
from .reader import Reader, Reading


class NoCall(Exception):
    """What began like a call is none: it is malformed, or the text ends in the middle."""

    def __init__(self, *expected: str) -> None:
        self.expected = expected


class Calls:
    """Streams each call, but keeps its last brace back until the call has ended properly.

    So the arguments of a call that was cut off never parse, and nobody can run it.
    """

    def __init__(
        self,
        reader: Reader,
        schemas: Mapping[str, Schema | None],
        new_id: Callable[[str | None], str],
        emit: Callable[[ToolCallChunk], object],
    ) -> None:
        self.schemas = schemas
        self._reader = reader
        self._new_id = new_id
        self._emit = emit
        self._index = -1
        self._arguments: list[str] = []
        self._schema: Schema | None = None
        self._held = ""
        self.finished = 0
        self.named = False

    @property
    def begun(self) -> int:
        return self._index + 1

    def begin(self, name: str, id: str | None = None) -> None:
        self._index += 1
        self._schema = self.schemas.get(name)
        self._arguments, self._held, self.named = [], "", True
        self._emit(ToolCallChunk(self._index, self._new_id(id), name, ""))

    def write(self, arguments: str) -> None:
        if not arguments:
            return
        self._arguments.append(arguments)
        text = self._held + arguments
        text, self._held = (text[:-1], "}") if text.endswith("}") else (text, "")
        if text:
            self._emit(ToolCallChunk(self._index, arguments=text))

    def end(self) -> None:
        # Where numbers may be spelled as people write them, it becomes JSON only later.
        is_json = not (self._schema and self._schema.is_loosened)
        if is_json and not isinstance(_parse_json("".join(self._arguments)), dict):
            raise NoCall
        self._emit(ToolCallChunk(self._index, arguments=self._held))
        self.finished += 1
        self.named = False
        # If what follows turns out to be no call, this one must not come back as text.
        self._reader.record()


def _expect(reader: Reader, *options: str) -> Reading[str]:
    if found := (yield from reader.token(*options)):
        return found
    raise NoCall(*options)


def _expect_markup(reader: Reader, markup: str) -> Reading[None]:
    if not (yield from reader.skip(markup)):
        raise NoCall


def _parse_json(text: str) -> object:
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        raise NoCall from None


def _refuse(constant: str) -> NoReturn:
    raise NoCall


_DIGITS = re.compile("[0-9]*")


def read_calls(reader: Reader, calls: Calls, syntax: CallSyntax) -> Reading[None]:
    """From the start of their markup on, or raise `NoCall`."""
    yield from _expect_markup(reader, syntax.open)
    more = (yield from reader.sees(syntax.close)) is None or not syntax.close.strip()
    # Only a list can be empty. Any other markup without a call in it is text.
    more |= not syntax.open.endswith("[")
    while more:
        yield from _CallReader(reader, calls, syntax).read()
        more = yield from _goes_on(reader, syntax)
    yield from _expect_markup(reader, syntax.close)


def _goes_on(reader: Reader, syntax: CallSyntax) -> Reading[bool]:
    separator, close = syntax.separator, syntax.close.strip()
    # A call that has a trigger of its own is found again, and may be in another syntax.
    if separator is None or (syntax.trigger and not (syntax.open + separator + close).strip()):
        return False
    head = syntax.object.before + "{" if syntax.object else syntax.call
    following = separator + split_slots(head)[0]
    if len(close) > len(following.strip()) and (yield from reader.sees(close)) is not None:
        return False
    if (yield from reader.sees(following)) is None:
        if reader.ran_out and separator.strip() and (yield from reader.skip(separator)):
            raise NoCall
        return False
    return (yield from reader.skip(separator))


@dataclass
class _CallReader:
    """Arguments that come before the name have to wait for it."""

    reader: Reader
    calls: Calls
    syntax: CallSyntax
    name: str | None = None
    id: str | None = None
    begun: bool = False
    early: list[str] = field(default_factory=list)

    def read(self) -> Reading[None]:
        if keys := self.syntax.object:
            yield from self._read_pattern(keys.before)
            yield from self._read_object(keys)
            yield from self._read_pattern(keys.after)
        else:
            yield from self._read_pattern(self.syntax.call)
        if not self.begun:
            # Where no markup says that it is a call, it must have arguments.
            if self.name is None or not (self.syntax.trigger or self.early):
                self.calls.named = False
                raise NoCall
            self.calls.begin(self.name, self.id)
            self.calls.write("".join(self.early) or "{}")
        self.calls.end()

    def _read_pattern(self, pattern: str) -> Reading[None]:
        first, *parts = split_slots(pattern)
        yield from _expect_markup(self.reader, first)
        for slot, following in zip(parts[::2], parts[1::2], strict=True):
            if slot == ARGUMENTS:
                schema = self.calls.schemas.get(self.name or "")
                yield from _read_arguments(
                    self.reader, self._begin(), self.syntax, schema, following
                )
            elif slot == NAME:
                self._set_name((yield from self._read_name(following)))
            elif slot == ID:
                yield from self.reader.spaces()
                self.id = yield from self._read_word(following)
            elif slot == INDEX:
                yield from self.reader.spaces()
                yield from self.reader.run(_DIGITS)
            yield from _expect_markup(self.reader, following)

    def _read_name(self, following: str) -> Reading[str]:
        """A tool's name may hold any character, so the longest that fits is taken as it is."""
        yield from self.reader.spaces()
        names = sorted(self.calls.schemas, key=len, reverse=True)
        known = (yield from self.reader.accept(*names)) or ""
        return known + (yield from self._read_word(following))

    def _read_word(self, following: str) -> Reading[str]:
        punctuation = re.escape("".join(char for char in ".-" if not following.startswith(char)))
        return (yield from self.reader.run(re.compile(rf"[\w{punctuation}]*"))).text

    def _read_object(self, keys: CallObject) -> Reading[None]:
        reader = self.reader
        has_arguments = False
        yield from _expect(reader, "{")
        while True:
            key = yield from _read_json(reader)
            yield from _expect(reader, ":")
            if key in (keys.arguments_key, "arguments", "parameters") and not has_arguments:
                has_arguments = True
                yield from _read_json_arguments(reader, self._begin())
            elif not (
                self.syntax.trigger or key in ("type", "id") or f'"{key}"' in self.syntax.call
            ):
                raise NoCall
            elif isinstance(value := (yield from _read_json(reader)), str):
                if key == keys.name_key:
                    self._set_name(value)
                elif key == keys.id_key:
                    self.id = value
            if (yield from _expect(reader, ",", "}")) == "}":
                return

    def _set_name(self, name: str) -> None:
        if not name or not (self.syntax.trigger or name in self.calls.schemas):
            raise NoCall
        self.name, self.calls.named = name, True

    def _begin(self) -> Callable[[str], object]:
        """Where the arguments go."""
        if self.name is None:
            return self.early.append
        self.calls.begin(self.name, self.id)
        self.begun = True
        return self.calls.write


Write = Callable[[str], object]

_DEEPEST = 64
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"[\w.+-]*")
# How a number such as 1,150.00 goes on. Only its schema can tell that from two items of a list.
_GROUPS = [mark + digit for mark in f",'\u2019{SPACES}" for digit in "0123456789"]
_BARE_KEY = re.compile(r"[\w$@. -]*")
_ESCAPES = {"'": "'", "x": "\\u00", **{char: "\\" + char for char in '"\\/bfnrtu'}}


def _read_arguments(
    reader: Reader, write: Write, syntax: CallSyntax, schema: Schema | None, following: str
) -> Reading[None]:
    """`following` is the markup that comes after them."""
    if syntax.entries:
        shapes = leaves(schema.shape) if schema else []
        entries = _EntryReader(reader, write, syntax.entries, syntax.notation, schema, shapes)
        yield from entries.read(following)
    elif syntax.notation.python or syntax.notation.bare_keys or syntax.notation.raw_quote:
        yield from _translate(reader, write, syntax.notation)
    else:
        yield from _read_json_arguments(reader, write)


def _read_json_arguments(reader: Reader, write: Write) -> Reading[None]:
    """An object or, as some models have it, a string that holds one."""
    yield from reader.spaces()
    if (yield from reader.peek("{")):
        if not (yield from reader.json_value(write)):
            raise NoCall
    elif isinstance(value := (yield from _read_json(reader)), str | None):
        write((value or "").strip() or "{}")
    else:
        raise NoCall


def _read_json(reader: Reader) -> Reading[object]:
    parts: list[str] = []
    yield from reader.spaces()
    if not (yield from reader.json_value(parts.append)):
        raise NoCall
    return _parse_json("".join(parts))


@dataclass(frozen=True)
class _EntryReader:
    """`shapes` are what the schema allows of the object or the array that is being read."""

    reader: Reader
    write: Write
    entries: Entries
    notation: Notation
    schema: Schema | None
    shapes: Sequence[Leaf]
    depth: int = 0

    def read(self, following: str, brackets: str = "{}") -> Reading[None]:
        entries = self.entries
        self.write(brackets[0])
        before, comma = entries.open, ""
        while (yield from self._has_entry(before + entries.key_open, entries.close + following)):
            key = yield from self._read_key()
            self.write(f"{comma}{to_json(key)}: " if brackets == "{}" else comma)
            yield from self._read_value(key)
            before, comma = entries.separator, ", "
        yield from _expect_markup(self.reader, entries.close if comma else entries.empty)
        self.write(brackets[1])

    def _has_entry(self, opener: str, ending: str) -> Reading[bool]:
        longer = len(ending.strip()) > len(opener.strip())
        if longer and (yield from self.reader.sees(ending)) is not None:
            return False
        return (yield from self.reader.skip(opener))

    def _read_key(self) -> Reading[str]:
        """It ends where markup can begin, unless a declared key goes on."""
        ends = sorted({(v.open.strip() or v.open)[0] for v in self.entries.values})
        declared = (m.name for o in self.shapes if isinstance(o, Object) for m in o.members)
        odd = sorted((key for key in declared if any(end in key for end in ends)), reverse=True)
        yield from self.reader.spaces()
        parts = [(yield from self.reader.accept(*odd)) or ""]
        if not (yield from self.reader.until(ends, lambda piece: parts.append(piece.text))):
            raise NoCall
        return "".join(parts).strip()

    def _read_value(self, key: str) -> Reading[None]:
        reader = self.reader
        for around in sorted(self.entries.values, key=lambda around: -len(around.open)):
            if (yield from reader.skip(around.for_key(key).open)):
                break
        else:
            raise NoCall
        declared = any(
            m.name == key for o in self.shapes if isinstance(o, Object) for m in o.members
        )
        closer, *after_keys = (around.for_key(key) if declared else around).close.split(KEY)
        if self.entries.bare:
            yield from self._read_bare(key, replace(around, close=closer))
        else:
            yield from _translate(reader, self.write, self.notation)
        yield from _expect_markup(reader, closer)
        for markup in after_keys:
            yield from reader.until([markup], lambda _: None)
            yield from _expect_markup(reader, markup)

    def _read_bare(self, key: str, around: ValueMarkup) -> Reading[None]:
        """Only the schema tells `12` from `"12"`. A value that can only be a string is streamed."""
        reader, closer, space = self.reader, around.close, trailing_space(around.open)
        shapes = [
            leaf for shape in self.shapes for part in _parts(shape, key) for leaf in leaves(part)
        ]
        types = around.types & set().union(*map(json_types, shapes)) or around.types
        # A model may leave an empty value with one line break instead of two.
        if not (space and (yield from reader.peek(closer))):
            yield from reader.accept(space)
        if brackets := (yield from self._nesting(closer, types)):
            if self.depth > _DEEPEST:
                raise NoCall
            inner = replace(self, schema=None, shapes=shapes, depth=self.depth + 1)
            yield from inner.read(closer, brackets)
        elif "string" not in types and (yield from reader.peek("{", "[")):
            yield from _translate(reader, self.write, self.notation)
        else:
            parts: list[str] = []
            streams = types == {"string"}
            add: Write = (lambda text: self.write(to_json(text)[1:-1])) if streams else parts.append
            self.write('"' * streams)
            if not (yield from reader.until([closer], lambda piece: add(piece.text))):
                raise NoCall
            self.write('"' if streams else self._typed(key, "".join(parts), types))

    def _nesting(self, closer: str, types: frozenset[str]) -> Reading[str]:
        """The brackets of the value, if it is written as entries."""
        entries = self.entries
        if not (entries.item_key and types & {"object", "array"}):
            return ""
        if (yield from self.reader.peek(closer)):
            return "" if "string" in types else "[]" if "array" in types else "{}"
        item = (
            entries.key_open + entries.item_key + entries.values[0].for_key(entries.item_key).open
        )
        if "array" in types and (yield from self.reader.peek(item)):
            return "[]"
        return "{}" if (yield from self.reader.peek(entries.key_open)) else ""

    def _typed(self, key: str, text: str, types: frozenset[str]) -> str:
        """`text` as the value that it spells if the schema allows that, and else as a string."""
        reader, parts = Reader(), list[str]()
        reader.feed(text.strip())
        reader.ended = True
        with suppress(NoCall, ValueError):
            next(_translate(reader, parts.append, self.notation), None)
            value = _parse_json("".join(parts))
            fits = "string" not in types or (
                type_of(value) in types
                and (not self.schema or self.schema.allows_property(key, value))
            )
            if reader.is_cut_off() and fits and not isinstance(value, str):
                return "".join(parts)
        return to_json(text)


def _parts(shape: Leaf, key: str) -> list[Shape]:
    """What an object allows under `key`, or an array as an item."""
    match shape:
        case Object(members, extras):
            return [m.value for m in members if m.name == key] or [value for _, value in extras]
        case Array(fixed, _, rest):
            return [*fixed, *filter(None, [rest])]
        case DistinctArray(values):
            return [Literals(values)]
        case CountedArray(_, moves):
            return [item for options in moves.values() for item, _ in options]
    return []


def _translate(reader: Reader, write: Write, notation: Notation) -> Reading[None]:
    """One value in JSON, in Python's spelling or in `notation`, token by token."""
    brackets: list[str] = []
    wants_key = False
    while True:
        yield from reader.spaces()
        if quote := (yield from reader.accept(notation.raw_quote, '"', "'")):
            yield from _translate_string(reader, write, quote, raw=quote == notation.raw_quote)
        elif mark := (yield from reader.accept(*("{[]},:" if brackets else "{["))):
            write(mark + " " * (mark in ",:"))
            if mark in "{[":
                brackets.append(mark)
            elif mark in "]}":
                brackets.pop()
            wants_key = mark in "{," and brackets[-1] == "{"
        elif notation.bare_keys and wants_key and (key := (yield from reader.run(_BARE_KEY)).text):
            write(to_json(key.strip()))
        elif word := (yield from reader.run(_SCALAR)).text:
            write(_CONSTANTS.get(word, word))
            while word[-1].isdigit() and (group := (yield from reader.accept(*_GROUPS))):
                write(word := group + (yield from reader.run(_SCALAR)).text)
        else:
            raise NoCall(notation.raw_quote)
        if not brackets:
            return


def _translate_string(reader: Reader, write: Write, quote: str, *, raw: bool) -> Reading[None]:
    ends = [quote] if raw else [quote, "\\"]
    write('"')
    while end := (yield from reader.until(ends, lambda piece: write(to_json(piece.text)[1:-1]))):
        yield from reader.accept(end)
        if end == quote:
            write('"')
            return
        char = yield from reader.character()
        write(_ESCAPES.get(char) or to_json("\\" + char)[1:-1])
    raise NoCall
