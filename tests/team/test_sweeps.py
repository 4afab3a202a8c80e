"""Sweeps on a real cluster."""

import csv
import json
import runpy
import signal
import subprocess

import pytest
import safetensors.torch
import torch

import rainband
from tests.support.commands import SCRIPTS, write_model
from tests.support.waiting import wait_for
from tests.support.web import request

MODEL = """
import os, time

def compute_loss(model, batch, params):
    while os.path.exists(params.get("brake", "")):
        time.sleep(0.01)
    if os.path.exists(params.get("curse", "")):
        raise ValueError("cursed")
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
GRID = {"goal": "loss", "space": {"solver.lr": [0.3, 0.1, 0.01], "batch_size": [16, 32]}}


@pytest.fixture
def brake(tmp_path):
    """Trials wait for as long as this file exists."""
    yield tmp_path / "brake"
    (tmp_path / "brake").unlink(missing_ok=True)


@pytest.fixture
def write_sweep(client, tmp_path, brake):
    def write_sweep(sweep=GRID, **keys):
        keys = {"model": "model.py", "params": {"brake": str(brake)}, "sweep": sweep} | keys
        (tmp_path / "sweep.json").write_text(json.dumps(keys))
        return tmp_path / "sweep.json"

    write_model(tmp_path, MODEL)
    yield write_sweep
    for info in client.sweeps():
        if info.is_active:
            client.find_sweep(info.id).stop()


def read_trials(out):
    with (out / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_grid_gives_the_same_figures_in_all_four_ways(write_sweep, cli, tmp_path):
    write_sweep(workers=2, deterministic=True)
    tables = []
    for execution in ("sequential", "simultaneous"):
        command = f"sweep sweep.json --set sweep.execution={execution}"
        assert "completed: 6 completed\nbest: trial" in cli(f"{command} --out {execution}").out
        job = cli(f"{command} --detach").out.strip()
        assert cli(f"sweeps watch {job}").status == 0
        assert cli(f"sweeps export {job} --out {job}").status == 0
        tables += [read_trials(tmp_path / out) for out in (execution, job)]
    columns = ("trial", "solver.lr", "batch_size", "loss", "steps")
    first, *others = ([[row[name] for name in columns] for row in table] for table in tables)
    assert others == [first] * 3
    losses = [float(row["loss"]) for row in tables[0]]
    assert (len(set(losses)), losses) == (6, sorted(losses))

    best = tmp_path / "sequential" / "best"
    assert cli(f"train {best}/spec.yaml --out again").status == 0
    weights = [
        safetensors.torch.load_file(out / "model.safetensors") for out in (best, tmp_path / "again")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert "already holds a sweep" in cli("sweep sweep.json --out sequential").err


def test_on_two_workers_two_run_and_the_rest_outlast_a_coordinator_restart(
    write_sweep, rig, client, cli, brake
):
    for name in ("worker-2", "worker-3"):
        client.drain(name)
    brake.touch()
    sweep = client.sweep(write_sweep())
    wait_for(lambda: sweep.info().counts == {"running": 2, "queued": 4})
    wait_for(lambda: all(t.total_steps for t in sweep.info().trials if t.run_id))
    wait_for(lambda: not any(t.reason for t in sweep.info().trials if t.run_id))
    shown = cli(f"sweeps show {sweep.name}").out
    assert shown.endswith("2 running, 4 queued\nowner: admin\n")
    assert shown.count("waiting for room: the cluster has 2 workers") == 4
    rig.end("coordinator")
    rig.await_whole()
    assert sweep.info().counts == {"running": 2, "queued": 4}
    assert sum(node.drained for node in client.nodes()) == 2
    brake.unlink()
    assert sweep.wait(90).counts == {"completed": 6}
    assert sum(run.sweep_id == sweep.id for run in client.runs()) == 6


@pytest.mark.parametrize(
    ("settings", "workers", "held"),
    [({"execution": "sequential"}, 3, [3]), ({}, 2, [2, 2]), ({"pool_size": 3}, 4, [3])],
)
def test_trials_hold_what_they_ask_for_within_the_pool(
    write_sweep, client, brake, settings, workers, held
):
    brake.touch()
    sweep = client.sweep(write_sweep(GRID | settings, workers=workers))
    wait_for(lambda: sweep.info().counts.get("running") == len(held))
    wait_for(
        lambda: [len(run.workers) for run in client.runs(states=["running", "queued"])] == held
    )


def test_trials_fail_stop_and_restart_singly(write_sweep, rig, client, cli, brake, tmp_path):
    (curse := tmp_path / "curse").touch()
    brake.touch()
    space = {"params.curse": [str(curse), "b", "c"]}
    sweep = client.sweep(write_sweep({"execution": "sequential", "space": space}, name="singly"))
    assert cli("sweeps stop singly --trial 3").out == "trial 3 is stopping\n"
    assert "stop it first" in cli("sweeps restart singly 2").err
    assert "stop it first" in cli("sweeps delete singly").err
    brake.unlink()
    done = sweep.wait(90)
    assert [(t.number, t.state) for t in done.trials] == [
        (2, "completed"),
        (1, "failed"),
        (3, "stopped"),
    ]
    assert (done.state, done.trials[1].failure) == ("completed", "ValueError: cursed")

    curse.unlink()
    assert cli("sweeps restart singly 1").status == 0
    client.run("singly-2").delete()
    trials = {trial.number: trial for trial in sweep.wait(90).trials}
    assert (trials[1].run_name, trials[1].score) == ("singly-1.2", trials[2].score)
    assert sweep.export(tmp_path / "out").best.number == 1
    assert "has no trial 9" in cli("sweeps restart singly 9").err
    assert cli("sweeps delete singly").status == 0
    assert not [run for run in client.runs() if run.sweep_id == sweep.id]
    assert not list(rig.cluster.state.rglob(sweep.id))
    with pytest.raises(rainband.NotFoundError):
        sweep.info()


ENDLESS = {"epochs": 1_000_000, "eval": {"interval": 3, "batches": 1}, "batch_size": 8}
OWN_LOOP = """
def train_loop(run):
    for inputs, labels in run.batches():
        loss = nn.functional.cross_entropy(run.model(inputs), labels)
        loss.backward()
        run.step(loss)
    if run.is_lead:
        (run.files / "last.txt").write_text("done")
"""


def begun(client, sweep):
    return client.run(wait_for(lambda: [t for t in sweep.info().trials if t.steps > 3])[0].run_id)


@pytest.mark.parametrize(
    ("mode", "code"),
    [
        ({"optimizer_on": "servers"}, ""),
        ({"optimizer_on": "workers"}, ""),
        *(
            pytest.param(mode, code, marks=pytest.mark.long)
            for mode, code in [
                ({"optimizer_on": "servers"}, OWN_LOOP),
                ({"optimizer_on": "workers"}, OWN_LOOP),
                *(({"type": t}, "") for t in ("downpour", "elastic", "averaging", "diloco")),
            ]
        ),
    ],
    ids=lambda value: next(iter(value.values())) if isinstance(value, dict) else bool(value),
)
def test_a_paused_trial_that_is_stopped_is_scored_by_its_weights(
    write_sweep, client, tmp_path, mode, code
):
    model_file = write_model(tmp_path, code)
    sweep = client.sweep(write_sweep({"space": {"seed": [1]}}, mode=mode, workers=2, **ENDLESS))
    run = begun(client, sweep)
    run.pause()
    paused = run.wait(60)
    weights = paused.state_dict()
    sweep.stop()
    info = sweep.wait(60)
    assert (info.state, info.best.steps, info.best.eval_step) == ("stopped", paused.steps, None)
    torch.testing.assert_close(run.state_dict(), weights, rtol=0, atol=0)
    inputs, labels = runpy.run_path(str(model_file))["eval_data"]().tensors
    outputs = torch.nn.functional.linear(inputs, weights["weight"], weights["bias"])
    loss = torch.nn.functional.cross_entropy(outputs, labels).item()
    assert info.best.score == pytest.approx(loss, rel=1e-4)
    run.save_files(tmp_path)
    assert (tmp_path / "files" / "last.txt").exists() == bool(code)


@pytest.mark.long
def test_only_a_stop_that_says_so_takes_a_waiting_trials_evaluation(write_sweep, rig, client, cli):
    def press(path, **form):
        bearer = {"Authorization": f"Bearer {rig.cluster.token}"}
        return request(rig.cluster.console_link(), path, form or None, **bearer)

    sweep = client.sweep(write_sweep({"space": {"seed": [1, 2]}}, **ENDLESS))
    wait_for(lambda: all(trial.steps > 3 for trial in sweep.info().trials))
    for worker in rig.workers:
        client.drain(worker)
    wait_for(lambda: not any(run.workers for run in client.runs(states=["running"])))
    page, runs = f"/sweeps/{sweep.id}", [f"/runs/{t.run_id}" for t in sweep.info().trials]
    wait_for(lambda: b">2 waiting<" in press(page).content)
    assert b">2 waiting<" in press("/sweeps").content
    assert ": 2 waiting\n" in cli(f"sweeps show {sweep.id}").out

    sweep.stop()
    wait_for(lambda: all("once it is evaluated" in t.reason for t in sweep.info().trials))
    sweep.stop()
    for path, form in ((page, {}), (page, {"trial": 1}), *((run, {}) for run in runs)):
        assert press(path, verb="stop", **form).status == 303
        assert b">Skip evaluation<" in press(path).content
    assert "stopped" not in sweep.info().counts
    press(page, verb="skip", trial=2)
    client.undrain(rig.workers[0])
    info = sweep.wait(60)
    assert [(t.number, t.score is not None) for t in info.trials] == [(1, True), (2, False)]

    late = press(page, verb="stop", trial=1)
    assert (late.status, b"it is over" in late.content) == (409, True)
    assert b'id="trial-1"' in late.content


def test_a_stopped_trial_without_eval_data_wins_and_its_restart_is_warned_of(
    write_sweep, client, cli, brake, tmp_path
):
    write_model(tmp_path, MODEL + "del eval_data")
    sweep = client.sweep(
        write_sweep({"space": {"epochs": [1, 1_000_000]}}, name="plain", solver={"lr": 0.1})
    )

    def is_ahead():
        first, second = sweep.info().trials
        return second.state == "completed" and first.score and first.score < second.score / 4

    wait_for(is_ahead)
    sweep.stop()
    best = sweep.wait(60).best
    assert (best.number, best.score) == (2, client.run("plain-2").info().loss)
    brake.touch()
    assert "the best so far, is no longer ranked" in cli("sweeps restart plain 2").err
    sweep.stop(2)
    brake.unlink()
    assert sweep.wait(60).state == "completed"
    assert "its weights are in the run plain-2" in cli("sweeps show plain").out
    client.run("plain-2").delete()
    assert not sweep.info().notes


def test_a_bayesian_sweep_tries_nothing_twice_and_ends_with_its_space(write_sweep, cli):
    space = {"solver.lr": [0.3, 0.01], "epochs": {"low": 1, "high": 2}}
    write_sweep({"strategy": "bayesian", "trials": 6, "goal": "acc", "space": space}, name="tpe")
    assert "no trial reports acc, which is the sweep's goal; they" in cli("sweep sweep.json").out
    trials = cli("sweeps show tpe --json").json["trials"]
    assert sorted(tuple(t["values"].values()) for t in trials) == [
        (0.01, 1),
        (0.01, 2),
        (0.3, 1),
        (0.3, 2),
    ]


@pytest.mark.long
def test_ctrl_c_stops_an_embedded_sweep_and_keeps_its_results(write_sweep, tmp_path, monkeypatch):
    write_sweep({"execution": "sequential", "space": {"epochs": [1, 1_000_000, 2]}})
    monkeypatch.delenv("RAINBAND_ADDRESS")
    command = [SCRIPTS / "rainband", "sweep", "sweep.json", "--out", "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("trial 2 running"))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    states = {row["trial"]: row["state"] for row in read_trials(tmp_path / "out")}
    assert states == {"1": "completed", "2": "stopped", "3": "stopped"}
    assert (tmp_path / "out" / "best" / "model.safetensors").exists()
