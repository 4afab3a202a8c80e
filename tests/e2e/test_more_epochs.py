"""A run that is given a greater length goes on with its optimizer's state."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import rainband
from rainband.security import Security
from tests.support.commands import run_train, write_model

ADAM = {"batch_size": 8, "solver": {"type": "adam", "lr": 0.05}}
MODES = {
    "servers": {"optimizer_on": "servers"},
    "workers": {"optimizer_on": "workers"},
    "averaging": {"type": "averaging", "sync_freq": 4},
}


def losses(run):
    return {point.step: point.values["loss"] for point in run.metrics() if point.kind == "train"}


def extended(run, **length):
    run.resume(**length)
    result = run.wait(timeout=90)
    assert result.state == "completed", result.failure
    return result


@pytest.mark.parametrize("mode", MODES)
def test_two_epochs_extended_to_four_equal_four(train, tmp_path, mode):
    # Which replica takes which batch depends on timing, so averaging has one.
    keys = ADAM | {"mode": MODES[mode], "workers": 1 if mode == "averaging" else 2, "shards": 2}
    model = write_model(tmp_path)
    whole, run = train(model, epochs=4, **keys), train(model, epochs=2, **keys)
    result, expected = extended(run, epochs=4), whole.info()
    torch.testing.assert_close(run.state_dict(), whole.state_dict(), rtol=0, atol=1e-6)
    assert (result.steps, result.total_steps, result.samples) == (expected.steps,) * 2 + (256,)
    assert (result.eval, result.eval_step) == (pytest.approx(expected.eval, rel=1e-5), None)
    assert losses(run) == pytest.approx(losses(whole), rel=1e-5)
    evaluated = [point.step for point in run.metrics() if point.kind == "eval"]
    assert evaluated == [result.steps // 2, result.steps]


def rates(run):
    return {point.step: point.values["lr"] for point in run.metrics() if point.kind == "train"}


@pytest.mark.parametrize("side", ["servers", "workers"])
def test_a_scheduler_is_built_for_the_new_length(train, tmp_path, side):
    changes = """
        def build_scheduler(optimizer, total_steps):
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps)
    """
    model, keys = write_model(tmp_path, changes), {"batch_size": 8, "mode": MODES[side]}
    whole, run = train(model, epochs=2, **keys), train(model, epochs=1, **keys)
    extended(run, epochs=2)
    assert list(rates(run).values())[8:] == pytest.approx(list(rates(whole).values())[8:])


def test_a_loops_own_one_cycle_holds_its_last_rate(train, tmp_path):
    changes = """
        def train_loop(run):
            optimizer = torch.optim.SGD(run.model.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, run.total_steps)
            run.keep(optimizer=optimizer, scheduler=scheduler)
            for step in run.steps():
                for inputs, labels in step:
                    step.backward(nn.functional.cross_entropy(run.model(inputs), labels))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                torch.save(scheduler.state_dict(), run.files / "scheduler.pt")
    """
    run = train(write_model(tmp_path, changes), batch_size=8)
    extended(run, epochs=2)
    assert len(set(list(rates(run).values())[8:])) == 1
    assert any("the rate stays where it ended" in event.text for event in run.logs())


def test_early_stopping_is_no_obstacle_if_the_last_weights_were_the_best(train, tmp_path):
    keys = ADAM | {"mode": MODES["workers"], "early_stopping": {"patience": 9}}
    run = train(write_model(tmp_path), eval={"interval": 4}, **keys)
    assert run.info().best_step == 8
    assert extended(run, epochs=2).best_step == 16


def test_a_run_that_kept_no_optimizer_state_is_refused(train, tmp_path):
    run = train(write_model(tmp_path), checkpoint={"resumable": False})
    with pytest.raises(rainband.StateError, match=f"resumable is false.*--weights run:{run.id}"):
        run.resume(epochs=2)
    with pytest.raises(rainband.SpecError, match="epochs is 0"):
        run.resume(epochs=0)
    assert run.info().state == "completed"


def test_train_pauses_a_detached_run_to_extend_it(cluster, client, tmp_path):
    brake = tmp_path / "brake"
    changes = f"""
        import os, time

        def compute_loss(model, batch):
            time.sleep(0.1 * os.path.exists({str(brake)!r}))
            return nn.functional.cross_entropy(model(batch[0]), batch[1])
    """
    security = Security(token=cluster.token)
    keys = {"out": tmp_path / "out", "address": cluster.address, "security": security}
    model, said = write_model(tmp_path, changes), []

    def detach(event):
        if event.run and event.run.steps:
            raise KeyboardInterrupt

    def release(event):
        said.append(event.text)
        if event.text.startswith("resuming"):
            brake.unlink()

    brake.touch()
    with pytest.raises(KeyboardInterrupt):
        rainband.train(model, max_steps=100, progress=detach, **keys)
    result = rainband.train(model, max_steps=120, progress=release, resume=True, **keys)
    assert (result.state, result.steps) == ("completed", 120)
    assert "pausing the run, to change its length" in said
    assert "extended from 100 to 120 steps (max_steps 120)" in said


@pytest.mark.long
def test_the_command_extends_a_completed_folder(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = train(write_model(tmp_path), epochs=4, **ADAM)
    command, out = ["model.py", "--batch-size", "8", "--lr", "0.05"], Path("runs/model")
    assert run_train(*command, "--epochs", "2").returncode == 0
    again = run_train(*command, "--epochs", "2", "--resume")
    assert (again.returncode, "give a larger --epochs" in again.stderr) == (2, True)

    done = run_train(*command, "--epochs", "4", "--resume")
    assert done.returncode == 0, done.stderr
    assert "extended from 16 to 32 steps" in done.stderr
    assert "the fixed rate policy goes on as it was" in done.stderr
    weights = safetensors.torch.load_file(out / "model.safetensors")
    torch.testing.assert_close(weights, whole.state_dict(), rtol=0, atol=1e-6)
    assert json.loads((out / "summary.json").read_text())["spec"]["epochs"] == 4
    kept = [path for path in (out / ".rainband").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in kept) < 200_000
    assert sum(path.name == "manifest.json" for path in kept) == 2  # as checkpoint.keep says
