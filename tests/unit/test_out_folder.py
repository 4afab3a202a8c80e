import errno
import json
import math

import pytest

from rainband import RainbandError, RunInfo, SpecError
from rainband.calls.out_folder import Bookmark, OutFolder, default_folder
from rainband.disk.writing import write_atomically
from rainband.records import Failure, Point

BOOKMARK = Bookmark("abc", None, {"model": "model.py"}, "digest")


def test_the_summary_is_strict_json(tmp_path):
    run = RunInfo(
        id="abc",
        name="digits",
        state="failed",
        steps=4,
        samples=256,
        seconds=2.0,
        eval={"loss": math.nan, "accuracy": 0.5},
        spec={"workers": 2},
        failure=Failure("boom", node="worker-1"),
    )
    OutFolder(tmp_path).write_summary(run)
    assert json.loads((tmp_path / "summary.json").read_text()) == {
        "id": "abc",
        "name": "digits",
        "state": "failed",
        "steps": 4,
        "samples": 256,
        "skipped": 0,
        "seconds": 2.0,
        "samples_per_second": 128.0,
        "eval": {"loss": None, "accuracy": 0.5},
        "spec": {"workers": 2},
        "failure": {
            "message": "boom",
            "traceback": "",
            "node": "worker-1",
            "after_training": False,
        },
    }


def test_metrics_are_one_object_a_line(tmp_path):
    points = [Point("train", 1, {"loss": math.inf}), Point("eval", 2, {"loss": 0.25})]
    OutFolder(tmp_path).write_metrics(points)
    assert (tmp_path / "metrics.jsonl").read_text().splitlines() == [
        '{"kind": "train", "step": 1, "values": {"loss": null}}',
        '{"kind": "eval", "step": 2, "values": {"loss": 0.25}}',
    ]


def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path):
    def pieces():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "file", [b"old"])
    with pytest.raises(RainbandError, match=r"cannot write .*file: No space left"):
        write_atomically(tmp_path / "file", pieces())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_only_our_own_files_make_a_run_and_only_they_are_cleared(tmp_path):
    folder = OutFolder(tmp_path)
    (tmp_path / "notes.txt").touch()
    folder.check_free()
    folder.write_bookmark(BOOKMARK)
    folder.write_metrics([])
    assert folder.read_bookmark() == BOOKMARK
    with pytest.raises(SpecError, match=r"already holds a run.*--resume.*--overwrite"):
        folder.check_free()
    folder.forget()
    folder.clear_results()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_folder_has_one_launcher_and_goes_if_it_stays_empty(tmp_path):
    path = tmp_path / "out"
    with OutFolder(path).claim():
        with pytest.raises(SpecError, match="in use"), OutFolder(path).claim():
            pass
        assert path.is_dir()
    assert not path.exists()


def test_the_default_folder_is_free_unless_resuming(tmp_path):
    assert default_folder(tmp_path, "../my run") == tmp_path / "my-run"
    for name in ("a", "a-2", "a-3"):
        (tmp_path / name).mkdir()
    assert default_folder(tmp_path, "a") == tmp_path / "a-4"
    assert default_folder(tmp_path, "a", resume=True) == tmp_path / "a-3"
    OutFolder(tmp_path / "a-2").write_bookmark(BOOKMARK)
    assert default_folder(tmp_path, "a", resume=True) == tmp_path / "a-2"
