"""GGUF files, made here from checkpoints. Only `make test-services` has the library for them."""

import subprocess
import sys

from pharia_host.inference.gguf import open_source

from .llama_cpp_source import llama_cpp_source


def convert(checkpoint, *flags):
    """By llama.cpp's own converter. Gives the file, or its first part."""
    folder = checkpoint / "gguf"
    folder.mkdir()
    script = llama_cpp_source() / "convert_hf_to_gguf.py"
    command = [sys.executable, script, checkpoint, "--outfile", folder / "model.gguf", *flags]
    done = subprocess.run([*command, "--outtype", "f32"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return min(folder.iterdir())


def unpacked(file, tokenizer=None):
    return open_source(str(file)).unpack(tokenizer and str(tokenizer))
