"""Parameter averaging against its equations (Stich, 2019; Douillard et al., 2023).

The workers' speeds decide who trains which of a round's batches, so the replay reads that from
the visits: a replica is a trainer's unbroken line of batches that starts from the round's centre.
"""

from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import NamedTuple

import pytest
import torch
from torch import optim

from tests.support.recording import record
from tests.support.reference import (
    assert_close,
    chunks,
    is_close,
    joined,
    loss_on,
    new_model,
    set_rate,
    set_weights,
    trained_weights,
    training_set,
    unshuffled_steps,
    weights_of,
)

SOLVERS = {
    "sgd": ({"type": "sgd", "lr": 0.1}, partial(optim.SGD, lr=0.1)),
    "momentum": (
        {"type": "sgd", "lr": 0.05, "momentum": 0.9},
        partial(optim.SGD, lr=0.05, momentum=0.9),
    ),
    "adam": ({"type": "adam", "lr": 0.01, "eps": 1e-3}, partial(optim.Adam, lr=0.01, eps=1e-3)),
}


class Centre(NamedTuple):
    weights: torch.Tensor
    updater: dict
    """The optimizer's state, by parameter number."""
    velocity: torch.Tensor | float = 0.0


class Replica(NamedTuple):
    batches: tuple
    weights: torch.Tensor
    updater: dict
    owner: int
    """The trainer whose own state it was trained with, or 0."""


@dataclass
class Replay:
    visits: list
    data: tuple
    make_optimizer: Callable
    save_updater: bool | str = True
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    rate: Callable | None = None
    spoiled: int | None = None
    """A sample whose loss is NaN, in the last batch of a lease."""

    def results(self, centre, rounds):
        """The last centre, for each way in which the visits make up all the rounds.

        Where an idle worker copied a straggler there may be several ways to make up a round. A
        wrong one leads to a centre from which nobody trained, and ends there.
        """
        if not rounds:
            yield centre.weights
            return
        due = Counter(rounds[0])
        replicas = [
            self.train(centre, start, due)
            for start, visit in enumerate(self.visits)
            if visit.samples in due and is_close(visit.weights, centre.weights)
        ]
        ways = {
            tuple(sorted((replica.batches, replica.owner) for replica in team)): team
            for size in range(1, len(replicas) + 1)
            for team in combinations(replicas, size)
            if Counter(joined(replica.batches for replica in team)) == due
        }
        for team in ways.values():
            yield from self.results(self.average(centre, team), rounds[1:])

    def train(self, centre, start, due):
        model, batches = new_model(centre.weights), []
        optimizer = self.make_optimizer(model.parameters())
        owner = self.visits[start].trainer if self.save_updater == "local" else 0
        updater = self.own_updater(start) if owner else centre.updater
        optimizer.load_state_dict(optimizer.state_dict() | {"state": deepcopy(updater)})
        for visit in self.visits[start:]:
            if visit.trainer != self.visits[start].trainer:
                continue
            is_due = batches.count(visit.samples) < due[visit.samples]
            if not (is_due and is_close(visit.weights, weights_of(model))):
                break
            model.zero_grad()
            loss_on(model, self.data, visit.samples).backward()
            if self.rate:
                set_rate(optimizer, self.rate(visit))
            optimizer.step()
            batches.append(visit.samples)
        return Replica(tuple(batches), weights_of(model), optimizer.state_dict()["state"], owner)

    def own_updater(self, start):
        """What all the earlier batches of that visit's trainer have left in its optimizer."""
        model = new_model()
        optimizer = self.make_optimizer(model.parameters())
        for visit in self.visits[:start]:
            if visit.trainer == self.visits[start].trainer:
                set_weights(model, visit.weights)
                model.zero_grad()
                loss_on(model, self.data, visit.samples).backward()
                optimizer.step()
                if self.spoiled in visit.samples:
                    optimizer.state.clear()
        return optimizer.state_dict()["state"]

    def average(self, centre, team):
        samples = [len(joined(replica.batches)) for replica in team]

        def mean(values):
            return sum(n * value for n, value in zip(samples, values, strict=True)) / sum(samples)

        change = mean(replica.weights for replica in team) - centre.weights
        velocity = self.outer_momentum * centre.velocity + change
        weights = centre.weights + self.outer_lr * (change + self.outer_momentum * velocity)
        updater = {
            index: {
                key: (max if key == "step" else mean)(each.updater[index][key] for each in team)
                for key in state
            }
            for index, state in team[0].updater.items()
        }
        return Centre(weights, updater if self.save_updater else {}, velocity)


@pytest.fixture
def check(train, tmp_path):
    """Holds a run against the replay, with a round of `period` steps."""

    def check(mode, period, *, solver="momentum", policy=None, samples=33, epochs=4, **more):
        """33 samples are 8 batches and one of a single sample, so the replicas' shares differ."""
        keys, make_optimizer = SOLVERS[solver]
        workers = more.pop("workers", 3)
        run, visits = record(
            train,
            tmp_path,
            {"samples": samples, "gather": 3},
            mode={"type": "averaging"} | mode,
            solver=keys | (policy or {}),
            epochs=epochs,
            workers=workers,
            min_workers=3,
        )
        assert len({visit.trainer for visit in visits}) == 3
        rounds = [joined(s) for s in chunks(unshuffled_steps(samples, workers, epochs), period)]
        replay = Replay(visits, training_set(samples), make_optimizer, **more)
        results = list(replay.results(Centre(weights_of(new_model()), {}), rounds))
        assert results, "some round was not trained from the centre that the one before it gives"
        actual = trained_weights(run)
        assert_close(actual, min(results, key=actual.dist))
        assert run.info().samples == samples * epochs

    return check


def test_the_centre_is_the_sample_weighted_mean(check):
    check({"sync_freq": 3}, period=3, solver="sgd")


def test_rounds_are_five_steps_by_default_and_run_across_epochs(check):
    check({}, period=5, samples=81, epochs=2)


@pytest.mark.parametrize("solver", ["momentum", "adam"])
def test_the_optimizers_state_is_averaged_too(check, solver):
    check({"sync_freq": 3}, period=3, solver=solver)


@pytest.mark.parametrize("solver", ["momentum", "adam"])
def test_without_save_updater_it_is_reset_after_each_average(check, solver):
    check({"sync_freq": 3, "save_updater": False}, period=3, solver=solver, save_updater=False)


def test_with_save_updater_local_each_worker_keeps_its_own_state(check):
    check({"sync_freq": 3, "save_updater": "local"}, period=3, solver="adam", save_updater="local")


def test_a_workers_own_state_is_reset_after_a_result_that_was_not_finite(train, tmp_path):
    keys, make_optimizer = SOLVERS["adam"]
    mode = {"type": "averaging", "sync_freq": 2, "save_updater": "local"}
    params = {"samples": 40, "spoiled": 20}
    run, visits = record(train, tmp_path, params, mode=mode, solver=keys, workers=1)
    assert run.info().skipped == 2
    rounds = [joined(steps) for steps in chunks(unshuffled_steps(40, workers=1), 2)]
    del rounds[2]
    replay = Replay(visits, training_set(40), make_optimizer, "local", spoiled=20)
    results = replay.results(Centre(weights_of(new_model()), {}), rounds)
    assert any(is_close(trained_weights(run), weights) for weights in results)


@pytest.mark.parametrize("outer", [{"outer_lr": 0.7, "outer_momentum": 0.9}, {"outer_lr": 0.5}])
def test_the_mean_change_goes_through_outer_nesterov_momentum(check, outer):
    check({"sync_freq": 3, **outer}, period=3, **outer)


def test_a_sync_freq_above_the_steps_in_an_epoch_averages_once_an_epoch(check):
    check({"sync_freq": 100}, period=3)


def test_a_round_has_the_same_batches_however_few_workers_are_alive(check):
    check({"sync_freq": 2}, period=2, workers=5, samples=77, epochs=2)


def test_each_batch_has_the_rate_of_its_step(check):
    check(
        {"sync_freq": 3},
        period=3,
        samples=141,
        epochs=1,
        policy={"lr_policy": "step", "gamma": 0.5, "step_size": 4},
        rate=lambda visit: 0.05 * 0.5 ** (visit.batch // 3 // 4),
    )


def test_synchronous_with_sync_freq_n_averages_every_n_epochs_and_at_the_end(check):
    check({"type": "synchronous", "sync_freq": 2}, period=6, epochs=5)
