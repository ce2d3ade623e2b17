"""A skill among others: who called it, whom it calls, and how it refuses."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import ValidationError

from .errors import CsiError, describe
from .numerals import as_type

ERROR_STATUSES = range(400, 600)


class SkillError(Exception):
    """Ends the skill. Its caller gets this HTTP status, and the message as it stands."""

    def __init__(self, status: int, message: str) -> None:
        if not isinstance(status, int) or status not in ERROR_STATUSES:
            raise ValueError(f"A SkillError's status is from 400 to 599, not {status!r}.")
        super().__init__(status, message)
        self.status, self.message = int(status), str(message)

    def __str__(self) -> str:
        return self.message


@dataclass
class CallerRequest:
    """Asks who is calling."""


@dataclass(frozen=True)
class User:
    """A person who has signed in with the host's OpenID Connect provider."""

    id: str
    groups: list[str] = field(default_factory=list)


@dataclass
class SkillRequest:
    name: str
    input: Any

    namespaced: ClassVar[bool] = True


@dataclass
class SkillResult:
    """The skill's `output`, or else the `status` and `message` of its `SkillError`."""

    output: Any = None
    status: int | None = None
    message: str = ""

    def unwrap(self, name: str, output: type[Any] | None) -> Any:
        if self.status is not None:
            raise SkillError(self.status, self.message)
        try:
            return self.output if output is None else as_type(self.output, output)
        except ValidationError as error:
            raise CsiError(
                f"The output of the skill '{name}' does not fit {error.title}: {describe(error)}"
            ) from None
