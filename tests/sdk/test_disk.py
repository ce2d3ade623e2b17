import os
import subprocess
import sys

import pytest

from pharia_skill.disk import atomic_write, prune


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    with atomic_write(path, 0o600) as file:
        file.write(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("budget", "left", "fits"),
    [(40, "abcd", True), (30, "abd", True), (10, "a", True), (9, "a", False)],
)
def test_pruning_takes_the_oldest_that_nobody_needs(tmp_path, budget, left, fits):
    for age, name in enumerate([*"abcd", ".killed.partial"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (age, age))
    assert prune(tmp_path, "?", budget, keep=[tmp_path / "a"], last=[tmp_path / "b"]) is fits
    assert sorted(path.name for path in tmp_path.iterdir()) == list(left)


def test_the_next_writer_removes_what_killed_ones_left_and_nothing_else(tmp_path):
    killed = """if True:
        import os, pathlib, sys
        from pharia_skill.disk import atomic_write, scratch_folder
        folder = pathlib.Path(sys.argv[1])
        with scratch_folder(folder) as scratch, atomic_write(folder / "lost"):
            (scratch / "half").touch()
            os._exit(0)"""
    (mine := tmp_path / ".notes.partial").touch()
    os.utime(mine, (1, 1))
    with atomic_write(tmp_path / "slow") as slow:
        subprocess.run([sys.executable, "-c", killed, tmp_path], check=True)
        assert len(list(tmp_path.iterdir())) == 4
        with atomic_write(tmp_path / "next"):
            slow.write(b"whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes.partial", "next", "slow"]
    assert (tmp_path / "slow").read_bytes() == b"whole"
