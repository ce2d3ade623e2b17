"""A skill that is ready to run, whatever it is made of, and the ways in which it fails."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from pydantic.json_schema import SkipJsonSchema

from pharia_skill.csi import Csi, CsiError
from pharia_skill.tuning import Scorecard

from ..errors import ErrorKind, HostError, InvalidRequest, PromptTooLong, Unavailable, Unsatisfied
from .call import Call, Learnt

SkillKind = Literal["function", "message_stream"]


@dataclass(frozen=True)
class SkillDescription:
    """`version` is the major and minor version of `pharia:skill`, such as "0.4"."""

    skill_type: SkillKind
    description: str | None = None
    version: str | None = None
    input_schema: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    takes_held_files: SkipJsonSchema[bool] = field(default=False, compare=False, kw_only=True)
    scorecard: Scorecard | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class OutputItem:
    """What a streaming skill wrote. The text of an `end` is its payload as JSON, or empty."""

    kind: Literal["begin", "reasoning", "append", "end"]
    text: str = ""


@dataclass(frozen=True)
class Context:
    """All that one run can reach. `csi` and `write` block, and may raise `Interrupted`."""

    call: Call
    csi: Csi
    write: Callable[[OutputItem], None]
    print: Callable[[bytes], None]


class Skill(Protocol):
    """Both methods block. They run on a thread with `STACK_SIZE` bytes of stack."""

    @property
    def kind(self) -> SkillKind: ...

    @property
    def digest(self) -> str:
        """It changes with the component's bytes or a draft's files. Empty if built in."""

    def metadata(self, context: Context) -> SkillDescription: ...

    def run(self, input: bytes, context: Context) -> bytes:
        """JSON in, JSON out. A streaming skill uses `context.write` and returns no bytes."""


@dataclass(frozen=True)
class TunedSkill:
    """A skill whose calls the runner gives a tuning. It must be the outermost wrapper."""

    skill: Skill
    tuning: Learnt
    embedded: bool = False
    """Whether the tuning lies in the component, whose digest then covers it."""

    @property
    def kind(self) -> SkillKind:
        return self.skill.kind

    @property
    def digest(self) -> str:
        if self.embedded:
            return self.skill.digest
        scheme, _, own = self.skill.digest.partition(":")
        return f"{scheme}:{hashlib.sha256(f'{own}{self.tuning.digest}'.encode()).hexdigest()}"

    def metadata(self, context: Context) -> SkillDescription:
        return replace(self.skill.metadata(context), scorecard=self.tuning.scorecard)

    def run(self, input: bytes, context: Context) -> bytes:
        return self.skill.run(input, context)


@dataclass(frozen=True)
class Target:
    """A skill, under the name that it is called by."""

    namespace: str
    name: str
    skill: Skill

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


STACK_SIZE = 16 << 20


class SkillRaised(InvalidRequest):
    """The skill refused its input or raised."""

    def __init__(self, message: str, traceback: str = "", kind: ErrorKind = "skill") -> None:
        super().__init__(message)
        self.traceback, self.kind = traceback, kind


class SkillRefused(SkillRaised):
    """The skill raised a `SkillError`, with a status of its own choice."""

    chosen_status = True

    def __init__(self, status: int, message: str, traceback: str = "") -> None:
        super().__init__(message, traceback)
        self.status = status


class SkillAborted(Unavailable):
    """The skill trapped or hit a limit, or a CSI failure that it did not catch ended it."""

    def __init__(self, message: str, traceback: str = "", kind: ErrorKind = "skill") -> None:
        super().__init__(message)
        self.traceback, self.kind = traceback, kind


class UnfitInput(SkillAborted):
    """A model could not serve the skill's input. After a 503, a client would send it again."""

    public = True
    cause: type[HostError]


def uncaught(error: CsiError, message: str, traceback: str = "") -> SkillAborted:
    """The failure of a skill that did not catch `error`. `message` is the skill's account of it."""
    ours = error if isinstance(error, HostError) else None
    # Whatever else is wrong with a CSI request is the fault of the skill that made it.
    kind = ours.kind if ours and ours.kind != "input" else "skill"
    aborted = SkillAborted(message, traceback, kind)
    for cause in (PromptTooLong, Unsatisfied):
        if isinstance(error, cause):
            aborted = UnfitInput(message, traceback, cause.kind)
            aborted.cause, aborted.status = cause, cause.status
    if not (ours and ours.public and message in (str(error), f"CsiError: {error}")):
        aborted.summary = "CsiError"
    return aborted


class SkillMisbehaved(HostError):
    """The skill broke the protocol: output that is no JSON, say, or CSI use in `metadata`."""

    kind = "skill"


class NotLoadable(Unavailable):
    """The file is no component that this host can run."""

    kind: ErrorKind = "skill"
