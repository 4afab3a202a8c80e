"""A fully synchronous run equals one PyTorch process that trains on the global batch."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from tests.support.recording import record
from tests.support.reference import (
    BATCH_SIZE,
    MODELS,
    assert_close,
    chunks,
    joined,
    new_model,
    plain_loop,
    trained_weights,
    training_set,
    unshuffled_steps,
    weights_of,
)

SAMPLES = 20 * 3 * BATCH_SIZE
MOMENTUM_SGD = {"type": "sgd", "lr": 0.1, "momentum": 0.9}
momentum_sgd = partial(optim.SGD, lr=0.1, momentum=0.9)


@pytest.fixture
def train_classifier(train):
    def train_classifier(samples=SAMPLES, **spec):
        spec = {"workers": 3, "solver": MOMENTUM_SGD} | spec
        fixed = {"shards": 2, "batch_size": BATCH_SIZE, "shuffle": False}
        return train(MODELS / "classifier.py", params={"samples": samples}, **fixed, **spec)

    return train_classifier


def assert_equals_plain_loop(run, steps, samples=SAMPLES, make_optimizer=momentum_sgd, clip=None):
    model = new_model()
    losses = plain_loop(
        model,
        [make_optimizer(model.parameters())],
        training_set(samples),
        steps,
        before_step=clip and (lambda _: clip(list(model.parameters()))),
    )
    assert_close(trained_weights(run), weights_of(model))
    info = run.info()
    assert (info.steps, info.samples, info.skipped) == (len(steps), len(joined(joined(steps))), 0)
    curve = {point.step: point.values["loss"] for point in run.metrics()}
    assert curve == pytest.approx(dict(enumerate(losses, start=1)), abs=1e-5)


@pytest.mark.parametrize("deterministic", [False, True])
def test_sgd_with_momentum(train_classifier, deterministic):
    run = train_classifier(mode={"type": "synchronous", "deterministic": deterministic})
    assert run.info().spec["shards"] == 2
    assert_equals_plain_loop(run, unshuffled_steps(SAMPLES))


SOLVERS = {
    "sgd": ({"lr": 0.2, "weight_decay": 0.01}, partial(optim.SGD, lr=0.2, weight_decay=0.01)),
    "nesterov": (
        {"lr": 0.1, "momentum": 0.8},
        partial(optim.SGD, lr=0.1, momentum=0.8, nesterov=True),
    ),
    "adam": (
        {"lr": 0.01, "betas": [0.8, 0.95], "eps": 1e-4, "weight_decay": 0.01},
        partial(optim.Adam, lr=0.01, betas=(0.8, 0.95), eps=1e-4, weight_decay=0.01),
    ),
    "adamw": ({}, optim.AdamW),
    "adagrad": ({}, optim.Adagrad),
    "adadelta": ({"decay": 0.8}, partial(optim.Adadelta, rho=0.8)),
    "rmsprop": (
        {"lr": 0.003, "decay": 0.9, "momentum": 0.5, "eps": 1e-4},
        partial(optim.RMSprop, lr=0.003, alpha=0.9, momentum=0.5, eps=1e-4),
    ),
}


@pytest.mark.parametrize("kind", SOLVERS)
def test_each_solver_has_pytorchs_arithmetic(train_classifier, kind):
    keys, make_optimizer = SOLVERS[kind]
    run = train_classifier(solver={"type": kind, **keys})
    assert_equals_plain_loop(run, unshuffled_steps(SAMPLES), make_optimizer=make_optimizer)


def test_the_default_solver_is_pytorchs_adam(train_classifier):
    run = train_classifier(solver={})
    assert_equals_plain_loop(run, unshuffled_steps(SAMPLES), make_optimizer=optim.Adam)


def test_clip_norm_takes_the_norm_of_the_steps_gradient_across_shards(train_classifier):
    limit, norms = 1.25, []
    run = train_classifier(solver=MOMENTUM_SGD | {"clip_norm": limit})
    assert_equals_plain_loop(
        run,
        unshuffled_steps(SAMPLES),
        clip=lambda parameters: norms.append(nn.utils.clip_grad_norm_(parameters, limit)),
    )
    assert min(norms) < limit < max(norms), "some steps should be clipped, and some not"


def test_clip_value_clamps_the_steps_gradient(train_classifier):
    limit, largest = 0.02, []

    def clip(parameters):
        largest.append(max(parameter.grad.abs().max() for parameter in parameters))
        nn.utils.clip_grad_value_(parameters, limit)

    run = train_classifier(solver=MOMENTUM_SGD | {"clip_value": limit})
    assert_equals_plain_loop(run, unshuffled_steps(SAMPLES), clip=clip)
    assert min(largest) > limit


@pytest.mark.parametrize(
    ("samples", "last_step"), [(57, [4, 4, 1]), (55, [4, 3]), (49, [1])], ids=str
)
def test_an_epoch_may_end_in_a_short_batch_and_a_short_step(train_classifier, samples, last_step):
    steps = unshuffled_steps(samples, epochs=4)
    assert (len(steps), [len(batch) for batch in steps[-1]]) == (20, last_step)
    assert_equals_plain_loop(train_classifier(samples, epochs=4), steps, samples)


def test_drop_last_leaves_out_the_short_batch_but_not_the_short_step(train_classifier):
    run = train_classifier(55, epochs=4, drop_last=True)
    assert_equals_plain_loop(run, unshuffled_steps(52, epochs=4), samples=55)


def test_a_step_is_workers_batches_however_few_are_alive(train_classifier):
    run = train_classifier(400, workers=5, min_workers=3)
    assert_equals_plain_loop(run, unshuffled_steps(400, workers=5), samples=400)


@pytest.mark.parametrize(
    ("limits", "steps"),
    [
        ({"epochs": 3, "max_steps": 7}, 7),
        ({"epochs": 2, "max_steps": 99}, 10),
        ({"max_steps": 12}, 12),
    ],
    ids=["max_steps first", "epochs first", "max_steps alone"],
)
def test_the_first_limit_reached_ends_the_run(train_classifier, limits, steps):
    run = train_classifier(55, **limits)
    assert_equals_plain_loop(run, unshuffled_steps(55, epochs=3)[:steps], samples=55)


def test_shuffle_uses_every_sample_once_an_epoch(train, tmp_path):
    spec = {"shuffle": True, "epochs": 3, "solver": MOMENTUM_SGD}
    # One trainer that makes steps of one batch shows the order, which three must then follow.
    _, visits = record(train, tmp_path, {"samples": 54}, workers=1, **spec)
    epochs = chunks([visit.samples for visit in visits], 14)
    orders = [joined(batches) for batches in epochs]
    assert [sorted(order) for order in orders] == [list(range(54))] * 3
    assert len({*orders, tuple(range(54))}) == 4

    run, _ = record(train, tmp_path, {"samples": 54}, **spec)
    assert_equals_plain_loop(run, joined(chunks(batches, 3) for batches in epochs), samples=54)


def test_gradients_are_weighted_by_the_weight_of_the_loss(train):
    def loss(model, data, samples):
        inputs, labels = (tensor[list(samples)] for tensor in data)
        return nn.functional.cross_entropy(model(inputs), labels, ignore_index=0)

    run = train(
        MODELS / "weighted.py",
        params={"samples": SAMPLES, "eval_samples": 4},
        workers=3,
        shards=2,
        batch_size=BATCH_SIZE,
        shuffle=False,
        solver=MOMENTUM_SGD,
    )
    model, data = new_model(), training_set(SAMPLES)
    assert len(torch.unique((data[1] != 0).view(-1, BATCH_SIZE).sum(1))) > 2
    optimizers = [momentum_sgd(model.parameters())]
    plain_loop(model, optimizers, data, unshuffled_steps(SAMPLES), loss=loss)
    assert_close(trained_weights(run), weights_of(model))
