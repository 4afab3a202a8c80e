"""What the coordinator knows about sweeps and their trials."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import Field

from rainband.records import is_waiting
from rainband.spec.sweep import Goal, SweepSpec
from rainband.text import abridged, listed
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


class Result(Record):
    """What a trial had reached when it was restarted."""

    run_id: str
    run_name: str
    score: float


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
    has_eval_data: bool | None = None
    """None until that is known. The first release did not keep it."""
    earlier: Result | None = None
    """The best of its runs from before a restart, for as long as that run is kept."""
    wait: str = Field(default="", exclude=True)
    """What it is waiting for just now."""
    awaits_evaluation: bool = Field(default=False, exclude=True)
    """It has been stopped, and stopping it again would leave it without a score."""

    def follow(self, run: Run) -> None:
        self.state, self.run_id, self.run_name = run.state, run.id, run.name
        self.progress, self.failure = run.progress, run.failure.message if run.failure else ""
        self.has_eval_data, self.wait = run.has_eval_data, run.reason
        self.awaits_evaluation = run.awaits_evaluation
        if run.awaits_evaluation:
            self.wait = "; ".join(filter(None, [run.reason, "it stops once it is evaluated"]))

    def restarted(self, goal: Goal) -> "Trial":
        results = [self.earlier] if self.earlier else []
        if (score := self.score(goal.metric)) is not None and self.is_kept:
            results.append(Result(run_id=self.run_id, run_name=self.run_name, score=score))
        earlier = min(results, key=lambda result: _cost(goal, result.score), default=None)
        return Trial(number=self.number, point=self.point, values=self.values, earlier=earlier)

    @property
    def is_kept(self) -> bool:
        """It is over, and its weights can be had."""
        return self.state in OVER and not self.deleted

    @property
    def is_waiting(self) -> bool:
        return is_waiting(self.state, self.wait)

    @property
    def is_unevaluated(self) -> bool:
        """It was stopped, and any evaluation that it has is not that of its last weights."""
        progress = self.progress
        is_stale = progress.eval_step is not None if progress.eval else bool(self.has_eval_data)
        return self.state == State.STOPPED and progress.steps > 0 and is_stale

    @property
    def metrics(self) -> Mapping[str, float]:
        """Without `eval_data`, the last step's loss takes the place of an evaluation."""
        progress = self.progress
        is_never_evaluated = self.has_eval_data is False or self.state == State.COMPLETED
        if not progress.eval and is_never_evaluated and progress.loss is not None:
            return {"loss": progress.loss}
        return progress.eval

    def score(self, metric: str) -> float | None:
        if self.state == State.FAILED or self.is_unevaluated:
            return None
        value = self.metrics.get(metric)
        return value if value is not None and math.isfinite(value) else None

    def reason(self, metric: str) -> str:
        """Why it waits, or why it cannot be the best although it is over."""
        if self.state in ACTIVE:
            return self.wait
        if self.deleted:
            return "its run was deleted"
        if self.is_unevaluated:
            return "it was stopped without an evaluation"
        if self.state in OVER and self.metrics and self.score(metric) is None:
            return (
                f"its {metric} is not finite" if metric in self.metrics else f"it has no {metric}"
            )
        return ""


@dataclass(frozen=True)
class Standings:
    """A sweep with its trials, best first."""

    sweep: Sweep
    trials: list[Trial]

    @classmethod
    def rank(cls, sweep: Sweep, trials: list[Trial]) -> "Standings":
        """Those without a score come last, the unstarted last of all. Ties keep their order."""
        goal = sweep.spec.settings.goal
        # Of the first release's trials, only those that completed show that there is no such data.
        if {bool(t.progress.eval) for t in trials if t.state == State.COMPLETED} == {False}:
            for trial in trials:
                trial.has_eval_data = bool(trial.has_eval_data)

        def place(trial: Trial) -> tuple[bool, bool, float]:
            score = trial.score(goal.metric)
            return not trial.run_id, score is None, _cost(goal, score or 0)

        return cls(sweep, sorted(trials, key=place))

    @property
    def counts(self) -> Counter[State]:
        return Counter(trial.state for trial in self.trials)

    @property
    def waiting(self) -> int:
        return sum(trial.is_waiting for trial in self.trials)

    @property
    def state(self) -> State:
        states = self.counts.keys()
        if not states.isdisjoint(ACTIVE):
            return State.RUNNING
        if State.PAUSED in states:
            return State.PAUSED
        if State.STOPPED in states and (self.sweep.stopped or State.COMPLETED not in states):
            return State.STOPPED
        return State.FAILED if states == {State.FAILED} else State.COMPLETED

    @property
    def best(self) -> Trial | None:
        return next((trial for trial, _ in self._finishers() if trial.is_kept), None)

    @property
    def notes(self) -> list[str]:
        """Why there is no best trial, or why it may not be the one that a reader expects."""
        found = self._missing_metric(), self._deleted(), self._restarted(), self._unevaluated()
        return [note for note in found if note]

    @property
    def _goal(self) -> Goal:
        return self.sweep.spec.settings.goal

    def _finishers(self) -> Iterator[tuple[Trial, float]]:
        """Those with a final score, best first."""
        for trial in self.trials:
            if trial.state in OVER and (score := trial.score(self._goal.metric)) is not None:
                yield trial, score

    def _beats_the_best(self, score: float) -> bool:
        best = next((theirs for trial, theirs in self._finishers() if trial.is_kept), None)
        return best is None or _cost(self._goal, score) < _cost(self._goal, best)

    def _missing_metric(self) -> str:
        metric = self._goal.metric
        measured = [trial.metrics for trial in self.trials if trial.metrics]
        if not measured or any(math.isfinite(each.get(metric, math.nan)) for each in measured):
            return ""
        if metric in (names := {name for each in measured for name in each}):
            return f"no trial has a finite {metric}"
        known = abridged(listed(sorted(names), most=8), 300)
        if not any(trial.progress.eval for trial in self.trials):
            known = "only the training loss, since the model has no eval_data"
        return f"no trial reports {metric}, which is the sweep's goal; they report {known}"

    def _deleted(self) -> str:
        trial, score = next(self._finishers(), (None, 0.0))
        if trial is None or not self._beats_the_best(score):
            return ""
        return (
            f"trial {trial.number} had the best {self._goal.metric}, {score:.4g}, but its run was "
            "deleted; restart it to get such weights again"
        )

    def _restarted(self) -> str:
        results = [(trial.number, trial.earlier) for trial in self.trials if trial.earlier]
        if not results:
            return ""
        number, result = min(results, key=lambda pair: _cost(self._goal, pair[1].score))
        if not self._beats_the_best(result.score):
            return ""
        return (
            f"trial {number} had {self._goal.metric} {result.score:.4g} before it was restarted; "
            f"that is no longer ranked, and its weights are in the run {result.run_name}"
        )

    def _unevaluated(self) -> str:
        numbers = sorted(t.number for t in self.trials if t.is_unevaluated and not t.deleted)
        if not numbers:
            return ""
        trials = f"{'trials' if numbers[1:] else 'trial'} {listed(list(map(str, numbers)))}"
        return f"{trials} stopped without an evaluation, and so cannot be ranked"


def _cost(goal: Goal, score: float) -> float:
    """Lower is better."""
    return -score if goal.maximizes else score
