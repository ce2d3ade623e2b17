"""Scores one case: each field that it expects, by that field's type or by the author's scorer."""

import copy
import re
import runpy
import sys
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, Self, SupportsFloat

from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json
from pharia_skill.definition import summary

from ..errors import InvalidRequest
from .dataset import DataRow
from .report import WHOLE_CASE, CaseScore, FieldKind, FieldVerdict
from .schemas import choice_spelled, choices, label, lacks_field

# A `Decimal` is such a text in JSON. With a leading zero, it is more likely a code.
_NUMERAL = re.compile(r"-?(0|[1-9]\d{0,200})(\.\d{1,200})?([eE][-+]?\d{1,3})?", re.ASCII)
_ROUNDING = Decimal("1e-9")
_WHOLE_OUTPUT = "output"


@dataclass(frozen=True)
class Judge:
    """`confidence` names the output's field that speaks of the whole answer."""

    output: SchemaPlace
    comparer: "Comparer"
    note: Callable[[str], None]
    scorer: "Scorer | None" = None
    confidence: str = "confidence"

    def score(self, row: DataRow, result: dict[str, Any]) -> CaseScore:
        input, expected, output = row.written.input, row.written.expected, result.get("output")
        answered = "error" not in result
        fields = {}
        for path, wanted, place in () if row.problem else self._fields(expected, self.output, ()):
            name = ".".join(path) or _WHOLE_OUTPUT
            fields[name] = self._verdict(name, wanted, _value_at(output, path), place, answered)
        if self.scorer and answered:
            for name, score in self.scorer.scores(row.number, input, expected, output).items():
                wanted, got = (_value_at(side, name.split(".")) for side in (expected, output))
                fields[name] = FieldVerdict(
                    kind="custom", right=score == 1, expected=wanted, got=got, score=score
                )
        return CaseScore(
            row=row.number,
            id=row.id,
            right=answered and bool(fields) and all(field.right for field in fields.values()),
            input=input,
            expected=expected,
            output=output,
            error=result.get("error"),
            fields=fields,
            confidence=_confidences(output, fields, self.confidence),
            seconds=result.get("seconds"),
            tokens=result.get("tokens"),
        )

    def _fields(
        self, expected: Json, place: SchemaPlace, path: tuple[str, ...]
    ) -> Iterator[tuple[tuple[str, ...], Json, SchemaPlace]]:
        if not isinstance(expected, dict) or (path and not (expected and place.names)):
            # Beside a scorer, `expected` may be anything that the scorer understands.
            if path or not place.names:
                yield path, expected, place
            return
        for name, value in expected.items():
            if lacks_field(place, name):
                self.note(f"The output has no field {name[:80]!r}, so only the scorer sees it.")
            else:
                yield from self._fields(value, place.member(name), (*path, name))

    def _verdict(
        self, name: str, expected: Json, got: Json, place: SchemaPlace, answered: bool
    ) -> FieldVerdict:
        right = answered and self.comparer.equal(expected, got, place, name)
        verdict = FieldVerdict(kind=_kind(expected, place), right=right, expected=expected, got=got)
        if verdict.kind == "choice":
            verdict.expected = _as_choice(expected, place)
            verdict.choices = [label(choice) for choice in choices(place)]
            if (wanted := label(verdict.expected)) not in verdict.choices:
                self.note(f"A case expects {wanted[:80]!r} in '{name}', which is no choice there.")
        elif verdict.kind == "list":
            verdict.shared = 0
            if isinstance(expected, list) and isinstance(got, list):
                verdict.shared = self.comparer.shared(expected, got, place, name)
        return verdict


def _kind(expected: Json, place: SchemaPlace) -> FieldKind:
    if choices(place):
        return "choice"
    if (place.takes("array") or isinstance(expected, list)) and not _is_tuple(place):
        return "list"
    numeric = any(map(place.takes, ("number", "integer", "decimal")))
    return "number" if numeric or _is_number(expected) else "value"


@dataclass(frozen=True)
class Tolerance:
    """`relative` makes `amount` a share of the expected number."""

    amount: Decimal
    relative: bool = False

    def __str__(self) -> str:
        return f"{(self.amount * 100).normalize():f}%" if self.relative else f"{self.amount:f}"


@dataclass(frozen=True)
class Comparer:
    """Says whether a value is the expected one.

    `tolerances` are by a field's dotted name, and the one under "" is for all others.
    """

    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)

    def equal(self, expected: Json, got: Json, place: SchemaPlace, name: str) -> bool:
        match expected, got:
            case dict(), dict():
                # An object is judged by the fields that are named, and a mapping as a whole.
                if not place.names and expected.keys() != got.keys():
                    return False
                return all(
                    self.equal(value, got.get(key), place.member(key), f"{name}.{key}")
                    for key, value in expected.items()
                )
            case list(), list() if _is_tuple(place):
                return len(expected) == len(got) and all(
                    self.equal(value, got[index], place.item(index), name)
                    for index, value in enumerate(expected)
                )
            case list(), list():
                return len(expected) == len(got) == self.shared(expected, got, place, name)
        if choices(place):
            expected = _as_choice(expected, place)
        elif (a := as_number(expected)) is not None and (b := as_number(got)) is not None:
            # As texts, 3.10 and 3.1 are two versions.
            texts = isinstance(expected, str) and isinstance(got, str)
            if not texts or place.takes("decimal") or self._own_tolerance(name):
                return abs(a - b) <= self._allowed(name, got, abs(a))
        if isinstance(expected, str) and isinstance(got, str):
            return _text(expected, place) == _text(got, place)
        return bool(expected == got) and isinstance(expected, bool) == isinstance(got, bool)

    def shared(self, expected: list[Json], got: list[Json], place: SchemaPlace, name: str) -> int:
        """How many items of two lists pair up, in any order."""
        item = place.item(0)
        return _most_pairs(
            len(expected), len(got), lambda a, b: self.equal(expected[a], got[b], item, name)
        )

    def _own_tolerance(self, name: str) -> Tolerance | None:
        while name and name not in self.tolerances:
            name = name.rpartition(".")[0]
        return self.tolerances[name] if name else None

    def _allowed(self, name: str, got: Json, size: Decimal) -> Decimal:
        # Digits in a text may be an id, which a tolerance for all numbers must not blur.
        general = None if isinstance(got, str) else self.tolerances.get("")
        if tolerance := self._own_tolerance(name) or general:
            return tolerance.amount * (size if tolerance.relative else 1)
        return _ROUNDING * size if isinstance(got, float) else Decimal(0)


def _is_tuple(place: SchemaPlace) -> bool:
    return any("prefixItems" in option for option in place.parts)


def _is_number(value: Json) -> bool:
    """A number that keeps its digits is a subclass of `float`, as `bool` is one of `int`."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_number(value: Json) -> Decimal | None:
    is_numeral = isinstance(value, str) and _NUMERAL.fullmatch(value.strip())
    # Through its text, so that 0.1 is a tenth and a tolerance's edge is exact.
    number = Decimal(str(value)) if is_numeral or _is_number(value) else None
    return number if number is not None and number.is_finite() else None


def _as_choice(value: Json, place: SchemaPlace) -> Json:
    """A label in another case means the same choice."""
    spelled = choice_spelled(value, place) if isinstance(value, str) else []
    return spelled[0] if len(spelled) == 1 else value


def _text(text: str, place: SchemaPlace) -> object:
    if place.takes("date-time"):
        with suppress(ValueError):
            return datetime.fromisoformat(text.strip())
    return unicodedata.normalize("NFC", text).strip()


def _most_pairs(left: int, right: int, fits: Callable[[int, int], bool]) -> int:
    """A maximum matching. With tolerances or partial items, the first fit may be another's only."""
    owner: dict[int, int] = {}
    partner: dict[int, int] = {}
    free = dict.fromkeys(range(right))
    for start in range(left):
        reached_from: dict[int, int] = {}
        queue = deque([start])
        while queue and free:
            a = queue.popleft()
            end = next((b for b in free if fits(a, b)), None)
            if end is not None:
                del free[end]
                reached_from[end] = a
                while end is not None:
                    a = reached_from[end]
                    owner[end], previous = a, partner.get(a)
                    partner[a], end = end, previous
                break
            for b, other in owner.items():
                if b not in reached_from and fits(a, b):
                    reached_from[b] = a
                    queue.append(other)
    return len(owner)


def _value_at(value: Json, path: Sequence[str]) -> Json:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _confidences(
    output: Json, verdicts: Mapping[str, FieldVerdict], overall: str
) -> dict[str, float]:
    """The output's confidences by field. `overall` names the one for the whole case."""
    found = {WHOLE_CASE: _value_at(output, overall.split("."))}
    found |= {name: _of_field(output, name.split("."), v) for name, v in verdicts.items()}
    return {name: float(value) for name, value in found.items() if _is_number(value)}


def _of_field(output: Json, path: list[str], verdict: FieldVerdict) -> Json:
    holder, name = _value_at(output, path[:-1]), path[-1]
    if not isinstance(holder, dict):
        return None
    if f"{name}_confidence" in holder:
        return holder[f"{name}_confidence"]
    if isinstance(table := _value_at(output, ["confidence"]), dict):
        # As `extract_detailed` gives them. A list is as sure as its least sure item.
        own = f"/{'/'.join(path)}/"
        pointers = {f"/{key.strip('/').replace('.', '/')}/": p for key, p in table.items()}
        below = [p for key, p in pointers.items() if key.startswith(own)]
        if numbers := [p for p in below if _is_number(p)]:
            return min(numbers)
    if len(path) > 1 and name != "confidence" and "confidence" in holder:
        return holder["confidence"]
    table = holder.get(f"{name}_probabilities", holder.get("probabilities"))
    if verdict.kind != "choice" or not isinstance(table, dict):
        return None
    # A skill that is unsure may give no choice. Its likeliest one then sets the confidence.
    if verdict.got is None and table.keys() & set(verdict.choices):
        return max((p for p in table.values() if _is_number(p)), default=None)
    return table.get(label(verdict.got))


@dataclass(frozen=True)
class Scorer:
    """An author's own scoring function."""

    name: str
    function: Callable[[Json, Json, Json], object]

    @classmethod
    def load(cls, given: str) -> Self:
        """`FILE.py` or `FILE.py:FUNCTION`. It runs in this process, as a test would."""
        file, _, name = given.rpartition(":") if ".py:" in given else (given, "", "score")
        path = Path(file).expanduser()
        if not path.is_file():
            raise InvalidRequest(f"The scorer {file} is no file. Write FILE.py:FUNCTION.")
        sys.path.append(str(path.resolve().parent))
        try:
            function = runpy.run_path(str(path), run_name=path.stem).get(name)
        except (Exception, SystemExit) as error:
            raise InvalidRequest(f"Importing {file} failed. {summary(error)}") from None
        if not callable(function):
            raise InvalidRequest(f"{file} has no function {name}(input, expected, output).")
        return cls(name, function)

    def scores(self, row: int, input: Json, expected: Json, output: Json) -> dict[str, float]:
        """Each from 0 to 1, by the name of what it judges."""
        try:
            given = self.function(*copy.deepcopy((input, expected, output)))
        except (Exception, SystemExit) as error:
            raise InvalidRequest(f"The scorer failed on row {row}. {summary(error)}") from None
        named: dict[object, Any] = given if isinstance(given, dict) else {self.name: given}
        for value in named.values():
            if not isinstance(value, SupportsFloat) or not 0 <= float(value) <= 1:
                raise InvalidRequest(
                    f"For row {row}, the scorer returned {repr(value)[:80]}. It must return "
                    "True, False, a number from 0 to 1, or a dict of these."
                )
        return {str(name): float(value) for name, value in named.items()}
