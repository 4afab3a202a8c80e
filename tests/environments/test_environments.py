"""Each environment's own commands train, and plain PyTorch in ours judges what they wrote."""

import json
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from tests.support.reference import (
    BATCH_SIZE,
    MODELS,
    assert_close,
    held_out_set,
    loss_on,
    new_model,
    plain_loop,
    training_set,
    unshuffled_steps,
    weights_of,
)
from tests.support.web import request

pytestmark = pytest.mark.timeout(3600)  # the first test of an environment installs it

SAMPLES, HELD_OUT, EPOCHS = 256, 64, 2
MODEL = {
    "model": str(MODELS / "evaluated.py"),
    "params": {"samples": SAMPLES, "eval_samples": HELD_OUT},
    "workers": 2,
}
RECIPE = {
    "min_workers": 2,
    "batch_size": BATCH_SIZE,
    "epochs": EPOCHS,
    "shuffle": False,
    "solver": {"type": "adam", "lr": 0.01, "eps": 1e-3},
    "collect_stats": True,
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def standing(environment, tmp_path_factory):
    """`rainband up`, with a way to run the commands against it."""
    folder = tmp_path_factory.mktemp("up")
    command = [environment.prefix / "bin/rainband", "up", "--port=0", "--tensorboard=curves"]
    options = {"cwd": folder, "env": environment.variables, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            address, console = (process.stdout.readline().split()[-1] for _ in range(2))
            yield SimpleNamespace(
                rainband=lambda *words: environment("rainband", *words, "--address", address),
                page=partial(request, console, Authorization="Bearer secret"),
                curves=folder / "curves",
            )
        finally:
            process.terminate()


def train(rainband, folder, **keys):
    """Checks that the three files agree with each other and show learning."""
    (folder / "run.json").write_text(json.dumps(MODEL | keys))
    printed = rainband("train", "run.json", "--out", "out")
    assert "Warning" not in printed
    summary = json.loads((folder / "out/summary.json").read_text())
    points = list(map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines()))
    losses = {p["step"]: p["values"]["loss"] for p in points if p["kind"] == "train"}
    assert list(losses) == list(range(1, summary["steps"] + 1))
    assert (points[-1]["kind"], points[-1]["values"]) == ("eval", summary["eval"])

    model = new_model()
    model.load_state_dict(safetensors.torch.load_file(folder / "out/model.safetensors"))
    before, after = (
        loss_on(each, held_out_set(HELD_OUT), range(HELD_OUT)).item()
        for each in (new_model(), model)
    )
    assert summary["eval"]["loss"] == pytest.approx(after, abs=1e-5)
    assert after < (0.7 if keys else 1) * before
    return weights_of(model), list(losses.values()), summary


def test_the_defaults_train_on_an_embedded_cluster(environment, tmp_path):
    train(partial(environment, "rainband"), tmp_path)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("side", ["servers", "workers"])
def test_a_synchronous_run_follows_a_plain_loop(standing, tmp_path, side, transport):
    keys = {"mode": {"type": "synchronous", "optimizer_on": side}, "transport": transport}
    weights, losses, summary = train(standing.rainband, tmp_path, **RECIPE, **keys)
    model, steps = new_model(), unshuffled_steps(SAMPLES, workers=2, epochs=EPOCHS)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
    expected = plain_loop(model, [optimizer], training_set(SAMPLES), steps)
    assert losses == pytest.approx(expected, abs=1e-5)
    assert_close(weights, weights_of(model))
    [server] = summary["stats"]["servers"]
    shares_memory = server["bytes_in"] < len(steps) * weights.nbytes
    assert shares_memory == (transport == "auto")


@pytest.mark.parametrize("mode", ["averaging", "elastic", "downpour"])
def test_the_other_modes_learn(standing, tmp_path, mode):
    train(standing.rainband, tmp_path, **RECIPE, mode=mode)


def test_a_bayesian_sweep_shows_in_the_console_and_in_tensorboard(standing, tmp_path):
    space = {"solver.lr": {"low": 1e-3, "high": 1e-1, "log": True}}
    sweep = {"name": "tuning", "sweep": {"strategy": "bayesian", "trials": 2, "space": space}}
    (tmp_path / "sweep.json").write_text(json.dumps(MODEL | sweep))
    standing.rainband("sweep", "sweep.json", "--out", "out")
    assert (tmp_path / "out/trials.csv").read_text().count("completed") == 2
    run = json.loads(standing.rainband("runs", "--json"))[0]["id"]
    for path in ("/runs", f"/runs/{run}", "/sweeps/tuning", "/nodes", "/models"):
        assert standing.page(path).status == 200, path
    assert list(standing.curves.glob(f"*-{run[:6]}/events.*"))


def test_the_commands_explain_themselves_and_make_certificates(environment):
    for program in ("rainband", "rainband-coordinator", "rainband-ps", "rainband-worker"):
        assert "Usage" in environment(program, "--help")
    assert "Missing argument" in environment("rainband", "train", status=2)
    assert "Missing option" in environment("rainband", "export", "run", status=2)
    bad = ("train", MODEL["model"], "--mode=elastic", "--alpha=1.5")
    assert "mode.alpha is 1.5" in environment("rainband", *bad, status=2)
    assert "node.pem" in environment("rainband", "certs", "localhost")
