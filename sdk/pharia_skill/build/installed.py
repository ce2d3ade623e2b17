"""Installed packages, by their records: which files are theirs, and which others they need."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import PathDistribution
from pathlib import Path, PurePath

from packaging.requirements import InvalidRequirement, Requirement

from .discovery import module_file
from .libraries import PROVIDED
from .parsing import Import, outline

NATIVE_SUFFIXES = (".so", ".pyd", ".dylib", ".dll")

# Native code may be an optional speed-up, which only importing can tell. Beyond this size the
# package is something like numpy, and not worth the try.
_LARGEST_OPTIONAL_NATIVE_CODE = 8 << 20
_GUEST = {
    "python_version": "3.14",
    "python_full_version": "3.14.0",
    "sys_platform": "wasi",
    "platform_system": "wasi",
    "platform_machine": "wasm32",
}
# What a library imports only on some paths must not swell every skill that uses the library.
_LARGEST_IF_UNSURE = 8 << 20


@dataclass(frozen=True)
class InstalledPackage:
    name: str
    files: dict[str, Path]
    """What goes into the component, by its path below the packages' folder."""
    native: frozenset[str]
    """Its top-level modules, if it has native code."""
    optional: frozenset[str] = frozenset()
    """The normalised names of all that it can use, under any extra."""

    @property
    def key(self) -> str:
        return _normal(self.name)


def has_records(base: Path) -> bool:
    return base.name in ("site-packages", "dist-packages")


def _required(wanted: set[tuple[Path, str]]) -> Iterator[InstalledPackage]:
    """The owners of these paths, each relative to its base, and all that they require."""
    pending: list[tuple[Path, str]] = []
    for base, path in sorted(wanted):
        if owners := _owners(base, path):
            pending += [(owner, "") for owner in owners]
        else:
            # A system's package manager may keep no records.
            top = base / Path(path).parts[0]
            files = [file for file in (top, *top.rglob("*")) if file.is_file()]
            yield _package(top.stem, base, [file.relative_to(base) for file in files])
    seen: set[tuple[Path, str]] = set()
    while pending:
        info, extra = pending.pop()
        if (info, extra) in seen or _name(info) in PROVIDED:
            continue
        seen.add((info, extra))
        if not extra:
            distribution = PathDistribution(info)
            package = _package(distribution.name, info.parent, distribution.files or [])
            lines = distribution.requires or ()
            optional = frozenset(_normal(re.split(r"[^\w.-]", line)[0]) for line in lines)
            yield replace(package, optional=optional)
            if not package.files:
                continue
        for required in _requirements(info, extra):
            for other in info.parent.glob("*.dist-info"):
                if _name(other) == _normal(required.name):
                    pending += [(other, each) for each in ("", *required.extras)]


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _name(info: Path) -> str:
    return _normal(info.name.partition("-")[0])


def _owners(base: Path, path: str) -> list[Path]:
    # Searching the text is many times faster than `importlib.metadata.packages_distributions`.
    line = f"\n{path},".encode()
    records = sorted(base.glob("*.dist-info/RECORD"))
    return [record.parent for record in records if line in b"\n" + record.read_bytes()]


def _requirements(info: Path, extra: str) -> Iterator[Requirement]:
    for line in PathDistribution(info).requires or ():
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if not requirement.marker or requirement.marker.evaluate({**_GUEST, "extra": extra}):
            yield requirement


def _package(name: str, base: Path, paths: Iterable[PurePath]) -> InstalledPackage:
    files = [p for p in paths if p.parts[0] != ".." and p.suffix not in (".pyc", ".pyi")]
    native: frozenset[str] = frozenset()
    if binaries := [file for file in files if file.suffix in NATIVE_SUFFIXES]:
        modules = (file for file in files if file.suffix in (".py", *NATIVE_SUFFIXES))
        native = frozenset(file.parts[0].partition(".")[0] for file in modules)
        size = sum((base / file).stat().st_size for file in binaries if (base / file).is_file())
        if size > _LARGEST_OPTIONAL_NATIVE_CODE:
            return InstalledPackage(name, {}, native)
    kept = {
        file.as_posix(): base / file
        for file in files
        if file.suffix not in NATIVE_SUFFIXES
        and "tests" not in file.parts
        # The second may hold the address that the package came from, with its password.
        and file.name not in ("RECORD", "direct_url.json")
        and (base / file).is_file()
    }
    return InstalledPackage(name, kept, native)


def with_extras(wanted: set[tuple[Path, str]]) -> list[InstalledPackage]:
    """The owners of these paths, all that they require, and the optional packages they import.

    No record says which extras were installed, or which of them a skill needs. So each library's
    own imports are followed from the modules that the skill uses.
    """
    return list(_LibraryImports(wanted).packages.values())


class _LibraryImports:
    def __init__(self, wanted: set[tuple[Path, str]]) -> None:
        self.packages: dict[str, InstalledPackage] = {}
        self._owners: dict[Path, InstalledPackage] = {}
        self._offers: dict[Path, list[InstalledPackage]] = {}
        self._followed: set[Path] = set()
        self._add(list(_required(wanted)))
        self._pending = [(base, base / path) for base, path in sorted(wanted)]
        while self._pending:
            self._read(*self._pending.pop())

    def _add(self, packages: list[InstalledPackage]) -> None:
        for package in packages:
            if self.packages.setdefault(package.key, package) is package:
                self._owners |= dict.fromkeys(package.files.values(), package)

    def _read(self, base: Path, module: Path) -> None:
        if module in self._followed or module not in self._owners or module.suffix != ".py":
            return
        self._followed.add(module)
        package = list(module.relative_to(base).parts[:-1])
        # Importing a module runs the `__init__.py` of each package above it.
        for statement in (Import(".".join(package)), *outline(module).imports):
            parts = statement.resolved(package)
            if not parts or parts[0] in PROVIDED or parts[0] in sys.stdlib_module_names:
                continue
            names = [parts[:end] for end in range(1, len(parts) + 1)]
            for name in names + [[*parts, member] for member in statement.names]:
                if file := module_file(base.joinpath(*name)):
                    if file not in self._owners:
                        self._consider(base, file, statement, self._owners[module])
                    self._pending.append((base, file))

    def _consider(self, base: Path, file: Path, statement: Import, user: InstalledPackage) -> None:
        if not user.optional:
            return
        if file not in self._offers:
            wanted = {(base, file.relative_to(base).as_posix())}
            self._offers[file] = list(_required(wanted))
        offer = self._offers[file]
        if offer and offer[0].key in user.optional:
            new = (p for p in offer if p.key not in self.packages)
            size = sum(path.stat().st_size for package in new for path in package.files.values())
            if size <= _LARGEST_IF_UNSURE or not (statement.late or statement.optional):
                self._add(offer)
