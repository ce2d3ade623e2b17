"""wasmtime's own text format and validator are the reference."""

import pytest
import wasmtime

from pharia_skill.build.retarget import retarget, shim


def binary(text):
    return bytes(wasmtime.wat2wasm(f"(module {text})"))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("try nop catch 0 unreachable catch_all nop end", "block nop end"),
        ("try try nop delegate 0 catch_all try nop catch_all end end", "block block nop end end"),
        ("try i32.const 6 throw 0 catch_all rethrow 0 end", "block i32.const 6 unreachable end"),
        # Operands with the bytes of `try` and `catch` are no instructions.
        ("f64.const 0x1.7060706070607p0 drop block i32.const 7 br_table 0 1 0 end", None),
        ("i32.const 6 i32.const 7 i32.load offset=775 i32.const -900 memory.fill", None),
    ],
)
def test_exception_handling_is_removed_and_all_else_kept(before, after):
    memory, tag = '(import "env" "memory" (memory 1 200))', '(import "env" "e" (tag (type 0)))'
    types = "(type (func (param i32))) (type (func))"
    given = binary(f"{types} {memory} {tag} (func (type 1) (local i32 i64) {before})")
    expected = binary(f"{types} {memory} (func (type 1) (local i32 i64) {after or before})")
    assert retarget(given) == expected


def test_an_unknown_instruction_is_refused_rather_than_misread():
    with pytest.raises(ValueError, match="0xfd"):
        retarget(binary("(func v128.const i64x2 6 7 drop)"))


def test_the_shim_serves_the_renamed_clock_with_the_c_librarys_addresses():
    store = wasmtime.Store()
    i32 = wasmtime.ValType.i32()
    user = retarget(binary('(import "env" "clock_gettime" (func (param i32 i32) (result i32)))'))
    (needed,) = wasmtime.Module(store.engine, user).imports
    provided = {
        "clock_gettime": wasmtime.Func(store, needed.type, lambda clock, out: clock + out),
        "_CLOCK_REALTIME": wasmtime.Global(store, wasmtime.GlobalType(i32, True), 100),
        "_CLOCK_MONOTONIC": wasmtime.Global(store, wasmtime.GlobalType(i32, True), 200),
    }
    module = wasmtime.Module(store.engine, shim())
    instance = wasmtime.Instance(store, module, [provided[each.name] for each in module.imports])
    clock = instance.exports(store)[needed.name]
    assert (clock(store, 0, 5), clock(store, 1, 5)) == (105, 205)
