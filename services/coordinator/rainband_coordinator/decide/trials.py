"""What the coordinator knows about sweeps and their trials."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydantic import Field

from rainband.spec.sweep import Goal, SweepSpec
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
    """None until that is known."""
    earlier: Result | None = None
    """The best of its runs from before a restart, for as long as that run is kept."""
    wait: str = Field(default="", exclude=True)
    """What it is waiting for just now."""
    is_waiting: bool = Field(default=False, exclude=True)
    awaits_evaluation: bool = Field(default=False, exclude=True)
    """It has been stopped, and stopping it again would leave it without a score."""

    def follow(self, run: Run) -> None:
        self.state, self.run_id, self.run_name = run.state, run.id, run.name
        self.progress, self.failure = run.progress, run.failure.message if run.failure else ""
        if run.has_eval_data is not None:
            self.has_eval_data = run.has_eval_data
        self.wait, self.is_waiting = run.reason, run.is_waiting
        self.awaits_evaluation = run.awaits_evaluation
        if run.awaits_evaluation:
            self.wait = "; ".join(filter(None, [run.reason, "it stops once it is evaluated"]))

    def restarted(self, goal: Goal) -> "Trial":
        results = [self.earlier] if self.earlier else []
        if (score := self.score(goal.metric)) is not None and self.is_kept:
            results.append(Result(run_id=self.run_id, run_name=self.run_name, score=score))
        earlier = min(results, key=lambda result: cost(goal, result.score), default=None)
        return Trial(number=self.number, point=self.point, values=self.values, earlier=earlier)

    @property
    def is_kept(self) -> bool:
        """It is over, and its weights can be had."""
        return self.state in OVER and not self.deleted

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


def cost(goal: Goal, score: float) -> float:
    """Lower is better."""
    return -score if goal.maximizes else score
