"""What every form of a data set shares: how its rows are read, and what a case must say."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pharia_skill.csi import File
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json

from ..calls.inputs import read_file
from ..config.limits import Limits
from ..errors import InvalidRequest
from ..files.text import Unreadable
from .schemas import lacks_field, quoted


@dataclass(frozen=True)
class RowFormat:
    """How rows are read. `note` tells the user of a guess, or of something that is left out."""

    input: SchemaPlace
    output: SchemaPlace
    limits: Limits
    note: Callable[[str], None]
    labelled: bool = False
    """Whether each row says what is expected."""
    free_labels: bool = False
    """Whether that may name what the output lacks, for the author's own scorer."""
    blank_labels: bool = False
    """Whether a row may leave that out, for a teacher to fill in."""
    encoding: str | None = None
    field: str | None = None
    """The field that takes each file of a folder."""
    allowed: Sequence[Path] = ()
    """Resolved folders whose files the data may name, besides its own."""

    def read_file(self, folder: Path, path: Path) -> File:
        """Reads only what is allowed, since the data may be someone else's and is sent on."""
        real, own = (Path(os.path.realpath(each)) for each in (str(path).replace("\0", ""), folder))
        if not any(map(real.is_relative_to, self.allowed)):
            outside = not real.is_relative_to(own)
            # Such as .env, or .ssh beside a data file in a home folder.
            if outside or any(part.startswith(".") for part in real.relative_to(own).parts):
                self.note("To read files outside the data's folder, pass --allow-files DIR.")
                what = "is outside the data's folder" if outside else "is hidden"
                raise InvalidRequest(f"{real} {what}. To read it, pass --allow-files DIR.")
        return read_file(path, self.limits)


@dataclass(frozen=True)
class WrittenRow:
    """A row as its author wrote it, with a path in the place of each file."""

    origin: str
    input: Json = None
    expected: Json = None
    problem: str | None = None
    file: str | None = None
    """Its name within the folder, if the data set is one."""


def check_bytes(text: str) -> None:
    """Refuses the lone surrogates that stand for bytes which could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest("It has bytes that are no text in the file's encoding.") from None


def sentence(cause: Unreadable) -> str:
    return f"{str(cause)[0].upper()}{str(cause)[1:]}."


def check_labels(expected: Json, format: RowFormat) -> None:
    """Refuses a label that no output could match, as it would count as the skill's mistake."""
    if format.free_labels:
        return
    if expected == {}:
        raise InvalidRequest("It expects nothing, so it cannot be scored.")
    if format.output.names and not isinstance(expected, dict):
        fields = ", ".join(format.output.names)
        raise InvalidRequest(f"`expected` must be an object with some of the fields {fields}.")
    _check_names(expected, format.output)


def _check_names(expected: Json, place: SchemaPlace) -> None:
    if isinstance(expected, list):
        for index, item in enumerate(expected):
            _check_names(item, place.item(index))
    elif isinstance(expected, dict):
        for name, value in expected.items():
            if lacks_field(place, name):
                raise InvalidRequest(
                    f"It expects {quoted(name)}, which the output lacks "
                    f"(it has: {', '.join(place.names)})."
                )
            _check_names(value, place.member(name))
