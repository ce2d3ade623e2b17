import sys

import pytest

from pharia_skill.build import BuildError, collection, discovery
from tests.building.samples import function


def collect(path):
    return collection.collect(discovery.at(path))


def names(path, below="/skill/"):
    return {name.removeprefix(below) for name in collect(path).files if name.startswith(below)}


def test_a_module_takes_what_it_imports_and_nothing_else_from_its_folder(write):
    imports = """
        import near
        from loose import used
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            import typed
        if __name__ == "__main__":
            import script
        def later():
            import importlib
            importlib.import_module("named")
    """
    unused = [".env", "keys.json", "typed.py", "script.py", "other.py", "loose/unused.py"]
    folder = write({"one.py": function(above=imports), "near.py": "import far, one"})
    write(dict.fromkeys([*unused, "far.py", "named.py", "loose/used.py"], ""))
    assert names(folder / "one.py") == {"one.py", "near.py", "far.py", "named.py", "loose/used.py"}


def test_a_package_comes_whole_but_for_secrets_tests_and_leftovers(write):
    left_out = [".env", "prod.env", ".git/config", "test_a.py", "conftest.py", "tests/data.json"]
    left_out += ["old.wasm", "__pycache__/a.pyc", "env/pyvenv.cfg", "env/lib/a.py"]
    kept = ["prompts/a.txt", "unused.py", "sub/__init__.py", "sub/template.py"]
    folder = write({f"pack/{name}": "not Python {{" for name in left_out + kept})
    write({"pack/__init__.py": function(), "secret.txt": ""})
    (folder / "pack/sub/circle").symlink_to(folder / "pack")
    (folder / "pack/dangling").symlink_to(folder / "nowhere")
    assert names(folder / "pack", "/skill/pack/") == {"__init__.py", *kept}
    assert len(collect(folder / "pack").files) == len(kept) + 1


def test_relative_imports_are_followed_out_of_the_package(write):
    folder = write(
        {
            "pack/__init__.py": "",
            "pack/sub/__init__.py": "",
            "pack/sub/main.py": function(above="from ..tools import x"),
            "pack/tools.py": "def x():\n  from . import deep",
            "pack/deep.py": "import sibling",
            "sibling.py": "",
        }
    )
    sources = collect(folder / "pack")
    assert "/skill/sibling.py" in sources.files
    assert "pack.deep" in sources.late_imports


def test_late_imports_are_listed_with_whether_their_failure_is_caught(write):
    above = """
        import json
        def f():
            import csv
            try:
                import wave
            except ImportError:
                import shlex
    """
    late = collect(write({"one.py": function(above=above)}) / "one.py").late_imports
    assert late == {"csv": False, "wave": True, "shlex": False}


def test_a_syntax_error_gives_file_and_line(write):
    folder = write({"one.py": function(above="import near"), "near.py": "a = 1\ndef (:\n"})
    with pytest.raises(BuildError, match=r"^near\.py, line 2: SyntaxError"):
        collect(folder / "one.py")


def test_the_fingerprint_follows_the_contents_and_not_the_place(write):
    folder = write({f"{place}/pack/__init__.py": function() for place in "ab"})
    assert collect(folder / "a/pack").fingerprint() == collect(folder / "b/pack").fingerprint()
    write({"b/pack/data.txt": ""})
    assert collect(folder / "a/pack").fingerprint() != collect(folder / "b/pack").fingerprint()


@pytest.fixture
def install(write, monkeypatch):
    """Lays out a distribution as pip does, in an environment of its own."""
    site = write({}) / "env/site-packages"
    site.mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])

    def install(name, files, *requires):
        info = f"{name.replace('-', '_')}-1.0.dist-info"
        lines = [f"Name: {name}", *(f"Requires-Dist: {line}" for line in requires)]
        files = {**files, f"{info}/METADATA": "\n".join(lines), f"{info}/direct_url.json": ""}
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in files)
        write({f"env/site-packages/{path}": text for path, text in files.items()})

    return install


def test_an_installed_package_brings_what_it_requires_on_this_platform(write, install):
    requires = ["Its.Base[more]", "unasked; extra == 'all'", "old; python_version < '3.12'"]
    install("the-lib", {"space/lib.py": "", "../bin/tool": ""}, *requires, "pydantic")
    install("its-base", {"base.py": ""}, "extra-one; extra == 'more'", "the-lib")
    install("neighbour", {"space/other.py": ""})
    for name in ("extra-one", "unasked", "old", "pydantic"):
        install(name, {f"{name[:3]}.py": ""})
    folder = write({"one.py": function(above="from space import lib")})
    found = names(folder / "one.py", "/packages/")
    assert {name for name in found if not name.endswith("/METADATA")} == {
        "space/lib.py",
        "base.py",
        "ext.py",
    }


def test_a_library_brings_the_optional_packages_that_its_used_modules_import(write, install):
    files = {
        "lib/__init__.py": "from . import core",
        "lib/core.py": "def f():\n  import lazy, stranger, huge, absent",
        "lib/phones.py": "import huge",
        "lib/testing.py": "import runner",
    }
    extras = ("lazy", "huge", "runner", "absent")
    install("lib", files, *(f"{name}>=1; extra == 'all'" for name in extras))
    install("lazy", {"lazy.py": ""}, "below")
    install("huge", {"huge.py": "", "huge.dat": "x" * 9_000_000})
    for name in ("below", "stranger", "runner"):
        install(name, {f"{name}.py": ""})

    def others(line):
        found = names(write({"one.py": function(above=line)}) / "one.py", "/packages/")
        return {name for name in found if "/" not in name and name.endswith(".py")}

    assert others("import lib") == {"lazy.py", "below.py"}
    assert others("import lib.phones") == {"lazy.py", "below.py", "huge.py"}


@pytest.mark.parametrize(
    "line", ["from pydantic import EmailStr as E", "import pydantic\nA = pydantic.NameEmail"]
)
def test_an_email_type_brings_the_package_that_pydantic_imports_for_it(write, line):
    folder = write({"one.py": function(above=line)})
    assert "email_validator/__init__.py" in names(folder / "one.py", "/packages/")


def test_a_package_without_records_is_taken_as_it_lies(write, install):
    write({"env/site-packages/bare/__init__.py": "", "env/site-packages/bare/data.txt": ""})
    folder = write({"one.py": function(above="import bare")})
    assert names(folder / "one.py", "/packages/") == {"bare/__init__.py", "bare/data.txt"}


def test_a_large_native_package_is_named_and_left_out(write):
    sources = collect(write({"one.py": function(above="import torch")}) / "one.py")
    assert list(sources.files) == ["/skill/one.py"]
    assert sources.native["torch"] == "torch"
    assert "one" not in sys.modules
