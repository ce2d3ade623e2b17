"""A tuning, and its files: `tuning.json`, `arrays.safetensors` and a file for each adapter.

They may come from any registry, so all that serving relies on is checked when they are read.
"""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from pharia_skill.csi.errors import describe
from pharia_skill.tuning import SCORECARD, BadTuning, Scorecard, TuningFiles, scorecard_of

from .confidence import Calibration
from .examples import MOST_SHOWN, Examples
from .head import Floats, Head
from .signature import Request, Signature, prompt_of

VERSION = 1
MAX_CALLS = 64
MAX_EXAMPLES = 20_000
_MANIFEST, _ARRAYS = "tuning.json", "arrays.safetensors"
_MAX_MANIFEST = 32 << 20


class Base(BaseModel, frozen=True):
    """A model that a call learnt with: its name, and what tells it from other models."""

    source: str
    fingerprint: str


@dataclass(frozen=True, eq=False)
class TunedCall:
    """What one call has learnt. Heads answer their fields, and the language model all others."""

    signature: Signature
    model: Base | None = None
    """The language model, unless heads answer every field."""
    embedder: Base | None = None
    """What the alias `embedding` stood for, if there are heads or examples."""
    heads: Mapping[str, Head] = field(default_factory=dict)
    """By the pointers of `signature.choices`."""
    examples: Examples | None = None
    adapter: bytes | None = None
    """A safetensors file."""
    calibration: Calibration = field(default_factory=Calibration)
    prompt: str | None = None
    """The `prompt_of` its cases, if the language model answers and they all had the same."""
    memo: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    """What serving has worked out about it, and would take too long for each request."""

    @property
    def needs_model(self) -> bool:
        return self.heads.keys() != self.signature.fields.keys()

    def has_other_prompt(self, request: Request) -> bool:
        return self.prompt is not None and self.prompt != prompt_of(request)

    @property
    def method(self) -> str:
        kept = {"head": self.heads, "examples": self.examples, "adapter": self.adapter}
        return " and ".join(name for name, part in kept.items() if part) or "none"


class _StoredCall(BaseModel):
    signature: Signature
    model: Base | None
    embedder: Base | None
    heads: list[str]
    examples: Annotated[list[tuple[str, Any]], Field(max_length=MAX_EXAMPLES)]
    shown: Annotated[int, Field(ge=0, le=MOST_SHOWN)]
    adapter: str | None
    calibration: Calibration
    prompt: str | None


class _Versioned(BaseModel):
    version: int


class _Manifest(_Versioned):
    calls: Annotated[list[_StoredCall], Field(max_length=MAX_CALLS)]
    others: list[str]
    checksums: dict[str, str]
    """Of the other files, so that a folder which is half written or half copied is noticed."""


@dataclass(frozen=True, eq=False)
class Tuning:
    calls: Sequence[TunedCall]
    others: frozenset[str] = frozenset()
    """The `key` of each other call that the skill was seen to make. They run untuned."""
    scorecard: Scorecard | None = None
    digest: str = ""
    """Of the files that it was read from."""

    @cached_property
    def by_key(self) -> dict[str, TunedCall]:
        return {call.signature.key: call for call in self.calls}

    def files(self) -> dict[str, bytes]:
        """Raises `BadTuning` if they could not be read again."""
        files: dict[str, bytes] = {}
        arrays: dict[str, Floats] = {}
        stored = [_stored(n, call, files, arrays) for n, call in enumerate(self.calls)]
        files[_ARRAYS] = save({k: np.ascontiguousarray(v, np.float32) for k, v in arrays.items()})
        sums = {name: _checksum(content) for name, content in files.items()}
        manifest = _Manifest.model_construct(
            version=VERSION, calls=stored, others=sorted(self.others), checksums=sums
        )
        files[_MANIFEST] = manifest.model_dump_json(indent=1).encode()
        if self.scorecard:
            files[SCORECARD] = self.scorecard.model_dump_json(indent=2).encode()
        Tuning.read(files)
        return files

    @staticmethod
    def read(files: TuningFiles) -> "Tuning":
        """Raises `BadTuning`. It blocks."""
        manifest = _manifest(files)
        for name in (_ARRAYS, *(call.adapter for call in manifest.calls if call.adapter)):
            if name not in files:
                raise BadTuning(f"it has no {name}")
            if _checksum(files[name]) != manifest.checksums.get(name):
                raise BadTuning(f"its {name} is damaged, or belongs to another tuning")
        try:
            arrays = load(files[_ARRAYS])
            calls = [_call(n, call, files, arrays) for n, call in enumerate(manifest.calls)]
        except BadTuning:
            raise
        except (SafetensorError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise BadTuning(f"its files do not fit together ({error!r:.200})") from None
        scorecard = scorecard_of(files) if SCORECARD in files else None
        digest = _checksum(files[_MANIFEST] + files.get(SCORECARD, b""))
        return Tuning(calls, frozenset(manifest.others), scorecard, digest)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _stored(
    number: int, call: TunedCall, files: dict[str, bytes], arrays: dict[str, Floats]
) -> _StoredCall:
    for place, head in enumerate(call.heads.values()):
        arrays |= {f"{number}.{place}.weights": head.weights, f"{number}.{place}.bias": head.bias}
    if call.examples:
        arrays[f"{number}.examples"] = call.examples.vectors
    if call.adapter:
        files[f"adapter-{number}.safetensors"] = call.adapter
    return _StoredCall.model_construct(
        signature=call.signature,
        model=call.model,
        embedder=call.embedder,
        heads=list(call.heads),
        examples=[(text, answer) for text, answer in call.examples.cases] if call.examples else [],
        shown=call.examples.shown if call.examples else 0,
        adapter=f"adapter-{number}.safetensors" if call.adapter else None,
        calibration=call.calibration,
        prompt=call.prompt,
    )


def _manifest(files: TuningFiles) -> _Manifest:
    if _MANIFEST not in files:
        raise BadTuning(f"it has no {_MANIFEST}")
    if len(text := files[_MANIFEST]) > _MAX_MANIFEST:
        raise BadTuning(f"its {_MANIFEST} is larger than {_MAX_MANIFEST >> 20} MiB")
    try:
        if (version := _Versioned.model_validate_json(text).version) != VERSION:
            raise BadTuning(f"it is of version {version}, and this host reads version {VERSION}")
        return _Manifest.model_validate_json(text)
    except ValidationError as error:
        raise BadTuning(f"its {_MANIFEST} is damaged ({describe(error):.300})") from None


def _call(
    number: int, stored: _StoredCall, files: TuningFiles, arrays: Mapping[str, Floats]
) -> TunedCall:
    signature, embedder = stored.signature, stored.embedder
    # A fingerprint holds its version, the vectors' length, and then the probes.
    _, width, probes = embedder.fingerprint.split(":") if embedder else ("", "-1", "")
    base64.b64decode(probes, validate=True)

    def array(name: str, *shape: int) -> Floats:
        found = arrays[f"{number}.{name}"]
        if found.shape != shape or found.dtype != np.float32 or not np.isfinite(found).all():
            raise BadTuning(f"the numbers of {signature} do not fit its options or its embedder")
        return found

    heads = {}
    for place, pointer in enumerate(stored.heads):
        count = len(signature.choices[pointer])
        heads[pointer] = Head(
            array(f"{place}.weights", count, int(width)), array(f"{place}.bias", count)
        )
    examples = None
    if cases := stored.examples:
        if signature.kind == "decide" and not all(isinstance(keys, dict) for _, keys in cases):
            raise BadTuning(f"an example of {signature} has no answers by name")
        examples = Examples(cases, array("examples", len(cases), int(width)), stored.shown)
    adapter = files[stored.adapter] if stored.adapter else None
    call = TunedCall(
        signature,
        stored.model,
        embedder,
        heads,
        examples,
        adapter,
        stored.calibration,
        stored.prompt,
    )
    if call.needs_model and not call.model:
        raise BadTuning(f"it does not name the model that {signature} learnt with")
    return call
