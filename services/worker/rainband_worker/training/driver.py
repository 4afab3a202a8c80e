"""Gets a trainer its next batch, through whatever evaluations, lost sessions and rollbacks.

The driver owns the session and the lease. Whatever else needs the session is given it for one call.
This is what its two kinds have in common: keeping a session open, and beginning a batch.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from rainband.errors import AuthError, LimitError, SpecError, UnreachableError
from rainband.hooks import Hook
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import WorkerAssignment
from rainband_worker.link.results import Number
from rainband_worker.link.session import Session
from rainband_worker.link.stream import SessionLost
from rainband_worker.model.batches import Batches, MicroBatches
from rainband_worker.modes.replica import Replica
from rainband_worker.training.assignment import AssignmentFeed, Settings
from rainband_worker.training.evaluator import Evaluator

_UNREACHABLE_SECONDS = 30.0
"""The coordinator replaces a dead server well within this; after it, the fault is our link's."""
IDLE_SECONDS = 1.0
"""A trainer that is leaving has nothing in hand once shard 0 has kept it waiting this long."""


class Driver(ABC):
    def __init__(
        self,
        settings: Settings,
        feed: AssignmentFeed,
        replica: Replica,
        batches: Batches,
        evaluator: Evaluator,
        hooks: Sequence[Hook],
    ) -> None:
        self._settings, self._feed, self._hooks = settings, feed, hooks
        self._replica, self._batches, self._evaluator = replica, batches, evaluator
        self._plan = batches.plan
        self._session: Session | None = None
        self._generation = 0
        """Of the latest session."""
        self._lease = pb.Work()
        """Its batches are removed as they are begun."""
        self._batch = 0
        self._threads = torch.get_num_threads()
        self._idle_seconds = IDLE_SECONDS
        self._stopping = False
        self.is_done = False
        """This generation has no more work, and the hooks have heard of its last evaluation."""
        self.step = 0
        """The latest one."""
        feed.review = self._review

    @abstractmethod
    def next_batch(self) -> MicroBatches | None:
        """None when the generation has no more."""

    @abstractmethod
    def expect_backward(self, weight: Number) -> None:
        """The next backward pass is the batch's last, and nothing will touch its gradients."""

    @abstractmethod
    def finish_batch(self, loss: Number, weight: Number) -> bool:
        """The batch's gradients are on the parameters. True if that led to a push."""

    @abstractmethod
    def stop_run(self) -> None:
        """Hands in what has been trained, ends the training, and helps with the evaluation."""

    @abstractmethod
    def take_result(self) -> bool:
        """Makes the model the run's result, once `is_done`. False if there is none to be had."""

    def note(self, values: Mapping[str, Number]) -> None:
        if self._session:
            self._session.note(self.step + 1, values)

    def await_rollback(self) -> None:
        """A server may yet be lost before the result is stored."""
        if self._session:
            with self._surviving():
                self._session.send_notes()
        self._stopping = self.is_done = False
        self.leave()
        self._await_next_generation()

    def leave(self) -> None:
        if session := self._session:
            self._session = None
            session.close()
            session.settle()  # nothing may still be writing when the next session pulls
            session.means.settle()

    def _begin_batch(self, session: Session) -> None:
        self._batch = self._lease.batches[0]
        self.step = self._plan.step_of(self._batch)
        del self._lease.batches[0]
        if self.step == self._plan.total_steps - 1:
            self._replica.changes.untrained.audit_soon()
        if not session.stopwatch.batches:
            session.stopwatch.reset()
        session.stopwatch.batches += 1

    def _load_batch(self, session: Session) -> MicroBatches:
        with session.stopwatch.timing("data"):
            return self._batches.take(self._batch, [*self._lease.batches, *self._lease.upcoming])

    def _prefetch(self, session: Session) -> None:
        """In the time between sending a turn and its answer."""
        with session.stopwatch.timing("data"):
            self._batches.prefetch(self._lease.upcoming)

    def _adopt_threads(self) -> None:
        if (threads := self._feed.current.threads) != self._threads:
            self._threads = threads
            torch.set_num_threads(threads)

    def _connect(self, hello: pb.Hello) -> Session:
        """Waits for a placement, and for its shards to answer."""
        failing_since: dict[int, float] = {}
        while True:
            self._feed.wait(lambda assignment: assignment.HasField("placement"))
            assignment = self._feed.current
            if not (generation := assignment.placement.generation):
                continue
            try:
                return self._open(assignment, hello)
            except SessionLost as lost:
                self._lose(lost)
                waited = time.monotonic() - failing_since.setdefault(generation, time.monotonic())
                if isinstance(lost.cause, UnreachableError) and waited > _UNREACHABLE_SECONDS:
                    raise lost.cause from None
            self._await_next_generation(timeout=0.2)

    def _open(self, assignment: WorkerAssignment, hello: pb.Hello) -> Session:
        settings, layout, spec = self._settings, self._replica.layout, self._plan.spec
        session = self._session = Session(assignment.placement, layout, spec, settings.security)
        self._generation, self._lease = session.generation, pb.Work()
        self._review()
        own = pb.Hello(run_id=assignment.run_id, seat=assignment.seat, worker=settings.name)
        own.MergeFrom(hello)
        session.open(own)
        self._evaluator.start_afresh()
        self._replica.shut_out_servers()
        return session

    def _await_next_generation(self, timeout: float | None = None) -> None:
        self._feed.wait(lambda now: now.placement.generation != self._generation, timeout)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except SessionLost as lost:
            self._lose(lost)

    def _lose(self, lost: SessionLost) -> None:
        """A refusal that would only be repeated is raised."""
        self.leave()
        if isinstance(lost.cause, AuthError | SpecError | LimitError):
            raise lost.cause from None

    def _review(self) -> None:
        """Closes a session that the assignment has made pointless, which ends any wait on it."""
        if (session := self._session) and (
            session.generation != self._feed.current.placement.generation
            or (self._feed.leaving and session.idle_seconds() > self._idle_seconds)
        ):
            session.close()
