"""Elastic averaging, the worker's half: d = alpha·(x − centre), x −= d, and d is pushed.

Zhang, Choromanska and LeCun, "Deep Learning with Elastic Averaging SGD", 2015, algorithms 1 and 2.

Over a network the pull starts early, to arrive as the lease's last batch ends. It brings the next
lease with the centre, so training goes on while d is on its way.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from rainband.errors import StateError
from rainband.job.plan import Plan
from rainband.spec import Elastic
from rainband.spec.modes import AUTO_ELASTIC_BETA
from rainband.tensors import wire
from rainband.tensors.flat import Flat
from rainband.tensors.optimizers import GroupValues
from rainband.v1 import shard_pb2 as pb
from rainband_worker.link.results import Result
from rainband_worker.link.session import Session
from rainband_worker.link.stream import SessionLost
from rainband_worker.link.uplink import Difference
from rainband_worker.model.solver import Solver
from rainband_worker.modes.exchange import ReplicaExchange
from rainband_worker.modes.replica import Replica


class ElasticExchange(ReplicaExchange):
    def __init__(self, mode: Elastic, plan: Plan, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver, centre=replica.new_flat())
        self._alpha, self._is_sparse = mode.alpha, plan.spec.compression == "topk"
        self._may_overlap = mode.overlap
        self._change = replica.new_flat()
        self._has_trained = False
        self._background = ThreadPoolExecutor(1)
        self._pulling: Future[pb.Reply] | None = None
        self._pushing: Future[pb.Reply] | None = None
        self._pull_seconds = self._batch_seconds = self._begun_at = 0.0

    def join(self, session: Session) -> None:
        self.settle()  # the old session is closed by now
        super().join(session)
        self.optimizer_state.reset()
        self._has_trained, self._pulling, self._pushing = False, None, None

    def settle(self) -> None:
        self._background.submit(lambda: None).result()

    def ask(self, scores: Sequence[pb.Score] = ()) -> None:
        if self._has_trained:
            self.session.turn(pb.Turn(scores=scores, want=pb.WANT_WORK))
        else:
            super().ask(scores)

    def begin(self, batch: int, values: list[GroupValues]) -> None:
        super().begin(batch, values)
        self._begun_at = time.perf_counter()
        time_left = (len(self.session.leased) + 1) * self._batch_seconds
        if not self._pulling and time_left < self._pull_seconds and self._overlaps:
            self._pulling = self._background.submit(self._pull_centre, self._pushing)

    def absorb(self, result: Result) -> None:
        super().absorb(result)
        self._batch_seconds = time.perf_counter() - self._begun_at

    def hand_in(self, want: pb.Want.ValueType) -> None:
        session, pulling, self._pulling = self.session, self._pulling, None
        with session.stopwatch.timing("network"):
            work = (pulling.result() if pulling else self._pull_centre(self._pushing)).work
        with session.stopwatch.timing("encoding"):
            alpha = self._alpha or AUTO_ELASTIC_BETA / session.live_workers
            d = Difference(self.replica.weights, self._aim(alpha), alpha, moves=True)
            push = self.send(wire.CHANGE, self._change, d)
        self._has_trained, self._pushing = True, None
        if work.batches and want == pb.WANT_WORK and not push.diverged:
            session.take(work)
            push.keep_leases = True
            self._pushing = self._background.submit(session.turn, pb.Turn(push=push))
        elif session.turn(pb.Turn(push=push, want=want)).verdict != pb.VERDICT_ACCEPTED:
            self.optimizer_state.reset()
            self.pull(pb.Turn())

    @property
    def _overlaps(self) -> bool:
        return self._may_overlap and not self.session.shares_memory

    def _aim(self, alpha: float) -> Flat:
        """The centre as it will be once `topk` has delivered what it holds back.

        Measured against the centre itself, the same gap would be added again at each exchange.
        Each of the other workers is taken to be holding back as much as this one.
        """
        unsent = self.session.uplink.unsent(wire.CHANGE)
        if unsent is None or not self._is_sparse:
            return self.centre
        workers = min(self.session.live_workers, 1 / alpha)
        regions = zip(self.centre.regions, unsent.regions, self._change.regions, strict=True)
        for centre, held_back, out in regions:
            torch.add(centre, held_back, alpha=workers, out=out)
        return self._change

    def _pull_centre(self, last_push: Future[pb.Reply] | None) -> pb.Reply:
        if last_push and last_push.result().verdict != pb.VERDICT_ACCEPTED:
            raise SessionLost(StateError("the replica rests on batches that another has trained"))
        started = time.perf_counter()
        reply = self.session.turn(
            pb.Turn(want=pb.WANT_EXCHANGE, lease_ahead=self._overlaps), into=self.destination
        )
        self._pull_seconds = time.perf_counter() - started - reply.held_seconds
        return reply
