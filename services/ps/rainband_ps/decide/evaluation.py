"""A run's evaluations: when they start, what they add up to, and which weights were best."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from rainband.errors import SpecError
from rainband.job.judging import is_out_of_patience, judge
from rainband.job.means import weighted_means
from rainband.job.plan import Plan
from rainband.v1.shard_pb2 import Commit, Score, Work
from rainband_ps.decide.dispatcher import Dispatcher
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.log import Log
from rainband_ps.decide.roster import Roster
from rainband_ps.decide.tally import Tally

_SECOND_OPINION_SECONDS = 15.0


class Evaluation:
    """Of one snapshot of the weights, shared out among the workers.

    If it `joins_outputs`, one more batch follows the others, and stands for scoring their outputs.
    """

    def __init__(self, step: int, batches: int, roster: Roster, joins_outputs: bool) -> None:
        self.step, self._roster, self._batches = step, roster, batches
        self.ledger = Ledger(batches + joins_outputs)
        self._outputs: dict[int, bytes] = {}
        self._scores: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        self._doubted: tuple[int, float] | None = None
        """The first session whose loss was not finite, and when."""

    @property
    def is_joining(self) -> bool:
        return self.ledger.frontier >= self._batches

    @property
    def window(self) -> range:
        """The batches that can be leased now."""
        return range(self.ledger.total if self.is_joining else self._batches)

    @cached_property
    def outputs(self) -> bytes:
        """Once it `is_joining`."""
        return b"".join(self._outputs.pop(batch) for batch in range(self._batches))

    def bars(self, session: int, now: float) -> bool:
        """Whether the session must leave the batches to the others, for a second opinion."""
        if self._doubted is None or self._doubted[0] != session:
            return False
        others = self._roster.punctual(now) - {session}
        if now < self._doubted[1] + _SECOND_OPINION_SECONDS:
            return bool(others)
        return any(self._roster.is_busy(other, now) for other in others)

    def add_all(self, session: int, scores: Sequence[Score], outputs: bytes, now: float) -> None:
        """`outputs` has each score's own, back to back."""
        start = 0
        for score in scores:
            self._add(session, score, outputs[start : start + score.outputs_size], now)
            start += score.outputs_size

    def _add(self, session: int, score: Score, outputs: bytes, now: float) -> None:
        if self.ledger.may_settle(session, [score.batch]):
            if "loss" in score.values and not math.isfinite(score.values["loss"].mean):
                self._doubted = self._doubted or (session, now)
                if self.bars(session, now):
                    return
            self.ledger.settle([score.batch])
            self._outputs[score.batch] = outputs
            for name, value in sorted(score.values.items()):
                if score.batch == self._batches:  # of the whole set, so it replaces any mean
                    self._scores[name].clear()
                self._scores[name].append((value.mean, value.weight))

    def result(self) -> dict[str, float]:
        return weighted_means(self._scores)


class Evaluations:
    def __init__(
        self,
        plan: Plan,
        tally: Tally,
        log: Log,
        roster: Roster,
        joins_outputs: bool = False,
    ) -> None:
        self._joins_outputs = joins_outputs
        self._plan, self._tally, self._log, self._roster = plan, tally, log, roster
        self._stopping = plan.spec.early_stopping
        self.open: dict[int, Evaluation] = {}
        """By snapshot, in step order. One that is done stays until those before it are."""
        self.failure: str | None = None
        self._last_step = tally.position.eval_step
        self._concluding = self._is_final = False

    @property
    def is_out_of_patience(self) -> bool:
        return is_out_of_patience(self._plan.spec, self._tally.position)

    @property
    def holds_training(self) -> bool:
        """Or else timing would decide the step at which a run stops or its rate falls, and a
        rollback to a checkpoint that had overtaken an evaluation would lose its weights."""
        is_deterministic = getattr(self._plan.mode, "deterministic", False)
        ends_exactly = self._stopping and (is_deterministic or self._stopping.keep == "last")
        decides = self._plan.spec.solver.plateau or ends_exactly
        return bool(self.open and decides)

    def within_reach(self, batches: range) -> range:
        """Without barriers, a batch after the next evaluation might start at the old rate."""
        plan, interval = self._plan, self._plan.spec.eval.interval
        if plan.mode.has_barriers or not plan.spec.solver.plateau:
            return batches
        due = (self._last_step // interval + 1) * interval
        return range(batches.start, min(plan.first_batch(due), batches.stop))

    def outputs_of(self, snapshot: int) -> bytes | None:
        evaluation = self.open.get(snapshot)
        return evaluation.outputs if evaluation and evaluation.is_joining else None

    def is_final(self, snapshot: int) -> bool:
        return self._is_final and snapshot == max(self.open)

    def start_if_due(self) -> None:
        if crosses(self._plan.spec.eval.interval, self._last_step, self._tally.steps):
            self._start(self._plan.spec.eval.batches)

    def conclude(self) -> None:
        """Training is over. Nothing is `open` any more once the final evaluation is done."""
        self._concluding = True
        # The last weights get their chance to be the best, on the same batches as the others.
        if self._stopping and not self.is_out_of_patience and self._last_step < self._tally.steps:
            self._start(self._plan.spec.eval.batches)
        self._start_final()

    def lease(self, session: int, dispatcher: Dispatcher, now: float) -> Work | None:
        """Batches of the oldest evaluation that has any for this session."""
        for snapshot, evaluation in self.open.items():
            if evaluation.bars(session, now):
                continue
            ledger, window = evaluation.ledger, evaluation.window
            if batches := dispatcher.lease_evaluation(session, ledger, window, now):
                task = Work.Evaluate(
                    snapshot=snapshot,
                    batches=batches,
                    is_final=self.is_final(snapshot),
                    joins_outputs=evaluation.is_joining,
                )
                return Work(evaluate=task)
        return None

    def score(self, session: int, scores: Sequence[Score], outputs: bytes, now: float) -> None:
        """They are of one lease, and so of one evaluation."""
        if evaluation := self.open.get(scores[0].snapshot):
            evaluation.add_all(session, scores, outputs, now)
        while self.open and self.open[oldest := min(self.open)].ledger.is_done:
            self._judge(oldest)
        self._start_final()

    def revert(self) -> None:
        """Makes the best weights the run's own, if there are any and they are not yet."""
        position = self._tally.position
        # The last step's weights stay as they are, and a longer run can go on from them.
        if position.best_step not in (None, self._plan.total_steps) and not position.reverted:
            position.reverted = True
            self._log.emit(Commit(revert=Commit.Revert()))

    def _start(self, batches: int) -> None:
        self._last_step = self._tally.steps
        if batches := min(batches, self._plan.eval_batches):
            snapshot = self._log.emit(Commit(snapshot=Commit.Snapshot()))
            self.open[snapshot] = Evaluation(
                self._last_step, batches, self._roster, self._joins_outputs
            )

    def _start_final(self) -> None:
        # With early stopping, the evaluations that are under way may yet change what is final.
        if self._concluding and not self._is_final and not (self._stopping and self.open):
            self._is_final = True
            self.revert()
            self._start(self._plan.eval_batches)

    def _judge(self, snapshot: int) -> None:
        step, values = self.open[snapshot].step, self.open[snapshot].result()
        self._tally.evaluated(step, values, self.is_final(snapshot))
        if not self._is_final and self._is_best(step, values):
            self._log.emit(Commit(keep=Commit.Keep(snapshot=snapshot)))
        # A plain loop would never have reached the steps after the one that used up the patience.
        for over in list(self.open) if self.is_out_of_patience else [snapshot]:
            del self.open[over]
            self._log.emit(Commit(forget=Commit.Forget(snapshot=over)))

    def _is_best(self, step: int, values: dict[str, float]) -> bool:
        try:
            return judge(self._plan.spec, self._tally.position, step, values)
        except SpecError as error:
            self.failure = str(error)
            return False


def crosses(interval: int, before: int, after: int) -> bool:
    return interval > 0 and after // interval > before // interval
