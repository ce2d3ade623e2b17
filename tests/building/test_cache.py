import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pharia_skill.build import BuildError
from pharia_skill.build.cache import CHECKSUM, cached, digest
from pharia_skill.disk import locked


def test_builders_that_race_do_the_work_once(tmp_path, monkeypatch):
    fills, all_missed = [], threading.Barrier(4)

    def lock_together(path):
        all_missed.wait(60)
        return locked(path)

    monkeypatch.setattr("pharia_skill.build.cache.locked", lock_together)

    def fill(entry):
        fills.append(entry)
        (entry / "file").write_text("whole")

    def read(_):
        return (cached(tmp_path, "key", fill, keep=2) / "file").read_text()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, range(4))) == ["whole"] * 4
    assert len(fills) == 1


def test_a_failed_fill_leaves_nothing(tmp_path):
    def fill(entry):
        (entry / "half").touch()
        raise BuildError("no")

    with pytest.raises(BuildError):
        cached(tmp_path, "key", fill, keep=2)
    assert list(tmp_path.iterdir()) == []


def test_the_least_recently_used_entry_goes(tmp_path):
    for age, key in enumerate("ab"):
        os.utime(cached(tmp_path, key, lambda entry: None, keep=2), (age, age))
    for key in "ac":
        cached(tmp_path, key, lambda entry: None, keep=2)
    assert {path.name for path in tmp_path.iterdir()} == {"a", "c"}


def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BuildError, match="PHARIA_CACHE_DIR"):
        cached(tmp_path / "file/folder", "key", lambda entry: None, keep=1)


def test_the_digest_tells_where_one_part_ends():
    assert digest(["ab", "c"]) != digest(["a", "bc"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "inner/file").write_text("who"),
        lambda entry: (entry / "inner/file").write_text("whale"),
        lambda entry: (entry / "inner/file").unlink(),
        lambda entry: (entry / "stray.py").touch(),
        lambda entry: (entry / CHECKSUM).unlink(),
    ],
    ids=["cut-off", "changed", "missing", "added", "of-an-earlier-release"],
)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    fills = []

    def fill(entry):
        fills.append(entry)
        (entry / "inner").mkdir()
        (entry / "inner/file").write_text("whole")

    damage(cached(tmp_path, "key", fill, keep=2))
    for _ in range(2):
        assert (cached(tmp_path, "key", fill, keep=2) / "inner/file").read_text() == "whole"
    assert len(fills) == 2
