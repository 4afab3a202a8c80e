"""Gets a trainer its next batch, through whatever evaluations, lost sessions and rollbacks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from rainband.v1 import shard_pb2 as pb
from rainband_worker.link.results import Number, Result
from rainband_worker.link.session import Session
from rainband_worker.link.stream import SessionLost
from rainband_worker.model.batches import Batches
from rainband_worker.modes.exchange import Exchange
from rainband_worker.training.assignment import AssignmentFeed, Dismissed
from rainband_worker.training.evaluator import Evaluator
from rainband_worker.training.membership import Membership


class Driver:
    def __init__(
        self,
        exchange: Exchange,
        batches: Batches,
        evaluator: Evaluator,
        membership: Membership,
        feed: AssignmentFeed,
    ) -> None:
        self.exchange, self.plan = exchange, batches.plan
        self._batches, self._evaluator = batches, evaluator
        self._membership, self._feed = membership, feed
        self._session: Session | None = None
        self._threads = torch.get_num_threads()
        self._rate = 0.0
        self._stopping = False
        self.is_done = False
        """This generation has no more work."""
        self.batch = 0
        """The latest one."""
        self.on_evaluation: Callable[[Mapping[str, float], int], None] = lambda values, step: None

    def next_batch(self) -> list[tuple[Any, int]] | None:
        """None when the generation has no more."""
        if (session := self._await_batch()) is None:
            return None
        self.batch = session.leased.popleft()
        if not session.stopwatch.batches:
            session.stopwatch.reset()
        session.stopwatch.batches += 1
        values = self.exchange.solver.values(self.plan.step_of(self.batch))
        self._rate = values[0].get("lr", 0.0)
        self.exchange.begin(self.batch, values)
        with session.stopwatch.timing("data"):
            return self._batches.take(self.batch, [*session.leased, *session.work.upcoming])

    def finish_batch(self, loss: Number, weight: Number) -> bool:
        """The batch's gradients are on the parameters. True if that led to a push."""
        exchange = self.exchange
        with self._surviving():
            exchange.absorb(Result(self.batch, loss, weight, self._rate))
            if self._feed.leaving:
                exchange.hand_in(pb.WANT_UNSPECIFIED)
                raise Dismissed
            if not exchange.session.leased:
                exchange.hand_in(pb.WANT_WORK)
        exchange.replica.clear_gradients()
        return self._session is not None and not exchange.results

    def note(self, values: Mapping[str, Number]) -> None:
        if self._session is not None:
            self._session.notes.append((self.plan.step_of(self.batch) + 1, values))

    def stop_run(self) -> None:
        """Hands in what has been trained, ends the training, and helps with the evaluation."""
        self.exchange.replica.clear_gradients()
        if self._session is not None and not self._session.work.done:
            with self._surviving():
                if self.exchange.results:
                    self.exchange.hand_in(pb.WANT_UNSPECIFIED)
                self._ask_to_stop(self._session)
        self._stopping = True
        self._await_batch()

    def take_result(self) -> bool:
        """Makes the model the run's result, once `is_done`. False if there is none to be had."""
        session, tables = self.exchange.session, self.exchange.replica.tables
        if session.work.too_late:
            return False
        with self._surviving():
            session.pulls_exactly = True
            session.forget_weights()
            self.exchange.pull(pb.Turn())
            for number in range(len(tables.parameters)):
                tables.pull_whole(number)
        return self._session is not None and tables.session is not None

    def await_rollback(self) -> None:
        """A server may yet be lost before the result is stored."""
        if self._session is not None and self._session.notes:
            with self._surviving():
                self._session.turn(pb.Turn())
        self._session, self._stopping, self.is_done = None, False, False
        self._membership.leave()
        self._membership.await_change()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except SessionLost as lost:
            self._session = None
            self._membership.lose(lost)

    def _await_batch(self) -> Session | None:
        while not self.is_done:
            if self._feed.leaving and not self.exchange.results:
                self.exchange.settle()
                raise Dismissed
            if (threads := self._feed.current.threads) != self._threads:
                self._threads = threads
                torch.set_num_threads(threads)
            with self._surviving():
                session = self._session or self._join()
                while session.evaluations:
                    point = session.evaluations.popleft()
                    self.on_evaluation(dict(point.values), point.step)
                if session.work.done:
                    self.is_done = True
                elif session.work.HasField("snapshot"):
                    self.exchange.ask(self._evaluator.score(session))
                else:
                    return session
        return None

    def _join(self) -> Session:
        session = self._session = self._membership.join()
        session.while_waiting = partial(self._prefetch, session)
        self.exchange.join(session)
        self.exchange.replica.shut_out_servers()
        if self._stopping:
            self._ask_to_stop(session)
        else:
            self.exchange.ask()
        return session

    def _ask_to_stop(self, session: Session) -> None:
        self.exchange.settle()
        session.turn(pb.Turn(stop=True))
        self.exchange.ask()

    def _prefetch(self, session: Session) -> None:
        with session.stopwatch.timing("data"):
            self._batches.prefetch(session.work.upcoming)
