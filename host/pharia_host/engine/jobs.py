"""What the engine is asked and what it answers. Free of torch, so the server can import it."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Literal, Self, TypeVar

from ..caller import Caller
from ..config.settings import EngineSettings
from ..errors import Conflict, Overloaded

AnyPath = TypeVar("AnyPath", bound=PurePath)

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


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

    def weights(self) -> dict[Path, tuple[int, int]]:
        """Each file's size and time of change, which tell one version from another."""
        files = gguf_parts(self.gguf) if self.gguf else self.folder.glob("*.safetensors")
        found = {file: file.stat() for file in files if file.exists()}
        return {file: (status.st_size, status.st_mtime_ns) for file, status in found.items()}

    def fingerprint(self) -> str:
        """Of blocks from all over the weights, since hashing a large model would take minutes."""
        digest = hashlib.sha256()
        usual = [self.gguf] if self.gguf else sorted(self.folder.glob("model*.safetensors"))
        # An index may give its shards any names.
        for path in usual or sorted(self.weights()):
            with path.open("rb") as file:
                size = path.stat().st_size
                for offset in range(0, size, size // 256 + 1):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()


@dataclass(frozen=True)
class Preflight:
    """Asks whether a checkpoint could be loaded, before its weights are downloaded."""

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


class AdapterRefused(Conflict):
    """The model cannot take an adapter, or not this one."""

    public = True


class AdapterMissing(Overloaded):
    """The engine does not hold a job's adapter. The client then sends it, and the job again."""


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. `weights` is a safetensors file, which names the model that it is for.
    They travel to the engine only when it lacks them."""

    digest: str
    weights: bytes = field(default=b"", repr=False, compare=False)

    @classmethod
    def of(cls, weights: bytes) -> Self:
        if not weights:
            raise AdapterRefused("The adapter's file is empty. Run pharia-host tune again.")
        return cls(hashlib.sha256(weights).hexdigest(), weights)


@dataclass(frozen=True)
class LoadAdapter:
    """Without an adapter, it only asks whether the model could take one. Without its weights, it
    asks whether the model has it."""

    model: str
    adapter: Adapter | None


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

    `images` fill, in their order, the places that the prompt has for them.

    Each `Step` but the last has at least `gather` tokens, which saves work where nobody reads
    the reply as it comes.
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
    images: tuple[PromptImage, ...] = ()
    gather: int = 1
    adapter: Adapter | None = None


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
    adapter: Adapter | None = None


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
class Step:
    """New tokens of a `Generate`. The last step has `finish`, and holds the stop token if any."""

    tokens: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish: Literal["stop", "length"] | None = None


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


@dataclass(frozen=True)
class Example:
    """`chosen` are the places in `reply` that a model has to learn. A grammar forces the others."""

    prompt: list[int]
    reply: list[int]
    chosen: list[int]

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.reply)


@dataclass(frozen=True)
class Training:
    """For the trainer's process, which keeps its checkpoint and its result in `folder`."""

    spec: ModelSpec
    settings: EngineSettings
    examples: list[Example]
    folder: Path


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    loss: float
    seconds_left: float


def gguf_parts(file: AnyPath) -> list[AnyPath]:
    """All parts of a split model, given any of them. Otherwise the file itself."""
    if not (found := _PART.fullmatch(file.name)):
        return [file]
    stem, count = found.groups()
    numbers = range(1, max(int(count), 1) + 1)
    return [file.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in numbers]
