import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from pharia_host.calls.audit import AuditLog
from pharia_host.cli import main
from pharia_host.config.layers import ConfigError
from pharia_host.config.settings import Settings
from pharia_skill import CsiError
from tests.store.test_store import replica

WRITER = """
import resource, signal, sys
from pathlib import Path
from pharia_host.calls.audit import AuditLog

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
for number in range(500):
    AuditLog(Path(sys.argv[1])).record("call", "ok", number=number, skill="é\\n" * 200)
"""


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def write(file, room):
    return subprocess.Popen(
        [sys.executable, "-c", WRITER, file, str(room)], stderr=subprocess.DEVNULL
    )


def test_the_file_may_be_moved_or_cut_at_any_time(tmp_path):
    audit = AuditLog(file := tmp_path / "audit")
    audit.record("call", "first")
    moved = file.rename(tmp_path / "audit.1")
    audit.record("call", "second")
    assert [line["outcome"] for line in lines(moved) + lines(file)] == ["first", "second"]
    file.write_text("")
    audit.record("call", "third")
    assert [(line["version"], line["outcome"]) for line in lines(file)] == [(1, "third")]


def test_lines_stay_whole_among_processes_and_when_the_disk_is_full(tmp_path):
    shared, full = tmp_path / "shared", tmp_path / "full"
    writers = [write(shared, 1 << 30), write(shared, 1 << 30), write(full, 5000)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert sorted(line["number"] for line in lines(shared)) == sorted([*range(500)] * 2)
    assert [line["number"] for line in lines(full)] == [0, 1]


def test_a_host_does_not_start_without_its_log(tmp_path):
    with pytest.raises(ConfigError, match=r"`audit-log` .* No such file"):
        AuditLog(tmp_path / "missing/audit").check()


def test_a_url_in_place_of_a_service_stays_out_of_the_log(tmp_path):
    settings = Settings(data_dir=tmp_path, audit_log=tmp_path / "audit")
    with replica(settings) as csi, pytest.raises(CsiError, match="has no HTTP service"):
        csi.http("https://hooks.invalid/secret").post("/")
    assert [line["event"] for line in lines(settings.audit_log)] == ["http"] * 2
    assert "secret" not in settings.audit_log.read_text()


def test_a_command_that_writes_to_the_index_needs_its_line(tmp_path):
    def remove(log):
        line = ["index", "remove", "team/notes", "--all", "--data-dir", str(tmp_path / "data")]
        return CliRunner(env={"PHARIA_AUDIT_LOG": str(log)}).invoke(main, line)

    assert "audit log cannot be written" in remove(tmp_path).stderr
    assert not (tmp_path / "data").exists()
    remove(tmp_path / "audit")
    begun, ended = lines(tmp_path / "audit")
    assert (begun["outcome"], ended["outcome"], ended["status"]) == ("started", "failed", 404)
    assert (begun["collection"], begun["act"]) == ("team/notes", ended["act"])
    assert begun["account"]
