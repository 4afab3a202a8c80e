"""A damaged file is found before it is used, is named with its owner, and harms nothing else."""

import contextlib
import hashlib
import json
from pathlib import Path

import pytest
import safetensors.numpy
import safetensors.torch
import torch

import rainband
from rainband.cli import main
from rainband.node.run_files import RunFiles
from rainband.rpc.address import Address
from rainband.security import Security
from tests.support.commands import write_model
from tests.support.damage import cut_short, editing, editing_record, flip_a_bit
from tests.support.raw import RawRun
from tests.support.waiting import wait_for

PARTLY_FROZEN = """
def build_model():
    return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
"""
HELD = """
import itertools, os, time

calls = itertools.count(1)

def compute_loss(model, batch, params):
    if model.training and next(calls) == 9:
        print("held", flush=True)
        while os.path.exists(params["brake"]):
            time.sleep(0.02)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
ENDLESS = {"epochs": 10**6, "batch_size": 8}


@pytest.fixture
def raw(cluster):
    with RawRun(cluster.address, cluster.token, shards=2, checkpoint={"keep": 3}) as raw:
        yield raw


@pytest.fixture
def command(cluster, monkeypatch, capsys):
    """Gives the exit status and what went to stderr."""
    monkeypatch.setenv("RAINBAND_ADDRESS", cluster.address)
    monkeypatch.setenv("RAINBAND_TOKEN", cluster.token)

    def command(*words):
        with pytest.raises(SystemExit) as exit_:
            main([str(word) for word in words])
        return exit_.value.code, capsys.readouterr().err

    return command


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "start.safetensors"
    safetensors.torch.save_model(torch.nn.Linear(4, 2), path)
    return path


def folder_of(cluster, run):
    return cluster.state / "runs" / run.id


def newest_checkpoint(cluster, run):
    return max((folder_of(cluster, run) / "checkpoints").glob("*[0-9]"))


def download(cluster, run, name):
    files = RunFiles(
        lambda: Address.parse(cluster.address), Security(cluster.token), run.id, lambda: True
    )
    with contextlib.closing(files):
        files.read(name)


def paused(client, model, **spec):
    run = client.submit(model, **ENDLESS | spec)
    wait_for(lambda: run.info().steps)
    run.pause()
    assert run.wait(timeout=60).state == "paused"
    return run


def assert_fails_on(run, path):
    result = run.wait(timeout=60)
    assert result.state == "failed"
    assert f"run {run.name} has a damaged file: {path} " in result.failure.message


def test_export_refuses_frozen_weights_that_are_damaged(cluster, train, command, tmp_path):
    run = train(write_model(tmp_path, PARTLY_FROZEN))
    origin = folder_of(cluster, run) / "origin.safetensors"
    flip_a_bit(origin)
    assert command("export", run.id, "--out", tmp_path / "out") == (
        1,
        f"rainband: run {run.name} has a damaged file: {origin} does not match its checksum\n",
    )
    assert not (tmp_path / "out").exists()


def test_export_does_without_an_origin_that_it_takes_nothing_from(cluster, raw):
    raw.step_and_pause()
    flip_a_bit(folder_of(cluster, raw.run) / "origin.safetensors")
    assert raw.run.state_dict()["w"].unique().tolist() == [1]


def test_export_says_which_older_step_it_wrote(cluster, client, raw, command, tmp_path):
    raw.step_and_pause(2)
    older = newest_checkpoint(cluster, raw.run) / "shard-0.safetensors"
    raw.run.resume()
    raw.step_and_pause(3)
    newest = newest_checkpoint(cluster, raw.run) / "shard-0.safetensors"
    cut_short(newest)
    status, said = command("export", raw.run.id, "--out", tmp_path / "out")
    assert status == 0
    assert said == (
        f"warning: run {raw.run.name} has a damaged file: {newest} does not match its checksum; "
        "these are the older weights of step 2\n"
    )
    assert json.loads((tmp_path / "out/summary.json").read_text())["steps"] == 2
    with pytest.raises(rainband.SpecError, match="older weights of step 2"):
        client.submit(write_model(tmp_path), weights=f"run:{raw.run.id}")

    cut_short(older)
    with pytest.raises(rainband.RainbandError, match=str(newest)):
        raw.run.state_dict()


def test_a_run_fails_on_each_damaged_file_and_goes_on_once_it_is_back(cluster, client, tmp_path):
    run = paused(client, write_model(tmp_path), mode={"optimizer_on": "workers"})
    steps = run.last_seen.steps
    for name, damage in [
        ("bundle.zip", flip_a_bit),
        ("bundle.zip", Path.unlink),
        ("blueprint.pb", flip_a_bit),
        ("blueprint.pb", cut_short),
        ("origin.safetensors", flip_a_bit),
    ]:
        path = folder_of(cluster, run) / name
        whole = path.read_bytes()
        damage(path)
        run.resume()
        assert_fails_on(run, path)
        path.write_bytes(whole)
    run.resume()
    wait_for(lambda: run.info().steps > steps)


@pytest.mark.parametrize("name", ["bundle.zip", "blueprint.pb"])
def test_a_file_without_a_digest_is_still_checked(cluster, client, raw, name):
    raw.step_and_pause()
    with editing_record(cluster.state, raw.run.name) as record:
        del record["digests"]
    path = folder_of(cluster, raw.run) / name
    cut_short(path)
    raw.run.resume()
    with contextlib.suppress(rainband.NotFoundError):
        download(cluster, raw.run, "bundle")
    assert_fails_on(raw.run, path)


def test_damaged_starting_weights_are_not_trained_from(cluster, client, weights, tmp_path):
    run = client.submit(write_model(tmp_path), weights=weights, workers=4, min_workers=4)
    path = folder_of(cluster, run) / "weights"
    flip_a_bit(path)
    with pytest.raises(rainband.NotFoundError, match="does not match its checksum"):
        download(cluster, run, "weights")
    assert_fails_on(run, path)


@pytest.mark.parametrize("name", ["bundle.zip", "weights"])
def test_a_damaged_model_starts_no_run(cluster, client, weights, tmp_path, name):
    before = set(cluster.state.glob("models/*"))
    client.add_model("damaged", write_model(tmp_path), weights=weights)
    [folder] = set(cluster.state.glob("models/*")) - before
    flip_a_bit(folder / name)
    with pytest.raises(rainband.RainbandError, match=f"model damaged .*{folder / name} does not"):
        client.submit("damaged")
    client.remove_model("damaged")


def test_a_trial_does_not_start_from_its_sweeps_damaged_weights(cluster, client, weights, tmp_path):
    spec = {"model": str(write_model(tmp_path)), "weights": str(weights), "max_steps": 1}
    sweep = client.sweep(spec | {"sweep": {"space": {"solver.lr": [0.1]}}})
    assert sweep.wait(timeout=60).state == "completed"
    flip_a_bit(cluster.state / "sweeps" / sweep.id / "weights")
    sweep.restart(1)
    [trial] = sweep.wait(timeout=60).trials
    assert f"run {trial.run_name} has a damaged file: " in trial.failure
    sweep.delete()


def test_a_joiner_that_meets_a_damaged_checkpoint_gets_another(cluster, client, tmp_path):
    """The other worker waits meanwhile, so that the checkpoint stays the one to join from."""
    mode, model = {"optimizer_on": "workers"}, write_model(tmp_path, HELD)
    (brake := tmp_path / "brake").touch()
    spec = {"params": {"brake": str(brake)}, "workers": 2, "checkpoint": {"interval": 4}}
    run = client.submit(model, mode=mode, max_steps=40, batch_size=2, **spec)
    run.scale(1)
    wait_for(lambda: [event for event in run.logs() if event.text == "held"])
    next(event for event in run.watch(timeout=60) if event.kind == "checkpoint")
    path = newest_checkpoint(cluster, run) / "shard-0.safetensors"
    flip_a_bit(path)
    run.scale(2)
    wait_for(lambda: [event for event in run.logs() if str(path) in event.text])
    brake.unlink()
    result = run.wait(timeout=60)
    assert (result.state, result.steps, result.samples) == ("completed", 40, 160)


def test_servers_account_for_every_value_that_they_restore(cluster, raw):
    """Nothing but the count of values shows that this checkpoint once had another shard."""
    raw.step_and_pause()
    folder = newest_checkpoint(cluster, raw.run)
    (folder / "shard-1.safetensors").unlink()
    with editing(folder / "manifest.json") as manifest:
        del manifest["shards"][1], manifest["checksum"]
    with editing_record(cluster.state, raw.run.name) as record:
        del record["saved"]["files"][1]
    with pytest.raises(rainband.RainbandError, match=f"{folder} has 512 of the 1,024 values"):
        raw.run.state_dict()
    raw.run.resume()
    expected = f"{folder.name}/shard-0.safetensors has 512 of the 1,024 values of weights/w"
    assert expected in raw.settle().failure.message


def test_workers_account_for_every_value_that_they_restore(cluster, client, tmp_path):
    run = paused(client, write_model(tmp_path), mode={"optimizer_on": "workers"})
    folder = newest_checkpoint(cluster, run)
    path = folder / "shard-0.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        kept = {key: file.get_tensor(key).clone() for key in file.keys() if key != "weights/bias"}  # noqa: SIM118
        metadata = file.metadata()
    safetensors.torch.save_file(kept, path, metadata)
    with editing(folder / "manifest.json") as manifest:
        manifest["shards"][0]["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
        del manifest["checksum"]
    run.resume()
    message = run.wait(timeout=60).failure.message
    assert "shard-0.safetensors has 0 of the 2 values of weights/bias" in message


def test_a_float32_weight_cut_beside_half_precision_ones_is_restored(client, train, tmp_path):
    """Only the first shard has half-precision weights, and so only it stores masters."""
    model = write_model(
        tmp_path,
        """
        def build_model():
            narrow = nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
            return nn.ParameterDict({"narrow": narrow, "wide": torch.arange(1.0, 20_000)})

        def compute_loss(model, batch):
            return model["narrow"].float().sum() + 0 * model["wide"].sum()
        """,
    )
    run = paused(client, model, shards=2, mode={"optimizer_on": "servers"}, solver={"type": "sgd"})
    steps = run.last_seen.steps
    run.resume()
    wait_for(lambda: run.info().steps > steps)
    assert torch.equal(run.state_dict()["wide"], torch.arange(1.0, 20_000))
