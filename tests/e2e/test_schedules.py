"""Rate policies, warm-up, and the model file's own optimizers and schedulers."""

import math

import pytest
from torch import optim
from torch.optim import lr_scheduler

from tests.support.reference import (
    BATCH_SIZE,
    MODELS,
    assert_close,
    new_model,
    plain_loop,
    set_rate,
    trained_weights,
    training_set,
    unshuffled_steps,
    weights_of,
)

# Four epochs of five steps, the last of each short: a schedule counts steps, and not batches.
SAMPLES, EPOCHS, TOTAL = 55, 4, 20
STEPS = unshuffled_steps(SAMPLES, epochs=EPOCHS)
SPEC = {"workers": 3, "shards": 2, "batch_size": BATCH_SIZE, "shuffle": False, "epochs": EPOCHS}
SPEC |= {"mode": {"optimizer_on": "servers"}}

POLICIES = {
    "step": ({"gamma": 0.5, "step_size": 6}, lambda t: 0.5 ** (t // 6)),
    "exp": ({"gamma": 0.9}, lambda t: 0.9**t),
    "inv": ({"gamma": 0.2, "power": 0.75}, lambda t: (1 + 0.2 * t) ** -0.75),
    "multistep": ({"gamma": 0.3, "step_values": [4, 10]}, lambda t: 0.3 ** ((t >= 4) + (t >= 10))),
    "poly": ({"power": 2}, lambda t: (1 - t / TOTAL) ** 2),
    "sigmoid": ({"gamma": -0.5, "step_size": 10}, lambda t: 1 / (1 + math.exp(0.5 * (t - 10)))),
    "cosine": ({}, lambda t: (1 + math.cos(math.pi * t / TOTAL)) / 2),
}


def assert_follows(train, keys, factors, **spec):
    solver = {"type": "sgd", "lr": 0.1, "momentum": 0.9, **keys}
    run = train(MODELS / "classifier.py", params={"samples": SAMPLES}, solver=solver, **SPEC | spec)
    rates = [0.1 * factor for factor in factors]
    assert [point.values["lr"] for point in run.metrics()] == pytest.approx(rates)
    model = new_model()
    optimizer = optim.SGD(model.parameters(), momentum=0.9)
    plain_loop(
        model,
        [optimizer],
        training_set(SAMPLES),
        STEPS[: len(rates)],
        before_step=lambda t: set_rate(optimizer, rates[t]),
    )
    assert_close(trained_weights(run), weights_of(model))


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_follows_its_formula(train, policy):
    keys, factor = POLICIES[policy]
    assert_follows(train, {"lr_policy": policy, **keys}, map(factor, range(TOTAL)))


def test_warm_up_scales_a_policy_that_spans_max_steps(train):
    factors = [min((t + 1) / 5, 1) * (1 - t / 12) for t in range(12)]
    keys = {"lr_policy": "poly", "power": 1, "warmup_steps": 5}
    assert_follows(train, keys, factors, max_steps=12)


def train_own(train, optimizer, scheduler, **spec):
    params = {"samples": SAMPLES, "optimizer": optimizer, "scheduler": scheduler}
    return train(MODELS / "own_optimizer.py", params=params, **SPEC | spec)


def grouped_adamw(model):
    groups = [
        {"params": [model[0].weight, model[2].weight], "lr": 0.005, "weight_decay": 0.1},
        {"params": [model[0].bias, model[2].bias], "lr": 0.02, "weight_decay": 0},
    ]
    return optim.AdamW(groups)


SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, TOTAL),
    # It moves the betas as well as the rates.
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], TOTAL),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_adamw_with_parameter_groups_and_a_scheduler(train, scheduler):
    run = train_own(train, "adamw", scheduler)
    model = new_model()
    optimizer = grouped_adamw(model)
    schedulers = [SCHEDULERS[scheduler](optimizer)]
    plain_loop(model, [optimizer], training_set(SAMPLES), STEPS, schedulers=schedulers)
    assert_close(trained_weights(run), weights_of(model))


def test_a_list_of_optimizers_gets_a_scheduler_each(train):
    run = train_own(train, "two", "step")
    model = new_model()
    optimizers = [
        optim.SGD([model[0].weight, model[2].weight], lr=0.1, momentum=0.9),
        optim.Adam([model[0].bias, model[2].bias], lr=0.01),
    ]
    schedulers = [lr_scheduler.StepLR(each, step_size=10, gamma=0.3) for each in optimizers]
    plain_loop(model, optimizers, training_set(SAMPLES), STEPS, schedulers=schedulers)
    assert_close(trained_weights(run), weights_of(model))


def test_warm_up_applies_beside_the_model_files_scheduler(train):
    run = train_own(train, "adamw", "step", solver={"warmup_steps": 4})
    model = new_model()
    optimizer = grouped_adamw(model)

    def set_rates(t):
        for group, base in zip(optimizer.param_groups, (0.005, 0.02), strict=True):
            group["lr"] = base * 0.3 ** (t // 10) * min((t + 1) / 4, 1)

    plain_loop(model, [optimizer], training_set(SAMPLES), STEPS, before_step=set_rates)
    assert_close(trained_weights(run), weights_of(model))


@pytest.mark.parametrize(
    "mode",
    [{"type": "downpour"}, {"type": "averaging", "sync_freq": 3}],
    ids=lambda mode: mode["type"],
)
def test_a_scheduler_carries_on_across_exchanges(train, mode):
    """With one worker both modes come down to a plain loop."""
    run = train_own(train, "adamw", "one_cycle", mode=mode, workers=1, epochs=1)
    model, steps = new_model(), unshuffled_steps(SAMPLES, workers=1)
    optimizer = grouped_adamw(model)
    schedulers = [lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], len(steps))]
    plain_loop(model, [optimizer], training_set(SAMPLES), steps, schedulers=schedulers)
    assert_close(trained_weights(run), weights_of(model))
