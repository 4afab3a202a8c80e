"""Scores evaluation batches on a snapshot of the servers' weights."""

from rainband import wire
from rainband.v1 import shard_pb2 as pb
from rainband_worker.batches import Batches
from rainband_worker.downlink import Destination
from rainband_worker.objective import Objective
from rainband_worker.parcel import Parcel
from rainband_worker.replica import Replica
from rainband_worker.session import Session


class Evaluator:
    def __init__(self, replica: Replica, batches: Batches, objective: Objective) -> None:
        self._replica, self._batches, self._objective = replica, batches, objective
        self._snapshot = Destination(
            {wire.BUFFERS: Parcel(replica.buffer_span, replica.device)}, replica.new_parcel
        )
        self._held: tuple[Session, int] | None = None

    def score(self, session: Session) -> list[pb.Score]:
        """Does the session's lease of evaluation batches."""
        snapshot, scores = session.work.snapshot, []
        weights, buffers = map(self._snapshot.parcel, (wire.WEIGHTS, wire.BUFFERS))
        if self._held != (session, snapshot):
            self._held = None
            if not session.pull_snapshot(snapshot, self._snapshot):
                return []
            self._held = session, snapshot
        with self._replica.evaluating(weights, buffers) as model:
            for batch in session.leased:
                samples = len(self._batches.plan.eval_positions(batch))
                loaded = self._replica.device.place(self._batches.take_eval(batch))
                values = self._objective.score(model, loaded, samples)
                means = {k: pb.WeightedMean(mean=m, weight=w) for k, (m, w) in values.items()}
                scores.append(pb.Score(snapshot=snapshot, batch=batch, values=means))
        return scores
