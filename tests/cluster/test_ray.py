"""Ray contacts outside addresses when it starts, so it runs only where there are none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import MINILM, SMOL, hub_folder
from tests.support.registries import program

pytestmark = pytest.mark.services


@pytest.mark.parametrize("scenario", ["one_command", "existing_cluster"])
def test_in_a_network_namespace_with_nothing_but_loopback(scenario, tmp_path):
    # With a namespace for process ids too, nothing that Ray starts can outlive the test.
    isolate = [program("unshare"), "--net", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:
        isolate.append("--map-root-user")
    inside = f'{program("ip")} link set lo up && "$@"; exit $?'
    scenarios = Path(__file__).with_name("scenarios.py")
    tests = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", scenarios]
    models = {"CHAT_MODEL": str(hub_folder(SMOL)), "EMBEDDING_MODEL": str(hub_folder(MINILM))}
    result = subprocess.run(
        [*isolate, "sh", "-c", inside, "sh", *tests, "-k", scenario],
        env=os.environ | models,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
