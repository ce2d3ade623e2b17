"""What every component holds besides Python: pydantic, this SDK and the time zones."""

import importlib.metadata
import importlib.resources
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from ..children import run_guarded
from . import BuildError, retarget
from .cache import CHECKSUM, cached, digest

# Neither maker supports running the Emscripten wheel under WASI, so these exact files are the
# ones that were tested. They are for the Python of componentize-py, whatever the author's is.
_PYTHON, _PLATFORM = "3.14", "pyemscripten_2026_0_wasm32"
_WHEELS = {
    "annotated-types==0.8.0": "f072f4d804ea359e4eaf198b1af7a8b0943881a87f31bb764f8bf219bb9419e0",
    "pydantic==2.14.4": "653a2ad9f6d8858529c77c72717d0ea991d6c6837fe683246b2f4b2bbfc3fadc",
    "pydantic-core==2.50.5": "b2910ec0fa5aeb9bef70156f2b79f4783978fdcfaa7b2f1b5d1814458d2e79a1",
    "typing-extensions==4.16.0": "481caa481374e813c1b176ada14e97f1f67a4539ce9cfeb3f350d78d6370c2e8",
    "typing-inspection==0.4.5": "bc210535442b39e1bf2805e0c7a17dfd6a4ace760c84c7f7d16245d23a6b1c39",
}
_EXTENSION = ".cpython-314-wasm32-wasi.so"

_SDK = Path(__file__).parents[1]
_OUTSIDE_THE_GUEST = {
    "build",
    "children",
    "cli",
    "disk",
    "environment",
    "http_clients",
    "loopback",
    "registry",
    "testing",
    "tuning",
    "wasm",
    "wit",
}

PROVIDED = frozenset(
    [pin.partition("==")[0].replace("-", "_") for pin in _WHEELS]
    + ["pharia_skill", "pharia_local", "tzdata"]
)
"""Modules and distributions that are never taken from the author's environment."""


def wit_folder(package: str) -> Path:
    """The wheel has the WIT files inside the SDK, and a checkout has them at its top."""
    shipped = _SDK / "wit"
    return (shipped if shipped.is_dir() else _SDK.parents[1] / "wit") / package


def sdk_sources() -> dict[str, bytes]:
    parts = [path for path in sorted(_SDK.iterdir()) if path.stem not in _OUTSIDE_THE_GUEST]
    paths = [path for part in parts for path in (part, *sorted(part.rglob("*.py")))]
    return {
        path.relative_to(_SDK.parent).as_posix(): path.read_bytes()
        for path in paths
        if path.suffix == ".py"
    }


def fingerprint() -> str:
    """It changes whenever `stage` would write other files, the SDK's aside."""
    return digest([_pydantic_key(), importlib.metadata.version("tzdata")])


def stage(
    folder: Path, sdk: dict[str, bytes], cache: Path, progress: Callable[[str], None]
) -> None:
    """Write all of it to `folder`. It is a copy, since code that runs in a build may change it."""

    def fetch(entry: Path) -> None:
        progress("Fetching pydantic for WebAssembly (once)")
        _fetch_pydantic(entry)

    fetched = cached(cache / "pydantic", _pydantic_key(), fetch, keep=4)
    shutil.copytree(fetched, folder, ignore=shutil.ignore_patterns(CHECKSUM))
    zones = str(importlib.resources.files("tzdata"))
    shutil.copytree(zones, folder / "tzdata", ignore=shutil.ignore_patterns("__pycache__"))
    for name, source in sdk.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)


def _pydantic_key() -> str:
    return digest([*_WHEELS.values(), Path(retarget.__file__).read_bytes()])


def _fetch_pydantic(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _download(Path(scratch))
        for wheel in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder, [n for n in archive.namelist() if _is_needed(n)])
    core = folder / "pydantic_core"
    (emscripten,) = core.glob("*.so")
    (core / f"_pydantic_core{_EXTENSION}").write_bytes(retarget.retarget(emscripten.read_bytes()))
    (core / f"_shim{_EXTENSION}").write_bytes(retarget.shim())
    emscripten.unlink()


def _is_needed(name: str) -> bool:
    return name.endswith((".py", ".so", "/METADATA")) or "/licenses/" in name


def _download(folder: Path) -> None:
    """Through pip, so that the user's index, proxy and certificates apply."""
    pins = folder / "pins.txt"
    pins.write_text("".join(f"{pin} --hash=sha256:{sha}\n" for pin, sha in _WHEELS.items()))
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    command += ["--no-deps", "--only-binary=:all:", "--require-hashes", f"--requirement={pins}"]
    command += [f"--python-version={_PYTHON}", f"--platform={_PLATFORM}", f"--dest={folder}"]
    # The folder holds no module that could stand in for pip.
    status, said = run_guarded(command, cwd=folder)
    if status:
        raise BuildError(
            "pip could not fetch pydantic for WebAssembly. The first build needs to reach PyPI "
            "or a mirror of it.",
            said,
        )
