"""Gets a trainer its next batch, through whatever evaluations, lost sessions and rollbacks.

The driver owns the session and the lease. Whatever else needs the session is given it for one call.
Its kinds have in common how they keep a session open, begin a batch, and act as the lead.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from rainband.errors import AuthError, LimitError, RainbandError, SpecError
from rainband.node.run_files import RunFiles
from rainband.rpc import tokens
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.device.device import Number
from rainband.trainer.driving import Driving
from rainband.trainer.evaluator import Evaluator
from rainband.trainer.files.relay import Relay
from rainband.trainer.files.returned import ReturnedFiles
from rainband.trainer.link.session import Session
from rainband.trainer.link.stream import SessionLost
from rainband.trainer.model.replica import Replica
from rainband.trainer.setup import Setup
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import WorkerAssignment
from rainband_worker.process.assignment import AssignmentFeed, Settings
from rainband_worker.process.lead import Lead

IDLE_SECONDS = 1.0
"""A trainer that is leaving has nothing in hand once shard 0 has kept it waiting this long."""


@dataclass(frozen=True)
class Seat:
    """A trainer's links to its cluster."""

    settings: Settings
    feed: AssignmentFeed
    remote: RunFiles


class Driver(Driving):
    def __init__(self, seat: Seat, setup: Setup, replica: Replica) -> None:
        self._settings, self._feed, self._hooks = seat.settings, seat.feed, setup.hooks
        self._replica, self._batches = replica, setup.batches
        self._evaluator = Evaluator(setup, replica)
        relay = Relay(seat.settings.security, lambda: seat.feed.current)
        self._lead = Lead(
            partial(ReturnedFiles, seat.settings.folder.parent / "files", seat.remote, relay)
        )
        self._plan, self._files = setup.plan, seat.remote
        self._session: Session | None = None
        self._generation = 0
        """Of the latest session."""
        self._lease = pb.Work()
        """Its batches are removed as they are begun."""
        self._batch = 0
        self._threads = torch.get_num_threads()
        self._stopping = False
        self.is_done, self.step = False, 0
        seat.feed.review = self._review

    @property
    def awaits_servers(self) -> bool:
        """Any thread may ask."""
        session = self._session
        return session is not None and session.is_awaited

    def note(self, values: Mapping[str, Number]) -> None:
        if self._session:
            read = self._replica.device.fetch(list(values.values()))
            self._session.note(self.step + 1, list(values), read)

    def is_lead(self) -> bool:
        self._lead.is_minded = True
        while not (self._session or self._generation):  # only shard 0 can say
            with self._surviving():
                self._connect()
        with self._surviving():
            if (session := self._session) and self.is_done and not session.is_lead:
                session.turn(self._stamped(pb.Turn(want=pb.WANT_LEAD)))
        self._follow_lead()
        return self._lead.is_mine

    def files(self) -> Path:
        self.is_lead()
        return self._lead.folder(self.is_done)

    def wind_up(self) -> None:
        """After the user's code. A server may yet be lost before the result is stored, and then
        a new trainer must go on, since the loop has taken what it kept with it."""
        if self._lead.is_minded:
            self.is_lead()
        self._lead.flush_files()
        if session := self._session:
            with self._surviving():
                session.turn(self._stamped(pb.Turn(wound_up=session.is_lead)))
        # If only our link broke, shard 0 still awaits a lead's word, which a new trainer can give.
        if self._session or not self._feed.current.blueprint.awaits_lead:
            self.leave()
            self._await_next_generation()

    def close(self) -> None:
        """The files go first, so that the next lead starts from them."""
        try:
            with suppress(RainbandError):
                self._lead.flush_files()
        finally:
            self.leave()

    def leave(self) -> None:
        if session := self._session:
            self._session = None
            session.close()
            session.finish_writing()

    def _hello(self) -> pb.Hello:
        return pb.Hello()

    def _stamped(self, turn: pb.Turn) -> pb.Turn:
        """With whatever each of this driver's turns must say."""
        return turn

    def _follow_lead(self) -> None:
        if self._session:
            self._lead.hear(self._session.is_lead)

    def _between_steps(self) -> None:
        self._follow_lead()
        (self._lead.flush_files if self._feed.leaving else self._lead.send_files)()

    def _scored(self, session: Session, score: Callable[[], list[pb.Score]]) -> list[pb.Score]:
        """Of the evaluation's lease. `score` is for ordinary batches."""
        lease, evaluator = self._lease.evaluate, self._evaluator
        if lease.joins_outputs:
            return evaluator.score_outputs(lease, session.read_outputs(lease.snapshot))
        scores = score()
        session.send_outputs(evaluator.take_outputs())
        return scores

    def _begin_batch(self, session: Session) -> None:
        self._batch = self._lease.train.batches[0]
        self.step = self._plan.step_of(self._batch)
        del self._lease.train.batches[0]
        if self.step == self._plan.total_steps - 1:
            self._replica.changes.untrained.audit_soon()
        if not session.stopwatch.batches:
            session.stopwatch.reset()
        session.stopwatch.batches += 1

    def _load_batch(self, session: Session) -> MicroBatches:
        with session.stopwatch.timing("data"):
            return self._batches.take(
                self._batch, [*self._lease.train.batches, *self._lease.train.upcoming]
            )

    def _prefetch(self, session: Session) -> None:
        """In the time between sending a turn and its answer."""
        with session.stopwatch.timing("data"):
            self._batches.prefetch(self._lease.train.upcoming)

    def _adopt_threads(self) -> None:
        if (threads := self._feed.current.threads) != self._threads:
            self._threads = threads
            torch.set_num_threads(threads)

    def _connect(self, has_state: bool = False) -> Session:
        """Waits for a placement and its shards. A bad link is the coordinator's to mend."""
        while True:
            self._feed.wait(lambda now: now.HasField("placement"), has_state=has_state)
            if (assignment := self._feed.current).placement.generation:
                with self._surviving():
                    return self._open(assignment)
                self._await_next_generation(0.2, has_state)

    def _open(self, assignment: WorkerAssignment) -> Session:
        settings, layout, spec = self._settings, self._replica.layout, self._plan.spec
        generation = assignment.placement.generation
        security = tokens.with_pass(settings.security, assignment.credential, generation)
        session = self._session = Session(assignment.placement, layout, spec, security)
        self._generation, self._lease = session.generation, pb.Work()
        self._review()
        hello = self._hello()
        hello.run_id, hello.seat, hello.worker = assignment.run_id, assignment.seat, settings.name
        hello.was_lead = self._lead.is_mine
        session.open(hello)
        self._evaluator.start_afresh()
        self._replica.shut_out_servers()
        return session

    def _await_next_generation(self, timeout: float | None = None, has_state: bool = False) -> None:
        self._feed.wait(
            lambda now: now.placement.generation != self._generation, timeout, has_state
        )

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
        session, feed = self._session, self._feed
        if session and (session.placement != feed.current.placement or self._is_dawdling(session)):
            session.close()

    def _is_dawdling(self, session: Session) -> bool:
        """It is to leave, and is only waiting for work."""
        return self._feed.leaving and session.idle_seconds() > IDLE_SECONDS
