"""Which format a model gets: the one that is named, or one that its template proves."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from pharia_skill.csi.inference import ChatParams, ToolCall

from ..config.limits import Limits
from ..constraints.contract import Contract
from .derivation import after_thinking, derive_calls, derive_thinking
from .format import ANY_ID, CallIds, Format, Thinking, any_of, leading_space
from .grammar import reply_grammar
from .named import FALLBACK, GRANITE3, HARMONY, HERMES, HUNYUAN, LFM2, LLAMA3, SOLAR, named_format
from .parser import ReplyParser, to_message
from .probe import ANSWER, KEYS, NAMES, ONE_CALL, THOUGHT, TOOLS, Probe, Replies, Underivable
from .template import ChatTemplate, Conventions

logger = logging.getLogger(__name__)

# The texts by which a template shows that a named format knows more than can be derived.
_SIGNS = (
    (SOLAR, ("<|tool_call:begin|>",)),
    (HUNYUAN, ("<|extra_0|>", "<|extra_4|>")),
    (HARMONY, ("<|channel|>analysis", "<|call|>")),
    (LLAMA3, ("<|start_header_id|>", "ipython")),
)
# For templates that write no calls, these may also be in the vocabulary.
_HINTS = (
    (LFM2, ("List of tools", "<|tool_list_start|>")),
    (LFM2, ("List of tools", "<|tool_call_start|>")),
    (GRANITE3, ("available_tools", "<|tool_call|>")),
    (HERMES, ("<tool_call>", '"arguments')),
)


@dataclass(frozen=True)
class Dialect:
    """How a model writes, and how its template wants to be given what was written."""

    format: Format
    conventions: Conventions


def select_dialect(
    model: str,
    template: ChatTemplate | None,
    markers: Collection[str] = (),
    stops: Collection[str] = (),
    name: str | None = None,
) -> Dialect:
    """`markers` are the special and added tokens, and `stops` those that end a reply.

    Unless the format is given by `name`, the log tells of one that the template has not proved.
    """
    if template is None:
        return Dialect(named_format(name) if name else FALLBACK, Conventions())
    probe = Probe(template)
    replies = Replies(probe, markers, stops)
    frame = _derive_frame(replies, markers)
    if name:
        format = _within(frame, named_format(name))
    else:
        format = _choose(model, replies, frame, markers, stops)
    ids = format.ids if probe.conventions.ids == ANY_ID else probe.conventions.ids
    return Dialect(replace(format, ids=ids), replace(probe.conventions, ids=ids))


def _choose(
    model: str, replies: Replies, frame: Format, markers: Collection[str], stops: Collection[str]
) -> Format:
    source = replies.probe.template.source
    signed = [_within(frame, f) for f, signs in _SIGNS if all(sign in source for sign in signs)]
    fault = "writes no tool calls" if replies.probe.prompt() else "refuses a plain conversation"
    if replies.probe.writes_calls:
        for candidate in (*signed, None):
            try:
                format = candidate or _derive(replies, frame, stops)
                _prove(format, replies, markers)
            except Underivable as error:
                fault = str(error)
            else:
                return format
    hinted = (f for f, signs in _HINTS if all(s in source or s in markers for s in signs))
    format = signed[0] if signed else _within(frame, next(hinted, FALLBACK))
    # A model that was never trained to call tools has no syntax to miss.
    logger.log(
        logging.WARNING if "tool" in source else logging.INFO,
        "The chat template of model '%s' %s. The format '%s' is used in its place; set `format` "
        "in the model's settings to choose another.",
        *(model, fault, format.name),
    )
    return format


def _derive(replies: Replies, frame: Format, stops: Collection[str]) -> Format:
    # Where an answer has an opener, prose before calls may have another.
    opener, said, rest = after_thinking(replies.reply(ANSWER, ONE_CALL), frame).partition(ANSWER)
    if (
        frame.answer_open.strip()
        and said
        and NAMES[0] in rest
        and frame.thinking.open not in opener
    ):
        frame = replace(frame, preamble_open="" if opener == frame.answer_open else opener)
    calls = derive_calls(replies, frame)
    inside = "".join(text for syntax in calls for text in syntax.literals)
    if stop := next((stop for stop in (*stops, *frame.stop_markers) if stop in inside), None):
        raise Underivable(f"writes {stop} in a call, though that token ends the reply")
    return replace(frame, calls=calls)


def _derive_frame(replies: Replies, markers: Collection[str]) -> Format:
    """All but the calls."""
    thinking, thinks = derive_thinking(replies, markers)
    ids, stops = replies.probe.conventions.ids, replies.stop_markers
    frame = Format("derived", (), ids, thinking, thinks, stop_markers=stops)
    plain = replies.reply(ANSWER)
    if ANSWER not in plain:
        return frame
    opener, _, closer = after_thinking(plain, frame).partition(ANSWER)
    thoughtful = replies.reply(ANSWER, reasoning=THOUGHT)
    if thinks and THOUGHT in thoughtful and thinking.close in thoughtful:
        indent, opener = (
            leading_space(opener),
            after_thinking(thoughtful, frame).partition(ANSWER)[0],
        )
        indent = "" if opener.strip() else indent
    else:
        indent, opener = ("", opener) if opener.strip() else (opener, "")
    closer = closer if closer.strip() else ""
    return replace(frame, indent=indent, answer_open=opener, answer_close=closer)


def _within(frame: Format, named: Format) -> Format:
    """A format that has no reasoning of its own gives only the calls."""
    if named.thinks:
        return named
    thinking = (
        frame.thinking if frame.thinks or named.thinking == FALLBACK.thinking else named.thinking
    )
    stops = tuple(dict.fromkeys(named.stop_markers + frame.stop_markers))
    return replace(
        frame,
        name=named.name,
        thinking=thinking,
        stop_markers=stops,
        calls=named.calls,
        ids=named.ids,
        call_stem=named.call_stem,
    )


_NESTED = {KEYS[0]: [1, -2.5], KEYS[1]: "wörld"}
_ARGUMENTS = dict(zip(KEYS, (12, "Grüße, 世界", ["a b", "7"], _NESTED, False), strict=True))


def _prove(format: Format, replies: Replies, markers: Collection[str]) -> None:
    """Raises `Underivable` unless the template's own calls pass the grammar and parse back."""
    # Only the model writes this; a template leaves it out of past turns.
    format = replace(format, reply_open="")
    contract = Contract.of(ChatParams(tools=TOOLS, tool_choice="required"), Limits())
    vocabulary = _Vocabulary(format.markers(markers))
    tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), slices=[])
    new_id = CallIds(format.ids)
    calls = [ToolCall(new_id(None), NAMES[0], _ARGUMENTS), ToolCall(new_id(None), NAMES[1], {})]
    trials = [(calls[:1], THOUGHT)]
    trials += [(calls[1:] if replies.probe.conventions.one_call_per_turn else calls, "")]
    for made, reasoning in trials:
        text = re.split(any_of(format.stop_markers), replies.reply("", made, reasoning))[0]
        # A prompt that ends with the header may have opened the reasoning.
        opened = format.thinking.at_end_of(replies.header) is Thinking.UNDER_WAY
        thinking = Thinking.UNDER_WAY if opened else Thinking.MAYBE
        if THOUGHT in text and not opened and format.thinking.open not in text:
            thinking = Thinking.UNDER_WAY
        grammar = reply_grammar(format, contract, vocabulary.ids, thinking, format.indent)
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        if not _accepts(matcher, vocabulary, text, format.stop_markers):
            raise Underivable(f"writes a call that our grammar does not allow: {text!r}")
        parser = ReplyParser(format, contract.tools, CallIds(format.ids), thinking)
        message = to_message(parser.feed(text) + parser.finish())
        read = [(call.name, call.arguments) for call in message.tool_calls or ()]
        if message.content or read != [(call.name, call.arguments) for call in made]:
            raise Underivable(f"writes a call that we do not read back: {text!r}")


def _accepts(
    matcher: LLMatcher, vocabulary: "_Vocabulary", text: str, stops: Collection[str]
) -> bool:
    if not matcher.consume_tokens(vocabulary.encode(text)):
        return False
    ended = ((matcher.deep_copy(), vocabulary.encode(stop)) for stop in stops)
    return matcher.is_accepting() or any(
        copy.consume_tokens(stop) and copy.is_accepting() for copy, stop in ended
    )


class _Vocabulary:
    """Single bytes, and the format's markers as special tokens."""

    eos_token_id = 256
    bos_token_id = None

    def __init__(self, markers: Collection[str]) -> None:
        self.ids = {marker: id for id, marker in enumerate(sorted(markers), 257)}
        self.special_token_ids = [256, *self.ids.values()]
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [b"<%d>" % id for id in self.special_token_ids]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)

    def encode(self, text: str) -> list[int]:
        parts = re.split(f"({any_of(self.ids)})", text)
        return [id for p in parts for id in ([self.ids[p]] if p in self.ids else p.encode())]
