"""Path handling and atomic writes."""

from pathlib import Path

import pytest

from imwm_agents.utils.files import atomic_write, ensure_zip_suffix, expand_path, validate_writable


@pytest.mark.parametrize(
    ("path", "expected"), [("~/a.h5", "/home/a/a.h5"), ("~old data.h5", "~old data.h5"), ("a/~/b", "a/~/b")]
)
def test_expand_path_expands_only_a_home_directory(path, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    assert expand_path(path) == Path(expected)


@pytest.mark.parametrize(("path", "expected"), [("a", "a.zip"), ("a.zip", "a.zip"), ("lr0.1", "lr0.1.zip")])
def test_ensure_zip_suffix_appends_once(path, expected):
    assert ensure_zip_suffix(path) == Path(expected)


def test_atomic_write_failure_preserves_existing_file(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("existing")
    with pytest.raises(ZeroDivisionError), atomic_write(path) as temporary_path:
        temporary_path.write_text("incomplete")
        raise ZeroDivisionError
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"file.txt": "existing"}


def test_validate_writable_parent_is_a_file_raises(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        validate_writable(tmp_path / "file" / "a" / "b")
