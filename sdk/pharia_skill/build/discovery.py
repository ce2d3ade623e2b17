"""Finding the skill that a path or a module name stands for, without importing anything."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from .. import tuning
from ..definition import Kind
from . import BuildError
from .parsing import outline

_NEVER_ENTERED = {"__pycache__", "node_modules", "test", "tests", "wasi_deps"}
_SKILL_TYPES: dict[Kind, str] = {"function": "skill", "message_stream": "message-stream-skill"}


class NoSkill(BuildError):
    """Nothing at this path is decorated as a skill."""


@dataclass(frozen=True)
class SkillSource:
    name: str
    """The stem of the component's file."""
    module: str
    kind: Kind
    roots: tuple[Path, ...]
    """The folders that hold the author's top-level modules."""
    tuning: Path
    """The folder of its tuning, which need not exist."""


def is_test(stem: str) -> bool:
    """Whether a module, a package or a component of this name belongs to the tests."""
    return re.fullmatch(r"test_.*|.*_test|tests?|conftest", stem) is not None


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """`folder` and all below it, except what is hidden, a test, a tuning or an environment."""
    # A link may lead back up.
    if (real := folder.resolve()) in above:
        return
    yield folder
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = Path(entry)
        if entry.name.startswith(".") or (path.suffix == ".py" and is_test(path.stem)):
            continue
        if entry.is_file():
            yield path
        elif (
            entry.is_dir()
            and entry.name not in _NEVER_ENTERED
            and path.suffix != tuning.SUFFIX
            and not (path / "pyvenv.cfg").exists()
        ):
            yield from walk(path, above | {real})


def is_package(path: Path) -> bool:
    return (path / "__init__.py").is_file()


def module_file(path: Path) -> Path | None:
    """The file of the module or the package at `path`, which has no suffix."""
    for candidate in (path / "__init__.py", path.with_name(f"{path.name}.py")):
        if candidate.is_file():
            return candidate
    for suffix in EXTENSION_SUFFIXES:
        if (candidate := path.with_name(path.name + suffix)).is_file():
            return candidate
    return None


def find(given: str, kind: Kind | None = None, source_paths: Sequence[Path] = ()) -> SkillSource:
    """`given` is a file, a folder or a dotted name, and `kind` may settle which skill is meant."""
    extra = tuple(path.absolute() for path in source_paths)
    roots = (Path.cwd(), *extra)
    if all(part.isidentifier() for part in given.split(".")) and not given.endswith(".py"):
        for base in (*roots, *environment_bases(given.partition(".")[0])):
            path = base.joinpath(*given.split("."))
            for candidate in (path, path.with_suffix(".py")):
                if is_package(candidate) or (candidate.suffix and candidate.is_file()):
                    return _skill(candidate, kind, base, roots)
    path = Path(os.path.abspath(given))  # noqa: PTH100 - A link keeps its own name.
    if not path.exists():
        searched = ", ".join(map(str, roots))
        raise BuildError(
            f"There is no file, folder or module called '{given}' (searched: {searched}). "
            "Give the skill's path, or add its folder with --source-path."
        )
    return at(path, kind, extra)


def at(path: Path, kind: Kind | None = None, extra: Sequence[Path] = ()) -> SkillSource:
    """The skill in a file or a folder."""
    if path.is_file() and path.suffix != ".py":
        raise NoSkill(f"{path.name} is no Python file. Give the skill's .py file or its package.")
    if path.name == "__init__.py":
        path = path.parent
    if path.is_dir() and not is_package(path):
        return at(_only(_skills_in(path), path), kind, extra)
    base = path.parent
    while is_package(base) and base != base.parent:
        base = base.parent
    return _skill(path, kind, base, (base, *extra))


def find_all(given: str, source_paths: Sequence[Path] = ()) -> list[SkillSource]:
    """Every skill in a folder or a package, under the name that a host serves it by."""
    path = Path(os.path.abspath(given))  # noqa: PTH100 - A link keeps its own name.
    if not path.is_dir():
        raise BuildError(f"There is no folder '{given}'. --all takes a folder or a package.")
    places = _offered(path) if is_package(path) else _skills_in(path)
    by_name: dict[str, Path] = {}
    for place in places or [_only(places, path)]:
        if (first := by_name.setdefault(name_of(place), place)) != place:
            raise name_clash([first, place], path)
    extra = [each.absolute() for each in source_paths]
    return [at(place, None, extra) for _, place in sorted(by_name.items())]


def is_skill(path: Path) -> bool:
    """Whether `path` is a module or a package that is one skill, be it broken or not."""
    return is_servable(name_of(path)) and len(_decorated(path)) == 1


def members(package: Path) -> list[Path]:
    """The skills that go by their own module's name, since their package holds several."""
    files = _decorated_below(package) if is_package(package) else []
    places = [file.parent if file.name == "__init__.py" else file for file in files]
    return [p for p in places if len(places) > 1 and p != package and is_servable(name_of(p))]


def name_of(path: Path) -> str:
    return path.name.removesuffix(".py")


def name_clash(places: Sequence[Path], within: Path) -> BuildError:
    shown = " and ".join(str(place.relative_to(within)) for place in places)
    return BuildError(f"{shown} would both be the skill '{name_of(places[0])}'. Rename one.")


def is_servable(name: str) -> bool:
    """Whether a skill of this name is found by looking through its folder."""
    return not (name.startswith((".", "_")) or is_test(name) or name in _NEVER_ENTERED)


def environment_bases(top_level: str) -> list[Path]:
    """The folders of the running Python in which this top-level module may lie."""
    if top_level in sys.stdlib_module_names:
        return []
    bases = []
    # The active environment is another one if pharia-skill was installed as a tool.
    if (active := os.environ.get("VIRTUAL_ENV")) and Path(active) != Path(sys.prefix):
        bases += [
            *Path(active).glob("lib/*/site-packages"),
            *Path(active).glob("Lib/site-packages"),
        ]
    # For a top-level name this imports nothing, and it knows about editable installs.
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top_level):
            places = spec.submodule_search_locations or ([spec.origin] if spec.origin else [])
            bases += [Path(place).parent for place in places]
    return bases


def _decorated(path: Path) -> list[Path]:
    if path.suffix == ".py" and path.is_file():
        return [path] if outline(path).kinds else []
    if not is_package(path):
        return []
    return _decorated(path / "__init__.py") or _decorated_below(path)


def _decorated_below(package: Path) -> list[Path]:
    modules = (file for file in walk(package) if file.suffix == ".py" and file.is_file())
    return [module for module in modules if outline(module).kinds]


def _offered(path: Path) -> list[Path]:
    return [path] * (len(_decorated(path)) == 1) + members(path)


def _skills_in(folder: Path) -> list[Path]:
    entries = (entry for entry in sorted(folder.iterdir()) if is_servable(name_of(entry)))
    return [place for entry in entries for place in _offered(entry)]


def _only(places: list[Path], within: Path) -> Path:
    if len(places) > 1:
        names = ", ".join(str(place.relative_to(within)) for place in places)
        raise BuildError(
            f"{within.name} holds several skills ({names}). Name one of them, "
            "or build each with --all."
        )
    if not places:
        raise NoSkill(
            f"{within.name} has no skill. Put @skill, @message_stream or @agent, "
            "from pharia_skill, above a function at the top level."
        )
    return places[0]


def _skill(path: Path, wanted: Kind | None, base: Path, roots: tuple[Path, ...]) -> SkillSource:
    first = path / "__init__.py" if path.is_dir() else path
    decorated = _decorated(path)
    # A stated kind is believed where the text shows none, as is a file too broken to tell.
    file = first if not decorated and (wanted or outline(first).error) else _only(decorated, path)
    kinds = outline(file).kinds
    if wanted and kinds and wanted not in kinds:
        (found,) = kinds
        raise BuildError(
            f"{file.name} holds a {_SKILL_TYPES[found]}, not a {_SKILL_TYPES[wanted]}. "
            "Leave out --skill-type."
        )
    kind = wanted or ("message_stream" if kinds == {"message_stream"} else "function")
    module = file.parent if file.name == "__init__.py" else file.with_suffix("")
    parts = module.relative_to(base).parts
    if dotted := next((part for part in parts if "." in part), None):
        raise BuildError(
            f"Python cannot import '{dotted}', which has a dot in its name. Rename it."
        )
    # A package's only skill has one tuning, whether it is named by the package or by its module.
    top = base / parts[0]
    home = top if path == top or _decorated(top) == [file] else module
    return SkillSource(name_of(path), ".".join(parts), kind, roots, home.with_suffix(tuning.SUFFIX))
