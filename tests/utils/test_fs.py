"""One behaviour for local and remote paths."""

import os

import pytest

from kcv_train.errors import RunError, UsageError
from kcv_train.utils import fs


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    path = str(tmp_path) if request.param == "local" else f"ram://{tmp_path.name}"
    fs.make_dirs(path)
    return path


def test_a_failed_write_leaves_the_old_file_and_nothing_else(folder):
    fs.write(path := fs.join(folder, "file"), b"old")
    with pytest.raises(KeyboardInterrupt), fs.replacing(path) as partial:
        fs.write(partial, b"half")
        assert fs.entries(folder) == ([], ["file"])
        raise KeyboardInterrupt
    assert (fs.names_in(folder), fs.read_bytes(path)) == (["file"], b"old")


def test_a_missing_file_is_none_or_a_short_error(folder):
    path = fs.join(folder, "absent")
    assert fs.read_if_exists(path) is None
    assert fs.names_in(path) == []
    fs.remove(path)
    with pytest.raises(UsageError, match="Cannot read"):
        fs.read_bytes(path)
    with pytest.raises(FileNotFoundError):
        fs.size(path)


def test_only_what_dead_writers_left_is_removed_unless_the_folder_is_locked(folder):
    live, dead = (f".file.{process}{fs.PARTIAL}" for process in (os.getpid(), 99999999))
    for name in ("file", live, dead):
        fs.write(fs.join(folder, name), b"data")
    fs.remove_partial_files(folder)
    assert sorted(fs.names_in(folder)) == [live, "file"]
    fs.remove_partial_files(folder, locked=True)
    assert fs.names_in(folder) == ["file"]


def test_a_failure_to_write_names_the_file(tmp_path):
    with pytest.raises(RunError, match=r"Could not write .*absent/file: No such file"):
        fs.write(str(tmp_path / "absent" / "file"), b"")
