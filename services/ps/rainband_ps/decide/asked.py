"""The evaluations that the workers' own loops ask for, with `run.evaluate()`.

Nobody waits for a worker to get there. Those that have come share the batches, and one that comes
later is given the same metrics. A worker keeps its lease of training batches meanwhile.
"""

import math
from collections.abc import Sequence
from itertools import count, islice

from rainband.job.plan import Plan
from rainband.records import Point
from rainband.rpc.decode import encode_point
from rainband.v1.shard_pb2 import AskedEvaluation, Score, Work
from rainband_ps.decide.dispatcher import MAX_LEASE
from rainband_ps.decide.evaluation import Evaluation
from rainband_ps.decide.roster import Roster
from rainband_ps.decide.tally import Tally

_KEPT = 256
"""A worker that is further behind than that computes them again."""
_MOST_OPEN = 8
_FIRST_SNAPSHOT = 1 << 62
"""Above the commits, which name all other evaluations."""


class AskedEvaluations:
    def __init__(self, plan: Plan, tally: Tally, roster: Roster, joins_outputs: bool) -> None:
        self._plan, self._tally, self._roster = plan, tally, roster
        self._joins_outputs = joins_outputs
        self._open: dict[str, tuple[int, Evaluation]] = {}
        """By key, each with the number that stands for its snapshot."""
        self._metrics: dict[str, Point] = {}
        self._snapshots, self._last_on_curve = count(_FIRST_SNAPSHOT), -1

    def task(self, session: int, asked: AskedEvaluation, now: float) -> Work | None:
        """None while others have all of the batches that are left."""
        if point := self._metrics.get(asked.key):
            return Work(metrics=encode_point(point))
        snapshot, evaluation = self._open.get(asked.key) or self._start(asked)
        ledger, window = evaluation.ledger, evaluation.window
        ledger.release(session)
        most = min(math.ceil(len(window) / (2 * len(self._roster.members))), MAX_LEASE)
        punctual = self._roster.punctual(now)
        deserted = (
            batch
            for batch in window
            if not ledger.is_settled(batch) and punctual.isdisjoint(ledger.holders(batch))
        )
        batches = ledger.available(session, window, most) or list(islice(deserted, most))
        if not batches or evaluation.bars(session, now):
            return None
        ledger.lease(session, batches)
        joins = evaluation.is_joining
        return Work(evaluate=Work.Evaluate(snapshot=snapshot, batches=batches, joins_outputs=joins))

    def score(
        self,
        session: int,
        asked: AskedEvaluation,
        scores: Sequence[Score],
        outputs: bytes,
        now: float,
    ) -> None:
        if asked.key not in self._open:
            return
        _, evaluation = self._open[asked.key]
        evaluation.add_all(session, scores, outputs, now)
        if evaluation.ledger.is_done:
            del self._open[asked.key]
            point = self._metrics[asked.key] = Point("eval", asked.step, evaluation.result())
            if len(self._metrics) > _KEPT:
                del self._metrics[next(iter(self._metrics))]
            if asked.HasField("step") and asked.step > self._last_on_curve:
                self._last_on_curve = asked.step
                self._tally.points.append(point)

    def outputs_of(self, snapshot: int) -> bytes | None:
        joining = (each for own, each in self._open.values() if own == snapshot and each.is_joining)
        return next((each.outputs for each in joining), None)

    def _start(self, asked: AskedEvaluation) -> tuple[int, Evaluation]:
        if len(self._open) == _MOST_OPEN:  # whoever asked for it has probably died
            del self._open[next(iter(self._open))]
        batches = self._plan.eval_batches
        evaluation = Evaluation(asked.step, batches, self._roster, self._joins_outputs)
        return self._open.setdefault(asked.key, (next(self._snapshots), evaluation))
