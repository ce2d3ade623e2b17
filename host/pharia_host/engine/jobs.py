"""What the engine is asked and what it answers. Free of torch, so the server can import it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..caller import Caller


@dataclass(frozen=True)
class ModelSpec:
    """A checkpoint on disk. A `backbone` is causal but has no LM head, so it can only be read.
    With a `gguf` file, the folder has all but the weights."""

    name: str
    folder: Path
    kind: Literal["causal", "backbone", "encoder"] = "causal"
    gguf: Path | None = None
    scores: bool = False
    """Whether the encoder is a cross-encoder, whose score is read in place of its states."""


@dataclass(frozen=True)
class Vet:
    """Asks whether a checkpoint could be loaded, while only its config is on disk."""

    spec: ModelSpec


@dataclass(frozen=True)
class ModelInfo:
    """A model that sees images has an `image_marker`, which its template writes for each. If it
    was made to see but cannot here, `image_refusal` says why."""

    context_length: int
    vocab_size: int
    device: str
    dtype: str
    image_marker: str | None = None
    image_refusal: str | None = None
    reuses_prefixes: bool = True


@dataclass(frozen=True)
class ImageSize:
    """Asks for the text of the tokens that an image of this size takes in a prompt."""

    model: str
    width: int
    height: int


@dataclass(frozen=True)
class PromptImage:
    png: bytes = field(repr=False)
    width: int
    height: int


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None


@dataclass(frozen=True)
class Generate:
    """Continue `prompt`. `logprobs` is the number of top tokens to report, 0 for none but the
    sampled one, and `None` for no logprobs at all.

    `grammar` is in llguidance's own format. Under one, a stop token can be sampled only where the
    grammar accepts or names it, and the job stops by itself once nothing more can follow.

    `begun` is the start of the reply. It counts towards `max_tokens`, and is not reported again.
    `measure` asks for each token's likelihood, which needs no row of logits for a forced token.
    With `"words"`, those that finish a word which the model began do get one.

    `images` fill, in their order, the places that the prompt has for them.
    """

    model: str
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int]
    sampling: Sampling = Sampling()
    grammar: str | None = None
    logprobs: int | None = None
    caller: Caller = Caller()
    begun: list[int] = field(default_factory=list)
    measure: Literal["sampled", "words"] | None = None
    images: tuple[PromptImage, ...] = ()


@dataclass(frozen=True)
class ScoreTokens:
    """The logprobs of `tokens[start:]`, each given those before it. `start` is at least 1.

    `candidates` are tokens whose logprobs are wanted at the position after the last token.
    """

    model: str
    tokens: list[int]
    start: int
    top: int = 0
    candidates: list[int] = field(default_factory=list)
    caller: Caller = Caller()
    images: tuple[PromptImage, ...] = ()


@dataclass(frozen=True)
class Read:
    """The last hidden states, after the final norm, at `positions`; with `None`, their mean."""

    model: str
    tokens: list[int]
    positions: list[int] | None
    caller: Caller = Caller()
    token_types: list[int] | None = None


@dataclass(frozen=True)
class TokenLogprobs:
    """From the model's own distribution, before penalties, temperature and masks."""

    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class TokenLikelihood:
    """The logprob before masks. It is 0 for a `forced` token that was not measured."""

    logprob: float = 0.0
    forced: bool = True


@dataclass(frozen=True)
class Step:
    """New tokens of a `Generate`. The last step has `finish`, and holds the stop token if any."""

    tokens: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish: Literal["stop", "length"] | None = None
    likelihoods: list[TokenLikelihood] | None = None


@dataclass(frozen=True)
class Scores:
    tokens: list[TokenLogprobs]
    candidates: list[float]


@dataclass(frozen=True)
class EngineStats:
    """`running` and `waiting` count jobs now; the rest count from the start."""

    running: int = 0
    waiting: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    steps: int = 0
    restarts: int = 0
