"""DOWNPOUR against its equations. Three trainers run in turn, so every push is stale."""

import math
from collections import defaultdict
from functools import partial

import pytest
from torch import optim

from tests.support.recording import record
from tests.support.reference import (
    BATCH_SIZE,
    assert_close,
    chunks,
    trained_weights,
    training_set,
)
from tests.support.replay_downpour import DownpourReplay

BATCHES = 42
SAMPLES = BATCHES * BATCH_SIZE
DATA = training_set(SAMPLES)
MOMENTUM_SGD = {"type": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
momentum_sgd = partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01)


@pytest.fixture
def check(train, tmp_path):
    """Runs the spec, and holds all that it did against the replay."""

    def check(replay, *, live=3, rate=None, transform=None, **spec):
        params = {"samples": SAMPLES, "in_turn": live}
        run, visits = record(train, tmp_path, params, min_workers=live, **spec)
        assert_close(trained_weights(run), replay.replay(visits, rate=rate, transform=transform))
        assert sorted(replay.applied) == chunks(range(SAMPLES), BATCH_SIZE)
        assert run.info().samples == SAMPLES

    return check


def undamped(**keys):
    return {"type": "downpour", "damping": "none", **keys}


def damped_rate(base, live=3):
    """Divided by the root of the live workers, and warmed up over a tenth of a short run."""
    return lambda visit: base / math.sqrt(live) * min((visit.batch + 1) / (BATCHES // 10), 1)


def test_adagrad_runs_on_the_servers(check):
    replay = DownpourReplay(DATA, partial(optim.Adagrad, lr=0.05, eps=1e-4))
    check(replay, mode=undamped(), solver={"type": "adagrad", "lr": 0.05, "eps": 1e-4})
    assert replay.staleness == [0, 1] + [2] * (BATCHES - 2)


def test_without_damping_all_workers_share_one_momentum(check):
    check(DownpourReplay(DATA, momentum_sgd), mode=undamped(), solver=MOMENTUM_SGD)


@pytest.mark.parametrize(("n_push", "n_fetch"), [(3, 3), (3, 1), (1, 4), (2, 3)])
def test_a_push_sums_n_push_batches_and_a_fetch_follows_n_fetch(check, n_push, n_fetch):
    replay = DownpourReplay(DATA, momentum_sgd, n_push=n_push, n_fetch=n_fetch)
    check(replay, mode=undamped(n_push=n_push, n_fetch=n_fetch), solver=MOMENTUM_SGD)
    assert len(replay.staleness) == BATCHES // n_push


@pytest.mark.parametrize("limit", [0, 1])
def test_a_push_above_max_staleness_is_computed_again(check, limit):
    replay = DownpourReplay(DATA, momentum_sgd, max_staleness=limit)
    check(replay, mode=undamped(max_staleness=limit), solver=MOMENTUM_SGD)
    assert max(replay.staleness) == limit
    assert replay.too_stale > 0


def test_each_batch_is_clipped_by_itself_and_has_the_rate_of_its_step(check):
    norms = []

    def clip(_, gradient):
        norms.append(gradient.norm())
        return gradient * min(2.0 / gradient.norm(), 1)

    check(
        DownpourReplay(DATA, optim.SGD, n_push=2),
        rate=lambda visit: 0.1 * 0.9 ** (visit.batch // 3),
        transform=clip,
        mode=undamped(n_push=2),
        solver={"type": "sgd", "lr": 0.1, "lr_policy": "exp", "gamma": 0.9, "clip_norm": 2.0},
    )
    assert min(norms) < 2.0 < max(norms)


@pytest.mark.parametrize(
    "spec",
    [
        {"mode": "downpour"},
        {"mode": "downpour", "workers": 5},
        {"mode": {"type": "synchronous", "sync_freq": 0}},
    ],
    ids=["downpour", "three of five workers alive", "synchronous with sync_freq 0"],
)
def test_damping_keeps_nesterov_momentum_on_each_worker(check, spec):
    velocities = defaultdict(float)

    def add_momentum(visit, gradient):
        gradient = gradient + 0.01 * visit.weights
        velocities[visit.trainer] = 0.9 * velocities[visit.trainer] + gradient
        return gradient + 0.9 * velocities[visit.trainer]

    replay = DownpourReplay(DATA, optim.SGD)
    check(replay, rate=damped_rate(0.05), transform=add_momentum, solver=MOMENTUM_SGD, **spec)
    assert len(velocities) == 3


def test_damping_only_lowers_the_rate_of_adam(check):
    replay = DownpourReplay(DATA, partial(optim.Adam, eps=1e-4))
    solver = {"type": "adam", "lr": 0.01, "eps": 1e-4}
    check(replay, rate=damped_rate(0.01), mode="downpour", solver=solver)


def test_damping_does_nothing_to_a_single_worker(check):
    replay = DownpourReplay(DATA, momentum_sgd)
    check(replay, live=1, workers=1, mode="downpour", solver=MOMENTUM_SGD)
    assert replay.staleness == [0] * BATCHES
