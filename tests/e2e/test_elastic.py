"""Elastic averaging against Zhang, Choromanska and LeCun, 2015. The trainers run in turn."""

from functools import partial

import pytest
from torch import nn, optim

from tests.support.recording import record
from tests.support.reference import (
    BATCH_SIZE,
    assert_close,
    joined,
    loss_on,
    new_model,
    set_rate,
    set_weights,
    trained_weights,
    training_set,
    weights_of,
)
from tests.support.transport import TRANSPORT

SGD = {"type": "sgd", "lr": 0.1}
sgd = partial(optim.SGD, lr=0.1)
KEEP = 1 - 1 / 3**0.5
"""Of a replica's lead, with an automatic alpha and three workers."""


class Replica:
    def __init__(self, weights, make_optimizer):
        self.model = new_model(weights)
        self.optimizer = make_optimizer(self.model.parameters())
        self.last_centre = weights
        self.batches = []
        """Since the last exchange."""


def replay(visits, data, make_optimizer, alpha, period, before_step=None, keep=None):
    """Checks the weights that each visit saw. Gives the centre, and each exchange's batches."""
    centre, exchanges = weights_of(new_model()), []
    replicas = {visit.trainer: Replica(centre, make_optimizer) for visit in visits}
    for number, visit in enumerate(visits):
        replica = replicas[visit.trainer]
        assert_close(visit.weights, weights_of(replica.model), f"the weights of visit {number}")
        replica.model.zero_grad()
        loss_on(replica.model, data, visit.samples).backward()
        if before_step:
            before_step(replica, visit)
        replica.optimizer.step()
        replica.batches.append(visit.samples)
        if len(replica.batches) < period and number < len(visits) - 1:
            continue
        if set(replica.batches) & set(joined(exchanges)):  # a straggler's, and it came second
            replicas[visit.trainer] = Replica(centre, make_optimizer)
            continue
        x = weights_of(replica.model)
        d = alpha * (x - centre)
        set_weights(replica.model, centre + keep * (x - replica.last_centre) if keep else x - d)
        replica.last_centre, centre = centre, centre + d
        exchanges.append(replica.batches)
        replica.batches = []
    return centre, exchanges


@pytest.fixture
def check(train, tmp_path):
    """Holds a run against the replay, and gives the number of batches in each exchange."""

    def check(keys, alpha, period, *, batches=36, live=3, optimizer=sgd, before_step=None, **spec):
        samples, keep = batches * BATCH_SIZE, spec.pop("keep", None)
        if TRANSPORT != "auto" and live > 1:  # the replay takes exchanges to be instantaneous
            keys = keys | {"overlap": False}
        spec = {"mode": {"type": "elastic", **keys}, "solver": SGD, "min_workers": live} | spec
        run, visits = record(train, tmp_path, {"samples": samples, "in_turn": live}, **spec)
        data = training_set(samples)
        centre, exchanges = replay(visits, data, optimizer, alpha, period, before_step, keep)
        assert_close(trained_weights(run), centre)
        assert sorted(joined(joined(exchanges))) == sorted(
            [*range(samples)] * spec.get("epochs", 1)
        )
        assert len({visit.trainer for visit in visits}) == live
        return [len(exchange) for exchange in exchanges]

    return check


@pytest.mark.parametrize(("alpha", "period"), [(0.2, 3), (0.6, 1), (1, 4)])
def test_replica_and_centre_move_by_alpha_every_sync_freq_batches(check, alpha, period):
    exchanges = check({"alpha": alpha, "sync_freq": period}, alpha, period)
    assert exchanges == [period] * (36 // period)


def test_the_defaults_are_automatic(check):
    assert check({}, alpha=0.9 / 3, period=8, batches=72, keep=KEEP) == [8] * 9


def test_an_automatic_alpha_counts_the_live_workers(check):
    keys = {"alpha": 0, "sync_freq": 3}
    assert check(keys, alpha=0.9 / 3, period=3, workers=5, keep=KEEP) == [3] * 12


def test_with_two_workers_an_automatic_alpha_moves_the_replicas_too(check):
    assert check({"sync_freq": 3}, alpha=0.9 / 2, period=3, live=2, workers=2) == [3] * 12


def test_a_sync_freq_above_the_steps_in_an_epoch_exchanges_once_an_epoch(check):
    # Shuffled, so that the replay can tell one epoch's batches from another's.
    keys = {"alpha": 0.25, "sync_freq": 100}
    assert check(keys, alpha=0.25, period=4, batches=12, epochs=3, shuffle=True) == [4] * 9


def test_a_worker_exchanges_when_it_finishes(check):
    exchanges = check({"sync_freq": 4}, alpha=0.9, period=4, batches=10, live=1, workers=1)
    assert exchanges == [4, 4, 2]


@pytest.mark.parametrize(
    ("solver", "optimizer"),
    [
        ({"type": "nesterov", "lr": 0.05}, partial(sgd, lr=0.05, momentum=0.9, nesterov=True)),
        ({"type": "adam", "lr": 0.01, "eps": 1e-4}, partial(optim.Adam, lr=0.01, eps=1e-4)),
    ],
    ids=["nesterov", "adam"],
)
def test_a_workers_momentum_survives_an_exchange(check, solver, optimizer):
    keys = {"alpha": 0.25, "sync_freq": 3}
    assert check(keys, alpha=0.25, period=3, solver=solver, optimizer=optimizer) == [3] * 12


def test_each_batch_is_clipped_and_has_the_rate_of_its_step(check):
    norms = []

    def before_step(replica, visit):
        norms.append(nn.utils.clip_grad_norm_(replica.model.parameters(), 2.0))
        set_rate(replica.optimizer, 0.1 * 0.9 ** (visit.batch // 3))

    solver = SGD | {"lr_policy": "exp", "gamma": 0.9, "clip_norm": 2.0}
    check({"alpha": 0.25, "sync_freq": 3}, 0.25, 3, solver=solver, before_step=before_step)
    assert min(norms) < 2.0 < max(norms)
