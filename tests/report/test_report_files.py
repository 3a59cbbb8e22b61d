"""`aggregate` overwrites and deletes only the files that it wrote."""

import os

import pytest

from backflow.errors import BackflowError
from backflow.report import files
from backflow.report.files import MANIFEST, replace_files

FIRST = {"report.html": b"page 1", "summary/groups.csv": b"table 1", "figures/memory.png": b"figure 1"}
SECOND = {"report.html": b"page 2", "summary/groups.csv": b"table 2"}


def read_files(out):
    paths = [path for path in out.rglob("*") if path.is_file() and path != out / MANIFEST]
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in paths}


def write_files(out, contents, mtime=1000):
    for name, content in contents.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
        os.utime(out / name, (mtime, mtime))


def write_released_report(out):
    write_files(out, FIRST | {MANIFEST: b"figures/memory.png\nsummary/groups.csv"})


@pytest.mark.parametrize("name", SECOND)
@pytest.mark.parametrize("has_report", [False, True])
def test_foreign_or_edited_file_is_named_and_nothing_is_written(tmp_path, name, has_report):
    if has_report:
        replace_files(tmp_path, FIRST)
    write_files(tmp_path, {name: b"notes"})
    expected = read_files(tmp_path)
    with pytest.raises(BackflowError, match=f"were edited: {name}. Move"):
        replace_files(tmp_path, SECOND)
    assert read_files(tmp_path) == expected


def test_only_unedited_obsolete_files_are_deleted(tmp_path):
    replace_files(tmp_path, FIRST | {"figures/edited.png": b"figure 1"})
    user_files = {"figures/edited.png": b"notes", "figures/other.png": b"notes", ".previous.report.html": b"notes"}
    write_files(tmp_path, user_files)
    replace_files(tmp_path, SECOND)
    assert read_files(tmp_path) == SECOND | user_files


def test_interrupted_report_can_be_replaced(tmp_path, monkeypatch):
    replace_files(tmp_path, FIRST)
    write_file = files._write_file

    def fail_on_table(path, content):
        if path.suffix == ".csv":
            raise OSError("disk full")
        write_file(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(files, "_write_file", fail_on_table)
        replace_files(tmp_path, SECOND)
    replace_files(tmp_path, {"report.html": b"page 3"})
    assert read_files(tmp_path) == {"report.html": b"page 3"}


def test_released_report_is_replaced(tmp_path):
    write_released_report(tmp_path)
    replace_files(tmp_path, SECOND)
    assert read_files(tmp_path) == SECOND


def test_edited_file_of_released_report_is_copied_first(tmp_path):
    write_released_report(tmp_path)
    write_files(tmp_path, {"summary/groups.csv": b"notes"}, mtime=2000)
    replace_files(tmp_path, SECOND)
    assert read_files(tmp_path) == SECOND | {"summary/groups.backup1.csv": b"notes"}
