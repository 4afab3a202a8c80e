"""Today's `rainband train --resume` finishes a run that was interrupted under a release."""

import json

import pytest
from safetensors.torch import load_file

from rainband.disk.sealed import seal
from tests.compat.comparing import assert_keeps, assert_same_bits
from tests.compat.outputs import exported_fields, read
from tests.compat.recorded import RECORDED_IN, unpack
from tests.support.commands import run_train


@pytest.mark.long
def test_an_interrupted_run_resumes_and_ends_as_the_release_ended_it(
    release, tmp_path, monkeypatch
):
    unpack(release / "interrupted.zip", tmp_path)
    monkeypatch.chdir(tmp_path / "project")
    out, finished = tmp_path / "project/out", tmp_path / "finished"
    # As if it had been started here. A project that has moved is known by the digest of its zip,
    # which another build of zlib would not repeat.
    bookmark = out / ".rainband/run.json"
    moved = json.loads(bookmark.read_text().replace(f"{RECORDED_IN}/interrupted", str(tmp_path)))
    bookmark.write_bytes(seal(moved) if moved.pop("checksum", "") else json.dumps(moved).encode())
    stopped_at, history = read(out / "summary.json")["steps"], read(out / "metrics.jsonl")

    done = run_train("spec.json", "--out", "out", "--resume")

    assert done.returncode == 0, done.stderr
    assert f"from step {stopped_at}" in done.stderr
    assert_same_bits(finished / "model.safetensors", load_file(out / "model.safetensors"))
    released, summary = read(finished / "summary.json"), read(out / "summary.json")
    timed = {key: summary[key] for key in ("seconds", "samples_per_second")}
    # The loss is a long sum, whose last bits depend on the CPU.
    released["eval"]["loss"] = pytest.approx(released["eval"]["loss"], rel=1e-4)
    assert_keeps(released | timed, summary, "summary.json")
    assert exported_fields(finished) <= exported_fields(out)
    points = read(out / "metrics.jsonl")
    assert [point for point in history if point not in points] == []
    assert [point["step"] for point in points if point["kind"] == "train"] == [*range(1, 17)]
