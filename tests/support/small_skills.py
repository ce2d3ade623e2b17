"""Real components that compile in a moment, for tests of where skills come from."""

import json

import wasmtime

from tests.sandbox.guests import local_skill, pharia_skill


def answering(answer, padding=0) -> bytes:
    """A function skill that returns `answer`, whatever it is given."""
    text = json.dumps(answer)
    body = f"""
      (i32.store (i32.const 4) (i32.const 256))
      (i32.store (i32.const 8) (i32.const {len(text)}))
    """
    core = f'(data (i32.const 256) {json.dumps(text)}) (data "{"x" * padding}")'
    return bytes(wasmtime.wat2wasm(local_skill(body, core=core)))


def for_pharia_engine() -> bytes:
    return bytes(wasmtime.wat2wasm(pharia_skill("0.4.0")))


def unlinkable() -> bytes:
    """A skill that can be published, but imports what no host has."""
    imports = '(import "acme:gpu/shaders@1.0.0" (instance (export "draw" (func))))'
    return bytes(wasmtime.wat2wasm(local_skill(imports=imports)))
