"""Gets a trainer its next batch, through whatever evaluations, lost sessions and rollbacks.

The driver owns the session and the lease. Whatever else needs the session is given it for one call.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from rainband.errors import AuthError, LimitError, SpecError, UnreachableError
from rainband.hooks import Hook
from rainband.job.blueprint import TensorSpec
from rainband.v1 import shard_pb2 as pb
from rainband_worker.link.results import Number, Result
from rainband_worker.link.session import SentTurn, Session
from rainband_worker.link.stream import SessionLost
from rainband_worker.model.batches import Batches, MicroBatches
from rainband_worker.modes.exchange import Exchange
from rainband_worker.training.assignment import AssignmentFeed, Dismissed, Settings
from rainband_worker.training.evaluator import Evaluator

_UNREACHABLE_SECONDS = 30.0
"""The coordinator replaces a dead server well within this; after it, the fault is our link's."""
_IDLE_SECONDS = 1.0
"""A trainer that is leaving has nothing in hand once shard 0 has kept it waiting this long."""


class Driver:
    def __init__(
        self,
        settings: Settings,
        feed: AssignmentFeed,
        exchange: Exchange,
        batches: Batches,
        evaluator: Evaluator,
        hooks: Sequence[Hook],
    ) -> None:
        self._settings, self._feed, self._hooks = settings, feed, hooks
        self._exchange, self._batches, self._evaluator = exchange, batches, evaluator
        self._plan, self._replica = batches.plan, exchange.replica
        self._session: Session | None = None
        self._generation = 0
        """Of the latest session."""
        self._lease = pb.Work()
        """Its batches are removed as they are begun."""
        self._threads = torch.get_num_threads()
        self._rate = 0.0
        self._stopping = False
        self.is_done = False
        """This generation has no more work, and the hooks have heard of its last evaluation."""
        self.batch = 0
        """The latest one."""
        feed.review = self._review
        self._replica.tables.look_up = self._look_up

    def next_batch(self) -> MicroBatches | None:
        """None when the generation has no more."""
        if (session := self._await_batch()) is None:
            return None
        self.batch, *left = self._lease.batches
        del self._lease.batches[0]
        if not session.stopwatch.batches:
            session.stopwatch.reset()
        session.stopwatch.batches += 1
        values = self._exchange.solver.values(self._plan.step_of(self.batch))
        self._rate = values[0].get("lr", 0.0)
        self._exchange.begin(session, self.batch, values, len(left))
        with session.stopwatch.timing("data"):
            return self._batches.take(self.batch, [*left, *self._lease.upcoming])

    def expect_backward(self) -> None:
        """The next backward pass is the batch's last, and nothing will touch its gradients."""
        if self._session and not self._lease.batches:
            self._exchange.expect_backward(self._session)

    def finish_batch(self, loss: Number, weight: Number) -> bool:
        """The batch's gradients are on the parameters. True if that led to a push."""
        exchange, session = self._exchange, self._session
        assert session is not None
        with self._surviving():
            result = Result(self.batch, loss, weight, self._rate)
            exchange.absorb(session, result, is_last=not self._lease.batches)
            if self._feed.leaving:
                self._finish(session, exchange.hand_in(session, pb.WANT_UNSPECIFIED))
                raise Dismissed
            if not self._lease.batches and self._lease.more:
                self._lease = session.turn(pb.Turn(want=pb.WANT_MORE)).work
            if not self._lease.batches:
                self._finish(session, exchange.hand_in(session, pb.WANT_WORK))
        self._replica.clear_gradients()
        return self._session is not None and not exchange.results

    def note(self, values: Mapping[str, Number]) -> None:
        if self._session:
            self._session.note(self._plan.step_of(self.batch) + 1, values)

    def stop_run(self) -> None:
        """Hands in what has been trained, ends the training, and helps with the evaluation."""
        self._replica.clear_gradients()
        self._stopping = True
        if (session := self._session) and not self._lease.done:
            with self._surviving():
                if self._exchange.results:
                    self._finish(session, self._exchange.hand_in(session, pb.WANT_UNSPECIFIED))
                self._ask(session)
        self._await_batch()

    def take_result(self) -> bool:
        """Makes the model the run's result, once `is_done`. False if there is none to be had."""
        session, tables = self._session, self._replica.tables
        if session and not self._lease.too_late:
            with self._surviving():
                session.pulls_exactly = True
                session.forget_weights()
                self._exchange.pull(session)
                return all(map(tables.pull_whole, range(len(tables.parameters))))
        return False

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

    def _await_batch(self) -> Session | None:
        while not self.is_done:
            if self._feed.leaving and not self._exchange.results:
                if self._session:
                    self._session.settle()
                raise Dismissed
            if (threads := self._feed.current.threads) != self._threads:
                self._threads = threads
                torch.set_num_threads(threads)
            with self._surviving():
                session = self._session or self._join()
                for point in session.new_evaluations():
                    for hook in self._hooks:
                        hook.after_eval(dict(point.values), point.step)
                if self._lease.HasField("snapshot"):
                    scores = self._evaluator.score(
                        session, self._lease.snapshot, self._lease.batches
                    )
                    self._finish(session, self._exchange.ask(session, scores))
                elif self._lease.done:
                    self.is_done = True
                else:
                    return session
        return None

    def _finish(self, session: Session, outcome: SentTurn | pb.Work) -> None:
        """Takes the lease that a turn leads to, and loads ahead while it waits for that."""
        if isinstance(outcome, SentTurn):
            if outcome.turn.want == pb.WANT_WORK:
                with session.stopwatch.timing("data"):
                    self._batches.prefetch(self._lease.upcoming)
            outcome = self._exchange.finish(session, outcome).work
        self._lease = outcome

    def _ask(self, session: Session) -> None:
        if self._stopping:
            session.turn(pb.Turn(stop=True))
        self._finish(session, self._exchange.ask(session))

    def _join(self) -> Session:
        session = self._connect()
        self._lease = pb.Work()
        self._exchange.start_afresh()
        self._evaluator.start_afresh()
        self._replica.shut_out_servers()
        self._ask(session)
        return session

    def _connect(self) -> Session:
        """Waits for a placement, and for its shards to answer."""
        settings, failing_since = self._settings, dict[int, float]()
        while True:
            self._feed.wait(lambda assignment: assignment.HasField("placement"))
            assignment = self._feed.current
            if not (generation := assignment.placement.generation):
                continue
            layout, spec = self._replica.layout, self._plan.spec
            session = Session(assignment.placement, layout, spec, settings.security)
            self._session, self._generation = session, generation
            try:
                self._review()
                session.open(assignment.run_id, assignment.seat, settings.name)
                return session
            except SessionLost as lost:
                self._lose(lost)
                waited = time.monotonic() - failing_since.setdefault(generation, time.monotonic())
                if isinstance(lost.cause, UnreachableError) and waited > _UNREACHABLE_SECONDS:
                    raise lost.cause from None
            self._await_next_generation(timeout=0.2)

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
            or (self._feed.leaving and session.idle_seconds() > _IDLE_SECONDS)
        ):
            session.close()

    def _look_up(
        self, number: int, table: TensorSpec, ids: Tensor, snapshot: int | None
    ) -> bytearray | None:
        # A closed session may still hold another shard's answer to the lookup that failed.
        if (session := self._session) and not session.is_closed:
            try:
                return session.look_up(number, table, ids, snapshot)
            except SessionLost:  # not through the user's code; the next turn finds it closed
                session.close()
        return None
