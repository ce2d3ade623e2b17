"""What each kind of server accepts.

A profile says as data how a server differs from OpenAI's API. It cannot describe each model on
that server, so whatever we add to a chat also has a fallback, which a `Negotiation` takes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from pharia_skill.csi.inference import ChatParams, Message, ReasoningEffort, Role, TopLogprobs

from ...errors import InvalidRequest, PromptTooLong
from ..confidence import ALTERNATIVES
from ..model import top_logprobs
from ..prompt import REASONING_OFF
from ..schema_hint import adds_to, schema_instruction, schema_text

_ABOUT_EFFORT = ("reasoning_effort", "reasoning.effort", "chat_template", "chat_template_kwargs")
_ABOUT_LOGPROBS = (None, "logprobs", "top_logprobs")
_FEW_MESSAGES, _SHORT_TEXT = 64, 1 << 16


@dataclass(frozen=True)
class Profile:
    """The defaults describe a server of which nothing is known."""

    name: str
    owners: tuple[str, ...] = ()
    """What it puts into `owned_by` in its list of models."""
    api: Literal["openai", "ollama"] = "openai"

    neutral: Mapping[str, float] = field(default_factory=dict)
    """Sampling values that keep its own defaults, or the checkpoint's, from applying."""
    takes_max_tokens: bool = True
    """Otherwise a chat's limit is `max_completion_tokens`."""
    reserves_reply: bool = False
    """It may refuse a prompt that fits, if `max_tokens` does not fit beside it."""
    tokenize_route: str | None = None
    tokenize_key: str = "prompt"

    thinking_switches: tuple[str, ...] = ()
    """The `chat_template_kwargs` that turn reasoning on and off."""
    knows_low_is_off: bool = False
    """It turns reasoning off for a low effort, as we do, and so needs no fallback."""

    regex: tuple[str, ...] = ()
    grammar: tuple[str, ...] = ()
    """The keys that lead to each in a body. Without them, it goes into `response_format`."""
    regex_as_grammar: bool = False
    enforces_grammars: bool = True
    plain_patterns: bool = False
    """It reads only a few spellings in a schema's `pattern`."""
    completion_schema: str | None = None
    """The key of a completion's schema, if `response_format` is for chats alone."""
    named_tool_choice: bool = True
    format_bars_calls: bool = False
    """A model that is held to a response format cannot call a tool."""
    scores_echo: bool = True
    parses_special_tokens: bool = True
    """It makes a special token of its spelling in a message."""

    too_long: tuple[str, ...] = ()
    """What its error for a long prompt holds, beside OpenAI's `context_length_exceeded`."""
    no_vision: tuple[str, ...] = ()


_NEUTRAL = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
_NEUTRAL_IN_GGML = {"top_p": 1, "top_k": 0, "min_p": 0, "repeat_penalty": 1}

STANDARD = Profile("an OpenAI-compatible server")
OPENAI = Profile(
    "OpenAI",
    # Not `openai`, which gateways to other servers give too.
    owners=("openai-internal", "system"),
    takes_max_tokens=False,
    reserves_reply=True,
)
VLLM = Profile(
    "vLLM",
    owners=("vllm",),
    neutral=_NEUTRAL,
    reserves_reply=True,  # Its recent versions shorten the reply instead.
    tokenize_route="../tokenize",
    thinking_switches=("enable_thinking",),
    regex=("structured_outputs", "regex"),
    grammar=("structured_outputs", "grammar"),
    format_bars_calls=True,
    too_long=("maximum context length",),
)
SGLANG = Profile(
    "SGLang",
    owners=("sglang",),
    neutral=_NEUTRAL,
    reserves_reply=True,
    tokenize_route="tokenize",
    # It turns on whichever of the two is left out, for any effort but `none`.
    thinking_switches=("enable_thinking", "thinking"),
    regex=("regex",),
    grammar=("ebnf",),
    format_bars_calls=True,
    too_long=("context length", "maximum allowed length"),
)
LLAMA_SERVER = Profile(
    "llama-server",
    owners=("llamacpp",),
    neutral=_NEUTRAL_IN_GGML,
    tokenize_route="../tokenize",
    tokenize_key="content",
    thinking_switches=("enable_thinking",),
    regex=("grammar",),
    grammar=("grammar",),
    regex_as_grammar=True,
    plain_patterns=True,
    completion_schema="json_schema",
    named_tool_choice=False,
    format_bars_calls=True,
    scores_echo=False,
    too_long=("exceed_context_size_error", "too large to process"),
    no_vision=("image input",),
)
OLLAMA = Profile(
    "Ollama",
    api="ollama",
    neutral=_NEUTRAL_IN_GGML | {"frequency_penalty": 0, "presence_penalty": 0},
    enforces_grammars=False,
    format_bars_calls=True,
    scores_echo=False,
    # Some models run on llama-server, whose errors it passes on.
    too_long=("context length", *LLAMA_SERVER.too_long),
    no_vision=LLAMA_SERVER.no_vision,
)
PHARIA_LOCAL = Profile(
    "pharia-local",
    owners=("pharia-local",),
    neutral={"top_p": 1, "top_k": 0},
    knows_low_is_off=True,
    parses_special_tokens=False,
)

OLLAMA_GREETING = "Ollama is running"
BY_OWNER = (VLLM, SGLANG, LLAMA_SERVER, PHARIA_LOCAL, OPENAI)


class Refused(InvalidRequest):
    """The server found fault with the request, and may have named the `parameter`."""

    def __init__(self, message: str, parameter: str | None) -> None:
        super().__init__(message)
        self.parameter = parameter


class Effort(NamedTuple):
    """`word` is sent as the reasoning effort, and `thinking` as the template's switch."""

    word: str | None = None
    thinking: bool | None = None


class Negotiation:
    """What one chat adds to the caller's request, and gives up again if the server refuses it.

    An error's `param` says which fallback to take. Without one, they are taken in turn. `asked` are
    the caller's parameters. A `bare` chat adds only the logprobs for confidence. Making it blocks.
    """

    def __init__(
        self, profile: Profile, messages: list[Message], asked: ChatParams, bare: bool
    ) -> None:
        self._profile, self._messages, self._asked, self._bare = profile, messages, asked, bare
        schema = None if bare else schema_text(asked.response_format)
        text = "\n".join(message.content or "" for message in messages)
        self.is_long = len(messages) > _FEW_MESSAGES or len(text) > _SHORT_TEXT
        self._first_hint = schema_instruction(schema) if schema and adds_to(schema, text) else None
        self._takes_max_tokens, self._takes_temperature = profile.takes_max_tokens, True
        self._adds_logprobs = asked.confidence and (top_logprobs(asked) or 0) < ALTERNATIVES
        self._restart()

    def request(self, params: ChatParams) -> tuple[list[Message], ChatParams, Effort]:
        """What to send next."""
        if self._adds_logprobs:
            params = replace(params, logprobs=TopLogprobs(ALTERNATIVES))
        if self._bare:
            return self._messages, params, Effort(params.reasoning_effort)
        # Without a limit, a server writes until its context is full.
        most = params.max_tokens if self._has_room else None
        params = replace(
            params,
            max_tokens=most if self._takes_max_tokens else None,
            max_completion_tokens=None if self._takes_max_tokens else most,
            temperature=params.temperature if self._takes_temperature else None,
        )
        shown = with_system_text(self._messages, self._hint) if self._hint else self._messages
        return shown, params, self._efforts[0]

    def fall_back(self, refusal: Refused | PromptTooLong) -> bool:
        """Gives up something that may have caused the refusal. False if nothing is left."""
        if not self._bare and self._give_up_addition(refusal):
            return True
        # Some servers refuse logprobs for a reasoning model, or together with tools.
        if isinstance(refusal, Refused) and refusal.parameter in _ABOUT_LOGPROBS:
            added, self._adds_logprobs = self._adds_logprobs, False
            self._restart()  # None of the rest was the cause.
            return added
        return False

    def _restart(self) -> None:
        self._hint, self._has_room = self._first_hint, True
        self._efforts = _efforts_to_try(self._asked.reasoning_effort, self._profile)

    def _give_up_addition(self, refusal: Refused | PromptTooLong) -> bool:
        if isinstance(refusal, PromptTooLong):
            if self._profile.reserves_reply and self._has_room:
                self._has_room = False
                return True
            return self._drop_hint()
        if refusal.parameter == "max_tokens" and self._takes_max_tokens:
            self._takes_max_tokens = False
        elif refusal.parameter == "temperature" and self._takes_temperature:
            # Only our own default is given up.
            self._takes_temperature = self._asked.temperature is not None
            return not self._takes_temperature
        elif refusal.parameter in (None, *_ABOUT_EFFORT) and len(self._efforts) > 1:
            del self._efforts[0]
        elif refusal.parameter in (None, "messages") and self._drop_hint():
            # The template may take no system turn, and then the efforts were not at fault.
            self._efforts = _efforts_to_try(self._asked.reasoning_effort, self._profile)
        else:
            return False
        return True

    def _drop_hint(self) -> bool:
        had_one, self._hint = self._hint is not None, None
        return had_one


def _efforts_to_try(wanted: ReasoningEffort | None, profile: Profile) -> list[Effort]:
    if wanted is None or profile.knows_low_is_off:
        return [Effort(wanted)]
    on = wanted not in REASONING_OFF
    # The caller's own word comes first, as a template may take a word that it lacks for `high`.
    switched = [Effort(wanted, on)] if profile.thinking_switches else []
    # Some models know only `none` and `high`, some cannot stop reasoning, and some cannot begin.
    words = [wanted, "high"] if on else ["none", wanted, "low"]
    return [*switched, *map(Effort, dict.fromkeys(words)), Effort()]


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first.role in (Role.System, Role.Developer):
        return [Message.system(f"{first.content}\n\n{text}"), *rest]
    return [Message.system(text), *messages]
