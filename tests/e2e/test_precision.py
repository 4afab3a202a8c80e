"""`precision`, `compile` and the choice of device, on CPU workers."""

import subprocess

import pytest
import torch
from torch import optim

import rainband
from tests.support.commands import SCRIPTS, run_train, write_model
from tests.support.reference import (
    BATCH_SIZE,
    MODELS,
    assert_close,
    is_close,
    loss_on,
    new_model,
    plain_loop,
    trained_weights,
    training_set,
    unshuffled_steps,
    weights_of,
)

SPEC = {
    "params": {"samples": 40},
    "batch_size": BATCH_SIZE,
    "shuffle": False,
    "solver": {"type": "sgd", "lr": 0.1},
}


def plain_weights(loss=loss_on):
    model = new_model()
    optimizers = [optim.SGD(model.parameters(), lr=0.1)]
    plain_loop(model, optimizers, training_set(40), unshuffled_steps(40, workers=1), loss=loss)
    return weights_of(model)


@pytest.mark.parametrize("mode", ["synchronous", "averaging"])
def test_bf16_is_autocast_over_float32_weights(train, mode):
    weights = trained_weights(train(MODELS / "classifier.py", precision="bf16", mode=mode, **SPEC))
    assert_close(weights, plain_weights(torch.autocast("cpu", torch.bfloat16)(loss_on)))
    assert not is_close(weights, plain_weights())


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_compiled_model_trains_alike_and_keeps_its_names(client, tmp_path):
    model = tmp_path / "model.py"
    model.write_text(
        (MODELS / "classifier.py").read_text()
        + """
eval_data = train_data
def compute_metrics(model, batch):
    return {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}
class Net(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)))
layers = build_model
def build_model():
    return Net(*layers())
"""
    )
    run = client.submit(rainband.RunSpec(model=model, compile=True, **SPEC))
    assert run.wait(timeout=280).eval["graphs"] >= 1
    assert_close(trained_weights(run), plain_weights())


def test_asking_for_a_gpu_where_there_is_none_is_one_line(tmp_path):
    worker = subprocess.run(
        [SCRIPTS / "rainband-worker", "--device", "cuda:0"], capture_output=True, text=True
    )
    embedded = run_train(
        write_model(tmp_path), "--set", "gpus_per_worker=1", "--out", tmp_path / "o"
    )
    for done in (worker, embedded):
        assert done.returncode == 2
        (line,) = done.stderr.splitlines()
        assert "but there is no GPU: the " in line


def test_a_run_that_needs_a_gpu_waits_and_says_so(client, tmp_path):
    run = client.submit(rainband.RunSpec(model=write_model(tmp_path), gpus_per_worker=1))
    assert run.info().reason == "waiting for workers with a GPU: it needs 1 and the cluster has 0"


def test_running_out_of_memory_names_the_size_and_the_remedy(client, tmp_path):
    raises = 'def compute_loss(model, batch): raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")'  # noqa: E501
    failure = client.submit(rainband.RunSpec(model=write_model(tmp_path, raises))).wait(60).failure
    assert "ran out of memory asking for 2.00 GiB; lower batch_size" in failure.message
