"""`pharia-host check`, as a user runs it."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from click.testing import CliRunner

from pharia_host.cli import main
from pharia_host.engine import check
from tests.support.checkpoints import MINILM, hub_folder, tiny_checkpoint

TINY = ["--device", "cpu", "--size", "tiny"]
WITHOUT_A_NETWORK = """
import socket
socket.socket.connect = None
from pharia_host.cli import main
main()
"""


def run(*arguments):
    return CliRunner().invoke(main, ["check", *arguments])


def statuses(model):
    return {finding["check"]: finding["status"] for finding in model["findings"]}


@pytest.mark.skipif(not find_spec("triton"), reason="Triton exists only for Linux")
def test_it_passes_on_the_triton_kernels_without_a_network():
    command = [sys.executable, "-c", WITHOUT_A_NETWORK, "check", *TINY]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Triton kernels (norm, rotation, gate, attention)" in done.stdout
    assert "ok       logprobs" in done.stdout
    assert "ok       enforcement" in done.stdout


def test_it_passes_on_the_cpu_for_each_kind_of_model():
    result = run(*TINY)
    assert result.exit_code == 0, result.output
    out = result.output
    assert out.count("ok       logprobs") == out.count("ok       enforcement") == 7
    assert out.count("fused forward") == 3


def test_at_half_width_it_allows_what_transformers_own_rounding_does(monkeypatch):
    monkeypatch.setattr(check, "OTHERS", {})
    result = run(*TINY, "--dtype", "bfloat16")
    assert result.exit_code == 0, result.output
    assert "and its own at this width by" in result.output


def test_it_notices_wrong_attention(monkeypatch):
    monkeypatch.setattr("torch.polar", lambda size, angles: torch.complex(size, 0 * angles))
    monkeypatch.setattr(check, "OTHERS", {})
    result = run(*TINY, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"]) == (1, False)
    assert statuses(report["models"][0])["logprobs"] == "FAILED"


def test_it_reports_on_the_models_that_it_is_given(tmp_path):
    tiny_checkpoint(tmp_path, tokenizer=hub_folder())
    models = ["--model", f"writer={tmp_path}", "--model", f"finder={hub_folder(MINILM)}"]
    result = run(*models, "--device", "cpu", "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    writer, finder = report["models"]
    assert (report["version"], report["machine"]["device"]) == (2, "cpu")
    assert (writer["name"], writer["kind"], finder["kind"]) == ("writer", "chat", "embedding")
    assert writer["format"] == "safetensors, with replies in the format 'fallback'"
    assert writer["way"].startswith("fused forward on cpu")
    passed = {name for name, status in statuses(writer).items() if status == "ok"}
    assert passed == {"logprobs", "enforcement", "masks", "prefix reuse"}
    assert statuses(finder) == {"outputs": "ok"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "cuda:99"], "'cuda:99' is not there"),
        (["--device", "tpu"], "'tpu' is not a device"),
        (["--model", "a=./no/such/folder"], "no/such/folder"),
        (["--model", "a=b", "--size", "tiny"], "--size is that of the random model"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    result = run(*arguments)
    assert result.exit_code != 0
    assert cause in result.output


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU: the CUDA path is unmeasured")
def test_it_passes_on_the_gpu():
    assert run("--device", "cuda").exit_code == 0
