import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from click.testing import CliRunner

from pharia_host.cli import main
from pharia_host.config.settings import Settings
from pharia_host.errors import Conflict, InvalidRequest, TooLarge
from pharia_host.store.tables import StoreTables
from tests.store.test_store import postgres, settings  # noqa: F401
from tests.support.hosts import eventually

KEYS = [f"{'Kk'[n % 2]}ü {n}" for n in range(112)]


def fill(tables, value='"old"'):
    for number, key in enumerate(KEYS):
        tables.write(f"team-{number % 7}", key, value, None, None)


def values(tables):
    return {tables.read(f"team-{number % 7}", key) for number, key in enumerate(KEYS)}


@pytest.fixture
def tables(settings):  # noqa: F811
    with closing(StoreTables(settings)) as tables:
        fill(tables)
        yield tables


def test_a_restore_brings_back_the_values_their_expiry_and_the_quota(tables, tmp_path):
    tables.write("full", "a", f'"{"x" * 2900}"', None, None)
    tables.write("team-0", "brief", "1", 1e-6, None)
    tables.back_up(file := tmp_path / "backup")
    fill(tables, '"new"')
    tables.write("full", "a", None, None, None)
    tables.write("later", "a", "1", None, None)
    tables.restore(file)
    assert values(tables) == {'"old"'}
    assert tables.read("later", "a") is tables.read("team-0", "brief") is None
    with pytest.raises(TooLarge):
        tables.write("full", "b", "1" * 99, None, None)
    with closing(StoreTables(Settings(data_dir=tmp_path / "elsewhere"))) as elsewhere:
        elsewhere.restore(file)
        assert values(elsewhere) == {'"old"'}


def test_a_restore_does_not_reopen_an_approval_that_has_been_answered(tables, tmp_path):
    tables.write("shop", key := "pharia/approval-2/ann/c1", '{"call": 1}', None, None)
    tables.back_up(tmp_path / "backup")
    tables.write("shop", key, answered := '{"call": 1, "answer": "paid"}', None, None)
    tables.restore(tmp_path / "backup")
    assert tables.read("shop", key) == answered


def test_a_damaged_backup_changes_nothing_and_no_other_file_is_overwritten(tables, tmp_path):
    tables.back_up(file := tmp_path / "backup")
    whole = file.read_bytes()
    for data in (whole.replace(b'"old"', b'"olf"', 1), whole[:-1], whole[:4096], b"My notes"):
        file.write_bytes(data)
        with pytest.raises(InvalidRequest, match=r"damaged|not a whole backup of the store"):
            tables.restore(file)
    assert values(tables) == {'"old"'}
    with pytest.raises(Conflict, match="not an earlier backup"):
        tables.back_up(file)


def test_a_plain_copy_of_an_idle_store_is_whole_and_can_be_copied_back(tmp_path):
    def fill_and_pause(*value):
        fill(tables, *value)
        eventually(lambda: not (tmp_path / "store.sqlite-wal").exists(), 20)

    live, copy = tmp_path / "store.sqlite", tmp_path / "copy/store.sqlite"
    copy.parent.mkdir()
    with closing(StoreTables(Settings(data_dir=tmp_path))) as tables:
        fill_and_pause()
        subprocess.run(["cp", live, copy], check=True)
        with closing(StoreTables(Settings(data_dir=copy.parent))) as copied:
            assert values(copied) == {'"old"'}
        fill_and_pause(f'"{"new" * 999}"')
        subprocess.run(["cp", copy, live], check=True)
        assert values(tables) == {'"old"'}


def test_readers_and_writers_do_not_take_each_other_for_a_swap(tmp_path):
    def work(name):
        with closing(StoreTables(Settings(data_dir=tmp_path))) as tables:
            for number in range(60):
                tables.write("team", name, str(number), None, None)
                assert [tables.read("team", name) for _ in range(3)] == [str(number)] * 3

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, "abcd"))
    assert not list(tmp_path.glob("*.replaced"))


def test_the_commands_say_what_they_did_and_back_up_no_store_that_is_unused(tmp_path):
    def store(action, folder):
        arguments = [action, tmp_path / "backup", "--data-dir", tmp_path / folder]
        return CliRunner().invoke(main, ["store", *map(str, arguments)])

    with closing(StoreTables(Settings(data_dir=tmp_path / "a"))) as tables:
        fill(tables)
    assert store("backup", "a").output.startswith("Wrote 112 entries to ")
    assert "Give the host's --data-dir" in store("backup", "mistyped").output
    assert store("restore", "b").output == "Restored 112 entries.\n"
