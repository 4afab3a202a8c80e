"""Scores evaluation batches on one fixed version of the weights."""

from collections import defaultdict
from collections.abc import Iterable

from rainband.tensors import wire
from rainband.tensors.flat import Flat
from rainband.v1 import shard_pb2 as pb
from rainband_worker.device.flat import DeviceFlat
from rainband_worker.link.downlink import Destination
from rainband_worker.link.session import Session
from rainband_worker.model.batches import Batches
from rainband_worker.model.objective import Objective
from rainband_worker.modes.replica import Replica


class Evaluator:
    def __init__(self, replica: Replica, batches: Batches, objective: Objective) -> None:
        self._replica, self._batches, self._objective = replica, batches, objective
        self._snapshot = Destination(
            {wire.BUFFERS: DeviceFlat(replica.buffer_span, replica.device)}, replica.new_flat
        )
        self._held: int | None = None

    def start_afresh(self) -> None:
        """For a new session, which may be of another generation."""
        self._held = None

    def pull_and_score(
        self, session: Session, snapshot: int, batches: Iterable[int]
    ) -> list[pb.Score]:
        """On the servers' snapshot."""
        weights, buffers = map(self._snapshot.flat, (wire.WEIGHTS, wire.BUFFERS))
        if self._held != snapshot:
            self._held = None
            if not session.pull_snapshot(snapshot, self._snapshot):
                return []
            self._held = snapshot
        return self.score(snapshot, batches, (weights, buffers))

    def score(
        self, snapshot: int, batches: Iterable[int], other: tuple[Flat, Flat] | None = None
    ) -> list[pb.Score]:
        """On the model as it is, or on other weights and buffers."""
        replica, scores = self._replica, []
        with replica.evaluating(other) as model, replica.tables.at(snapshot):
            for batch in batches:
                scored = [
                    self._objective.score(model, replica.device.place(micro_batch), samples)
                    for micro_batch, samples in self._batches.take_eval(batch)
                ]
                scores.append(pb.Score(snapshot=snapshot, batch=batch, values=_combine(scored)))
        return scores


def _combine(scored: list[dict[str, tuple[float, float]]]) -> dict[str, pb.WeightedMean]:
    means: defaultdict[str, pb.WeightedMean] = defaultdict(pb.WeightedMean)
    for micro_batch in scored:
        for name, (mean, weight) in micro_batch.items():
            if weight:
                total = means[name]
                total.weight += weight
                total.mean += (mean - total.mean) * (weight / total.weight)
    return means
