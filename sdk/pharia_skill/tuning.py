"""A skill's tuning as files: in the folder beside its source, or in its component.

Only the scorecard is read here. What the other files mean is the host's business.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from . import wasm
from .csi.errors import describe

TuningFiles = Mapping[str, bytes]
"""By name. It is empty for a skill that has no tuning."""
Share = Annotated[float, Field(ge=0, le=1)]

SUFFIX = ".tuning"
SCORECARD = "scorecard.json"
MAX_BYTES = 192 << 20
_MAX_FILES = 256
_NAME = re.compile(r"\w[\w.-]{0,99}\.(json|safetensors)", re.ASCII)
_SECTION = "pharia-local:tuning/"


class BadTuning(ValueError):
    """The message is a clause about the tuning, such as "it has no scorecard.json"."""


class Estimate(BaseModel, frozen=True):
    """A share that was measured on `cases` cases, with its 95% interval."""

    value: Share
    low: Share
    high: Share
    cases: NonNegativeInt

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%}, {self.cases:,} cases)"


class TunedCall(BaseModel, frozen=True):
    name: str
    method: str
    """`examples`, `head`, `adapter` or `none`."""


class Scorecard(BaseModel, frozen=True):
    """How a tuning did on cases that it did not learn from."""

    version: Literal[1] = 1
    cases: NonNegativeInt
    model_labelled: NonNegativeInt = 0
    """How many more cases a teacher labelled."""
    against_teacher: bool = False
    """Whether the figures are only agreement with that teacher, for want of other labels."""
    calls: list[TunedCall]
    before: Estimate | None = None
    after: Estimate
    target: Share | None = None
    sure: Estimate | None = None
    """The share of answers that were sure."""
    right_when_sure: Estimate | None = None
    holds_cases: bool = False
    """Whether the tuning holds the text of cases."""

    @property
    def score(self) -> str:
        return f"{self.after} {'in agreement with a teacher' if self.against_teacher else 'right'}"

    def lines(self) -> list[str]:
        more = f" and {self.model_labelled:,} model-labelled ones" * bool(self.model_labelled)
        lines = [f"From {self.cases:,} cases{more}" + ", whose text it holds" * self.holds_cases]
        lines += [f"{call.name}: {call.method}" for call in self.calls]
        measure = "Agrees with the teacher" if self.against_teacher else "Right"
        if self.against_teacher:
            lines.append("It was scored against a teacher model, which may itself be wrong")
        figures = {
            f"{measure} before": self.before,
            f"{measure} after": self.after,
            f"Sure, for a target of {self.target or 0:.1%}": self.sure,
            "Right when sure": self.right_when_sure,
        }
        return lines + [f"{label}: {figure}" for label, figure in figures.items() if figure]


def read_folder(folder: Path) -> TuningFiles:
    """Raises `BadTuning` or `OSError`. Files of other kinds, such as `.DS_Store`, are left out."""
    if not folder.exists():
        return {}
    paths = [path for path in sorted(folder.iterdir()) if _NAME.fullmatch(path.name)]
    _check_sizes({path.name: path.stat().st_size for path in paths})
    return {path.name: path.read_bytes() for path in paths}


def embedded(component: bytes) -> TuningFiles:
    """Raises `BadTuning` or `wasm.Malformed`."""
    files = wasm.custom_sections(component, _SECTION)
    if not all(map(_NAME.fullmatch, files)):
        raise BadTuning("it holds a file that is neither JSON nor safetensors")
    if files:
        _check_sizes({name: len(content) for name, content in files.items()})
    return files


def as_sections(files: TuningFiles) -> bytes:
    """What a build appends to a component."""
    return b"".join(wasm.custom_section(_SECTION + name, files[name]) for name in sorted(files))


def scorecard_of(files: TuningFiles) -> Scorecard | None:
    """Raises `BadTuning`."""
    if not files:
        return None
    try:
        return Scorecard.model_validate_json(files[SCORECARD])
    except ValidationError as error:
        raise BadTuning(
            f"its {SCORECARD} is damaged, or from a later version ({describe(error)})"
        ) from None


def _check_sizes(sizes: Mapping[str, int]) -> None:
    if SCORECARD not in sizes:
        raise BadTuning(f"it has no {SCORECARD}")
    if len(sizes) > _MAX_FILES or sum(sizes.values()) > MAX_BYTES:
        raise BadTuning(f"it has more than {_MAX_FILES} files or {MAX_BYTES >> 20} MiB")
