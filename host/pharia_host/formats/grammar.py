"""The grammar of a whole reply, from a format and what a request demands."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby

from ..constraints.contract import Contract
from ..constraints.json.grammar import JsonGrammar, bare_string, spell
from ..constraints.json.shapes import (
    Literals,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    json_types,
    leaves,
)
from ..constraints.lark import ANY_TEXT, Rules, literal, may_start, one_of, times
from .format import (
    ANY_ID,
    ARGUMENTS,
    BARE_KEY,
    ID,
    INDEX,
    JSON,
    KEY,
    CallSyntax,
    Entries,
    Format,
    Notation,
    Thinking,
    ValueMarkup,
    any_of,
    split_slots,
    to_json,
    trailing_space,
    type_of,
)


class _Markup:
    """A format's markup in a grammar: tokens where the vocabulary has them, and text where not."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.rules = Rules()
        self._tokens = tokens
        self._marker = re.compile(f"({any_of(tokens)})")

    def text(self, text: str) -> str:
        parts = filter(None, self._marker.split(text))
        return " ".join(
            f"<[{self._tokens[p]}]>" if p in self._tokens else literal(p) for p in parts
        )

    def one_of(self, texts: Iterable[str]) -> str:
        return self.rules.either(self.text(text) or '""' for text in texts)

    def has_tokens(self, text: str) -> bool:
        return bool(self._marker.search(text))

    def without(self, *markers: str) -> str:
        """The body of a terminal for any text that spells none of `markers`."""
        banned = (self.rules.terminal(f"{ANY_TEXT} {literal(m)} {ANY_TEXT}") for m in markers)
        return " & ~".join([ANY_TEXT, *banned])

    def up_to(self, terminal: str, closer: str) -> str:
        """`terminal`, then `closer`. As text they are one terminal, so that it ends."""
        first = self._marker.split(closer, 1)[0]
        joined = self.rules.terminal(f"{terminal} {literal(first)}") if first else terminal
        return f"{joined} {self.text(closer[len(first) :])}"


_JSON_TERMINALS = re.compile(r'"(?:[^"\\]|\\.)*"(?:: )?|, |.', re.DOTALL)


def reply_grammar(
    format: Format,
    contract: Contract,
    tokens: Mapping[str, int],
    thinking: Thinking,
    lead: str = "",
) -> str:
    """`tokens` are the markers' ids. A reply without reasoning starts with `lead`."""
    return _ReplyGrammar(format, contract, tokens, thinking).whole(lead)


def could_pass_for_call(format: Format, answer_grammar: str) -> bool:
    """Whether an answer can begin as calls do, so that the grammar cannot tell which it is."""
    if format.answer_open.strip():
        return False
    starts = set()
    for syntax in format.calls:
        if keys := None if syntax.trigger else syntax.object:
            own = (keys.name_key, keys.arguments_key, keys.id_key, "type", "arguments")
            texts = [f'{syntax.open}{keys.before}{{"{key}":' for key in own]
        else:
            texts = [syntax.trigger or syntax.open + syntax.head]
        starts |= {pad + text for pad in syntax.pads for text in texts}
    return any(may_start(answer_grammar, start) for start in starts)


class _ReplyGrammar:
    def __init__(
        self, format: Format, contract: Contract, tokens: Mapping[str, int], thinking: Thinking
    ) -> None:
        self._format = format
        self._contract = contract
        self._thinking = thinking
        self._markup = _Markup(tokens)
        self._text = self._markup.text
        self._rules = self._markup.rules
        self._arguments: dict[tuple[Entries | None, Notation, str], str] = {}

    def whole(self, lead: str) -> str:
        opening = self._opening(lead)
        return self._rules.lark(f"{opening} {self._text(self._format.reply_open)} {self._body()}")

    def _opening(self, lead: str) -> str:
        syntax, text = self._format.thinking, self._text
        if self._thinking is Thinking.NO:
            return text(lead)
        thoughts = self._rules.terminal(self._markup.without(syntax.close))
        rest = f"{self._markup.up_to(thoughts, syntax.close)} {text(syntax.after)}"
        if self._thinking is Thinking.UNDER_WAY:
            return rest
        if self._thinking is Thinking.MUST:
            return f"{text(syntax.before + syntax.open)} {rest}"
        # The lexer cannot step back, so whitespace that both ways share has to come first.
        shared = lead if syntax.before.startswith(lead) else ""
        options = [f"{text(syntax.before[len(shared) :] + syntax.open)} {rest}"]
        options.append(text(lead[len(shared) :]) or '""')
        if syntax.skips_in_its_own_way:
            options.append(text(syntax.skipped.removeprefix(shared)))
        return f"{text(shared)} {self._rules.either(options)}"

    def _body(self) -> str:
        format, contract, text = self._format, self._contract, self._text
        opener, closer = text(format.answer_open), format.answer_close.rstrip()
        space = self._last_space(format.answer_close)
        options = []
        if contract.answer:
            # Without its closing tag on offer, a model would write on where a regex lets it.
            ending = f"({text(closer)} {space})?" if closer else ""
            options.append(f"{opener} {contract.answer.rule(self._rules)} {ending}")
        prose = None if contract.answer or contract.forced else self._prose()
        if prose:
            options.append(f"{opener} {prose}")
            if self._markup.has_tokens(closer):
                options.append(f"{opener} {self._markup.up_to(prose, closer)} {space}")
        preambles = [format.answer_open, *filter(None, [format.preamble_open])]
        for _, group in groupby(format.calls if contract.tools else (), _framing):
            first, *_ = syntaxes = list(group)
            calls = self._calls(syntaxes)
            if not first.trigger:
                options.append(calls)
                continue
            if prose:
                lead_up = self._markup.up_to(prose, first.trigger)
                options.append(f"{self._markup.one_of(preambles)} {lead_up} {calls}")
            # Prose can be empty, so this way is already there unless prose has to be opened.
            if first.pads and not (prose and not format.answer_open):
                start = self._markup.one_of(pad + first.trigger for pad in first.pads)
                options.append(f"{start} {calls}")
            elif contract.forced and not format.preamble_open:
                options.append(f"{opener} {text(first.trigger)} {calls}")
        return self._rules.either(options)

    def _prose(self) -> str:
        """Free text, in which nothing looks like reasoning or a call."""
        format, offered, terminal = self._format, self._contract.offered, self._rules.terminal
        stems = [format.call_stem] if format.call_stem else format.triggers
        inside = [*(stems if offered else ()), *format.noise]
        starts = []
        if self._thinking is Thinking.MAYBE and not format.answer_open.strip():
            starts.append(literal(format.thinking.open))
        for syntax in format.calls if offered and not format.answer_open.strip() else ():
            if syntax.trigger:
                continue
            if keys := syntax.object:
                # JSON that names a tool is a call, so it has to be a valid one.
                bracket = literal((syntax.open + syntax.head).lstrip()[0])
                names = one_of(map(to_json, offered))
                key = literal(to_json(keys.name_key))
                starts.append(rf"{bracket} {ANY_TEXT} {key} /\s*:\s*/ {names}")
            else:
                starts.append(
                    one_of(syntax.open + split_slots(syntax.named(n))[0] for n in offered)
                )
        banned = [terminal(rf"/\s*/ {start} {ANY_TEXT}") for start in starts]
        return terminal(" & ~".join([self._markup.without(*inside), *banned]))

    def _calls(self, syntaxes: list[CallSyntax]) -> str:
        """From just after the trigger to the end of the reply, for syntaxes with one framing."""
        shared = syntaxes[0]
        first, later = [], []
        for syntax in syntaxes:
            for name in self._contract.tools:
                head, *parts = split_slots(syntax.named(name))
                rest = " ".join(self._part(part, syntax, name) for part in parts)
                opening = (syntax.open + head).removeprefix(syntax.trigger)
                for pad in ("",) if syntax.trigger else syntax.pads:
                    first.append(f"{self._first_head(pad + opening, syntax)} {rest}")
                later.append(f"{self._text((syntax.separator or '') + head)} {rest}")
        several = self._contract.parallel and shared.separator is not None
        more = f"{self._rules.either(later)}*" if several else ""
        close = f"{self._text(shared.close.rstrip())} {self._last_space(shared.close)}"
        return f"{self._rules.either(first)} {more} {close}"

    def _last_space(self, closer: str) -> str:
        """The turn may end before the whitespace that a template writes last."""
        return f"({literal(space)})?" if (space := trailing_space(closer)) else ""

    def _first_head(self, text: str, syntax: CallSyntax) -> str:
        if self._contract.answer and not syntax.trigger and not self._format.answer_open.strip():
            # In the terminals of a JSON answer, so that the lexer can follow both.
            return " ".join(map(literal, _JSON_TERMINALS.findall(text)))
        return self._text(text)

    def _part(self, part: str, syntax: CallSyntax, name: str) -> str:
        if part == ID:
            ids = self._format.ids
            return "/[A-Za-z0-9_-]{1,64}/" if ids == ANY_ID else f"/{ids.pattern}/"
        if part == INDEX:
            return "/[0-9]{1,5}/"
        if part != ARGUMENTS:
            return self._text(part)
        key = (syntax.entries, syntax.notation, name)
        if key not in self._arguments:
            shape, markup = self._contract.tools[name].shape, self._markup
            if syntax.entries:
                rule = _EntriesGrammar(markup, syntax.entries, syntax.notation).arguments(shape)
            elif syntax.notation == JSON:
                rule = self._contract.tools[name].rule(self._rules)
            else:
                rule = _NotationGrammar(markup, syntax.notation).value(shape)
            self._arguments[key] = rule
        return self._arguments[key]


def _framing(syntax: CallSyntax) -> tuple[object, ...]:
    return syntax.trigger, syntax.open, syntax.separator, syntax.close, syntax.pads


_INDENT = r"\n {0,80}"


class _NotationGrammar(JsonGrammar):
    """No string spells the markup `closer`, which would end the value that it is part of."""

    def __init__(self, markup: _Markup, notation: Notation, closer: str = "") -> None:
        super().__init__(markup.rules)
        self._markup = markup
        self._notation = notation
        self._closer = closer
        self.comma = f"/,( |{_INDENT})/" if notation.indented else literal(notation.comma)

    def scalars(self, values: Iterable[Scalar]) -> str:
        values = list(values)
        pythonic = [v for v in values if self._notation.python and isinstance(v, str | bool | None)]
        return one_of([*map(spell, values), *map(repr, pythonic)])

    def string(self, text: String) -> str:
        body = super().string(text)
        if self._notation.python:
            # Templates write line breaks as they are, and put a string in either kind of quotes.
            for quote in "'\"":
                if text.patterns or text.excluded_patterns or text.excluded or text.sources:
                    inner = rf"({bare_string(text, self.rules)} & /[^{quote}\\]*/)"
                else:
                    count = times(text.min_length, text.max_length)
                    inner = rf"""/([^{quote}\\]|\\[\\'"nrt]){count}/"""
                body += f" | {literal(quote)} {inner} {literal(quote)}"
        return f"({body}) & {self._markup.without(self._closer)}" if self._closer else body

    def key(self, key: str | String) -> str:
        name = self.scalars([key]) if isinstance(key, str) else self.string(key)
        return f"({name}) {literal(self._notation.colon)}"

    def enclose(self, brackets: str, body: str) -> str:
        if not self._notation.indented:
            return super().enclose(brackets, body)
        opening, closing = brackets[0], brackets[1]
        return self.rules.rule(rf"/\{opening}({_INDENT})?/ {body} /({_INDENT})?\{closing}/")

    def entries(
        self, shape: Object, entry: Callable[[str | String, Shape], str], comma: str
    ) -> str:
        if self._notation.sorted_keys:
            members = sorted(shape.members, key=lambda member: member.name.lower())
            shape = dataclasses.replace(shape, members=tuple(members))
        return super().entries(shape, entry, comma)

    def value(self, shape: Shape) -> str:
        # The quote may be a token, which cannot be part of a terminal.
        if (quote := self._notation.raw_quote) and isinstance(shape, String | Literals):
            options = [
                f"{self._markup.text(quote)} {self._markup.up_to(terminal, quote)}"
                for terminal in _bare_strings(self._markup, shape, quote)
            ]
            if others := _other_values(shape):
                options.append(self.rules.terminal(self.scalars(others)))
            return self.rules.either(options)
        return super().value(shape)

    def _entry(self, key: str | String, value: Shape) -> str:
        notation = self._notation
        if not (notation.bare_keys or notation.raw_quote):
            return super()._entry(key, value)
        if isinstance(key, str):
            name = self._markup.text(notation.spell_key(key) + notation.colon)
        elif notation.bare_keys:
            bare = f"({bare_string(key, self.rules)} & /{BARE_KEY}/)"
            name = self.rules.terminal(f"{bare} {literal(notation.colon)}")
        else:
            name = f"{self.value(key)} {literal(notation.colon)}"
        return f"{name} {self.value(value)}"


class _EntriesGrammar(JsonGrammar):
    """Where objects and arrays are entries too, the `value` of a shape is an item's entry."""

    def __init__(self, markup: _Markup, entries: Entries, notation: Notation) -> None:
        super().__init__(markup.rules)
        self._markup = markup
        self._entries = entries
        self._notation = notation
        self._values = _NotationGrammar(markup, notation)
        self._nested: dict[Shape, str] = {}
        self.comma = markup.text(entries.separator)

    def arguments(self, shape: Shape) -> str:
        text, entries = self._markup.text, self._entries
        options = []
        for leaf in leaves(shape):
            if not isinstance(leaf, Object):
                continue
            if not (leaf.low or any(member.required for member in leaf.members)):
                options.append(text(entries.empty) or '""')
            if (leaf.members or leaf.extras) and leaf.high != 0:
                filled = dataclasses.replace(leaf, low=max(leaf.low, 1))
                listed = self._values.entries(filled, self._entry, self.comma)
                options.append(f"{text(entries.open)} {listed} {text(entries.close)}")
        return self.rules.either(options)

    def value(self, shape: Shape) -> str:
        return self._entry(self._entries.item_key, shape)

    def enclose(self, brackets: str, body: str) -> str:
        return body or '""'

    def _entry(self, key: str | String, value: Shape) -> str:
        markup, key_open = self._markup, self._entries.key_open
        options = []
        for around in self._entries.values:
            if isinstance(key, str):
                around = around.for_key(key)
                head, end = markup.text(key_open + key + around.open), ""
            else:
                # No grammar can see to it that an invented key is repeated, so any will do.
                name = self.rules.terminal(f"{bare_string(key, self.rules)} & /{BARE_KEY}/")
                opener = " ".join(markup.up_to(name, part) for part in around.open.split(KEY))
                closer, *parts = around.close.split(KEY)
                head = f"{markup.text(key_open)} {opener}"
                end = " ".join(markup.up_to(name, part) for part in parts)
                around = dataclasses.replace(around, close=closer)
            if values := self._closed_values(value, around):
                options.append(f"{head} {self.rules.either(values)} {end}")
        return self.rules.either(options)

    def _closed_values(self, shape: Shape, around: ValueMarkup) -> list[str]:
        markup, closer = self._markup, around.close
        if not self._entries.bare:
            return [f"{self._values.value(shape)} {markup.text(closer)}"]
        values = self._values
        if "string" in json_types(shape) & around.types and "\n" not in closer.rstrip():
            # Where a string may stand, the parser cannot skip a closer that is inside brackets.
            values = _NotationGrammar(markup, self._notation, closer.rstrip() or closer)
        # A string must not begin like its own end, or like the rest of other markup.
        longer = [v.open for v in self._entries.values if v.open.startswith(around.open)]
        rivals = [closer.strip(), *(text[len(around.open) :] for text in longer)]
        if self._entries.item_key and json_types(shape) & {"object", "array"}:
            rivals.append(self._entries.key_open)
        options = []
        for leaf in leaves(shape):
            if "string" in around.types:
                strings = _bare_strings(markup, leaf, closer, filter(None, rivals))
                options += [markup.up_to(terminal, closer) for terminal in strings]
            if others := [v for v in _other_values(leaf) if type_of(v) in around.types]:
                texts = [*map(spell, others), *(repr(v) for v in others if type_of(v) != "number")]
                options.append(markup.up_to(self.rules.terminal(one_of(texts)), closer))
            if not isinstance(leaf, String | Literals) and json_types(leaf) <= around.types:
                nests = self._entries.item_key and not isinstance(leaf, Number)
                rule = self._container(leaf) if nests else values.value(leaf)
                options.append(f"{rule} {markup.text(closer)}")
        return options

    def _container(self, shape: Shape) -> str:
        if shape not in self._nested:
            self._nested[shape] = self.rules.reserve()
            self.rules.define(self._nested[shape], self._value(shape))
        return self._nested[shape]


def _bare_strings(
    markup: _Markup, shape: Shape, closer: str, not_first: Iterable[str] = ()
) -> list[str]:
    """A terminal for the strings in `shape` that can stand before `closer`, if it has any."""
    rules = markup.rules
    if isinstance(shape, String):
        strings = bare_string(shape, rules)
    elif isinstance(shape, Literals) and len(_other_values(shape)) < len(shape.values):
        strings = one_of(value for value in shape.values if isinstance(value, str))
    else:
        return []
    banned = [f"~{rules.terminal(f'{literal(start)} {ANY_TEXT}')}" for start in not_first]
    safe = markup.without(closer.rstrip() or closer)
    return [rules.terminal(" & ".join([strings, safe, *banned]))]


def _other_values(shape: Shape) -> list[Scalar]:
    values = shape.values if isinstance(shape, Literals) else ()
    return [value for value in values if not isinstance(value, str)]
