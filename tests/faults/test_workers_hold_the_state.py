"""Real signals against runs whose optimizer is on the workers."""

import signal

import pytest
import torch

from tests.chaos.rig import WORKERS, Trial, frozen
from tests.faults.test_kills import kill_coordinator, kill_trainer, kill_worker, losses
from tests.support.plain_run import train_plainly
from tests.support.reference import TOLERANCE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long

DETERMINISTIC = {"type": "synchronous", "optimizer_on": "workers", "deterministic": True}
NO_CHECKPOINTS = {"interval": 10**6}


@pytest.fixture
def following(rig, folders):
    """`following(recipe, batches, **spec)` starts one of the loops in models/recipes.py."""

    def following(recipe, batches, **spec):
        spec = {"params": {"recipe": recipe}, "checkpoint": NO_CHECKPOINTS} | spec
        return Trial(rig, next(folders), "recipes.py", batches, **spec).start()

    return following


def assert_equals_the_plain_loop(trial):
    params = {key: trial.spec.params[key] for key in ("recipe", "samples")}
    expected = train_plainly("recipes.py", params)
    torch.testing.assert_close(trial.run.state_dict(), expected, rtol=0, atol=TOLERANCE)
    steps = [point.step for point in trial.run.metrics()]
    assert steps == list(range(1, trial.batches // 3 + 1))


def steps_computed_again(trial):
    """Those that were begun again after a later one had been."""
    steps = [visit.batch // 3 for visit in trial.visits()]
    return {step for index, step in enumerate(steps) if step < max(steps[: index + 1]) - 1}


def test_every_server_may_die_in_turn_and_no_step_is_lost(rig, following):
    trial = following("average", 120)
    for batch, shard in ((21, 0), (42, 1), (63, 0)):
        trial.advance(batch, trainers=3)
        rig.await_whole()
        server = trial.run.info().servers[shard]
        with trial.expecting("notice", f"state at step {batch // 3}"), rig.down(server):
            trial.advance(batch + 9, trainers=3)
    trial.finish()
    assert not steps_computed_again(trial)
    assert not trial.told("notice", "checkpoint")
    assert_equals_the_plain_loop(trial)


def test_a_run_waits_out_the_loss_of_all_servers_and_spreads_out_again(rig, following):
    trial = following("own class", 60)
    trial.advance(21, trainers=3)
    with rig.down("server-0"), rig.down("server-1"):
        with rig.down("server-2"):
            wait_for(lambda: trial.run.info().reason == "waiting for a parameter server")
        trial.advance(30)
        assert trial.run.info().servers == ("server-2",)
    wait_for(lambda: len(trial.run.info().servers) == 2)
    trial.finish()
    assert trial.told("notice", "spreading out")
    assert not steps_computed_again(trial)
    assert_equals_the_plain_loop(trial)


@pytest.mark.parametrize("recipe", ["own class", "by hand", "average"])
def test_a_new_trainer_takes_on_all_that_the_loop_keeps(following, recipe):
    """In the end only trainers that joined are left, so the result rests on what they got."""
    keys = {"mode": DETERMINISTIC, "params": {"recipe": recipe, "pace": 0.1}}
    calm = following(recipe, 900, **keys)
    hurry(calm)

    trial = following(recipe, 900, **keys)
    first = trial.advance(0, trainers=3).values()
    trial.open_gate()
    for count, trainer in enumerate(first, start=3):
        wait_for(lambda count=count: len(trainers_seen(trial)) == count)
        trainer.kill()
    wait_for(lambda: len(trainers_seen(trial)) == 6)
    hurry(trial)
    assert not trial.told("notice", "rolling back")
    assert_same_bits(trial, calm)


def trainers_seen(trial):
    return {visit.pid for visit in trial.visits()}


def hurry(trial):
    (trial.folder / "hurry").touch()
    return trial.finish()


def assert_same_bits(trial, calm):
    torch.testing.assert_close(trial.run.state_dict(), calm.run.state_dict(), rtol=0, atol=0)
    assert losses(trial) == losses(calm)


def test_the_worker_that_saves_for_a_joiner_may_die(following):
    trial = following("average", 900, params={"recipe": "average", "pace": 0.1})
    trial.advance(0, trainers=3)
    trainers = list(trial.advance(9, trainers=3).values())
    (trial.folder / "hold-saves").touch()
    trainers[0].kill()
    trial.open_gate()
    giver = int(wait_for(lambda: next(trial.folder.glob("*.saving"), None)).stem)
    next(trainer for trainer in trainers if trainer.pid == giver).kill()
    (trial.folder / "hold-saves").unlink()
    wait_for(lambda: len(trainers_seen(trial)) == 5)
    hurry(trial)
    assert not trial.told("notice", "rolling back")
    assert_equals_the_plain_loop(trial)


def test_a_worker_may_die_while_its_step_is_half_summed(rig, counting):
    trial = counting("summing", 60, transport="network").start()
    trial.advance(0, trainers=3)
    _, trainer = trial.advance(30, trainers=3).popitem()
    with frozen([rig.process(trial.run.info().servers[1])]):
        trial.move_gate(33)  # shard 0 gets every push, and sends its part of the mean
        wait_for(lambda: {30, 31, 32} <= {visit.batch for visit in trial.visits()})
        trainer.kill()
    trial.finish()
    assert trial.miscounted() == {}


def test_a_deterministic_run_ends_with_the_same_bits_whatever_dies(rig, classifying):
    recipe = {
        "mode": DETERMINISTIC,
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
    trial.advance(99)
    for worker in WORKERS:
        rig.end(worker)
    for batch, shard in ((129, 1), (174, 0)):
        trial.advance(batch)
        rig.await_whole()
        with trial.expecting("notice", "was lost"):
            rig.end(wait_for(lambda: trial.run.info().servers)[shard])
    kill_worker(trial, 231)
    result = trial.finish()
    assert (result.loss, result.eval) == (expected.loss, expected.eval)
    assert_same_bits(trial, calm)


def test_the_last_worker_hands_the_state_in_before_it_leaves(rig, following):
    trial = following("own class", 600, params={"recipe": "own class", "pace": 0.05}, workers=1)
    [worker] = trial.advance(12)
    trial.open_gate()
    with trial.expecting("worker_left", "left", worker):
        rig.end(worker, signal.SIGTERM)
    hurry(trial)
    assert len(trainers_seen(trial)) == 2
    assert sorted(visit.batch for visit in trial.visits()) == list(range(600))


def test_a_pause_keeps_all_that_the_loop_keeps(following):
    keys = {"mode": DETERMINISTIC, "params": {"recipe": "by hand", "pace": 0.1}}
    calm = following("by hand", 300, **keys)
    hurry(calm)

    trial = following("by hand", 300, **keys)
    trial.advance(12)
    trial.open_gate()
    trial.run.pause()
    wait_for(lambda: trial.run.info().state == "paused")
    assert 4 <= trial.run.info().steps < 100
    trial.run.resume()
    hurry(trial.start(trial.run))
    assert_same_bits(trial, calm)


def test_a_frozen_worker_does_not_make_the_servers_grow(rig, counting):
    trial = counting(
        "summing", 450, batch_size=8192, checkpoint=NO_CHECKPOINTS, transport="network"
    )
    worker, _ = trial.start().advance(0, trainers=3).popitem()
    servers = [rig.process(name) for name in trial.run.info().servers]
    with frozen(rig.family(worker)):
        sizes = []
        for batch in (60, 420):
            trial.advance(batch, trainers=2)
            sizes.append(sum(server.memory_info().rss for server in servers))
    gradient_bytes = 4 * trial.samples
    assert sizes[1] - sizes[0] < 8 * gradient_bytes  # in 120 steps
    trial.finish()
    assert trial.miscounted() == {}
