"""What components import and export."""

import subprocess
import sys

import pytest

from pharia_skill.build.libraries import wit_folder
from pharia_skill.registry.artifact import read_component

CSI = ["chunking", "document-index", "inference", "language", "tool"]


def interfaces(names, package, version):
    return {f"{package}:skill/{name}@{version}" for name in names}


@pytest.mark.parametrize(
    ("target", "kind", "imports", "export"),
    [
        ("pharia", "function", CSI, "skill-handler"),
        ("pharia", "message_stream", [*CSI, "streaming-output"], "message-stream"),
        ("local", "function", ["csi", "failures"], "function-handler"),
        ("local", "message_stream", ["csi", "failures", "output"], "stream-handler"),
    ],
)
def test_a_component_has_exactly_its_worlds_interfaces(built_probe, target, kind, imports, export):
    package = ("pharia", "0.4.0") if target == "pharia" else ("pharia-local", "1.0.0")
    component = read_component(built_probe(target, kind).path.read_bytes())
    assert {n for n in component.imports if not n.startswith("wasi:")} == interfaces(
        imports, *package
    )
    # componentize-py adds `exports` to every component, upstream's included.
    assert set(component.exports) - {"exports"} == interfaces([export], *package)


def test_the_older_wit_package_is_valid(tmp_path):
    command = [sys.executable, "-c", "import componentize_py; componentize_py.script()"]
    options = ["-d", wit_folder("pharia-0.3"), "-w", "message-stream-skill", "bindings", tmp_path]
    subprocess.run([*command, *options], check=True)
    assert "def complete_v2(" in (tmp_path / "wit_world/imports/inference.py").read_text()
