"""The driver's dealings with shard 0: it hands in results, and does the tasks that it is given.

Training is the one task that is left to the caller. All the others happen between two batches, and
so does the recovery from a lost session.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from rainband.errors import StateError
from rainband.job.blueprint import TensorSpec
from rainband.spec import Synchronous
from rainband.trainer.changes.tracker import Changes
from rainband.trainer.evaluator import Evaluator
from rainband.trainer.link.paced import SessionLost
from rainband.trainer.link.pulls import pull_rows
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.exchange import OnEvaluation
from rainband.trainer.seat import Dismissed, Seat
from rainband.trainer.setup import Setup
from rainband.trainer.state import RunState
from rainband.v1 import shard_pb2 as pb


class Turns:
    def __init__(
        self,
        seat: Seat,
        setup: Setup,
        replica: Replica,
        changes: Changes,
        state: RunState | None,
        on_evaluation: OnEvaluation,
    ) -> None:
        """There is no `state` where the servers hold the model."""
        self._seat, self._exchange, self._replica = seat, seat.exchange, replica
        self._changes, self._state, self._on_evaluation = changes, state, on_evaluation
        self._mode, self._batches = setup.plan.mode, setup.batches
        self.evaluator = Evaluator(setup, replica, changes)
        replica.tables.look_up = self._look_up
        self._joined: Session | None = None
        self.work = pb.Work()
        """The latest task. The driver removes a lease's batches as it begins them."""
        self.is_done = False
        """There is no more work, and the hooks have heard of the last evaluation."""
        self.is_stopping = self._has_trained = False

    def await_work(self, in_step: bool) -> bool:
        """Until there is a batch to compute or a sealed step to apply.

        False if the run is over, or has left a worker that is `in_step` too far behind.
        """
        while not self.is_done:
            with self._seat.surviving():
                session = self._seat.session
                if session is None or session is not self._joined:
                    session = self._join()
                if in_step and self.work.HasField("load"):
                    return False
                self._exchange.catch_up(session, self._on_evaluation)
                if self._exchange.has_sealed_step or self._do_task(session):
                    self._has_trained = True
                    return True
        return False

    def hand_in(self) -> None:
        """After each batch. If that was the lease's last, it pushes, and takes the next task."""
        exchange, changes, seat = self._exchange, self._changes, self._seat
        if isinstance(self._mode, Synchronous):  # each batch of a step begins with the same model
            exchange.amend(changes.take_back(after_batch=True))
        if (session := seat.session) is None:
            return
        with seat.surviving():
            session.hands_in |= seat.must_hand_in and not self._mode.sends_gradients
            if session.hands_in or (seat.must_say_leaving and not self._state):
                self._give_back_lease(session)
                return
            if not self.work.train.batches and self.work.train.more:
                self.work = session.turn(pb.Turn(want=pb.WANT_MORE)).work
            if not self.work.train.batches:
                self._push(session, pb.WANT_WORK)
            elif exchange.is_fetch_due:
                with changes.set_aside(audit=False):
                    exchange.fetch(session)

    def share_evaluation(self, asked: pb.AskedEvaluation) -> dict[str, float] | None:
        """With whichever workers ask for the same. None if there is no server to arrange that."""
        seat = self._seat
        with seat.surviving():
            session = seat.session or (None if self._joined else seat.connect())
            turn = pb.Turn(want=pb.WANT_EVALUATION, asked=asked)
            while session and (work := session.turn(seat.stamp(turn)).work).WhichOneof("task"):
                if work.HasField("metrics"):
                    return dict(sorted(work.metrics.values.items()))
                scores = self._score(work.evaluate, partial(self.evaluator.score_as_is, session))
                turn = pb.Turn(want=turn.want, asked=asked, scores=pb.Scores(batches=scores))
        return None

    def drop_lease(self) -> None:
        if self.work.WhichOneof("task") in ("train", "evaluate"):
            self.work.ClearField("task")

    def take_result(self) -> bool:
        """Makes the model the run's result, once `is_done`. False if there is none to be had."""
        if self._state:
            return True
        self._changes.take_back()
        with self._seat.surviving():
            if self._seat.session and self._exchange.pull_result(self._seat.session):
                self._adopt_pull()
                self._replica.release()
                self._changes.resume()
                return True
        return False

    def _do_task(self, session: Session) -> bool:
        """True if it is to train."""
        work, seat, state = self.work, self._seat, self._state
        if state and work.HasField("save"):
            seat.save(state, work.save)
            work.ClearField("save")
        is_leaving = seat.must_say_leaving and not self._exchange.has_results
        match work.WhichOneof("task"):
            case "train" if work.train.batches and not is_leaving:
                return True
            case "evaluate" if not is_leaving:
                with self._around_pull(session):
                    scores = self._score(work.evaluate, partial(self.evaluator.score, session))
                    self._ask(session, pb.Turn(scores=pb.Scores(batches=scores)))
            case "load" if state:
                self.work = pb.Work()
                seat.load(state, work.load)
                if session.means.is_waiting:
                    raise SessionLost(StateError("it awaits the mean of a step that is now past"))
            case "final_changes":
                self._send_final_changes(session)
            case "next_generation":
                session.turn(pb.Turn())  # with what the hooks have just logged
                seat.disconnect()
                seat.await_next_generation()
            case "leave":
                raise Dismissed
            case "done":
                self.is_done = True
            case _:
                self._give_back_lease(session)
        return False

    def _score(
        self, task: pb.Work.Evaluate, score: Callable[[pb.Work.Evaluate], list[pb.Score]]
    ) -> list[pb.Score]:
        return score(task)

    def _join(self) -> Session:
        """A worker that holds the run's state brings it along. Any other starts from a pull."""
        self.work = pb.Work()
        self._exchange.start_afresh()
        if self._state:
            return self._connect()
        if self._has_trained:  # they belong to batches that did not count
            self._changes.take_back()
        with self._around_pull(None):
            session = self._connect()
            self._ask(session, pb.Turn())
        return session

    def _connect(self) -> Session:
        self._joined = self._seat.session or self._seat.connect()
        self.evaluator.start_afresh()
        self._replica.shut_out_servers()
        return self._joined

    def _give_back_lease(self, session: Session) -> None:
        """Hands in what has been trained of it, and asks for whatever else there is to do."""
        if self._exchange.has_unsent:
            self._push(session, pb.WANT_UNSPECIFIED)
        if self._seat.must_say_leaving and not self._state:  # the servers have all that it knows
            session.await_background()
            raise Dismissed
        with self._around_pull(session):
            self._ask(session, pb.Turn())

    def _send_final_changes(self, session: Session) -> None:
        """The user's code may have changed the model after the last step, as a clamp does."""
        if self._state:
            self._changes.take(audit=True)
            self._changes.keep()
        else:
            self._exchange.amend(self._changes.take_back(audit=True))
        self._finish(session, self._exchange.send_final_changes(session, self._asking(pb.Turn())))

    def _push(self, session: Session, want: pb.Want.ValueType) -> None:
        if self._exchange.has_results and not isinstance(self._mode, Synchronous):
            self._exchange.amend(self._changes.take(after_batch=True))
            self._changes.keep()
        self._finish(session, self._exchange.hand_in(session, self._seat.stamp(pb.Turn(want=want))))

    def _ask(self, session: Session, turn: pb.Turn) -> None:
        self._finish(session, self._exchange.ask(session, self._asking(turn)))

    def _asking(self, turn: pb.Turn) -> pb.Turn:
        turn.want, turn.stop = pb.WANT_WORK, self.is_stopping
        return self._seat.stamp(turn)

    def _finish(self, session: Session, sent: SentTurn | pb.Work) -> None:
        """Takes the task that a turn leads to, and loads ahead while it waits for that."""
        if isinstance(sent, SentTurn):
            if sent.turn.want == pb.WANT_WORK:
                with session.stopwatch.timing("data"):
                    self._batches.prefetch(self.work.train.upcoming)
            sent = self._exchange.finish(session, sent).work
        self.work = sent
        self._adopt_pull()
        if not self._exchange.has_sealed_step:
            self._changes.resume()

    def _adopt_pull(self) -> None:
        if (served := self._exchange.take_served()) is not None:
            self._changes.untrained.adopt(served.untrained)

    @contextmanager
    def _around_pull(self, session: Session | None) -> Iterator[None]:
        """Where the servers hold the model, asking for a task pulls it. What has been changed in
        the model since the last push outlives that, unless others have got ahead."""
        if self._state:
            yield
            return
        version = session and session.version
        with self._changes.set_aside() as held:
            yield
            if session is None or session.version != version:
                held.edits.clear()
                for name in self._changes.untrained.moved:
                    held.untrained.pop(name, None)

    def _look_up(
        self, number: int, table: TensorSpec, ids: Tensor, snapshot: int | None
    ) -> bytearray | None:
        # A closed session may still hold another shard's answer to the lookup that failed.
        if (session := self._seat.session) and not session.is_closed:
            try:
                return pull_rows(session, number, table, ids, snapshot)
            except SessionLost:  # not through the user's code; the next turn finds it closed
                session.close()
        return None
