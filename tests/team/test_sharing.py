"""Runs that share workers and servers, and what is done to them on the way."""

import json
import signal

import pytest
import safetensors.torch
import torch

import rainband
from rainband_coordinator.store.database.history import KEPT_LINES
from tests.support.commands import write_model
from tests.support.waiting import wait_for

BATCHES = 240
_UNDISTURBED = {}


@pytest.fixture
def undisturbed(held):
    """The weights after `BATCHES`, from a run that had the cluster to itself."""
    if not _UNDISTURBED:
        trial = held(BATCHES)
        trial.finish()
        _UNDISTURBED.update(trial.run.state_dict())
    return _UNDISTURBED


def assert_same_bits(run, expected):
    torch.testing.assert_close(run.state_dict(), expected, rtol=0, atol=0)


def holds(trial, count):
    return wait_for(lambda: len(trial.run.info().workers) == count)


def creep_until(trial, condition):
    """A worker can leave only between batches, so the gate moves on until the condition holds."""

    def step():
        if trial.held():
            trial.move_gate(trial.gate + 4)
        return condition()

    wait_for(step)


@pytest.fixture
def slow(held):
    return lambda **spec: held(BATCHES, pace=0.05, **spec)


def hurry(trial):
    (trial.folder / "hurry").touch()
    return trial.finish()


def test_a_run_gives_up_half_for_an_equal_and_takes_it_back(undisturbed, slow, held):
    first = slow()
    before = first.advance(8, trainers=4)
    second = held(16)
    creep_until(first, lambda: len(second.run.info().workers) == 2)
    kept = first.advance(first.gate + 4, trainers=2)
    assert kept.items() < before.items()  # the very same processes
    assert len(first.run.info().workers) == 2
    second.finish()
    first.advance(first.gate + 4, trainers=4)
    hurry(first)
    assert not first.told("notice", "continuing from")
    assert_same_bits(first.run, undisturbed)


def test_a_higher_priority_takes_all_and_the_other_says_why_it_waits(undisturbed, slow, held, cli):
    first = slow(min_workers=2)
    first.advance(8, trainers=4)
    urgent = held(16, priority=5, name="urgent")
    creep_until(first, lambda: len(urgent.run.info().workers) == 4)
    reason = "it needs 2 and the cluster has 4, but they are busy with urgent (priority 5)"
    assert reason in cli(f"show {first.run.id[:8]}").out
    urgent.finish()
    hurry(first)
    assert_same_bits(first.run, undisturbed)


def test_scaling_and_draining_change_the_nodes_and_not_the_weights(undisturbed, slow, cli, client):
    trial = slow()
    trial.advance(8, trainers=4)
    assert cli(f"scale {trial.run.name} 1").out == f"{trial.run.name} may hold 1 worker\n"
    creep_until(trial, lambda: len(trial.run.info().workers) == 1)
    [worker], [server] = trial.run.last_seen.workers, trial.run.last_seen.servers
    assert cli(f"drain {worker} --no-wait").out == f"{worker} is draining\n"
    trial.run.scale(4)
    creep_until(trial, lambda: worker not in trial.run.info().workers)
    holds(trial, 3)

    trial.advance(trial.gate + 4, trainers=3)
    steps = trial.run.info().steps
    assert cli(f"drain {server}").out == f"{server} is drained\n"
    assert wait_for(lambda: trial.run.info().servers) != (server,)
    assert trial.run.last_seen.steps >= steps
    assert {node["name"] for node in cli("nodes --json").json if node["drained"]} == {
        worker,
        server,
    }
    assert cli(f"drain {worker} --undo").status == 0
    holds(trial, 4)
    hurry(trial)
    assert not trial.told("notice", "rolling back")
    assert_same_bits(trial.run, undisturbed)


@pytest.mark.long
def test_a_pause_outlasts_a_restart_of_every_service(undisturbed, held, rig, cli, client):
    trial = held(BATCHES)
    trial.advance(100)
    assert f"{trial.run.name} paused: 25 steps" in cli(f"pause {trial.run.name}").out
    old = {name: rig.process(name) for name in rig.cluster.pids}
    for process in old.values():
        process.send_signal(signal.SIGKILL)
    for name, process in old.items():
        rig.successor(name, process)
    rig.await_whole()
    trial.open_gate()
    assert cli(f"resume {trial.run.name}").out == f"{trial.run.name} resumed from step 25\n"
    assert trial.run.wait(90).state == "completed"
    assert_same_bits(trial.run, undisturbed)


def test_an_export_in_mid_run_and_a_stop_have_the_weights_of_their_step(held, cli, tmp_path):
    short = held(BATCHES, max_steps=10)
    short.outcome()
    trial = held(BATCHES)
    trial.advance(40)
    wait_for(lambda: trial.run.info().steps == 10)
    assert cli(f"export {trial.run.id} --out now").out == "model: now/model.safetensors\n"
    exported = safetensors.torch.load_file(tmp_path / "now" / "model.safetensors")
    assert_same_bits(short.run, exported)
    assert json.loads((tmp_path / "now" / "summary.json").read_text())["steps"] == 10
    assert cli(f"export {trial.run.id} --out now").status == 2

    assert cli(f"stop {trial.run.id} --no-wait").out == f"{trial.run.name} is stopping\n"
    wait_for(lambda: trial.run.info().reason == "evaluating")
    result = trial.outcome()
    assert (result.state, result.steps, result.eval) == ("stopped", 10, short.run.info().eval)
    assert_same_bits(trial.run, exported)


def test_shards_go_to_the_least_loaded_server(held):
    first, second = held(8, workers=1), held(8, workers=1)
    servers = [wait_for(lambda t=trial: t.run.info().servers) for trial in (first, second)]
    assert sorted(servers) == [("server-0",), ("server-1",)]


def test_a_crash_and_endless_output_harm_no_other_run(undisturbed, held, client, tmp_path):
    def submit(name, body):
        (tmp_path / name).mkdir()
        return client.submit(
            write_model(tmp_path / name, f"def compute_loss(model, batch): {body}")
        )

    hush = tmp_path / "hush"
    is_hushed = f"__import__('pathlib').Path({str(hush)!r}).exists"
    noisy = submit("noisy", f"[print('noise ' * 500) for _ in iter({is_hushed}, True)]")
    crashing = submit("crashing", "__import__('ctypes').string_at(0)")
    wait_for(lambda: any("lines left out" in event.text for event in noisy.logs(tail=5)))
    trial = held(BATCHES)
    trial.finish()
    assert_same_bits(trial.run, undisturbed)
    assert "signal 11" in crashing.wait(60).failure.message
    assert not [event for event in trial.run.logs() if event.kind == "output"]
    assert 0 < sum(event.kind == "output" for event in noisy.logs()) < KEPT_LINES
    hush.touch()  # or the next test would wait for its trainer to be killed


def test_a_listener_hears_every_event_in_order_and_its_errors_reach_the_future(client, tmp_path):
    run, heard = client.submit(write_model(tmp_path, "print('hello')")), []
    assert run.listen(heard.append).result(60).state == "completed"
    stored = [event for event in run.watch() if not event.run]
    assert [event for event in heard if not event.run] == stored
    assert "hello" in [event.text for event in stored]
    assert isinstance(run.listen(lambda event: 1 / 0).exception(60), ZeroDivisionError)


def test_closing_a_client_ends_its_listeners(held):
    trial = held(8)
    with rainband.Client() as client:
        heard = []
        future = client.run(trial.run.id).listen(heard.append)
        wait_for(lambda: heard)
    assert "closed" in str(future.exception(30))
    assert "reconnecting" not in [event.kind for event in heard]
