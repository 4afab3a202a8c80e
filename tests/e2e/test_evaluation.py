"""Periodic and final evaluation equal plain PyTorch on one version of the servers' weights."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from tests.support.models.classifier import WIDTH
from tests.support.recording import record
from tests.support.reference import (
    BATCH_SIZE,
    MODELS,
    assert_close,
    held_out_set,
    new_model,
    plain_loop,
    trained_weights,
    training_set,
    unshuffled_steps,
)
from tests.support.replay_downpour import DownpourReplay

SAMPLES = 12 * 3 * BATCH_SIZE
SGD = {"type": "sgd", "lr": 0.1}
close_to = partial(pytest.approx, abs=1e-5)


@pytest.fixture
def evaluate(train):
    def evaluate(eval_samples, model="evaluated.py", noisy=False, **spec):
        params = {"samples": SAMPLES, "eval_samples": eval_samples, "noisy": noisy}
        spec = {"workers": 3, "shards": 2, "batch_size": BATCH_SIZE, "solver": SGD} | spec
        return train(MODELS / model, params=params, shuffle=False, **spec)

    return evaluate


@torch.no_grad()
def scores(model, data, first=None):
    inputs, labels = (tensor[:first] for tensor in data)
    logits = model(inputs)
    accuracy = (logits.argmax(1) == labels).double().mean()
    return {"loss": F.cross_entropy(logits, labels).item(), "accuracy": accuracy.item()}


def evaluations(run):
    return [(point.step, point.values) for point in run.metrics() if point.kind == "eval"]


def test_periodic_evaluation_takes_the_first_batches_and_the_final_one_all(evaluate):
    run = evaluate(51, eval={"interval": 4, "batches": 6})
    model, held_out, expected = new_model(), held_out_set(51), []
    optimizers, steps = [optim.SGD(model.parameters(), lr=0.1)], unshuffled_steps(SAMPLES)
    for step, first in [(4, 6 * BATCH_SIZE), (8, 6 * BATCH_SIZE), (12, None)]:
        plain_loop(model, optimizers, training_set(SAMPLES), steps[step - 4 : step])
        expected.append((step, close_to(scores(model, held_out, first))))
    assert evaluations(run) == expected
    assert run.info().eval == expected[-1][1]


def test_evaluation_sees_one_version_while_training_goes_on(train, tmp_path):
    run, visits = record(
        train,
        tmp_path,
        {"samples": SAMPLES, "eval_samples": 32, "in_turn": 3},
        model="recorded_with_eval.py",
        mode={"type": "downpour", "damping": "none"},
        solver=SGD,
        eval={"interval": 4, "batches": 8},
    )
    replay = DownpourReplay(training_set(SAMPLES), partial(optim.SGD, lr=0.1))
    assert_close(trained_weights(run), replay.replay(visits))
    expected = [
        (step, close_to({"loss": scores(model, held_out_set(32))["loss"]}))
        for step in (4, 8, 12)
        for model in [new_model(replay.versions[3 * step])]
    ]
    assert evaluations(run) == expected
    scoring = [number for number, visit in enumerate(visits) if not visit.training][:8]
    meanwhile = visits[scoring[0] : scoring[-1]]
    assert any(visit.training for visit in meanwhile)
    assert len({visit.trainer for visit in meanwhile if not visit.training}) > 1


@pytest.mark.parametrize(("workers", "batch_size"), [(1, 4), (3, 4), (3, 1)])
def test_ten_samples_give_one_figure_however_they_are_shared_out(evaluate, workers, batch_size):
    still = {"type": "sgd", "lr": 0}
    run = evaluate(10, workers=workers, batch_size=batch_size, solver=still, max_steps=1)
    assert run.info().eval == close_to(scores(new_model(), held_out_set(10)))


def test_each_mean_is_weighted_by_its_own_weight(evaluate):
    run = evaluate(51, "weighted.py")
    inputs, labels = held_out_set(51)
    assert any(1 not in batch for batch in labels.split(BATCH_SIZE)), "a mean over nothing"
    logits = new_model(trained_weights(run))(inputs).detach()
    chances = logits.softmax(1)
    expected = {
        "loss": F.cross_entropy(logits[labels != 0], labels[labels != 0]).item(),
        "confidence": chances.amax(1).mean().item(),
        "Ones": chances[labels == 1, 1].mean().item(),
    }
    assert run.info().eval == close_to(expected)


def noisy_model(run):
    first, tanh, last = new_model()
    model = nn.Sequential(first, tanh, nn.BatchNorm1d(WIDTH), nn.Dropout(0.5), last)
    model.load_state_dict(run.state_dict())
    return model


@pytest.mark.parametrize("mode", ["synchronous", "downpour", "elastic", "averaging", "diloco"])
def test_the_final_figure_is_that_of_the_exported_model_in_eval_mode(evaluate, mode):
    run = evaluate(51, noisy=True, mode=mode)
    model = noisy_model(run)
    assert model[2].running_mean.abs().max() > 0.01
    assert run.info().eval == close_to(scores(model.eval(), held_out_set(51)))


def test_evaluating_leaves_a_replica_as_it_was(evaluate):
    """Its weights, its running statistics, its training mode and the draws of its dropout."""
    spec = {
        "noisy": True,
        "workers": 1,
        "max_steps": 8,
        "mode": {"type": "elastic", "sync_freq": 2},
    }
    often = evaluate(12, eval={"interval": 2}, **spec)
    once = evaluate(12, eval={"interval": 1000}, **spec)
    assert (len(evaluations(often)), len(evaluations(once))) == (4, 1)
    torch.testing.assert_close(often.state_dict(), once.state_dict(), rtol=0, atol=0)
