import hashlib

import pytest

from rainband.calls.out_folder import OutFolder
from rainband.disk.writing import write_atomically
from rainband.job import returned
from rainband.job.returned import Listing, ReturnedFile, name_fault


def file(name, data=b""):
    return ReturnedFile(name, len(data), hashlib.sha256(data).hexdigest())


def put(folder, files):
    """Gives the warnings."""

    def fetch(name, path):
        write_atomically(path, [files[name]])
        return file(name, files[name])

    warnings = []
    OutFolder(folder).files.replace((file(*each) for each in files.items()), fetch, warnings.append)
    return warnings


def contents(folder):
    files = (path for path in (folder / "files").rglob("*") if path.is_file())
    return {path.relative_to(folder / "files").as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    "name",
    [
        "",
        "/a",
        "a//b",
        "../a",
        "a/./b",
        "a\\b",
        "C:a",
        "a.",
        "a /b",
        "NUL",
        "x/com1.txt",
        "x" * 201,
    ],
)
def test_a_name_must_be_safe_on_every_system(name):
    assert name_fault(name)


@pytest.mark.parametrize("name", [".hidden", "a b/c.tar.gz", "console.log", "日本語/é", "a..b"])
def test_ordinary_names_pass(name):
    assert name_fault(name) is None


@pytest.mark.parametrize("name", ["CAFÉ/a", "cafe\u0301/a", "Café", "café/A/b"])
def test_names_that_one_system_takes_for_the_same_clash(name):
    listing = Listing([file("café/a")])
    assert "clashes" in listing.refusal(name, 0)
    listing.discard("café/a")
    assert listing.refusal(name, 0) is None


def test_a_file_that_is_replaced_gives_up_its_room(monkeypatch):
    monkeypatch.setattr(returned, "MAX_TOTAL_BYTES", 10)
    monkeypatch.setattr(returned, "MAX_FILES", 2)
    listing = Listing([file("a", b"123456"), file("b")])
    assert listing.refusal("a", 10) is None
    assert "over their limit" in listing.refusal("b", 5)
    assert "limit of 2 files" in listing.refusal("c", 0)


def test_another_runs_files_replace_ours_and_leave_the_users(tmp_path):
    put(tmp_path, {"old/a": b"1", "edited": b"2", "both": b"3", "annotated": b"4"})
    for name in ("edited", "annotated", "mine", "folder"):
        (tmp_path / "files" / name).write_bytes(b"user's")
    warnings = put(tmp_path, {"both": b"5", "annotated": b"6", "folder/b": b"7", "old": b"8"})
    users = dict.fromkeys(["edited", "annotated.earlier-1", "mine", "folder.earlier-1"], b"user's")
    ours = {"both": b"5", "annotated": b"6", "folder/b": b"7", "old": b"8"}
    assert (contents(tmp_path), len(warnings)) == (users | ours, 2)
    OutFolder(tmp_path).clear_results()
    assert contents(tmp_path) == users | ours, "the next run may start from them"
    put(tmp_path, {})
    assert contents(tmp_path) == users


def test_a_run_without_files_leaves_no_trace_of_the_last_ones(tmp_path):
    put(tmp_path, {"a/b/c": b"1"})
    put(tmp_path, {})
    assert not list(tmp_path.iterdir())


def test_the_client_checks_names_again(tmp_path):
    warnings = put(tmp_path / "out", {"../../up": b"1", "a": b"2", "A": b"3"})
    assert (contents(tmp_path / "out"), len(warnings)) == ({"a": b"2"}, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
