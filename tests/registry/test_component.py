import random

import pytest
import wasmtime
import wasmtime.component

from pharia_skill.registry.artifact import NotASkill, read_component
from tests.sandbox.guests import local_skill
from tests.support.small_skills import answering, for_pharia_engine

EVERY_SORT = """
  (import "module" (core module))
  (import "function" (func $function))
  (import "resource" (type $resource (sub resource)))
  (import "alias" (type (eq $resource)))
  (import "nested" (component))
  (core module $empty)
  (export "empty" (core module $empty))
  (export "again" (func $function) (func))
"""


def test_names_equal_those_that_wasmtime_reads():
    engine = wasmtime.Engine()
    for content in (answering(1), for_pharia_engine()):
        expected = wasmtime.component.Component(engine, content).type
        assert read_component(content).imports == tuple(expected.imports(engine))
        assert read_component(content).exports == tuple(expected.exports(engine))


def test_imports_and_exports_of_every_sort_are_read():
    component = read_component(bytes(wasmtime.wat2wasm(local_skill(imports=EVERY_SORT))))
    assert component.imports[1:] == ("module", "function", "resource", "alias", "nested")
    assert component.exports == ("empty", "again", "pharia-local:skill/function-handler@1.0.0")


def test_target_tells_whether_pharia_engine_can_link_it():
    assert read_component(answering(1)).target == "local"
    assert read_component(for_pharia_engine()).target == "pharia"


def test_damage_is_refused_or_harmless_and_never_a_crash():
    rng, intact, refused = random.Random(0), answering(1), 0
    for _ in range(2000):
        damaged = bytearray(intact)
        damaged[rng.randrange(len(intact))] = rng.randrange(256)
        try:
            assert read_component(bytes(damaged)).kind == "function"
        except NotASkill:
            refused += 1
    assert refused > 0


def test_half_a_file_is_refused():
    with pytest.raises(NotASkill, match="cut off"):
        read_component(answering(1, padding=10_000)[:5000])
