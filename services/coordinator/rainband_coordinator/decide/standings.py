"""How a sweep's trials rank, and what a reader should know about the choice of the best."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rainband.spec.sweep import Goal
from rainband.text import abridged, listed
from rainband_coordinator.decide.records import ACTIVE, State
from rainband_coordinator.decide.trials import OVER, Sweep, Trial, cost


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
            return not trial.run_id, score is None, cost(goal, score or 0)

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
    def is_torchrun(self) -> bool:
        return bool(self.sweep.spec.base.get("torchrun"))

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
        return best is None or cost(self._goal, score) < cost(self._goal, best)

    def _missing_metric(self) -> str:
        metric = self._goal.metric
        measured = [trial.metrics for trial in self.trials if trial.metrics]
        to_log = f"call rainband.log({metric}=...) in the script" * self.is_torchrun
        if to_log and not measured and State.COMPLETED in self.counts:
            return f"no trial has logged anything, so none can be ranked; {to_log}"
        if not measured or any(math.isfinite(each.get(metric, math.nan)) for each in measured):
            return ""
        if metric in (names := {name for each in measured for name in each}):
            return f"no trial has a finite {metric}"
        known = abridged(listed(sorted(names), most=8), 300)
        if to_log:
            known += f"; choose another goal, or {to_log}"
        elif not any(trial.progress.eval for trial in self.trials):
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
        number, result = min(results, key=lambda pair: cost(self._goal, pair[1].score))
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
