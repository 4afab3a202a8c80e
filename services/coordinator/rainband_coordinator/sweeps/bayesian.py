"""Bayesian search, by Optuna's tree-structured Parzen estimator (Bergstra et al., 2011).

It keeps no state: each proposal is made from the trials so far, so a restart changes nothing.
"""

import warnings
from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import TrialState

from rainband.spec.sweep import Settings
from rainband.spec.sweep.space import Choice, Point, Range

Outcome = tuple[Point, float | None]
"""A trial that has started, with its score; None while it runs."""


def proposals(settings: Settings, outcomes: Sequence[Outcome], number: int) -> Iterator[Point]:
    """Points for the trial of this number, the most promising first."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    axes = {key: _distribution(axis) for key, axis in settings.space.items()}
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=min(max((settings.trials or 0) // 4, 3), 10),
            seed=hash((settings.seed, number)) % 2**32,
            multivariate=True,
            constant_liar=True,  # keeps simultaneous trials apart
        )
    direction = StudyDirection.MAXIMIZE if settings.goal.maximizes else StudyDirection.MINIMIZE
    study = optuna.create_study(direction=direction, sampler=sampler)
    study.add_trials(
        optuna.trial.create_trial(
            params={
                k: v if isinstance(axes[k], FloatDistribution) else int(v) for k, v in p.items()
            },
            distributions=axes,
            value=score,
            state=TrialState.RUNNING if score is None else TrialState.COMPLETE,
        )
        for p, score in outcomes
    )
    while True:
        yield study.ask(axes).params


def _distribution(axis: Choice | Range) -> BaseDistribution:
    if isinstance(axis, Choice):
        return CategoricalDistribution(axis.corners)
    if axis.is_whole:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)
