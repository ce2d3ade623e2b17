"""What is special to drafts. `test_guest.py` runs the same tests on drafts and on components."""

import asyncio
import os
import sys

import pytest

from pharia_host.calls.skill import SkillRaised
from pharia_host.catalog import directory
from pharia_host.catalog.directory import draft_stamp
from pharia_host.config.limits import Limits
from pharia_host.sandbox.drafts import Drafts
from pharia_host.sandbox.loader import Sandbox
from pharia_skill.disk import cache_dir
from tests.building.samples import STREAM, function


def test_an_edit_is_served_and_leaves_the_earlier_load_alone(write, draft):
    folder = write({"one.py": function("near.WORD", "import near"), "near.py": "WORD = 'old'"})
    before = draft(folder / "one.py")
    write({"near.py": "WORD = 'new'"})
    assert (before.send(None), draft(folder / "one.py").send(None)) == ("old", "new")
    assert {path.name for path in folder.iterdir()} == {"one.py", "near.py"}


def test_the_source_never_runs_in_the_hosts_process(write, draft, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    mark = f"import os\ntry: os.mkdir({str(tmp_path / 'ran')!r})\nexcept OSError: pass"
    write({"pack/__init__.py": mark, "pack/main.py": function("sys.platform", "import sys")})
    assert draft_stamp(tmp_path / "pack")
    assert draft(tmp_path / "pack").send(None) == "wasi"
    assert "pack" not in sys.modules
    assert not (tmp_path / "ran").exists()


def test_a_stream_is_a_draft_too(write, draft):
    assert draft(write({"one.py": STREAM}) / "one.py").skill.kind == "message_stream"


@pytest.mark.parametrize(
    ("above", "message"),
    [
        ("a = 1\ndef (:", r"^one\.py, line 2: SyntaxError"),
        ("a = 1\nreturn", r"^one\.py, line 2: SyntaxError: 'return' outside function$"),
        ("a = 1\nb = c", r"^one\.py, line 2: NameError: name 'c' is not defined$"),
        ("import near", r"^near\.py, line 2: ZeroDivisionError"),
        ("import absent", r"^one\.py, line 1: .*No module named 'absent'\. Install it"),
        ("import numpy", r"^one\.py, line 1: The package 'numpy' needs native code"),
        ("import jsonschema_rs", r"The package 'jsonschema.rs' needs native code"),
        ("import httptools", r"The package 'httptools' needs native code"),
        ("import ssl", r"^one\.py, line 1: A component has no 'ssl'"),
        ("import tkinter", "A component has no 'tkinter'"),
        ("import ctypes", "A component has no 'ctypes'"),
        ("import pharia_skill.testing", r"pharia_skill\.testing.* only outside a component"),
        ("raise SystemExit", r"^one\.py, line 1: SystemExit$"),
        (function().replace("input: RootModel", "input: str"), r"line 5: .*must be a pydantic"),
        ("def skill2(f): pass\nimport pharia_skill as p; p.skill = skill2", "defines no skill"),
    ],
)
def test_a_broken_draft_gives_file_line_and_error(write, draft, above, message):
    folder = write({"one.py": function(above=above), "near.py": "\n1 / 0"})
    assert draft_stamp(folder / "one.py")
    with pytest.raises(SkillRaised, match=message):
        draft(folder / "one.py")


def test_a_model_without_a_schema_is_refused_before_any_call(write, draft):
    source = function().replace("-> RootModel", "-> RootModel[__import__('typing').Callable]")
    with pytest.raises(SkillRaised, match="Cannot generate a JsonSchema"):
        draft(write({"one.py": source}) / "one.py")


def test_a_skill_named_like_a_standard_module_is_told_so(write, draft):
    with pytest.raises(SkillRaised, match="already has a module called 'calendar'"):
        draft(write({"calendar.py": function()}) / "calendar.py")


def test_an_import_that_never_ends_is_a_broken_draft(write, draft):
    folder = write({"good.py": function(), "one.py": function(above="while True: pass")})
    draft(folder / "good.py")  # So that the runner is compiled.
    impatient = Sandbox(Limits(timeout=0.5), cache_dir())
    try:
        with pytest.raises(SkillRaised, match=r"Importing one\.py failed.*0\.5 s"):
            asyncio.run(Drafts(impatient).load(folder / "one.py"))
    finally:
        impatient.close()


@pytest.mark.parametrize(
    ("above", "result", "expected"),
    [
        ("import sqlite3", "sqlite3.connect(':memory:').execute('select 1 + 1').fetchone()", [2]),
        ("import yaml", "yaml.safe_load('a: [1]')", {"a": [1]}),
        ("from opentelemetry import trace", "trace.get_current_span().is_recording()", False),
    ],
)
def test_sqlite_optional_native_code_and_namespace_packages_work(
    write, draft, above, result, expected
):
    assert draft(write({"one.py": function(result, above)}) / "one.py").send(None) == expected


def age(folder):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, ns=(1000, 1000))


@pytest.mark.parametrize(
    ("change", "noticed"),
    [
        (lambda folder: (folder / "pack/__init__.py").touch(), True),
        (lambda folder: (folder / "near.py").touch(), True),
        (lambda folder: (folder / "near.py").unlink(), True),
        (lambda folder: (folder / "pack/data/a.txt").touch(), True),
        (lambda folder: (folder / "pack/data/a.txt").unlink(), True),
        (lambda folder: (folder / "other.py").replace(folder / "near.py"), True),
        (lambda folder: (folder / "json.py").touch(), True),
        (lambda folder: (folder / "other.py").touch(), False),
        (lambda folder: (folder / "pack.wasm").touch(), False),
        (lambda folder: (folder / "pack/test_it.py").touch(), False),
    ],
)
def test_the_stamp_moves_with_the_files_that_the_draft_uses(write, change, noticed, monkeypatch):
    folder = write(dict.fromkeys(["near.py", "other.py", "pack/data/a.txt", "pack/test_it.py"], ""))
    write({"pack/__init__.py": function(above="import near, json")})
    age(folder)
    monkeypatch.setattr(directory, "_RECENT_NANOSECONDS", 0)
    before = draft_stamp(folder / "pack")
    assert draft_stamp(folder / "pack", before) is before
    change(folder)
    assert (draft_stamp(folder / "pack", before).version != before.version) == noticed


def test_a_component_is_newer_than_its_draft_in_a_folder_that_is_a_package(write):
    folder = write({"skills/__init__.py": "", "skills/one.py": function()})
    age(folder)
    write({"skills/one.wasm": ""})
    assert draft_stamp(folder / "skills/one.py").version.modified == 1000


def test_an_installed_package_does_not_make_a_draft_newer_than_its_component(write):
    folder = write({"one.py": function(above="import jinja2")})
    age(folder)
    assert draft_stamp(folder / "one.py").version.modified == 1000


@pytest.mark.parametrize(
    "name", ["plain.py", "test_one.py", "one_test.py", "_private.py", "loose", "a.txt", "gone.py"]
)
def test_what_is_no_skill_has_no_stamp(write, name):
    skills = ["test_one.py", "one_test.py", "_private.py", "loose/one.py", "a.txt"]
    folder = write({"plain.py": "x = 1", **dict.fromkeys(skills, function())})
    assert draft_stamp(folder / name) is None


def test_an_email_address_is_validated_inside_the_sandbox(write, draft):
    above = "from pydantic import EmailStr, TypeAdapter"
    result = "TypeAdapter(EmailStr).validate_python(input.root)"
    skill = draft(write({"one.py": function(result, above)}) / "one.py")
    assert skill.send("Kim@Example.ORG") == "Kim@example.org"
    with pytest.raises(SkillRaised, match="must have an @-sign"):
        skill.send("kim")
