"""SIGKILL in mid-run. Starting a process is costly, so each run meets several faults."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import torch

from tests.chaos.rig import WORKERS, is_gone
from tests.support.commands import train_command
from tests.support.waiting import wait_for


def kill_trainer(trial, batch):
    worker, trainer = trial.advance(batch).popitem()
    with trial.expecting("notice", "the trainer died of signal 9", worker):
        trainer.kill()


def kill_worker(trial, batch):
    worker, trainer = trial.advance(batch).popitem()
    with trial.expecting("worker_left", "lost", worker):
        trial.rig.end(worker)
    wait_for(lambda: is_gone(trainer))


def kill_all_workers(trial, batch):
    trial.advance(batch, trainers=len(WORKERS))
    with ExitStack() as expected:
        for worker in WORKERS:
            expected.enter_context(trial.expecting("worker_left", "lost", worker))
            trial.rig.process(worker).kill()


@contextmanager
def without_shard(trial, batch, shard):
    """The run has rolled back to a checkpoint, and the server stays away during the block."""
    trial.advance(batch)
    wait_for(lambda: trial.told("checkpoint"))
    server = trial.run.info().servers[shard]
    with ExitStack() as stack:
        with trial.expecting("notice", "continuing from the checkpoint"):
            stack.enter_context(trial.rig.down(server))
        assert trial.told("notice", "continuing from the checkpoint")[-1].step > 0
        assert server not in wait_for(lambda: trial.run.info().servers)
        yield


def kill_coordinator(trial, batch, meanwhile):
    """Training must get from `batch` to `meanwhile` with no coordinator."""
    trial.advance(batch)
    with trial.expecting("reconnecting"), trial.rig.down("coordinator"):
        trial.advance(meanwhile)
    trial.rig.await_whole()


@pytest.mark.long
def test_a_deterministic_run_ends_with_the_same_bits_whatever_dies(classifying):
    recipe = {
        "mode": {"type": "synchronous", "deterministic": True},
        "solver": {"lr": 0.01, "lr_policy": "cosine", "warmup_steps": 5, "clip_norm": 0.5},
        "params": {"noisy": True, "eval_samples": 40},
        "eval": {"interval": 20},
        "batch_size": 8,
    }
    calm = classifying(300, **recipe).start()
    expected = calm.finish()

    trial = classifying(300, **recipe).start()
    kill_trainer(trial, 21)
    kill_coordinator(trial, 42, meanwhile=72)
    kill_all_workers(trial, 99)
    with without_shard(trial, 129, shard=1):
        assert len(trial.run.info().servers) == 2
        with without_shard(trial, 174, shard=0):
            assert len(trial.run.info().servers) == 1
    kill_worker(trial, 231)
    result = trial.finish()

    weights, expected_weights = trial.run.state_dict(), calm.run.state_dict()
    assert expected_weights["2.num_batches_tracked"] == 100
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert (result.loss, result.eval) == (expected.loss, expected.eval)
    assert losses(trial) == losses(calm)


def losses(trial):
    return [(point.kind, point.step, point.values["loss"]) for point in trial.run.metrics()]


@pytest.mark.parametrize(("mode", "shard"), [("synchronous", 1), ("downpour", 0)])
@pytest.mark.long
def test_every_sample_is_applied_exactly_once(counting, mode, shard):
    trial = counting(mode, 240).start()
    kill_trainer(trial, 21)
    kill_coordinator(trial, 42, meanwhile=72)
    kill_worker(trial, 99)
    with without_shard(trial, 159, shard):
        pass
    trial.finish()
    assert trial.miscounted() == {}


@pytest.mark.parametrize(("mode", "shard"), [("elastic", 1), ("averaging", 0), ("diloco", 1)])
@pytest.mark.long
def test_replicas_finish_at_their_usual_accuracy(classifying, mode, shard):
    recipe = {
        "mode": mode,
        "solver": {"type": "sgd", "lr": 0.1, "momentum": 0.9, "lr_policy": "cosine"},
        "params": {"eval_samples": 1024},
        "batch_size": 32,
    }
    usual = classifying(600, **recipe).start().finish().eval["accuracy"]
    assert usual > 0.9

    trial = classifying(600, **recipe).start()
    kill_trainer(trial, 100)
    kill_worker(trial, 200)
    with without_shard(trial, 400, shard):
        pass
    assert trial.finish().eval["accuracy"] > usual - 0.03


@pytest.mark.long
def test_a_waiting_train_command_rides_out_the_coordinator(rig, counting, tmp_path):
    trial = counting("downpour", 120, name="ridden-out")
    spec, out, log = tmp_path / "spec.yaml", tmp_path / "out", tmp_path / "train.log"
    spec.write_text(trial.spec.to_yaml())
    command = train_command(spec, "--address", rig.cluster.address, "--out", out)
    environment = os.environ | {"RAINBAND_TOKEN": rig.cluster.token}
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        wait_for(trial.held)
        trial.start(rig.client.run("ridden-out")).advance(30)
        with rig.down("coordinator"):
            wait_for(lambda: "lost the coordinator" in log.read_text())
            trial.open_gate()
            wait_for(lambda: len({visit.batch for visit in trial.visits()}) == trial.batches)
            assert process.poll() is None
        assert process.wait(timeout=60) == 0, log.read_text()
    finally:
        process.kill()
        process.wait()
    assert "completed: 40 steps, 480 samples" in log.read_text()
    assert (out / "model.safetensors").exists()
    assert trial.miscounted() == {}
