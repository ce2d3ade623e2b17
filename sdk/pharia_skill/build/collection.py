"""The one rule for which files belong to a skill, in a build and in a draft.

They are the skill's module and what it imports, in turn. A package of the author's comes whole,
with its data files. An installed one comes with all that it requires, and the optional
packages that it imports. Nothing else in the skill's folder is taken.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..guest.bundle import PACKAGES_FOLDER, SKILL_FOLDER, Bundle, Packed
from . import BuildError, installed
from .cache import digest
from .discovery import SkillSource, environment_bases, is_package, module_file, walk
from .installed import with_extras
from .libraries import PROVIDED
from .parsing import Import, outline

_NEVER_EMBEDDED = (".env", ".pyc", ".pyi", ".wasm", *installed.NATIVE_SUFFIXES)
_LARGEST_SOURCES = 256 << 20


@dataclass(frozen=True)
class Sources:
    """A skill with the contents of its files, by their path in the guest."""

    skill: SkillSource
    files: Mapping[str, bytes]
    late_imports: Mapping[str, bool]
    native: Mapping[str, str]

    def fingerprint(self) -> str:
        facts = repr((self.skill.module, self.skill.kind, self.late_imports, self.native))
        return digest([facts, *(part for file in self.files.items() for part in file)])

    def bundle(self) -> Bundle:
        files = {path: Packed.of(content) for path, content in self.files.items()}
        return Bundle(self.skill.module, self.skill.kind, files, self.late_imports, self.native)


def collect(skill: SkillSource) -> Sources:
    """Read the skill's files. Raises `BuildError` for a syntax error in one that it imports."""
    try:
        reach = _Reach(skill)
        if reach.errors:
            raise BuildError(reach.errors[0])
        paths = {f"{SKILL_FOLDER}/{name}": path for name, path in reach.files.items()}
        native = dict(reach.native)
        for package in with_extras(reach.installed):
            paths |= {f"{PACKAGES_FOLDER}/{name}": path for name, path in package.files.items()}
            native |= dict.fromkeys(sorted(package.native), package.name)
        _check_size(paths)
        files = {name: path.read_bytes() for name, path in sorted(paths.items())}
    except OSError as error:
        raise BuildError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return Sources(skill, files, reach.late_imports, dict(sorted(native.items())))


def watched(skill: SkillSource) -> set[Path]:
    """The author's files and folders, of which one changes when `collect` would give others."""
    reach = _Reach(skill)
    return {*reach.files.values(), *reach.folders}


def _check_size(paths: Mapping[str, Path]) -> None:
    sizes = {path: path.stat().st_size for path in paths.values()}
    if sum(sizes.values()) > _LARGEST_SOURCES:
        raise BuildError(
            f"The skill's files are larger than {_LARGEST_SOURCES >> 20} MiB together. "
            f"Move the largest out of its package: {max(sizes, key=sizes.__getitem__)}"
        )


class _Reach:
    """Follows the imports through the author's code, and stops at installed packages."""

    def __init__(self, skill: SkillSource) -> None:
        self._roots = skill.roots
        self._followed: set[Path] = set()
        self._bases: dict[str, list[Path]] = {}
        self.files: dict[str, Path] = {}
        self.folders: set[Path] = set()
        self.installed: set[tuple[Path, str]] = set()
        self.late_imports: dict[str, bool] = {}
        self.native: dict[str, str] = {}
        self.errors: list[str] = []
        self._pending: list[tuple[Import, list[str]]] = [(Import(skill.module), [])]
        while self._pending:
            self._follow(*self._pending.pop(0))

    def _follow(self, statement: Import, package: list[str]) -> None:
        if not (parts := statement.resolved(package)):
            return
        if parts[0] in PROVIDED:
            found, submodules = True, []
        else:
            found = self._reach(parts) or parts[0] in sys.stdlib_module_names
            submodules = [[*parts, name] for name in statement.names if self._reach([*parts, name])]
        if not found and not statement.optional:
            # The module may yet be saved, or it has just been deleted.
            self.folders.update(self._roots)
        if statement.late:
            for name in map(".".join, (parts, *submodules)):
                self.late_imports[name] = statement.optional and self.late_imports.get(name, True)

    def _reach(self, parts: list[str]) -> bool:
        """Take in the module with this dotted name, if there is one."""
        top = parts[0]
        if top not in self._bases:
            self._bases[top] = [*self._roots, *environment_bases(top)]
        for base in self._bases[top]:
            if file := module_file(base.joinpath(*parts)):
                self._take(base, file)
                return True
        # A folder without an `__init__.py` is importable, but could hold anything.
        return any(base.joinpath(*parts).is_dir() for base in self._bases[top])

    def _take(self, base: Path, file: Path) -> None:
        relative = file.relative_to(base)
        if installed.has_records(base):
            self.installed.add((base, relative.as_posix()))
            return
        packages = [base / p for p in reversed(relative.parents[:-1]) if is_package(base / p)]
        if packages and packages[0] not in self.folders:
            for path in walk(packages[0]):
                self._embed(base, path)
        for module in (*(package / "__init__.py" for package in packages), file):
            if module not in self._followed:
                self._followed.add(module)
                self._embed(base, module)
                if module.suffix == ".py":
                    self._read(module.relative_to(base), module)

    def _embed(self, base: Path, path: Path) -> None:
        relative = path.relative_to(base)
        if path.is_dir():
            self.folders.add(path)
        elif path.suffix in installed.NATIVE_SUFFIXES:
            top = relative.parts[0].partition(".")[0]
            self.native[top] = top
        elif path.suffix not in _NEVER_EMBEDDED:
            self.files.setdefault(relative.as_posix(), path)

    def _read(self, relative: Path, module: Path) -> None:
        text = outline(module)
        if text.error:
            self.errors.append(f"{relative.as_posix()}, line {text.error[0]}: {text.error[1]}")
        self._pending += [(statement, list(relative.parts[:-1])) for statement in text.imports]
