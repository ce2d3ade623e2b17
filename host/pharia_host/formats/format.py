"""What a model family has to say about its replies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import ClassVar

from pharia_skill.csi.inference import ToolCall

from ..constraints.matching import may_start
from .calls import Calls
from .grammar import ReplyGrammar
from .reader import Reader, Reading


class Thinking(Enum):
    """How a reply begins."""

    NO = auto()
    MAYBE = auto()
    MUST = auto()
    UNDER_WAY = auto()


class Format(ABC):
    """A reply is its reasoning, if any, and then an answer, calls or both.

    The attributes are the text between those parts. Most families differ in only a few.
    """

    name: ClassVar[str]

    think_open = "<think>"
    think_close = "</think>"
    think_padding = "\n"
    after_thinking = "\n\n"
    always_thinks = False

    # Around all that follows the reasoning, and in front of an answer alone.
    reply_open = ""
    reply_close = ""
    answer_open = ""
    # What the template tells the model to start with when it calls no tool.
    prose_prefix = ""

    call_open: ClassVar[str]
    # Free text that has got this far into `call_open` must go on to a call.
    call_stem = ""
    call_markers: tuple[str, ...] = ()
    stop_markers: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    # Dropped from free text wherever it turns up.
    noise: tuple[str, ...] = ()

    id_pattern = re.compile(r".+")
    id_prefix = "call_"
    id_length = 24
    one_call_per_turn = False

    def __init__(self, template: str = "") -> None:
        self.template = template

    @classmethod
    @abstractmethod
    def recognises(cls, template: str) -> bool: ...

    @abstractmethod
    def read_calls(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Read on from just after `call_open`, or raise `NoCall`."""

    @abstractmethod
    def calls_rule(self, grammar: ReplyGrammar) -> str:
        """The grammar from just after the first `call_open` to the end of the reply."""

    @abstractmethod
    def spell(self, calls: Sequence[ToolCall]) -> str:
        """The calls as the model writes them, for templates that cannot."""

    def read_bare_calls(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Read calls that open the reply without `call_open`, in a family that has them."""
        yield from ()

    def could_pass_for_call(self, answer_grammar: str) -> bool:
        return not self.answer_open and may_start(answer_grammar, self.call_open)

    def body_rule(self, grammar: ReplyGrammar) -> str:
        """The grammar of all that follows `reply_open`."""
        contract = grammar.contract
        free = not (contract.answer or contract.forced)
        prose = grammar.prose(*([self.call_stem or self.call_open] if contract.offered else []))
        options = [prose] if free else []
        if contract.answer:
            # Without its closing tag on offer, a model would write on where a regex lets it.
            closer = f"({grammar.text(self.reply_close)})?" if self.reply_close else ""
            options.append(f"{contract.answer.rule(grammar.rules)} {closer}")
        if contract.tools:
            opener = grammar.up_to(prose, self.call_open) if free else grammar.text(self.call_open)
            options.append(f"{opener} {self.calls_rule(grammar)}")
        return grammar.rules.either(options)

    @property
    def markers_without_calls(self) -> set[str]:
        envelope = (self.reply_open.strip(), self.reply_close.strip(), self.answer_open)
        own = (self.think_open, self.think_close, *envelope, *self.markers, *self.stop_markers)
        return set(filter(None, own))

    @property
    def inline_markers(self) -> set[str]:
        """Those that can stand inside an assistant's turn without ending it."""
        return self.all_markers - {*self.stop_markers, *self.noise}

    @property
    def all_markers(self) -> set[str]:
        return {*self.markers_without_calls, self.call_open, *self.call_markers}

    @property
    def end_of_thinking(self) -> str:
        return self.think_padding + self.think_close + self.after_thinking

    def reply_grammar(self, grammar: ReplyGrammar, thinking: Thinking, lead: str = "") -> str:
        """The grammar of a whole reply, which starts with the text `lead`."""
        thoughts = grammar.rules.terminal(grammar.without(self.think_close))
        rest = f"{grammar.up_to(thoughts, self.think_close)} {grammar.text(self.after_thinking)}"
        reasoning = {
            Thinking.NO: "",
            Thinking.MAYBE: f"({grammar.text(self.think_open)} {rest})?",
            Thinking.MUST: f"{grammar.text(self.think_open)} {rest}",
            Thinking.UNDER_WAY: rest,
        }[thinking]
        body = f"{grammar.text(self.reply_open)} {self.body_rule(grammar)}"
        return grammar.rules.lark(f"{grammar.text(lead)} {reasoning} {body}")
