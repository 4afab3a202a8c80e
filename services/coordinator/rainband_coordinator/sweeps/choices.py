"""Whether a sweep's next trial may start, and what it is. No I/O."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice

from rainband.errors import SpecError
from rainband.spec.sweep import Candidate, Settings, SweepSpec
from rainband.spec.sweep.space import draws
from rainband.text import counted
from rainband_coordinator.decide.records import Run, State
from rainband_coordinator.decide.trials import OVER, Trial

_PROPOSALS, _DRAWS = 10, 500


def has_room(settings: Settings, active: Sequence[Run], wanted: int, workers: int) -> bool:
    """For a trial of `wanted` workers, on a cluster of `workers`. A lone trial always has room."""
    if settings.execution == "sequential" or not active:
        return not active
    held = sum(run.most_processes for run in active)
    return held + wanted <= min(settings.pool_size or workers, workers)


def why_unstarted(settings: Settings, active: Sequence[Run], workers: int) -> str:
    """For the trials that have no run yet."""
    if not active:
        return "waiting to start"
    if settings.execution == "sequential":
        return "waiting for its turn: the trials run one at a time"
    if settings.pool_size and settings.pool_size <= workers:
        return f"waiting for room in the pool of {counted(settings.pool_size, 'worker')}"
    return f"waiting for room: the cluster has {counted(workers, 'worker')}"


def choose(spec: SweepSpec, trials: Sequence[Trial], number: int) -> Candidate | None:
    """A Bayesian trial that is valid and new; None once the space is used up."""
    from rainband_coordinator.sweeps.bayesian import proposals  # Optuna is an extra

    settings, goal = spec.settings, spec.settings.goal
    worst = -math.inf if goal.maximizes else math.inf

    def outcome(trial: Trial) -> float | None:
        score = trial.score(goal.metric)
        if trial.state in (*OVER, State.FAILED):
            return worst if score is None else score
        return None

    outcomes = [(trial.point, outcome(trial)) for trial in trials if trial.point]
    tried = [trial.values for trial in trials if trial.point]
    promising = islice(proposals(settings, outcomes, number), _PROPOSALS)
    for point in chain(promising, islice(draws(settings.space, settings.seed + number), _DRAWS)):
        with suppress(SpecError):
            if (candidate := spec.candidate(point)).values not in tried:
                return candidate
    return None
