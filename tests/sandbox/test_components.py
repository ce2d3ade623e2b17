import os

import pytest
import wasmtime

from pharia_host.calls.skill import NotLoadable, SkillDescription, SkillMisbehaved
from pharia_host.sandbox import loader
from pharia_skill.csi import Language
from pharia_skill.testing import StubCsi
from tests.sandbox.guests import SPIN, Caller, load, local_skill, pharia_skill, write


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "it is empty"),
        (b"print('hello')", "not WebAssembly"),
        (b"(component)", "not WebAssembly"),
        (wasmtime.wat2wasm("(module)"), "a core module"),
        (wasmtime.wat2wasm(local_skill())[:200], "no valid component: it is cut off"),
        (wasmtime.wat2wasm("(component)"), "no skill: it exports nothing"),
    ],
    ids=["empty", "source", "text", "module", "cut-off", "no-exports"],
)
def test_a_file_that_is_no_skill_is_refused_with_the_cause(new_sandbox, tmp_path, contents, cause):
    (tmp_path / "odd.wasm").write_bytes(contents)
    with pytest.raises(NotLoadable, match=cause):
        load(new_sandbox(), tmp_path / "odd.wasm")


def test_a_missing_file_a_folder_and_a_pipe_are_refused_by_name(new_sandbox, tmp_path):
    (tmp_path / "folder.wasm").mkdir()
    os.mkfifo(tmp_path / "pipe.wasm")
    for name in ("gone.wasm", "folder.wasm", "pipe.wasm"):
        with pytest.raises(NotLoadable, match=name):
            load(new_sandbox(), tmp_path / name)


def test_a_component_over_the_size_limit_is_refused(load_wat):
    with pytest.raises(NotLoadable, match=r"100 bytes \(limits.component-size\)"):
        load_wat(local_skill(), component_size=100)


def test_every_missing_import_is_named(load_wat):
    imports = """
      (import "wasi:http/outgoing-handler@0.2.0" (instance (export "handle" (func))))
      (import "wasi:clocks/wall-clock@0.3.0" (instance (export "now" (func))))
      (import "pharia:skill/inference@0.4.0" (instance
        (export "explain" (func (param "request" (list string))))
        (export "chat" (func))))
      (import "bare" (func))
    """
    with pytest.raises(NotLoadable) as raised:
        load_wat(local_skill(imports=imports))
    assert str(raised.value) == (
        "The component imports what this host lacks: wasi:http/outgoing-handler@0.2.0, "
        "wasi:clocks/wall-clock@0.3.0, pharia:skill/inference@0.4.0#explain, "
        "pharia:skill/inference@0.4.0#chat, bare."
    )


@pytest.mark.parametrize("version", ["0.3.0", "0.3.11", "0.4.0", "0.5.0"])
def test_each_served_version_reaches_the_csi(load_wat, version):
    class Polyglot(StubCsi):
        def select_language_concurrent(self, requests):
            assert [(r.text, r.languages) for r in requests] == [("Grüße", [Language.German])]
            return [Language.Welsh]

    assert Caller(Polyglot()).run(load_wat(pharia_skill(version)), "Grüße".encode()) == b"cym"


@pytest.mark.parametrize(
    "text", [pharia_skill("0.2.10"), pharia_skill("0.6.0"), local_skill(version="2.0.0")], ids=len
)
def test_another_version_is_refused_with_the_served_ones(load_wat, text):
    with pytest.raises(NotLoadable, match=r"built for \S+@[\d.]+, .* 0\.3, 0\.4 and 0\.5"):
        load_wat(text)


def test_a_handler_of_the_wrong_type_is_refused(load_wat):
    text = local_skill().replace('(param "input" string)', '(param "input" (list u8))')
    with pytest.raises(NotLoadable, match=r"lacks the function run\(string\)"):
        load_wat(text)


def test_a_component_that_traps_or_hangs_while_starting_is_refused(load_wat, monkeypatch):
    with pytest.raises(NotLoadable, match=r"cannot start.*unreachable"):
        load_wat(local_skill(core="(func $start unreachable) (start $start)"))
    monkeypatch.setattr(loader, "_START_SECONDS", 0.1)
    with pytest.raises(NotLoadable, match=r"cannot start.*ran past"):
        load_wat(local_skill(core=f"(func $start {SPIN}) (start $start)"))


def test_a_component_that_starts_with_too_much_memory_is_refused(load_wat):
    with pytest.raises(NotLoadable, match=r"limits\.skill-memory"):
        load_wat(local_skill(), skill_memory=1000)


def test_a_memory_that_cannot_be_counted_is_refused(load_wat):
    with pytest.raises(NotLoadable, match="does not export as 'memory'"):
        load_wat(local_skill(core="(memory $hidden 1)"))


def test_changing_the_file_does_not_change_the_loaded_skill(new_sandbox, tmp_path):
    path = write(tmp_path / "echo.wasm", local_skill())
    skill = load(new_sandbox(), path)
    path.write_bytes(b"")
    assert Caller().run(skill, b"[1]") == b"[1]"


def test_metadata_is_read_from_the_guest(load_wat):
    skill = load_wat(local_skill(metadata='{"description": "Hi", "input_schema": {"a": 1}}'))
    expected = SkillDescription("function", "Hi", "0.4", {"a": 1}, None)
    assert skill.metadata(Caller().context) == expected


@pytest.mark.parametrize("metadata", ["{", "[]", '{"description": 1}', '{"input_schema": []}'])
def test_malformed_metadata_is_the_skills_fault(load_wat, metadata):
    with pytest.raises(SkillMisbehaved):
        load_wat(local_skill(metadata=metadata)).metadata(Caller().context)


def test_the_csi_is_closed_to_metadata(load_wat):
    start = '(func (export "metadata") (result i32)'
    call = "(call $call (i32.const 64) (i32.const 4) (i32.const 128) (i32.const 2) (i32.const 0))"
    skill = load_wat(local_skill().replace(start, start + call))
    with pytest.raises(SkillMisbehaved, match="used the CSI"):
        skill.metadata(Caller().context)
