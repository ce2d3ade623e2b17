"""`pharia-host batch` with a skill that acts, by itself and against a running host."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from pharia_host.cli import main
from pharia_host.datasets.results import has_acted
from tests.acting.conftest import APP, SKILLS
from tests.datasets.conftest import lines, results_in
from tests.support.hosts import PHARIA_HOST, eventually
from tests.support.shop import KEY

DONE = {"do": "caller"}


@pytest.fixture(params=["local", "url"])
def batch(request, acting, shop, tmp_path, monkeypatch):
    """The command's arguments, and the folder from which its skill finds others."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PHARIA_DATA_DIR", str(tmp_path / "data"))
    shop.requests.clear()
    arguments = ["batch", "doer.py", "in.jsonl", "-o", "out.jsonl"]
    if request.param == "url":
        monkeypatch.setenv("PHARIA_AI_TOKEN", APP)
        return [*arguments, "--url", acting.url], acting.skills
    shutil.copy(SKILLS / "doer.py", tmp_path)
    service = f'url = "{shop.url}"\nheaders.X-Api-Key = "{KEY}"\nmethods = ["GET", "POST"]'
    Path("config.toml").write_text(f"[namespaces.local.http.shop]\n{service}")
    return arguments, tmp_path


def command(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_after_a_kill_a_row_that_has_acted_runs_again_only_with_retry_failed(batch, shop):
    def posts():
        return sorted(r.target for r in shop.requests if r.method == "POST")

    arguments, _ = batch
    rows = [
        {"do": "post", "text": text, "inner": DONE} for text in ("/refunds", "/gate", "/mirror")
    ]
    Path("in.jsonl").write_text(lines(rows))
    shop.gate.clear()
    process = subprocess.Popen(
        [*PHARIA_HOST, *arguments, "--concurrency=1"], start_new_session=True
    )
    try:
        eventually(lambda: "/api/gate" in posts() or process.poll() is not None, 500)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        shop.gate.set()
    assert process.wait() == -signal.SIGKILL

    assert "1 of them may have acted" in command(*arguments).stderr
    assert [row.get("acted") for row in results_in(Path("out.jsonl"))] == [None, True, None]
    assert posts() == ["/api/gate", "/api/mirror", "/api/refunds"]
    assert command(*arguments, "--retry-failed").exit_code == 0
    assert posts() == ["/api/gate", "/api/gate", "/api/mirror", "/api/refunds"]


GREEDY = """
from pydantic import BaseModel
from pharia_skill import Csi, skill

class Size(BaseModel):
    bytes: int

@skill
def greedy(csi: Csi, input: Size) -> Size:
    csi.http("shop").post("/refunds")
    return Size(bytes=len(bytearray(input.bytes)))
"""


@pytest.mark.parametrize("batch", ["local"], indirect=True)
def test_a_call_that_posts_and_then_finds_the_host_full_is_not_repeated(batch, shop):
    with Path("config.toml").open("a") as config:
        config.write('\n[limits]\ntotal-skill-memory = "150MiB"')
    Path("doer.py").write_text(GREEDY)
    Path("in.jsonl").write_text(lines([{"bytes": 150 << 20}]))
    assert command(*batch[0]).exit_code == 1
    (row,) = results_in(Path("out.jsonl"))
    assert (row["acted"], "total-skill-memory" in row["error"], len(shop.requests)) == (
        True,
        True,
        1,
    )


def test_a_resumed_batch_notices_that_a_skill_which_it_calls_has_changed(batch):
    arguments, folder = batch
    shutil.copy(SKILLS / "doer.py", folder / "inner.py")
    Path("in.jsonl").write_text(lines([{"do": "call", "text": "inner", "inner": DONE}]))
    assert command(*arguments).exit_code == 0
    assert not has_acted(Path("out.jsonl"))
    with (folder / "inner.py").open("a") as file:
        file.write("EDITED = True\n")
    assert "the skill inner changed" in command(*arguments).stderr
    assert command(*arguments, "--accept-changes").exit_code == 0
