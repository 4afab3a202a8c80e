"""Scores evaluation batches on a snapshot of the servers' weights."""

from rainband import wire
from rainband.flat import Flat
from rainband.v1 import shard_pb2 as pb
from rainband_worker.batches import Batches
from rainband_worker.objective import Objective
from rainband_worker.replica import Replica
from rainband_worker.session import Session


class Evaluator:
    def __init__(self, replica: Replica, batches: Batches, objective: Objective) -> None:
        self._replica, self._batches, self._objective = replica, batches, objective
        self._flats: dict[str, Flat] = {}
        self._held: tuple[int, int] | None = None

    def score(self, session: Session) -> list[pb.Score]:
        """Does the session's lease of evaluation batches."""
        snapshot = session.work.snapshot
        if not self._fetch(session, snapshot):
            return []
        scores = []
        with self._replica.evaluating(
            self._flats[wire.WEIGHTS], self._flats[wire.BUFFERS]
        ) as model:
            for batch in session.leased:
                samples = len(self._batches.plan.eval_positions(batch))
                values = self._objective.score(model, self._batches.take_eval(batch), samples)
                means = {k: pb.WeightedMean(mean=m, weight=w) for k, (m, w) in values.items()}
                scores.append(pb.Score(snapshot=snapshot, batch=batch, values=means))
        return scores

    def _fetch(self, session: Session, snapshot: int) -> bool:
        if self._held != (session.generation, snapshot):
            self._held = None
            self._flats = self._flats or {
                wire.WEIGHTS: self._replica.new_flat(),
                wire.BUFFERS: Flat(self._replica.buffer_span),
            }
            if session.pull_snapshot(snapshot, lambda part, _: self._flats[part].memory):
                self._held = session.generation, snapshot
        return self._held is not None
