"""Streaming DiLoCo against its equations (Douillard et al., 2025, algorithm 2; IsoLoCo)."""

import runpy
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import optim

import rainband
from rainband.job.blueprint import TensorSpec
from rainband.spec import Diloco
from rainband.tensors.cuts import holdings
from rainband.tensors.layout import Layout
from tests.support.commands import write_model
from tests.support.recording import record
from tests.support.reference import (
    assert_close,
    loss_on,
    new_model,
    set_weights,
    trained_weights,
    training_set,
    weights_of,
)

ADAM = {"type": "adam", "lr": 0.01, "eps": 1e-3}
OUTER = {"outer_lr": 0.7, "outer_momentum": 0.9}
SHARDS = 2


def partition(mode):
    """Each piece's fragment, its weights' indices, and its shape. Only this comes from Rainband."""
    named = dict(new_model().named_parameters())
    layout = Layout(TensorSpec(name, "F32", tuple(p.shape)) for name, p in named.items())
    indices = torch.arange(len(weights_of(new_model()))).split([p.numel() for p in named.values()])
    for holding in holdings(layout, mode, SHARDS):
        for number, span in enumerate(holding.fragments):
            for piece in span.pieces:
                at = indices[piece.index][piece.first : piece.first + piece.count]
                yield number, at, (-1, *named[piece.name].shape[1:])


def nesterov(change, velocity, shape, rate, momentum):
    velocity = momentum * velocity + change
    return rate * (change + momentum * velocity), velocity


def isotropic(change, velocity, shape, rate, momentum):
    if (momentum * velocity + change) @ velocity < 0:
        return change, 0 * velocity
    if len(shape) > 1:
        u, s, vt = torch.linalg.svd(change.double().view(shape), full_matrices=False)
        is_real = s > 2e-3 * s[0]
        change = (s[is_real].mean() * u[:, is_real] @ vt[is_real]).float().flatten()
    return nesterov(change, velocity, shape, rate, momentum)


def replay(visits, data, sync_freq, fragments, delay, mix, outer_lr, outer_momentum, **kind):
    """Checks every replica before each of its batches, and gives the last centre."""
    rule = isotropic if kind.get("outer_step") == "isotropic" else nesterov
    outer_step = partial(rule, rate=outer_lr, momentum=outer_momentum)
    lines = defaultdict(list)
    for visit in visits:
        lines[visit.trainer].append(visit)
    [steps] = {len(line) for line in lines.values()}
    models = [new_model() for _ in lines]
    optimizers = [optim.Adam(model.parameters(), lr=0.01, eps=1e-3) for model in models]
    centre, pieces = weights_of(new_model()), list(partition(Diloco(fragments=fragments, **kind)))
    numbers = torch.zeros_like(centre)
    for number, at, _ in pieces:
        numbers[at] = number
    velocity, samples = torch.zeros_like(centre), torch.zeros(len(lines), len(centre))
    turns = {(n + 1) * sync_freq // fragments: n % fragments for n in range(steps)}
    for step in range(1, steps + 1):
        for number, line in enumerate(lines.values()):
            model, visit = models[number], line[step - 1]
            assert_close(visit.weights, weights_of(model), f"the weights before step {step}")
            model.zero_grad()
            loss_on(model, data, visit.samples).backward()
            optimizers[number].step()
            samples[number] += len(visit.samples)
        waits = range(1, delay + 1) if step == steps else [delay]
        for fragment in (turns[step - wait] for wait in waits if step - wait in turns):
            for model in models:
                own = weights_of(model)
                mixed = mix * own + (1 - mix) * centre
                set_weights(model, mixed.where(numbers == fragment, own))
        if step in turns or step == steps:
            due = (numbers == turns.get(step, -1)) | (step == steps)
            changes = torch.stack([weights_of(model) - centre for model in models])
            mean = (samples * changes).sum(0) / samples.sum(0)
            for _, at, shape in (piece for piece in pieces if due[piece[1]].all()):
                by, velocity[at] = outer_step(mean[at], velocity[at], shape)
                centre[at] += by
            samples[:, due] = 0
    return centre


@pytest.fixture
def check(train, tmp_path):
    def check(samples, workers=1, **keys):
        run, visits = record(
            train,
            tmp_path,
            {"samples": samples},
            mode={"type": "diloco", **keys},
            solver=ADAM,
            workers=workers,
            min_workers=workers,
        )
        assert_close(trained_weights(run), replay(visits, training_set(samples), **keys))
        assert run.info().samples == samples

    return check


@pytest.mark.parametrize(
    "keys",
    [
        {"sync_freq": 4, "fragments": 1, "delay": 1, "mix": 0.5, **OUTER},
        {"sync_freq": 6, "fragments": 3, "delay": 5, "mix": 0.25, **OUTER},
        {"sync_freq": 7, "fragments": 4, "delay": 2, "mix": 0, "outer_lr": 1, "outer_momentum": 0},
    ],
    ids=["whole", "three on their way", "uneven rounds"],
)
def test_one_worker_follows_the_equations(check, keys):
    check(samples=23 * 4, **keys)


def test_the_mean_is_weighted_by_samples(check):
    """Two rounds are shared out before any speed is known, and so evenly."""
    keys = {"sync_freq": 6, "fragments": 2, "delay": 1, "mix": 0.5, **OUTER}
    check(samples=17 * 4 + 1, workers=3, **keys)


@pytest.mark.parametrize(("workers", "samples"), [(1, 23 * 4), (3, 17 * 4 + 1)])
def test_the_isotropic_step_follows_its_equations(check, monkeypatch, workers, samples):
    monkeypatch.setattr("tests.support.reference.TOLERANCE", 2e-4)  # a Gram matrix in float32
    keys = {"sync_freq": 6, "fragments": 2, "delay": 1, "mix": 0, "outer_step": "isotropic"}
    check(samples, workers, outer_lr=1.4, outer_momentum=0.7, **keys)


def test_a_longer_run_goes_on_with_the_isotropic_steps_velocity(train, tmp_path):
    """Every step is an exchange and SGD has no state, so a resume loses nothing."""
    mode = {"type": "diloco", "sync_freq": 1, "outer_step": "isotropic", "outer_lr": 1.4}
    mode["fragments"] = 1
    spec = {"mode": mode, "solver": {"type": "sgd", "lr": 0.05}, "batch_size": 64}
    run = train(model := write_model(tmp_path), **spec)
    for epochs in (2, 3):
        run.resume(epochs=epochs)
        assert run.wait(timeout=60).state == "completed"
    code = runpy.run_path(str(model))
    torch.manual_seed(0)
    plain, (inputs, labels) = code["build_model"](), code["train_data"]().tensors
    velocities = [torch.zeros(each.numel()) for each in plain.parameters()]
    for _ in range(3):
        loss = torch.nn.functional.cross_entropy(plain(inputs), labels)
        gradients = torch.autograd.grad(loss, list(plain.parameters()))
        for n, (weights, gradient) in enumerate(zip(plain.parameters(), gradients, strict=True)):
            change = -0.05 * gradient.flatten()
            by, velocities[n] = isotropic(change, velocities[n], weights.shape, 1.4, 0.5)
            weights.data += by.view_as(weights)
    torch.testing.assert_close(run.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)


def test_the_automatic_momentum_follows_the_workers(train, tmp_path):
    keys = {"sync_freq": 4, "fragments": 2, "delay": 1, "mix": 0, "outer_lr": 0.7}
    mode = {"type": "diloco", **keys}
    run, visits = record(train, tmp_path, {"samples": 44}, mode=mode, solver=ADAM, workers=1)
    expected = replay(visits, training_set(44), outer_momentum=0.5, **keys)
    assert_close(trained_weights(run), expected)


@pytest.fixture
def train_small(train, tmp_path):
    return lambda changes="", **spec: train(write_model(tmp_path, changes), batch_size=2, **spec)


@pytest.mark.parametrize(("compression", "error"), [("none", 1e-5), ("int8", 2e-3)])
@pytest.mark.parametrize("sync_freq", [1, 8])
def test_an_automatic_delay_loses_no_training(train_small, compression, error, sync_freq):
    """So one worker, which gets the plain mean, is the plain loop whenever its fragments arrive."""
    spec = {"solver": ADAM, "shards": SHARDS}
    mode = {"type": "diloco", "sync_freq": sync_freq}
    actual = train_small(mode=mode, compression=compression, **spec).state_dict()
    torch.testing.assert_close(actual, train_small(**spec).state_dict(), rtol=0, atol=error)


STOPS = """
def train_loop(run):
    for inputs, labels in run.batches():
        loss = nn.functional.cross_entropy(run.model(inputs), labels)
        loss.backward()
        run.step(loss)
        if run.step_index == 3:
            break
"""


def test_a_loop_that_leaves_between_two_rounds_loses_no_step(client, train_small, tmp_path):
    mode = {"type": "diloco", "sync_freq": 8, "fragments": 2, "mix": 0.5, "outer_momentum": 0}
    expected = train_small(max_steps=4, solver=ADAM).state_dict()
    model = write_model(tmp_path, STOPS)
    run = client.submit(model, mode=mode | {"outer_lr": 1}, batch_size=2, solver=ADAM)
    assert run.wait(timeout=60).steps == 4
    torch.testing.assert_close(run.state_dict(), expected, rtol=0, atol=1e-6)


def test_the_largest_values_train_too(train_small):
    mode = {"type": "diloco", "sync_freq": 2**63 - 1, "fragments": 64, "delay": 900_000}
    assert train_small(mode=mode, workers=3, shards=SHARDS, compression="int4").info().samples == 64


def test_the_run_says_what_it_chose_and_why(client, tmp_path):
    spec = {"mode": "diloco", "workers": 2, "batch_size": 2, "epochs": 100_000}
    run = client.submit(write_model(tmp_path, ""), **spec)
    try:
        texts = (event.text for event in run.watch(timeout=60))
        outer_step = next(text for text in texts if "outer step" in text)
        choice = next(text for text in texts if "diloco exchanges" in text)
    finally:
        run.stop()
    assert "with the isotropic outer step because it brings several workers" in outer_step
    stored = run.info().spec["mode"]
    assert (stored["outer_step"], stored["outer_lr"]) == ("isotropic", 1.8)
    assert "8 fragments every" in choice
    assert "a step takes" in choice


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sync_freq": 4, "fragments": 5}, "mode.fragments is 5"),
        ({"sync_freq": 4, "delay": 4}, "mode.delay is 4"),
        ({"mix": 1}, "mode.mix is 1"),
        ({"outer_step": "mean", "outer_momentum": 0.5}, "mode.outer_momentum is 0.5"),
    ],
)
def test_values_that_could_not_work_are_refused(keys, message):
    with pytest.raises(rainband.SpecError, match=message):
        rainband.RunSpec(model="model.py", mode={"type": "diloco", **keys})


MIXED = """
class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 300).bfloat16(), nn.BatchNorm1d(300)
        self.last = nn.Linear(300, 2)

    def forward(self, inputs):
        return self.last(self.norm(self.first(inputs.bfloat16()).float()).relu())

build_model = Mixed
"""


@pytest.mark.parametrize("compression", ["none", "int4", "topk"])
def test_three_workers_learn_a_mixed_model_through_a_codec(train, tmp_path, compression):
    keys = {"topk_fraction": 0.1} if compression == "topk" else {}
    spec = {"workers": 3, "shards": SHARDS, "batch_size": 8, "epochs": 20, "solver": {"lr": 0.003}}
    run = train(
        write_model(tmp_path, MIXED), mode="diloco", compression=compression, **spec, **keys
    )
    assert run.info().eval["accuracy"] > 0.85
    assert run.state_dict()["norm.num_batches_tracked"] > 0
