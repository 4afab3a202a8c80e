"""Elastic averaging, the worker's half: d = alpha·(x − centre), x −= d, and d is pushed.

Zhang, Choromanska and LeCun, "Deep Learning with Elastic Averaging SGD", 2015, algorithms 1 and 2.

With many workers an automatic alpha is too small to hold the replicas together. Then
x = centre + keep·(x − last) takes the place of x −= d, where `last` is the centre that it last saw.

Over a network the pull starts early, to arrive as the lease's last batch ends. It brings the next
lease with the centre, so training goes on while d is on its way.
"""

import time
from concurrent.futures import Future
from functools import partial

import torch

from rainband.errors import StateError
from rainband.job.plan import Plan
from rainband.spec import Elastic
from rainband.spec.modes import AUTO_ELASTIC_BETA, auto_elastic_keep
from rainband.tensors import wire
from rainband.tensors.flat import Flat
from rainband.trainer.link.paced import SessionLost
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.link.uplink import Difference
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.background import BackgroundExchange, is_refusal
from rainband.trainer.optim.stepper import Stepper
from rainband.v1 import shard_pb2 as pb


class ElasticExchange(BackgroundExchange):
    def __init__(self, mode: Elastic, plan: Plan, replica: Replica, stepper: Stepper) -> None:
        super().__init__(plan, replica, stepper)
        self._alpha, self._is_sparse = mode.alpha, plan.spec.compression == "topk"
        self._may_overlap = mode.overlap
        self._change = replica.new_flat()
        may_follow = not (mode.alpha or self._is_sparse) and auto_elastic_keep(plan.spec.workers)
        self._last = replica.new_flat() if may_follow else None
        self._pulling: Future[pb.Reply] | None = None
        self._pull_seconds = self._batch_seconds = self._begun_at = 0.0

    def start_afresh(self) -> None:
        super().start_afresh()
        self._pulling = None

    def begin_batch(self, session: Session, batch: int, lease: pb.Work.Train) -> None:
        super().begin_batch(session, batch, lease)
        if self._last is not None and not self.results:
            self._last.assign(self.centre)  # before this lease's pull replaces it
        self._begun_at = time.perf_counter()
        is_time = (len(lease.batches) + 1) * self._batch_seconds < self._pull_seconds
        if not self._pulling and is_time and self._overlaps(session):
            self._pulling = session.in_background(partial(self._pull_centre, session))

    def end_step(self, session: Session | None, is_whole: bool) -> None:
        super().end_step(session, is_whole)
        self._batch_seconds = (time.perf_counter() - self._begun_at) / max(len(self._latest), 1)

    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn | pb.Work:
        pulling, self._pulling = self._pulling, None
        with session.stopwatch.timing("network"):
            work = (pulling.result() if pulling else self._pull_centre(session)).work
        with session.stopwatch.timing("encoding"):
            alpha = self._alpha or AUTO_ELASTIC_BETA / session.live_workers
            keep = None if self._last is None else auto_elastic_keep(session.live_workers)
            d = Difference(self.replica.weights, self._aim(session, alpha), alpha, moves=not keep)
            turn.push.CopyFrom(self.send(session, wire.CHANGE, self._change, d))
            if keep:
                self._follow_centre(keep)
            self._note_new_weights()
        return self._hand_on(session, turn, work, session.turn)

    def _overlaps(self, session: Session) -> bool:
        return self._may_overlap and not session.streams.shares_memory

    def _follow_centre(self, keep: float) -> None:
        assert self._last is not None
        flats = self.replica.weights, self._last, self.centre
        for x, last, centre in zip(*(flat.regions for flat in flats), strict=True):
            torch.add(centre, x.sub_(last), alpha=keep, out=x)

    def _aim(self, session: Session, alpha: float) -> Flat:
        """The centre as it will be once `topk` has delivered what it holds back.

        Measured against the centre itself, the same gap would be added again at each exchange.
        Each of the other workers is taken to be holding back as much as this one.
        """
        unsent = session.uplink.unsent(wire.CHANGE)
        if unsent is None or not self._is_sparse:
            return self.centre
        workers = min(session.live_workers, 1 / alpha)
        regions = zip(self.centre.regions, unsent.regions, self._change.regions, strict=True)
        for centre, held_back, out in regions:
            torch.add(centre, held_back, alpha=workers, out=out)
        return self._change

    def _pull_centre(self, session: Session) -> pb.Reply:
        if self._behind and is_refusal(self._behind.result()):
            raise SessionLost(StateError("the replica rests on batches that another has trained"))
        started = time.perf_counter()
        reply = session.turn(
            pb.Turn(want=pb.WANT_EXCHANGE, lease_ahead=self._overlaps(session)), self.destination
        )
        self._pull_seconds = time.perf_counter() - started - reply.held_seconds
        return reply
