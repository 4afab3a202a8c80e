"""The rate falls on a plateau at the step at which PyTorch's scheduler would lower it."""

import pytest
import torch

from tests.support.commands import write_model

MODES = {
    "servers": {"optimizer_on": "servers"},
    "workers": {"optimizer_on": "workers"},
    "downpour": {"type": "downpour", "damping": "none"},
    "elastic": {"type": "elastic", "sync_freq": 3},
    "diloco": {"type": "diloco", "sync_freq": 2},
    "averaging": {"type": "averaging", "sync_freq": 2},
}
RECORDING = """
import time

def compute_metrics(model, batch):
    time.sleep(0.02)  # long enough for training to get ahead, if it did not wait
    return {"level": 1.0}

def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.5)
"""
SCHEDULER = """
def build_scheduler(optimizer):
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
    return plateau(optimizer, mode="max", factor=0.5, patience=0, min_lr=0.1)
"""


def rates_of(train, tmp_path, code, mode, plateau):
    keys = {"workers": 2, "batch_size": 4, "max_steps": 20, "eval": {"interval": 4, "batches": 1}}
    run = train(write_model(tmp_path, code), mode=MODES[mode], solver={"plateau": plateau}, **keys)
    return [point.values["lr"] for point in run.metrics() if point.kind == "train"]


def expected(**keys):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    scheduler, rates = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", **keys), []
    for _ in range(5):
        rates += [optimizer.param_groups[0]["lr"]] * 4
        scheduler.step(1.0)
    assert rates[-1] < rates[0]
    return pytest.approx(rates)


@pytest.mark.parametrize("mode", MODES)
def test_the_specs_plateau(train, tmp_path, mode):
    keys = {"factor": 0.5, "patience": 0, "cooldown": 1}
    rates = rates_of(train, tmp_path, RECORDING, mode, keys | {"metric": "level"})
    assert rates == expected(**keys)


@pytest.mark.parametrize("mode", ["workers", "downpour"])
def test_reduce_lr_on_plateau_from_build_scheduler(train, tmp_path, mode):
    rates = rates_of(train, tmp_path, RECORDING + SCHEDULER, mode, {"metric": "level"})
    assert rates == expected(factor=0.5, patience=0, min_lr=0.1)
