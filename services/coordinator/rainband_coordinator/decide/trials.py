"""What the coordinator knows about sweeps and their trials."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import Field

from rainband.spec.sweep import SweepSpec
from rainband_coordinator.decide.callers import ADMIN
from rainband_coordinator.decide.records import ACTIVE, Progress, Record, Run, State

OVER = (State.COMPLETED, State.STOPPED)
"""The states in which a trial's score is final."""


class Sweep(Record):
    id: str
    name: str
    spec_json: str
    submitted_at: float
    owner: str = ADMIN
    stopped: bool = False
    digests: dict[str, str] = Field(default_factory=dict)

    @cached_property
    def spec(self) -> SweepSpec:
        return SweepSpec.from_json(self.spec_json)


class Trial(Record):
    """It keeps a copy of its run's results, so that deleting the run leaves the sweep whole."""

    number: int
    point: dict[str, float] | None = None
    """None until a Bayesian trial starts."""
    values: dict[str, Any] = Field(default_factory=dict)
    state: State = State.QUEUED
    run_id: str = ""
    run_name: str = ""
    progress: Progress = Progress()
    failure: str = ""
    deleted: bool = False
    """Its run has been, and with it the weights."""

    def follow(self, run: Run) -> None:
        self.state, self.run_id, self.run_name = run.state, run.id, run.name
        self.progress, self.failure = run.progress, run.failure.message if run.failure else ""

    def score(self, metric: str) -> float | None:
        """A run that completes without evaluating has no `eval_data`; its last loss stands in."""
        unevaluated = {"loss": self.progress.loss} if self.state == State.COMPLETED else {}
        value = (self.progress.eval or unevaluated).get(metric)
        usable = value is not None and math.isfinite(value) and self.state != State.FAILED
        return value if usable else None


@dataclass(frozen=True)
class Standings:
    """A sweep with its trials, best first."""

    sweep: Sweep
    trials: list[Trial]

    @classmethod
    def rank(cls, sweep: Sweep, trials: list[Trial]) -> "Standings":
        """Those without a score come last, the unstarted last of all. Ties keep their order."""
        goal = sweep.spec.settings.goal

        def place(trial: Trial) -> tuple[bool, bool, float]:
            score = trial.score(goal.metric)
            return not trial.run_id, score is None, (score or 0) * (-1 if goal.maximizes else 1)

        return cls(sweep, sorted(trials, key=place))

    @property
    def counts(self) -> Counter[State]:
        return Counter(trial.state for trial in self.trials)

    @property
    def state(self) -> State:
        states = self.counts.keys()
        if not states.isdisjoint(ACTIVE):
            return State.RUNNING
        if State.PAUSED in states:
            return State.PAUSED
        if self.sweep.stopped:
            return State.STOPPED
        return State.FAILED if states == {State.FAILED} else State.COMPLETED

    @property
    def best(self) -> Trial | None:
        metric = self.sweep.spec.settings.goal.metric
        kept = (trial for trial in self.trials if trial.state in OVER and not trial.deleted)
        return next((trial for trial in kept if trial.score(metric) is not None), None)
