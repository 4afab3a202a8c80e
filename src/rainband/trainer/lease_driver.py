"""The driver of the modes in which the servers hold the model: a worker needs only its lease."""

from functools import partial

from torch import Tensor

from rainband.job.blueprint import TensorSpec
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.device.device import Number
from rainband.trainer.driver import Driver, Seat
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.link.stream import SessionLost
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.exchange import ReplicaExchange
from rainband.trainer.modes.registry import make_exchange
from rainband.trainer.needs import check_no_step_hooks
from rainband.trainer.setup import Setup
from rainband.v1 import shard_pb2 as pb
from rainband_worker.process.assignment import Dismissed


class LeaseDriver(Driver):
    def __init__(self, seat: Seat, setup: Setup, replica: Replica) -> None:
        super().__init__(seat, setup, replica)
        self._exchange, self._has_begun = make_exchange(setup.plan, replica, setup.solver), False
        self._joined: Session | None = None
        self._replica.tables.look_up = self._look_up

    def next_batch(self) -> MicroBatches | None:
        self._between_steps()
        if (session := self._await_batch()) is None:
            return None
        self._begin_batch(session)
        self._has_begun = True
        self._exchange.solver.rate_drops = self._lease.train.rate_drops
        self._exchange.solver.begin(self.step)
        self._exchange.begin(session, self._batch, len(self._lease.train.batches))
        return self._load_batch(session)

    def expect_backward(self, weight: Number | None, is_final: bool) -> None:
        if self._session and not self._lease.train.batches:
            self._exchange.expect_backward(self._session, is_final)

    def give_up_backward(self) -> None:
        """Only a loop on `run.steps()` can go on after that, and its replica sends nothing yet."""

    def finish_batch(self, loss: Number, weight: Number) -> bool:
        return self._absorb(self._result_of(loss, weight))

    def _result_of(self, loss: Number, weight: Number) -> Result:
        rate, samples = self._exchange.solver.rate, self._batches.size_of(self._batch)
        return Result(self._batch, loss, weight, rate, samples)

    def _absorb(self, result: Result) -> bool:
        exchange, session = self._exchange, self._session
        assert session is not None
        if not isinstance(exchange, ReplicaExchange):
            check_no_step_hooks(exchange.solver)
        with self._surviving():
            exchange.absorb(session, result, is_last=not self._lease.train.batches)
            for hook in self._hooks if isinstance(exchange, ReplicaExchange) else ():
                hook.after_step(self._replica.module)
            if self._feed.leaving:
                self._hand_in_the_rest(session)
                raise Dismissed
            if self._feed.current.hand_in and isinstance(exchange, ReplicaExchange):
                session.hands_in = True
                self._give_back_lease(session)
                return self._end_batch()
            if not self._lease.train.batches and self._lease.train.more:
                self._lease = session.turn(pb.Turn(want=pb.WANT_MORE)).work
            if not self._lease.train.batches:
                self._finish(session, exchange.hand_in(session, pb.WANT_WORK))
        return self._end_batch()

    def _end_batch(self) -> bool:
        """True if it led to a push."""
        self._replica.clear_gradients()
        return self._session is not None and not self._exchange.results

    def _give_back_lease(self, session: Session) -> None:
        """Hands in what has been trained of it, and asks for whatever else there is to do."""
        self._hand_in_the_rest(session)
        with self._exchange.between_batches(session):
            self._ask(session)

    def stop_run(self) -> None:
        self._replica.clear_gradients()
        self._stopping = True
        if (
            (session := self._session)
            and session is self._joined
            and not (self._lease.done or self._lease.next_generation)
        ):
            with self._surviving():
                self._exchange.abandon_batch(session)
                self._give_back_lease(session)
        self._await_batch()

    def take_result(self) -> bool:
        session, tables = self._session, self._replica.tables
        if session:
            with self._surviving():
                self._replica.changes.take_back()
                session.pulls_exactly = True
                session.forget_weights()
                self._exchange.pull(session)
                self._replica.changes.resume()
                return all(map(tables.pull_whole, range(len(tables.parameters))))
        return False

    def _await_batch(self) -> Session | None:
        while not self.is_done:
            if self._feed.leaving and not self._exchange.results:
                if session := self._session:
                    with self._surviving():
                        self._hand_in_the_rest(session)
                    session.settle()
                raise Dismissed
            self._adopt_threads()
            with self._surviving():
                session = self._session if self._session is self._joined else None
                session = session or self._join()
                for point in session.new_evaluations():
                    for hook in self._hooks:
                        hook.after_eval(dict(point.values), point.step)
                if self._lease.HasField("evaluate"):
                    with self._exchange.between_batches(session):
                        score = partial(
                            self._evaluator.pull_and_score, session, self._lease.evaluate
                        )
                        self._finish(
                            session, self._exchange.ask(session, self._scored(session, score))
                        )
                elif self._lease.final_changes:
                    self._finish(session, self._exchange.last_word(session))
                elif self._lease.next_generation:  # the run may only be moving to other servers
                    session.turn(pb.Turn())  # with what the hooks have just logged
                    self.leave()
                    self._await_next_generation()
                elif self._lease.done:
                    self.is_done = True
                else:
                    return session
        return None

    def _finish(self, session: Session, outcome: SentTurn | pb.Work) -> None:
        """Takes the lease that a turn leads to, and loads ahead while it waits for that."""
        if isinstance(outcome, SentTurn):
            if outcome.turn.want == pb.WANT_WORK:
                self._prefetch(session)
            outcome = self._exchange.finish(session, outcome).work
        self._lease = outcome
        self._replica.changes.resume()

    def _hand_in_the_rest(self, session: Session) -> None:
        if self._exchange.has_unsent and session is self._joined:
            self._finish(session, self._exchange.hand_in(session, pb.WANT_UNSPECIFIED))

    def _ask(self, session: Session) -> None:
        if self._stopping:
            session.turn(pb.Turn(stop=True))
        self._finish(session, self._exchange.ask(session))

    def _join(self) -> Session:
        if self._has_begun:  # they belong to batches that did not count
            self._replica.changes.take_back()
        with self._exchange.between_batches(None):
            session = self._joined = self._session or self._connect()
            self._exchange.start_afresh()
            self._ask(session)
        return session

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
