"""The guest's start. It runs once, while building, and the component is its memory afterwards."""

import gc
import json
import sys
from pathlib import Path
from types import ModuleType

from ..definition import Definition, Failure
from . import importing, network
from .bundle import Bundle
from .files import EmbeddedFiles
from .randomness import Generators, shorten_seeds
from .warming import warm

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


def exports(target: str) -> dict[str, type]:
    """The classes of the world's exports. `target` is "local", "pharia" or "draft".

    The build reads what went wrong, or might, from `report.json`.
    """
    files = EmbeddedFiles()
    files.install()
    warm()
    network.explain_refusals()
    if target == "draft":
        from . import draft

        classes = draft.exports(files)
    else:
        classes = _built(target, files)
    shorten_seeds()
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
            _ = definition.metadata  # It may fail, and is cached.
    except Failure as failure:
        _report(error=failure.message, traceback=failure.traceback)
        raise
    _report(warnings=warnings)

    def begin() -> Definition:
        generators.renew()
        return definition

    if target == "pharia":
        from . import pharia

        return pharia.exports(bundle.kind, begin)
    from . import local

    return local.exports(bundle.kind, begin)


def _report(**findings: object) -> None:
    (_JOB / "report.json").write_text(json.dumps(findings))
