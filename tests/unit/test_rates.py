"""Rate policies and optimizer arguments, against PyTorch and against worked values."""

import math

import pytest
import torch
from torch.optim import lr_scheduler

from rainband.spec import Solver

TOTAL = 40


def build(torch_class, **arguments):
    return getattr(torch.optim, torch_class)([torch.zeros(1, requires_grad=True)], **arguments)


@pytest.mark.parametrize(
    ("keys", "scheduler", "arguments"),
    [
        ({"lr_policy": "step", "gamma": 0.5, "step_size": 7}, "StepLR", (7, 0.5)),
        ({"lr_policy": "exp", "gamma": 0.9}, "ExponentialLR", (0.9,)),
        (
            {"lr_policy": "multistep", "gamma": 0.1, "step_values": [30, 5, 12]},
            "MultiStepLR",
            ([5, 12, 30], 0.1),
        ),
        ({"lr_policy": "poly", "power": 0.5}, "PolynomialLR", (TOTAL, 0.5)),
        ({"lr_policy": "cosine"}, "CosineAnnealingLR", (TOTAL,)),
    ],
)
def test_policy_follows_pytorchs_scheduler(keys, scheduler, arguments):
    solver, optimizer = Solver(**keys), build("SGD", lr=1.0)
    schedule = getattr(lr_scheduler, scheduler)(optimizer, *arguments)
    for step in range(TOTAL):
        assert solver.rate_factor(step, TOTAL) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(
    ("keys", "step", "factor"),
    [
        ({}, 17, 1.0),
        ({"lr_policy": "fixed", "warmup_steps": 100}, 0, 1.0),
        ({"lr_policy": "inv", "gamma": 0.5, "power": 2}, 0, 1.0),
        ({"lr_policy": "inv", "gamma": 0.5, "power": 2}, 6, 1 / 16),
        ({"lr_policy": "sigmoid", "gamma": -1, "step_size": 10}, 10, 0.5),
        ({"lr_policy": "sigmoid", "gamma": -math.log(3), "step_size": 10}, 9, 0.75),
        ({"lr_policy": "sigmoid", "gamma": -math.log(3), "step_size": 10}, 12, 0.1),
    ],
)
def test_worked_values(keys, step, factor):
    assert Solver(**keys).rate_factor(step, TOTAL) == pytest.approx(factor)


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({"lr_policy": "exp", "gamma": 10}, 1e30),
        ({"lr_policy": "exp", "gamma": 0.1}, 0.0),
        ({"lr_policy": "step", "gamma": 10, "step_size": 1}, 1e30),
        ({"lr_policy": "inv", "gamma": 1e308, "power": 2}, 0.0),
        ({"lr_policy": "sigmoid", "gamma": -5, "step_size": 1}, 0.0),
        ({"lr_policy": "sigmoid", "gamma": 5, "step_size": 1}, 1.0),
        ({"lr_policy": "poly", "power": 0.5}, 0.0),
        ({"lr_policy": "cosine"}, 0.0),
    ],
)
def test_far_past_the_end_nothing_overflows(keys, factor):
    assert Solver(**keys).rate_factor(10**12, TOTAL) == factor


def test_warmup_is_linear_and_never_zero():
    solver = Solver(warmup_steps=4)
    assert [solver.warmup_factor(step) for step in range(6)] == [0.25, 0.5, 0.75, 1, 1, 1]
    assert Solver().warmup_factor(0) == 1


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSprop"])
def test_defaults_are_pytorchs(kind):
    torch_class, arguments = Solver(type=kind).optimizer()
    assert torch_class == kind
    assert build(kind, **arguments).defaults == build(kind).defaults


def test_the_default_optimizer_is_adam():
    expected = {"lr": 0.5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    assert Solver(lr=0.5).optimizer() == ("Adam", expected)


def test_nesterov_is_sgd_with_momentum():
    expected = {"lr": 0.001, "momentum": 0.9, "weight_decay": 0, "nesterov": True}
    assert Solver(type="nesterov").optimizer() == ("SGD", expected)


@pytest.mark.parametrize(("kind", "argument"), [("rmsprop", "alpha"), ("adadelta", "rho")])
def test_decay_takes_its_pytorch_name(kind, argument):
    torch_class, arguments = Solver(type=kind, decay=0.5).optimizer()
    assert build(torch_class, **arguments).defaults[argument] == 0.5
