"""The guest's start. It runs once, while building, and the component is its memory afterwards.

Each call begins from that snapshot. So whatever is imported or cached lazily is done here, and
random generators are seeded again in each call.
"""

import datetime
import enum
import gc
import importlib
import os
import random
import re
import sys
import warnings
import zoneinfo
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import pydantic
from pydantic_core import from_json

from ..csi.csi import Csi
from ..csi.extraction import prepare_output
from ..csi.inference import types
from ..csi.wire import OPERATIONS, Json, dumps, encode
from ..csi.wire.values import adapter
from ..definition import Definition, Failure, summary
from . import importing, network
from .bundle import SKILL_FOLDER, Bundle
from .files import EmbeddedFiles
from .handlers import NoHost

# componentize-py mounts the folders of its Python path by number.
_LIBRARIES, _JOB = "/0", Path("/1")
_STANDARD_LIBRARY = "/python"
_USELESS_HERE = {
    "__pycache__",
    "_pyrepl",
    "curses",
    "ensurepip",
    "idlelib",
    "pydoc_data",
    "test",
    "tkinter",
    "turtledemo",
    "venv",
}
_IN_EVENTS = (types.Assessment, types.Distribution, types.TokenUsage, types.ToolCallChunk)
_LAZY_MODULES = (
    "_strptime",
    "atexit",
    "encodings.ascii",
    "encodings.latin_1",
    "encodings.utf_8_sig",
    "importlib.resources.readers",
    "pydantic.root_model",
    "pydantic.type_adapter",
    "unicodedata",
)
# The ways in which a skill can make a class's schema differ from call to call.
_CHANGES_SCHEMAS = re.compile(
    rb"json_schema|[Ww]ithJsonSchema|js_functions|title_generator"
    rb"|model_rebuild|model_fields|model_config\s*[.[|]|\.model_config|__doc__"
)
_REHEARSALS = 20


def exports(target: str) -> dict[str, type]:
    """The classes of the world's exports. `target` is "local", "pharia" or "draft".

    The build reads what went wrong, or might, from `report.json`.
    """
    files = EmbeddedFiles()
    files.install()
    _warm()
    network.explain_refusals()
    if target == "draft":
        from . import draft

        classes = draft.exports(files)
    else:
        classes = _built(target, files)
    _rehearse()
    _shorten_seeds()
    _embed_libraries(files)
    # A collection in a call would touch, and so copy, every page of the snapshot.
    gc.collect()
    gc.freeze()
    return classes


def _embed_libraries(files: EmbeddedFiles) -> None:
    """Last of all, so that they fill the holes that compiling left in memory."""
    # The source of a library's loaded modules would only add lines to tracebacks, for a megabyte.
    loaded = {
        vars(module).get("__file__")
        for name, module in sys.modules.items()
        if isinstance(module, ModuleType) and not name.startswith("pharia_skill")
    }
    gc.collect()
    files.capture(_STANDARD_LIBRARY, _USELESS_HERE, lambda p: p.endswith(".py") and p not in loaded)
    files.capture(_LIBRARIES, {"__pycache__"}, lambda p: not p.endswith(".so") and p not in loaded)


def _built(target: str, files: EmbeddedFiles) -> dict[str, type]:
    bundle = Bundle.unpack((_JOB / "bundle").read_bytes())
    generators = Generators()
    try:
        with generators.watched():
            definition = importing.load(bundle, files)
            warnings = importing.import_ahead(bundle)
        with importing.explained(bundle):
            metadata, _ = definition.metadata, definition.has_quotes
    except Failure as failure:
        _report(error=failure.message, traceback=failure.traceback)
        raise
    _report(warnings=warnings, metadata=metadata)
    prepare_outputs(bundle)

    def begin() -> Definition:
        generators.renew()
        return definition

    if target == "pharia":
        from . import pharia

        return pharia.exports(bundle.kind, begin)
    from . import local

    return local.exports(bundle.kind, begin)


def _report(**findings: object) -> None:
    (_JOB / "report.json").write_text(dumps(findings))


def _warm() -> None:
    for name in _LAZY_MODULES:
        importlib.import_module(name)
    for kind in (*_IN_EVENTS, *(operation.decoded for operation in OPERATIONS.values())):
        if kind:
            adapter(kind)
    zoneinfo.ZoneInfo("Europe/Berlin")
    _use_pydantic()


def prepare_outputs(bundle: Bundle) -> None:
    """Makes the schemas that `extract` would, for the classes at the top of the skill's modules."""
    sources = (file.read() for path, file in bundle.files.items() if path.endswith(".py"))
    if any(map(_CHANGES_SCHEMAS.search, sources)):
        return
    own = {
        name: vars(module)
        for name, module in sys.modules.items()
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(SKILL_FOLDER)
    }
    for name, members in own.items():
        for kind in list(members.values()):
            is_own = isinstance(kind, type(pydantic.BaseModel)) and kind.__module__ == name
            # pydantic finishes an incomplete class at its first use, with what is true by then.
            if is_own and getattr(kind, "__pydantic_complete__", False):
                # A class that has no schema may never be extracted. If it is, the call says why.
                with suppress(Exception), warnings.catch_warnings(action="error"):
                    prepare_output(kind)


def _rehearse() -> None:
    """Runs a call's path until Python has specialised its code, which would otherwise be rewritten,
    and so copied, in each call. It comes after the skill's imports, which may undo that."""

    class Note(pydantic.BaseModel):
        text: str

    class Echo(NoHost):
        def _call(self, name: str, body: Json) -> Json:
            dumps(body)
            return from_json(replies)

    def note(csi: Csi, input: Note) -> Note:
        messages = [types.Message.system("Note it."), types.Message.user(input.text)]
        return csi.extract("default", messages, Note, types.ChatParams(max_tokens=9))

    text, usage = '{"text": "a"}', types.TokenUsage(1, 1)
    reply = types.ChatResponse(types.Message.assistant(text), types.FinishReason.STOP, [], usage)
    replies = dumps([encode(reply)])
    prepare_output(Note)
    for _ in range(_REHEARSALS):
        Definition("function", note, Note, Note).run(text, Echo())


def _use_pydantic() -> None:
    class Colour(enum.StrEnum):
        RED = "red"

    class Part(pydantic.BaseModel):
        """A docstring takes its own path into the schema."""

        count: int = pydantic.Field(1, ge=0, description="How many")
        name: str = pydantic.Field("a", pattern="^a", max_length=4)
        colour: Colour = Colour.RED
        day: datetime.date | None = None
        kind: Literal["part"] = "part"

        @pydantic.field_validator("count")
        @classmethod
        def _keep(cls, count: int) -> int:
            return count

    whole = pydantic.create_model("Whole", parts=(list[Part], ...), sizes=(dict[str, float], {}))
    whole.model_json_schema()
    whole.model_json_schema(mode="serialization")
    whole.model_validate_json('{"parts": [{"count": 2}]}').model_dump_json()
    with suppress(Failure):
        try:
            whole.model_validate_json("{}")
        except pydantic.ValidationError as error:
            raise Failure("raised", summary(error), error) from None


def _shorten_seeds() -> None:
    """componentize-py begins every call with `random.seed()`, for which Python would fetch 2.5 KB
    from the host in ten requests. That is much of a short call."""
    real = random.seed

    def seed(a: Any = None, version: int = 2) -> None:
        real(int.from_bytes(os.urandom(32)) if a is None else a, version)

    random.seed = seed


class Generators:
    """The random generators that a skill's import makes, which would repeat in every call."""

    def __init__(self) -> None:
        self._unseeded: set[random.Random] = set()
        self._shared_state: tuple[Any, ...] | None = None

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Note which generators are made or seeded meanwhile."""
        real, real_shared = random.Random.seed, random.seed
        chosen: list[bool] = []

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            (self._unseeded.add if a is None else self._unseeded.discard)(generator)
            real(generator, a, version)

        def seed_shared(a: Any = None, version: int = 2) -> None:
            chosen.append(a is not None)
            real_shared(a, version)

        random.Random.seed, random.seed = seed, seed_shared  # type: ignore[assignment,method-assign]
        try:
            yield
        finally:
            random.Random.seed, random.seed = real, real_shared  # type: ignore[method-assign]
        if chosen and chosen[-1]:
            self._shared_state = random.getstate()

    def renew(self) -> None:
        """Leave each generator as a fresh import would."""
        for generator in self._unseeded:
            generator.seed()
        # componentize-py reseeds the shared generator, even where the skill chose its seed.
        if self._shared_state:
            random.setstate(self._shared_state)
