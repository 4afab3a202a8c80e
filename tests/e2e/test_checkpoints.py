"""Saving and resuming, and what becomes of them when files or the disk go wrong."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

import rainband
from rainband_coordinator.store.database import connection as database
from tests.support.by_hand import Services
from tests.support.commands import load_trained, run_train, train_command, write_model
from tests.support.damage import editing, flip_a_bit
from tests.support.raw import RawRun
from tests.support.waiting import wait_for

# A trainer stops at its sixth batch for as long as the file exists.
HELD_BACK = """
import itertools, os, time

calls = itertools.count(1)

def build_model():
    return nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 2))

def compute_loss(model, batch, params):
    if model.training and next(calls) == 6:
        while os.path.exists(params["brake"]):
            time.sleep(0.02)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


@pytest.fixture
def brake(tmp_path):
    return tmp_path / "brake"


@pytest.fixture
def recipe(tmp_path, brake):
    """16 steps, with everything that a checkpoint has to carry."""
    return {
        "model": str(write_model(tmp_path, HELD_BACK)),
        "params": {"brake": str(brake)},
        "mode": {"type": "synchronous", "deterministic": True},
        "solver": {"type": "adam", "lr": 0.01, "lr_policy": "cosine"},
        "batch_size": 8,
        "epochs": 2,
    }


@pytest.fixture
def raw(cluster):
    with RawRun(cluster.address, cluster.token, shards=2, checkpoint={"keep": 3}) as raw:
        yield raw


def folder_of(state, run):
    return state / "runs" / run.id / "checkpoints"


def notices(run):
    return [event.text for event in run.watch(timeout=30) if event.kind == "notice"]


def test_a_paused_and_resumed_run_ends_with_the_same_weights(client, train, recipe, brake):
    expected = train(**recipe, shards=2).state_dict()
    brake.touch()
    run = client.submit(rainband.RunSpec(**recipe, shards=2))
    wait_for(lambda: run.info().steps == 5)
    run.pause()
    paused = run.wait(timeout=60)
    assert (paused.state, paused.steps, paused.workers, paused.servers) == ("paused", 5, (), ())
    brake.unlink()
    run.resume()
    result = run.wait(timeout=60)
    assert (result.state, result.samples) == ("completed", 128)
    torch.testing.assert_close(result.state_dict(), expected, rtol=0, atol=0)
    assert [point.step for point in run.metrics() if point.kind == "train"] == [*range(1, 17)]


def drop_a_shard(path):
    with editing(path) as manifest:
        del manifest["shards"][1]


def drop_a_shard_unnoticed(path):
    """From a manifest as the first release wrote them."""
    with editing(path) as manifest:
        del manifest["shards"][1], manifest["checksum"]


def change_the_step(path):
    with editing(path) as manifest:
        manifest["shards"][0]["progress"]["steps"] = 4


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("shard-1.safetensors", flip_a_bit),
        ("shard-0.safetensors", Path.unlink),
        ("manifest.json", lambda path: os.truncate(path, 40)),
        ("manifest.json", drop_a_shard),
        ("manifest.json", drop_a_shard_unnoticed),
        ("manifest.json", change_the_step),
        ("", shutil.rmtree),
    ],
    ids=["bit", "no shard", "short", "unlisted", "unlisted of old", "other step", "no folder"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(cluster, raw, file, damage):
    raw.step_and_pause(2)
    raw.run.resume()
    raw.step_and_pause(3)
    path = max(folder_of(cluster.state, raw.run).iterdir()) / file
    damage(path)
    with pytest.warns(RuntimeWarning, match=f"{raw.run.name} .*{path}.* weights of step 2$"):
        assert raw.run.state_dict()["w"].unique().tolist() == [2]

    raw.run.resume()
    session = raw.session()
    assert (session.values(), session.leased) == ([2], [2])
    raw.step_and_pause()
    assert raw.run.state_dict()["w"].unique().tolist() == [3]
    assert [text for text in notices(raw.run) if "going back" in text and str(path) in text]


def test_a_checkpoint_of_a_newer_format_is_refused_by_name_and_kept(cluster, raw):
    raw.step_and_pause()
    [manifest] = folder_of(cluster.state, raw.run).glob("*/manifest.json")
    manifest.write_text(json.dumps({"format_version": 99}))
    raw.run.resume()
    assert f"{manifest} has format version 99" in raw.settle().failure.message
    assert manifest.exists()


def test_what_a_kill_during_a_save_leaves_is_passed_over_and_cleared(cluster, raw):
    raw.step_and_pause()
    folder = folder_of(cluster.state, raw.run)
    [whole] = folder.iterdir()
    leftover = shutil.copytree(whole, folder / "000001-000000009999.partial")
    (leftover / "manifest.json").rename(leftover / "manifest.json.draft")
    (leftover / "shard-1.safetensors").unlink()

    raw.run.resume()
    raw.step_and_pause()
    assert raw.run.state_dict()["w"].unique().tolist() == [2]
    wait_for(lambda: not leftover.exists())


def test_only_the_newest_are_kept(cluster, raw):
    def saved_steps():
        with contextlib.suppress(FileNotFoundError):  # one is being removed
            manifests = (
                json.loads((each / "manifest.json").read_text()) for each in folder.glob("*")
            )
            return sorted(manifest["shards"][0]["progress"]["steps"] for manifest in manifests)

    folder = folder_of(cluster.state, raw.run)
    for step in range(1, 5):
        raw.step_and_pause()
        wait_for(lambda step=step: saved_steps() == [*range(1, step + 1)][-3:])
        raw.run.resume()


def test_a_second_coordinator_on_the_same_state_is_refused(cluster, client, tmp_path):
    with Services(tmp_path) as services:
        assert services.coordinator(state=cluster.state).refusal() == (
            1,
            f"rainband-coordinator: another coordinator is using the state in {cluster.state}",
        )
    assert client.nodes()


def test_a_database_of_a_newer_format_is_refused_by_name_and_untouched(tmp_path):
    path = tmp_path / "rainband.db"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    with Services(tmp_path) as services:
        status, line = services.coordinator(state=tmp_path).refusal()
    assert status == 1
    assert f"{path} has format version 99" in line
    assert path.read_bytes() == before


def test_a_migration_runs_once_and_whole_or_not_at_all(tmp_path, monkeypatch):
    def reopen(*scripts):
        monkeypatch.setattr(database, "MIGRATIONS", [*released, *scripts])
        database.Database(path).close()

    path, released = tmp_path / "rainband.db", database.MIGRATIONS
    script = "CREATE TABLE notes (text TEXT); INSERT INTO notes SELECT run FROM points;"
    reopen()
    with contextlib.closing(sqlite3.connect(path, timeout=0)) as db:
        with db:
            db.execute("INSERT INTO points VALUES ('old', 1, 'train', '{}')")
        with pytest.raises(rainband.RainbandError, match="no such table: missing"):
            reopen(script + "DROP TABLE missing;")
        reopen(script)
        reopen(script)
        assert db.execute("SELECT text FROM notes").fetchall() == [("old",)]
        assert db.execute("PRAGMA user_version").fetchone() == (len(released) + 1,)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_open(port):
    listening = (each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN)
    return any(each.laddr.port == port for each in listening)


@pytest.mark.long
def test_a_killed_launcher_leaves_nothing_running_and_resume_finishes_the_run(
    train, recipe, brake, tmp_path, monkeypatch
):
    expected = train(**recipe).state_dict()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    spec, out = tmp_path / "run.json", tmp_path / "out"
    spec.write_text(json.dumps(recipe | {"checkpoint": {"interval": 4}}))
    brake.touch()
    with subprocess.Popen(train_command(spec, "--out", out), stderr=subprocess.DEVNULL) as launcher:
        try:
            wait_for(lambda: list(out.glob(".*/cluster/runs/*/checkpoints/*[0-9]")))
            children = psutil.Process(launcher.pid).children(recursive=True)
            connections = [each for child in children for each in child.net_connections()]
        finally:
            launcher.kill()
    ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    assert (len(children), len(ports)) == (5, 2)
    wait_for(lambda: not any(map(is_alive, children)))
    wait_for(lambda: not any(map(is_open, ports)))

    brake.unlink()
    done = run_train(spec, "--out", out, "--resume")
    assert done.returncode == 0, done.stderr
    assert "continuing from the checkpoint at step 4\n" in done.stderr
    assert "completed: 16 steps, 128 samples" in done.stdout
    weights = dict(load_trained(recipe["model"], out).state_dict())
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
