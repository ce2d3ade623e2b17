import json
import os
import pty
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from pharia_host.cli import main as host_main
from pharia_host.config.layers import load_settings
from pharia_host.config.models import DEFAULT_MODEL
from pharia_skill.cli import main
from tests.building.samples import STREAM, function
from tests.support.hosts import SMOLLM
from tests.support.registries import Contents, Server

CHECKOUT = Path(__file__).parents[2]
PROBE = Path(__file__).parent / "probe"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.delenv("SKILL_REGISTRY", raising=False)
    return tmp_path


def cli(line):
    return CliRunner().invoke(main, line, catch_exceptions=False)


def listing(folder):
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
    )


def test_a_build_leaves_only_a_component_of_at_most_33_megabytes(folder):
    shutil.copy(CHECKOUT / "skills/haiku.py", folder)
    result = cli("build haiku")
    assert result.stdout.startswith("Built haiku.wasm (function, target local, ")
    assert listing(folder) == ["haiku.py", "haiku.wasm"]
    assert (folder / "haiku.wasm").stat().st_size <= 33_000_000


def test_an_unchanged_skill_is_not_compiled_again_and_still_warns(folder, built_probe):
    built = built_probe("local", "function")
    result = cli(f"build {PROBE} -o out/renamed.wasm")
    assert (folder / "out/renamed.wasm").read_bytes() == built.path.read_bytes()
    assert result.stderr.splitlines() == [
        "Warning: `import numpy` will fail. The package 'numpy' needs native code, which a "
        "component cannot hold. Use a pure-Python package, or move that work into a tool."
    ]


def test_all_builds_every_skill_that_it_can_and_names_the_others(folder, write):
    shutil.copy(CHECKOUT / "skills/haiku.py", folder)
    write({"desk/__init__.py": "", "desk/a.py": "@skill\ndef (", "desk/b.py": "@skill\ndef ("})
    result = cli("build . --all -o dist")
    assert result.exit_code == 1
    assert listing(folder / "dist") == ["haiku.wasm"]
    assert "Error in a: desk/a.py, line 2: SyntaxError" in result.stderr
    assert result.stderr.endswith("2 of 3 skills did not build: a, b.\n")


def test_upstreams_flags_are_accepted(folder, built_probe):
    flags = "--skill-type message-stream-skill --no-interactive --unstable --target pharia"
    assert (
        cli(
            f"build probe -p {shutil.copytree(PROBE, folder / 'src/probe').parent} {flags}"
        ).exit_code
        == 0
    )
    assert (folder / "probe.wasm").read_bytes() == built_probe(
        "pharia", "message_stream"
    ).path.read_bytes()


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("x = 1", "", "one.py has no skill"),
        ("def (:", "", "one.py, line 1: SyntaxError"),
        (STREAM, "--skill-type skill", "holds a message-stream-skill"),
        (
            function(above="import numpy"),
            "",
            "one.py, line 1: The package 'numpy' needs native code",
        ),
    ],
)
def test_a_failed_build_is_short_and_keeps_the_earlier_component(write, source, flags, message):
    folder = write({"one.py": source, "one.wasm": "earlier"})
    result = cli(f"build one.py {flags}")
    assert result.exit_code == 1
    assert message in result.stderr.splitlines()[-1]
    assert len(result.stderr.splitlines()) <= 3
    assert listing(folder) == ["one.py", "one.wasm"]
    assert (folder / "one.wasm").read_text() == "earlier"


def test_the_output_cannot_overwrite_the_source(write):
    folder = write({"one.py": function()})
    assert "ends in .wasm" in cli("build one.py -o one.py").stderr
    assert (folder / "one.py").read_text() == function()


def test_publishing_is_offered_only_on_a_terminal(built_probe, monkeypatch):
    built_probe("local", "function")
    command = [sys.executable, "-m", "pharia_skill.cli", "build", PROBE]
    with Server(contents := Contents()) as registry:
        monkeypatch.setenv("SKILL_REGISTRY", registry.url)
        piped = subprocess.run(command, input="y\n\n\n", capture_output=True, text=True, check=True)
        assert "Publish" not in piped.stdout
        assert not contents.manifests

        keyboard, terminal = pty.openpty()
        try:
            os.write(keyboard, b"y\nrenamed\nv2\n")
            subprocess.run(command, stdin=terminal, stdout=terminal, check=True, timeout=120)
            assert "/renamed:v2" in os.read(keyboard, 10_000).decode()
        finally:
            os.close(keyboard)
            os.close(terminal)
        assert contents.manifests


def test_a_wheel_builds_outside_the_checkout_without_the_hosts_packages(folder):

    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", CHECKOUT], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    install = ["install", "--no-compile", "--constraint", CHECKOUT / "constraints.txt", wheel]
    subprocess.run([*pip, "--python", "env/bin/python", *install], check=True)
    for absent in ("torch", "wasmtime"):
        assert not list(folder.glob(f"env/lib/*/site-packages/{absent}"))

    environment = {**os.environ, "PHARIA_CACHE_DIR": str(folder / "cache")}
    for line in ("new work/fresh --kind stream", "build work/fresh.py"):
        command = [folder / "env/bin/pharia-skill", *line.split()]
        subprocess.run(command, env=environment, check=True)
    assert "stream-handler" in cli("inspect fresh.wasm").stdout


def test_each_new_skill_passes_its_test_and_loads(folder, draft):
    (folder / "pack").mkdir()
    (folder / "pack/__init__.py").touch()
    made = {
        "my-answer": ("function", "my_answer.py", "function"),
        "deep/er/streamer.py": ("stream", "deep/er/streamer.py", "message_stream"),
        "agent": ("agent", "agent.py", "message_stream"),
        "pack/output": ("function", "pack/output.py", "function"),
    }
    for name, (kind, file, skill_kind) in made.items():
        result = cli(f"new {name} --kind {kind}")
        (input,) = (shlex.split(row)[-1] for row in result.stdout.splitlines() if "--input" in row)
        skill = draft(folder / file)
        skill.send(json.loads(input))
        assert skill.skill.kind == skill_kind
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True)
    assert "4 passed" in done.stdout, done.stdout


def test_a_new_project_passes_its_test_and_is_evaluated_as_it_is(folder, monkeypatch):
    advice = cli("new my-tickets --project").stdout
    monkeypatch.chdir(folder / "my-tickets")
    monkeypatch.setenv("PHARIA_DATA_DIR", str(folder / "data"))
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
    settings = load_settings()
    assert settings.models["default"].source == DEFAULT_MODEL
    assert settings.namespaces["local"].directory.samefile(".")
    (score,) = (shlex.split(row)[2:] for row in advice.splitlines() if "Score" in row)
    result = CliRunner().invoke(host_main, [*score, "--model", f"default={SMOLLM}"])
    assert result.exit_code == 0, result.output
    assert "of 12" in result.output


def test_a_new_project_replaces_no_config(write):
    folder = write({"tickets/config.toml": "mine"})
    assert "config.toml exists already" in cli("new tickets --project").stderr
    assert [path.read_text() for path in (folder / "tickets").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("taken", "test_taken.py exists already"),
        ("'two words'", "no Python name"),
        ("3d", "no Python name"),
        ("class", "no Python name"),
        ("email", "Try email_skill"),
        ("test_it", "looks like a test"),
        ("test_taken.py/inside", "Cannot write"),
    ],
)
def test_new_refuses_a_name_that_would_not_work_and_loses_nothing(write, name, message):
    folder = write({"test_taken.py": "mine"})
    result = cli(f"new {name}")
    assert result.exit_code != 0
    assert message in result.stderr
    assert listing(folder) == ["test_taken.py"]
    assert (folder / "test_taken.py").read_text() == "mine"
