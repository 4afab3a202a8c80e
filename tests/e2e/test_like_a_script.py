"""What a plain Python script may count on: its generators, its child processes and its exit."""

import gzip
import tempfile
from pathlib import Path

import pytest
import torch

import rainband
from tests.support.commands import run_train, write_model
from tests.support.reference import MODELS
from tests.support.waiting import wait_for

MODES = {
    "servers": {"type": "synchronous", "optimizer_on": "servers"},
    "workers": {"type": "synchronous", "optimizer_on": "workers"},
    "averaging": {"type": "averaging", "sync_freq": 1},
}
ONE_AT_A_TIME = {"batch_size": 1, "solver": {"type": "sgd", "lr": 1}}


@pytest.fixture
def draw(train, tmp_path):
    def draw(workers, **spec):
        params = {"folder": tempfile.mkdtemp(dir=tmp_path), "trainers": workers}
        run = train(MODELS / "drawing.py", params=params, workers=workers, **ONE_AT_A_TIME, **spec)
        sums = run.state_dict()
        return {name: sums[name] / sums["multiples"] for name in ("draws", "places")}

    return draw


def test_generators_and_sets_give_two_workers_what_they_give_one(draw):
    alone = draw(1)
    assert len(alone["draws"].unique()) == alone["draws"].numel()
    assert alone["places"].sort().values.tolist() == list(range(24))
    for mode in MODES.values():
        torch.testing.assert_close(draw(2, mode=mode), alone)
    torch.testing.assert_close(draw(2, loader_workers=2), alone)


SHAKING = """
import os
generator = torch.Generator().manual_seed(1)
def train_loop(run):
    for step in run.steps():
        for inputs, labels in step:
            step.backward(run.model(inputs * torch.rand(1, generator=generator)).square().mean())
        run.optimizer.step()
        run.optimizer.zero_grad()
        with torch.no_grad():
            run.model.bias += torch.rand(2, generator=generator)
    torch.save(run.model.bias, f"{run.params['folder']}/{os.getpid()}.pt")
"""


def test_code_that_every_worker_runs_draws_the_same_from_its_own_generator(train, tmp_path):
    model, params = write_model(tmp_path, SHAKING), {"folder": str(tmp_path)}
    run = train(model, params=params, workers=2, batch_size=8, mode=MODES["workers"])
    biases = [torch.load(path) for path in tmp_path.glob("*.pt")]
    assert [torch.equal(bias, run.state_dict()["bias"]) for bias in biases] == [True, True]


CHILDREN = """
import multiprocessing, signal, subprocess, time
from concurrent.futures import ProcessPoolExecutor

def double(number):
    return 2 * number

def use_children():
    with multiprocessing.Pool(2) as pool:
        assert pool.map(double, [1, 2]) == [2, 4]
        pool.apply_async(time.sleep, [1000])
        pool.apply(int)
    with ProcessPoolExecutor(1) as executor:
        assert executor.submit(double, 3).result() == 6
    for number in (signal.SIGINT, signal.SIGTERM):
        program = subprocess.Popen(["sleep", "1000"])
        program.send_signal(number)
        assert program.wait() == -number

class Samples:
    def __len__(self): return 1
    def __getitem__(self, index):
        use_children()
        return torch.ones(4), 0

def train_data():
    use_children()
    return Samples()

def compute_loss(model, batch):
    global endless
    if model.training:
        use_children()
        endless = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        assert next(endless) == 0
    return model(batch[0]).sum()
"""


def test_child_processes_end_when_they_are_told_to(train, tmp_path):
    run = train(write_model(tmp_path, CHILDREN), loader_workers=1)
    assert [event.text for event in run.logs() if event.kind == "output"] == []


# Each trainer leaves a file that is whole only if it ended as a script does.
DIARY = """
import atexit, gzip, os, pathlib, threading, time

def build_hooks(params):
    global diary
    diary = gzip.open(f"{params['folder']}/{os.getpid()}.gz", "wt")
    atexit.register(diary.write, "atexit")
    threading.Thread(target=linger, args=[params.get("linger", 0)]).start()
    return []

def linger(seconds):
    threading.main_thread().join()
    time.sleep(seconds)
    diary.write("thread ")

def compute_loss(model, batch, params):
    if params.get("stall"):
        pathlib.Path(params["folder"], "stalled").touch()
        time.sleep(1000)
    return model(batch[0]).sum()
"""


def diaries(folder):
    try:
        return [gzip.decompress(path.read_bytes()) for path in folder.glob("*.gz")]
    except EOFError:
        return []


def await_diaries(folder, count):
    wait_for(lambda: diaries(folder) == count * [b"thread atexit"], timeout=30)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_trainer_ends_as_a_script_does(train, tmp_path, mode):
    params = {"folder": str(tmp_path)}
    train(write_model(tmp_path, DIARY), params=params, workers=2, mode=mode, loader_workers=1)
    await_diaries(tmp_path, 2)


def test_a_trainer_that_fails_has_ended_so_before_anyone_hears_of_it(client, tmp_path):
    model = write_model(tmp_path, DIARY + "def build_hooks(params, b=build_hooks): b(params) / 0")
    run = client.submit(rainband.RunSpec(model=model, params={"folder": str(tmp_path)}))
    assert run.wait(timeout=60).failure.message.startswith("TypeError")
    assert diaries(tmp_path) == [b"thread atexit"] * 3  # each worker has tried


def test_a_trainer_whose_run_ends_in_the_middle_of_its_batch_ends_so_too(client, tmp_path):
    params = {"folder": str(tmp_path), "stall": True}
    spec = rainband.RunSpec(model=write_model(tmp_path, DIARY), params=params, mode="downpour")
    run = client.submit(spec)
    wait_for((tmp_path / "stalled").exists)
    run.pause()
    await_diaries(tmp_path, 1)


@pytest.mark.long
def test_the_command_returns_only_once_its_trainers_have_ended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONHASHSEED", "5")
    model = write_model(tmp_path, DIARY + "assert os.environ['PYTHONHASHSEED'] == '0'")
    done = run_train(model, "--set", "params.folder=.", "--set", "params.linger=3")
    assert done.returncode == 0, done.stderr
    assert diaries(Path()) == [b"thread atexit"]


@pytest.mark.long
def test_a_cluster_that_is_closed_in_mid_run_lets_its_trainers_end(tmp_path):
    params = {"folder": str(tmp_path), "stall": True}
    with rainband.LocalCluster() as cluster, cluster.client() as client:
        client.submit(rainband.RunSpec(model=write_model(tmp_path, DIARY), params=params))
        wait_for((tmp_path / "stalled").exists)
    assert diaries(tmp_path) == [b"thread atexit"]
