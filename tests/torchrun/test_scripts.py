"""Scripts that were written for torchrun, on the shared cluster."""

import re
from pathlib import Path

import pytest
import torch

import rainband
from tests.support.waiting import wait_for
from tests.torchrun.support import (
    assert_same_weights,
    ended,
    returned,
    submit,
    told,
    under_torchrun,
)


@pytest.mark.parametrize(("ranks", "transport"), [(1, "auto"), (2, "grpc"), (3, "auto")])
def test_every_collective(client, ranks, transport):
    run = submit(client, "collectives.py", ranks, transport=transport, shards=2, max_restarts=0)
    ended(run)
    lines = [line for line in told(run, "output") if "as expected" in line]
    assert sorted(lines) == [f"[rank{rank}] all is as expected on cpu" for rank in range(ranks)]


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_ddp_script_gets_torchruns_weights(client, tmp_path, ranks):
    run = submit(client, "recurrent.py", ranks, collect_stats=True)
    theirs = under_torchrun("recurrent.py", ranks, tmp_path / "torchrun")
    info, ours = ended(run), returned(run, tmp_path)
    for rank in range(ranks):
        assert_same_weights(ours / f"weights{rank}.pt", theirs / "weights0.pt")

    assert info.steps == 29  # the scaler has skipped one
    losses = [point for point in run.metrics() if point.kind == "train"]
    assert [point.step for point in losses] == list(range(1, 30))
    assert info.loss == losses[-1].values["loss"] < losses[0].values["loss"] / 2
    assert info.eval["perplexity"] == pytest.approx(torch.tensor(info.loss).exp().item())


@pytest.mark.parametrize("compression", ["int8", "topk"])
def test_compression_is_for_ddps_gradients_alone(client, tmp_path, compression):
    """The ranks' weights stay equal only if DDP's broadcast of them is exact."""
    runs = [
        submit(client, "recurrent.py", 2, "--steps", 12, compression=each, shards=2)
        for each in ("none", compression)
    ]
    plain, compressed = map(ended, runs)
    files = returned(runs[1], tmp_path)
    assert_same_weights(files / "weights0.pt", files / "weights1.pt", tolerance=0)
    assert compressed.steps == plain.steps == 11  # the overflow has reached every rank, once
    exact, lossy = ([p.values["loss"] for p in run.metrics() if p.kind == "train"] for run in runs)
    assert lossy[0] == exact[0]  # which the script has summed itself
    assert lossy[0] > lossy[-1] != exact[-1]
    assert lossy[-1] == pytest.approx(exact[-1], abs=0.002 if compression == "int8" else 0.6)


@pytest.mark.parametrize(
    ("scene", "words"),
    [
        (
            "different_collectives",
            (
                r"rank 0 called all_reduce \(SUM\) of 10 float32 in all_reduce\(\) "
                r"at scenes.py:\d+, but rank 1 called barrier in barrier\(\)"
            ),
        ),
        ("different_sizes", "100,000 float32 .* but rank 1 called .* 200,000 float32"),
        ("one_ends_early", r"rank 1 waits for rank 0 in barrier\(\) .* has ended on rank 0"),
        ("any_source", "no recv from any source"),
        ("bits_of_floats", "no ReduceOp.BAND for float32"),
        ("store", "no key-value store"),
    ],
)
def test_what_can_never_work_fails_at_once(client, scene, words):
    run = submit(client, "scenes.py", 2, scene, shards=2)
    assert re.search(words, ended(run, "failed").failure.message)
    assert not [text for text in told(run, "notice") if "again" in text]


def test_the_scripts_timeout_holds(client):
    info = ended(submit(client, "scenes.py", 2, "too_slow", max_restarts=0), "failed")
    assert "rank 0 waits for rank 1 in barrier()" in info.failure.message
    assert "timeout of 0.5 s" in info.failure.message


def test_the_first_failure_is_told_and_no_file_is_lost(client, tmp_path):
    run = submit(client, "scenes.py", 2, "rank_1_raises", max_restarts=1)
    failure = ended(run, "failed").failure
    assert failure.message == "rank 1: ValueError: no good"
    assert 'raise ValueError("no good")' in failure.traceback
    assert sum("starting all ranks again" in text for text in told(run, "notice")) == 1
    assert sum("begun from nothing" in text for text in told(run, "notice")) == 1
    assert (returned(run, tmp_path) / "unconfirmed/result.txt").read_text() == "hours of work"


def test_restarts_that_get_further_do_not_count(client):
    run = submit(client, "scenes.py", 1, "fails_after_each_snapshot", max_restarts=1)
    assert ended(run).steps == 9
    resumed = [text[-1] for text in told(run, "notice") if "own files of step" in text]
    assert resumed == ["3", "6"]


def test_half_a_snapshot_replaces_nothing(client, tmp_path):
    run = submit(client, "scenes.py", 2, "dies_in_a_snapshot")
    ended(run)
    assert {"[rank0] found old old", "[rank1] found old old"} <= set(told(run, "output"))
    assert any("rank 1: the script died of signal 9" in text for text in told(run, "notice"))
    assert {path.name for path in returned(run, tmp_path).iterdir()} == {"a.txt", "b.txt"}


def test_the_ranks_files_come_back_as_one_folder(client, tmp_path):
    run = submit(client, "scenes.py", 2, "writes_files")
    ended(run)
    files = returned(run, tmp_path)
    assert {path.name for path in files.iterdir()} == {
        *("same.txt", "rank0.txt", "rank1.txt", "model.pt")
    }
    assert (files / "same.txt").read_text() == "from 0"
    assert torch.load(files / "model.pt").tolist() == [1, 1, 1]


def test_a_pause_sends_sigterm_and_keeps_what_that_saves(client):
    run = submit(client, "scenes.py", 2, "saves_when_told")
    wait_for(lambda: run.info().steps == 2)
    with pytest.raises(rainband.SpecError, match="keeps its size"):
        run.scale(1)
    run.pause()
    ended(run, "paused")
    run.resume()
    ended(run)
    assert {"[rank0] found on SIGTERM", "[rank1] found on SIGTERM"} <= set(told(run, "output"))


@pytest.mark.long
def test_a_rank_keeps_its_time_to_save_when_the_others_are_gone(client, tmp_path):
    run = submit(client, "scenes.py", 2, "saves_slowly")
    wait_for(lambda: run.info().steps == 1)
    run.pause()
    ended(run, "paused")
    assert (returned(run, tmp_path) / "saved.txt").read_text() == "at last"


@pytest.mark.long
def test_a_rank_that_waits_for_a_dead_one_does_not_hold_up_the_restart(client):
    run = submit(client, "scenes.py", 2, "waits_with_a_handler")
    ended(run, timeout=25)  # which is less than SIGTERM's grace
    assert any("rank 1: the script exited with status 3" in text for text in told(run, "notice"))


@pytest.mark.long
def test_a_pause_is_not_held_up_by_a_handler_that_calls_a_collective(client):
    run = submit(client, "scenes.py", 2, "broadcasts_when_told")
    wait_for(lambda: run.info().steps == 1)
    run.pause()
    ended(run, "paused", timeout=25)


def test_a_run_whose_last_files_cannot_be_stored_fails(client, tmp_path):
    run = submit(client, "scenes.py", 2, "writes_too_much")
    assert ended(run, "failed").failure.message.startswith("rank 1: cannot store huge.bin: ")
    assert (returned(run, tmp_path) / "unconfirmed/result.txt").read_text() == "kept"


@pytest.mark.slow
def test_ranks_that_block_in_different_channels_are_told_so(client):
    message = ended(submit(client, "scenes.py", 2, "send_against_all_reduce"), "failed").failure
    assert re.search(r"rank 0 waits for rank 1 in send\(\).* in all_reduce\(\)", message.message)


@pytest.mark.parametrize(
    ("scene", "names"),
    [("ends_oddly", {"at_exit.txt", "abrupt.txt"}), ("downloads", {"result.txt"})],
)
def test_which_files_come_back(client, tmp_path, scene, names):
    ended(run := submit(client, "scenes.py", 2, scene, max_restarts=0))
    assert {path.name for path in returned(run, tmp_path).iterdir()} == names


def test_ranks_that_train_alone_say_so(client):
    ended(run := submit(client, "scenes.py", 2, "trains_alone"))
    assert sum("a model of its own" in line for line in told(run, "output")) == 2


@pytest.mark.long
def test_the_example_learns(client, tmp_path):
    example = Path(__file__).parents[2] / "examples/torchrun/train.py"
    ended(run := submit(client, example, 2, "--epochs", 4))
    last = [line for line in told(run, "output") if "accuracy" in line][-1]
    assert float(last.removeprefix("[rank0] epoch 4: accuracy ")) > 0.9
    assert torch.load(returned(run, tmp_path) / "snapshot.pt")["epochs"] == 4
