"""Running componentize-py, unless the cache has the result."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .. import wasm
from ..children import run_guarded
from ..disk import cache_dir
from ..registry.artifact import METADATA_SECTION
from . import BuildError, libraries
from .cache import cached, digest
from .collection import Sources

Target = Literal["local", "pharia"]
Progress = Callable[[str], None]

_WORLDS = {"function": "skill", "message_stream": "message-stream-skill"}
_APP = """\
from pharia_skill.guest.snapshot import exports

globals().update(exports({target!r}))
"""
_COMPONENTS_KEPT = 40
_MINUTES_ALLOWED = 10


@dataclass(frozen=True)
class BuiltComponent:
    """`path` lies in the cache: copy the file, and leave it as it is."""

    path: Path
    warnings: tuple[str, ...]


def _silently(step: str) -> None:
    pass


def build(
    sources: Sources, target: Target = "local", progress: Progress = _silently
) -> BuiltComponent:
    return _cached(sources, target, _WORLDS[sources.skill.kind], cache_dir(), progress)


def build_draft_runner(cache: Path, progress: Progress = _silently) -> Path:
    """The component that runs any skill from its source."""
    return _cached(None, "draft", "draft-runner", cache, progress).path


def _cached(
    sources: Sources | None, target: str, world: str, cache: Path, progress: Progress
) -> BuiltComponent:
    wit = libraries.wit_folder("pharia-0.4" if target == "pharia" else "pharia-local")
    sdk, app = libraries.sdk_sources(), _APP.format(target=target)
    file_name = f"{sources.skill.name if sources else world}.wasm"
    key = digest(
        [
            importlib.metadata.version("componentize-py"),
            libraries.fingerprint(),
            *(part for file in sdk.items() for part in file),
            *(path.read_bytes() for path in sorted(wit.glob("*.wit"))),
            *(app, world, file_name),
            sources.fingerprint() if sources else "",
        ]
    )

    def fill(entry: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="pharia-build-") as scratch:
            stage = Path(scratch)
            libraries.stage(stage / "libraries", sdk, cache, progress)
            (stage / "job").mkdir()
            (stage / "job/_pharia_app.py").write_text(app)
            if sources:
                (stage / "job/bundle").write_bytes(sources.bundle().pack())
            progress("Compiling to WebAssembly")
            report = _componentize(stage, wit, world, entry.resolve() / file_name)
            if sources:
                # So that `diff` can read the schemas without running the component.
                metadata = json.dumps(report["metadata"]).encode()
                with (entry / file_name).open("ab") as file:
                    file.write(wasm.custom_section(METADATA_SECTION, metadata))
            (entry / "warnings.json").write_text(json.dumps(report.get("warnings", [])))

    entry = cached(cache / "builds", key, fill, keep=_COMPONENTS_KEPT)
    return BuiltComponent(
        entry / file_name, tuple(json.loads((entry / "warnings.json").read_text()))
    )


def _componentize(stage: Path, wit: Path, world: str, output: Path) -> dict[str, Any]:
    # componentize-py adds the active environment to the guest's path. This one is empty.
    (stage / "venv/lib/site-packages").mkdir(parents=True)
    environment = {**os.environ, "VIRTUAL_ENV": str(stage / "venv"), "RUST_BACKTRACE": "0"}
    command = [sys.executable, "-c", "import componentize_py; componentize_py.script()"]
    command += ["--quiet", f"--wit-path={wit}", f"--world={world}", "componentize", "_pharia_app"]
    command += ["--python-path=libraries", "--python-path=job", f"--output={output}"]
    try:
        status, said = run_guarded(
            command, cwd=stage, env=environment, timeout=_MINUTES_ALLOWED * 60
        )
    except subprocess.TimeoutExpired:
        raise BuildError(
            f"The build did not end within {_MINUTES_ALLOWED} minutes. It imports the skill, "
            "so look for a loop or a wait at the top level of its modules."
        ) from None
    written = stage / "job/report.json"
    report: dict[str, Any] = json.loads(written.read_text()) if written.exists() else {}
    if "error" in report:
        raise BuildError(report["error"], traceback=report["traceback"])
    if status:
        raise BuildError("componentize-py failed.", said)
    return report
