"""A trial is ranked by the weights that it ends with, so a stop first has those evaluated."""

from collections.abc import Sequence

from rainband_coordinator.decide.records import Run, State

EVALUATION_WAIT_SECONDS = 60.0
"""A stopped trial goes unevaluated once its sweep has had no nodes for this long."""


def needs_evaluation(run: Run) -> bool:
    """Whether a run that is being stopped gets one more generation, which only evaluates."""
    progress = run.progress
    if not (run.pool and progress.steps) or run.awaits_evaluation or run.has_eval_data is False:
        return False
    is_final = bool(progress.eval) and progress.eval_step is None and run.state != State.PAUSED
    return not is_final


class EvaluationWaits:
    def __init__(self) -> None:
        self._since: dict[str, float] = {}
        """By run, for those that await their evaluation while their sweep has no nodes."""

    def overdue(self, runs: Sequence[Run], now: float) -> list[Run]:
        """Those that have waited long enough. While another trial has nodes, its turn will come."""
        served = {run.sweep_id for run in runs if run.seats and run.shards}
        trials = (run for run in runs if run.pool and run.awaits_evaluation)
        waiting = [run for run in trials if run.sweep_id not in served]
        self._since = {run.id: self._since.get(run.id, now) for run in waiting}
        return [
            run
            for run in waiting
            if now - self._since[run.id] > EVALUATION_WAIT_SECONDS and not run.is_ending
        ]
