"""Runs components. The only importer of wasmtime."""
