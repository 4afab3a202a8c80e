"""A run's checkpoints: listing them, exporting one, going on from one, and evaluating one."""

import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import rainband
from tests.support.commands import write_model
from tests.support.scripts import write_script

KEYS = {"batch_size": 8, "shuffle": False, "checkpoint": {"interval": 2, "keep": 100}}
OPENING = """
def build_model():
    torch.manual_seed(0)
    return nn.Linear(4, 2)
"""


def plain(inputs, model, optimizer, rates):
    for step, rate in enumerate(rates):
        rows = inputs[step % 8 * 8 :][:8]
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        F.cross_entropy(model(rows), (rows[:, 0] > 0).long()).backward()
        optimizer.step()
    return model.state_dict()


def of_model_file(rates):
    torch.manual_seed(0)
    model, inputs = (
        torch.nn.Linear(4, 2),
        torch.randn(64, 4, generator=torch.Generator().manual_seed(0)),
    )
    return plain(inputs, model, torch.optim.Adam(model.parameters()), rates)


def of_script(rates):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    return plain(torch.randn(64, 4), model, torch.optim.Adam(model.parameters()), rates)


def finished(run):
    result = run.wait(60)
    assert result.state == "completed", result.failure
    return run


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("side", ["workers", "servers"])
def test_a_run_goes_on_from_any_checkpoint_at_another_rate(cli, client, tmp_path, side):
    model, keys = write_model(tmp_path, OPENING), KEYS | {"solver": {"type": "adam", "lr": 0.1}}
    old = finished(client.submit(model, **keys, mode={"optimizer_on": side}))
    steps = [each["step"] for each in cli(f"checkpoints {old.id} --json").json]
    assert steps == sorted(set(steps))
    assert (len(steps) > 1, steps[-1]) == (True, 8)
    assert "all state" in cli(f"checkpoints {old.id}").out
    step = steps[-2]
    assert cli(f"export {old.id} --step {step} --out early").status == 0
    assert_equal(
        safetensors.torch.load_file("early/model.safetensors"), of_model_file([0.1] * step)
    )
    assert "has no checkpoint at step 99" in cli(f"export {old.id} --step 99 --out late").err

    keys["solver"] = {"type": "adam", "lr": 0.02}
    new = client.submit(model, **keys, continue_from=f"{old.name}@{step}", epochs=2, workers=2)
    old.delete()
    assert_equal(finished(new).state_dict(), of_model_file([0.1] * step + [0.02] * (16 - step)))
    assert [point.step for point in new.metrics() if point.kind == "train"] == list(range(1, 17))


SCHEDULED = """
import sys
optimizer = torch.optim.Adam(model.parameters(), float(sys.argv[1]))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, float(sys.argv[2]))
run, count = rainband.prepare(model, data), 0
for epoch in run.epochs():
    for step in epoch:
        for inputs, labels in step:
            step.backward(F.cross_entropy(model(inputs), labels))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        count += 1
if run.is_lead:
    with (run.files / "counts").open("a") as file:
        print(count, file=file)
"""


@pytest.mark.parametrize(("rate", "gamma"), [(0.1, 0.9), (0.05, 0.9), (0.1, 0.8)])
def test_a_scripts_new_settings_go_before_the_checkpoints(client, tmp_path, rate, gamma):
    script, keys = write_script(tmp_path, SCHEDULED), KEYS | {"script": True}
    old = finished(client.submit(script, args=[0.1, 0.9], **keys))
    script = script.rename(tmp_path / "mended.py")
    new = finished(
        client.submit(script, args=[rate, gamma], continue_from=old.id, epochs=2, **keys)
    )
    new.resume(epochs=3)
    rates = [0.1 * 0.9**n for n in range(8)] + [rate * gamma**n for n in range(8, 24)]
    assert_equal(finished(new).state_dict(), of_script(rates))
    new.save_files(tmp_path)
    assert (tmp_path / "files/counts").read_text().split() == ["8", "16", "24"]


RESCHEDULED = """
import sys
from torch.optim.lr_scheduler import *
optimizer = torch.optim.Adam(model.parameters(), 0.1)
kind, scheduler, renamed = sys.argv[1], None, None
if kind == "falling":
    scheduler = LinearLR(optimizer, 1.0, 0.0, 8)
if kind == "function":
    scheduler = LambdaLR(optimizer, lambda n: 0.9**n)
if kind == "renamed":
    renamed = ExponentialLR(optimizer, 0.9)
run = rainband.prepare(model, data)
for step in run.steps():
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
    optimizer.zero_grad()
    if scheduler or renamed:
        (scheduler or renamed).step()
"""


@pytest.mark.parametrize("mode", ["synchronous", "averaging"])
def test_a_scheduler_may_be_replaced_renamed_or_removed(client, tmp_path, mode):
    script, keys = write_script(tmp_path, RESCHEDULED), KEYS | {"script": True, "mode": mode}
    old = finished(client.submit(script, args=["falling"], **keys))
    for kind, gamma in {"function": 0.9, "renamed": 0.9, "none": 1}.items():
        new = finished(client.submit(script, args=[kind], continue_from=old.id, epochs=2, **keys))
        rates = [0.1 * (1 - n / 8) for n in range(8)] + [0.1 * gamma**n for n in range(8, 16)]
        assert_equal(new.state_dict(), of_script(rates))


def test_a_model_files_new_scheduler_begins_at_the_checkpoints_step(client, tmp_path):
    keys = KEYS | {"solver": {"type": "adam", "lr": 0.1}, "mode": {"optimizer_on": "workers"}}
    old = finished(client.submit(write_model(tmp_path, OPENING), **keys))
    added = """
def build_scheduler(optimizer, total_steps):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
"""
    model = write_model(tmp_path, OPENING + added)
    new = finished(client.submit(model, **keys, continue_from=old.id, epochs=2))
    assert_equal(new.state_dict(), of_model_file([0.1] * 8 + [0.1 * 0.9**n for n in range(8, 16)]))


def test_tensors_may_not_change_their_groups(client, tmp_path):
    groups = '[{"params": [p]} for p in list(model.parameters())[:: int(sys.argv[2])]]'
    script = write_script(tmp_path, RESCHEDULED.replace("model.parameters()", groups))
    old = finished(client.submit(script, script=True, args=["none", 1], **KEYS))
    new = client.submit(
        script, script=True, args=["none", -1], continue_from=old.id, epochs=2, **KEYS
    )
    assert "other tensors in its groups" in new.wait(60).failure.message


@pytest.mark.parametrize("side", ["workers", "servers"])
def test_patience_and_a_new_rate_begin_afresh(client, tmp_path, side):
    never_better = {"metric": "loss", "direction": "max", "patience": 0}
    keys = KEYS | {"mode": {"optimizer_on": side}, "eval": {"interval": 2}, "epochs": 9}
    keys["early_stopping"] = never_better | {"patience": 2, "keep": "last"}
    model, solver = write_model(tmp_path, OPENING), {"type": "adam", "plateau": never_better}
    old = finished(client.submit(model, **keys, solver=solver | {"lr": 0.1}))
    new = finished(client.submit(model, **keys, solver=solver | {"lr": 0.05}, continue_from=old.id))
    rates = [0.1] * 4 + [0.01] * 2 + [0.05] * 2 + [0.005] * 2
    assert_equal(new.state_dict(), of_model_file(rates))


@pytest.mark.parametrize("mode", ["downpour", "elastic", "averaging", "diloco"])
def test_the_other_modes_go_on_as_a_longer_run_would(client, tmp_path, mode):
    model = write_model(tmp_path, OPENING)
    kind = {"type": mode} | ({"sync_freq": 4, "delay": 1} if mode == "diloco" else {})
    kind |= {"damping": "none"} if mode == "downpour" else {}
    old = finished(client.submit(model, **KEYS, mode=kind))
    new = finished(client.submit(model, **KEYS, mode=kind, continue_from=old.id, epochs=2))
    old.resume(epochs=2)
    assert new.last_seen.samples == 128
    if mode != "elastic":  # whose exchanges land when they happen to arrive
        assert_equal(new.state_dict(), finished(old).state_dict())


def test_what_gives_a_checkpoint_its_meaning_must_stay(client, tmp_path):
    model = write_model(tmp_path, OPENING)
    old = finished(client.submit(model, **KEYS))
    for keys, why in (
        ({"batch_size": 4, "epochs": 2}, "batch_size was 8 and is now 4"),
        ({"solver": "sgd", "epochs": 2}, "the optimizer was Adam and is now SGD"),
        ({}, "give a larger --epochs"),
    ):
        assert (
            why
            in client.submit(model, **KEYS | keys, continue_from=old.id).wait(60).failure.message
        )
    bare = finished(client.submit(model, checkpoint={"resumable": False}))
    with pytest.raises(rainband.SpecError, match=f"no optimizer state.*--weights run:{bare.id}"):
        client.submit(model, continue_from=bare.id)
    with pytest.raises(rainband.SpecError, match="continue_from is for one run"):
        client.add_model("heir", model, continue_from=old.id)


def test_evaluate_gives_the_runs_final_scores_from_a_file_a_url_or_the_run(cli, client, tmp_path):
    model = write_model(tmp_path, OPENING)
    run = finished(client.submit(model, **KEYS))
    url = f"file://{tmp_path}/bucket/out"
    assert cli(f"export {run.id} --out {url}").out == f"model: {url}/model.safetensors\n"
    assert not (tmp_path / "file:").exists()
    for weights in ("bucket/out/model.safetensors", f"{url}/model.safetensors", f"run:{run.id}@8"):
        scores = cli(f"evaluate {model} --weights {weights} --json").json
        assert scores == pytest.approx(run.last_seen.eval, abs=1e-6)
    assert "evaluate needs --weights" in cli(f"evaluate {model}").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("backup s4://bucket/x", "has the unknown scheme s4"),
        ("backup gs://bucket/x", "needs the package gcsfs: pip install 'rainband[gcs]'"),
        ("train model.py --out s3://bucket/x", "this takes a path on this machine"),
        ("up --state s3://bucket/x", "this takes a path on this machine"),
    ],
)
def test_a_url_never_becomes_a_folder(cli, tmp_path, monkeypatch, line, message):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    done = cli(line)
    assert (done.status, message in done.err) == (2, True), done.err
    assert not list(tmp_path.glob("*:"))


@pytest.mark.long
def test_an_embedded_run_is_named_by_its_folder(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("RAINBAND_ADDRESS")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    train = f"train {write_model(tmp_path, OPENING)} --batch-size 8 --set shuffle=false"
    assert cli(f"{train} --lr 0.1 --out runs/old").status == 0
    assert [each["step"] for each in cli("checkpoints runs/old --json").json] == [8]
    train += " --lr 0.02 --from runs/old --secret HF_TOKEN --out runs/new"
    assert (done := cli(f"{train} --epochs 2")).status == 0, done.err
    assert (done := cli(f"{train} --epochs 3 --resume")).status == 0, done.err
    weights = safetensors.torch.load_file("runs/new/model.safetensors")
    assert_equal(weights, of_model_file([0.1] * 8 + [0.02] * 16))
    files = (path for path in (tmp_path / "runs").rglob("*") if path.is_file())
    assert not any(b"hf_0123456789" in path.read_bytes() for path in files)
