"""Ray contacts outside addresses when it starts, so it runs only where there are none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import MINILM, SMOL, hub_folder
from tests.support.registries import program

pytestmark = pytest.mark.services


@pytest.mark.parametrize(
    "scenario", ["two_replicas", "serve_config", "is_joined", "stands_in_its_way"]
)
def test_in_a_network_namespace_with_nothing_but_loopback(scenario, tmp_path):
    # With a namespace for process ids too, nothing that Ray starts can outlive the test.
    isolate = [program("unshare"), "--net", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:
        isolate += ["--map-current-user", "--keep-caps"]
    inside = f'{program("ip")} link set lo up && "$@"; exit $?'
    scenarios = Path(__file__).with_name("scenarios.py")
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rP",
        "--tb=short",
        f"--basetemp={tmp_path}",
        scenarios,
    ]
    models = {"CHAT_MODEL": str(hub_folder(SMOL)), "EMBEDDING_MODEL": str(hub_folder(MINILM))}
    result = subprocess.run(
        [*isolate, "sh", "-c", inside, "sh", *tests, "-k", scenario],
        env=os.environ | models,
        capture_output=True,
        text=True,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
