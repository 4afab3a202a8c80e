"""A trainer's seat on a cluster: its sessions, the coordinator's word, and the part of the lead."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rainband.errors import NotFoundError, RainbandError, UnreachableError
from rainband.node.machine import give_back_freed_memory
from rainband.node.run_files import RunFiles
from rainband.rpc import tokens
from rainband.spec import RunSpec
from rainband.tensors.flat import stream_file
from rainband.tensors.layout import Layout
from rainband.trainer.files.relay import Relay
from rainband.trainer.files.returned import ReturnedFiles
from rainband.trainer.link.session import Session
from rainband.trainer.link.streams import Streams
from rainband.trainer.seat import Seat
from rainband.trainer.state import RunState
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import CheckpointPart, Placement, UploadHeader, WorkerAssignment
from rainband_worker.process.assignment import AssignmentFeed
from rainband_worker.process.lead import Lead
from rainband_worker.process.origin import Origin
from rainband_worker.process.settings import Settings

IDLE_SECONDS = 1.0
"""A trainer that is leaving has nothing in hand once shard 0 has kept it waiting this long."""
HAND_IN_SECONDS = 20.0
"""For which a trainer that must leave at once waits to hear that the run can do without it."""
HAND_IN_TRIES = 3


class ClusterSeat(Seat):
    def __init__(
        self,
        settings: Settings,
        feed: AssignmentFeed,
        remote: RunFiles,
        origin: Origin,
        spec: RunSpec,
        layout: Layout,
    ) -> None:
        self._settings, self._feed, self._remote = settings, feed, remote
        self._spec, self._layout, self._origin = spec, layout, origin
        relay = Relay(settings.security, lambda: feed.current)
        self._lead = Lead(partial(ReturnedFiles, settings.folder.parent / "files", remote, relay))
        self._placement = Placement()
        """Of the latest session."""
        self._threads, self._uploads = torch.get_num_threads(), ThreadPoolExecutor(1)
        self._has_said_leaving = False
        self._hand_in_tries, self._uploaded_at = HAND_IN_TRIES, 0.0
        feed.review = self._review

    # Sessions.

    def connect(self) -> Session:
        """Waits for a placement and its shards. A bad link is the coordinator's to mend."""
        feed, has_state = self._feed, self.exchange.holds_trained_state
        is_hurried = self._spec.mode.workers_step and feed.must_leave_at_once
        if is_hurried and feed.current.HasField("placement") and self._hand_in_tries:
            self._hand_in_tries -= 1  # ours may be the last copy of the state
            return self._open(feed.current)
        while True:
            feed.wait(lambda now: now.HasField("placement"), has_state=has_state)
            if (assignment := feed.current).placement.generation:
                with self.surviving():
                    return self._open(assignment)
                feed.wait(self._is_next_generation, 0.2, has_state)

    def stamp(self, turn: pb.Turn) -> pb.Turn:
        if super().stamp(turn).HasField("state"):
            turn.state.leaving = self._has_said_leaving = self._feed.leaving
            turn.state.minds_lead = self._lead.is_minded
        return turn

    def await_next_generation(self) -> None:
        self._feed.wait(self._is_next_generation)

    @property
    def awaits_servers(self) -> bool:
        """Any thread may ask."""
        session = self.session
        return session is not None and session.is_awaited

    # The coordinator's word.

    def between_steps(self) -> None:
        self._adopt_threads()
        self._follow_lead()
        (self._lead.flush_files if self._feed.leaving else self._lead.send_files)()

    def begin_leaving(self) -> None:
        self._feed.leave()

    @property
    def must_say_leaving(self) -> bool:
        return self._feed.leaving and not self._has_said_leaving

    @property
    def must_hand_in(self) -> bool:
        return self._feed.current.hand_in

    # The coordinator's files.

    def read_origin(self, name: str) -> Tensor:
        return self._origin.read_frozen(name)

    def save(self, state: RunState, part: CheckpointPart) -> None:
        session, header = self.session, UploadHeader(part=part)
        assert session is not None
        header.part.generation = self._placement.generation
        tensors, metadata = state.copy(part.complete and not self._spec.checkpoint.resumable)

        def send() -> None:
            self._remote.upload(header, partial(stream_file, tensors, metadata))
            tensors.clear()
            give_back_freed_memory()

        upload = self._uploads.submit(send)
        # Shard 0 waits for the checkpoint for as long as the session lasts.
        upload.add_done_callback(lambda done: session.close() if done.exception() else None)

    def load(self, state: RunState, file: str) -> None:
        state.is_sound = False  # it may have been outvoted
        # A newer checkpoint may have replaced it, and we stop waiting only if we are leaving.
        with suppress(NotFoundError, UnreachableError):
            state.load(self._remote, file)
        give_back_freed_memory()

    # The lead.

    def is_lead(self, is_done: bool) -> bool:
        self._lead.is_minded = True
        while not (self.session or self._placement.generation):  # only shard 0 can say
            with self.surviving():
                self.connect()
        with self.surviving():
            if (session := self.session) and is_done and not session.is_lead:
                session.turn(self.stamp(pb.Turn(want=pb.WANT_LEAD)))
        self._follow_lead()
        return self._lead.is_mine

    def files(self, is_done: bool) -> Path:
        self.is_lead(is_done)
        return self._lead.folder(is_done)

    def wind_up(self) -> None:
        """After the user's code. A server may yet be lost before the result is stored, and then
        a new trainer must go on, since the loop has taken what it kept with it."""
        if self._lead.is_minded:
            self.is_lead(is_done=True)
        self._lead.flush_files()
        if session := self.session:
            with self.surviving():
                session.turn(self.stamp(pb.Turn(wound_up=session.is_lead)))
        # If only our link broke, shard 0 still awaits a lead's word, which a new trainer can give.
        if self.session or not self._feed.current.blueprint.awaits_lead:
            self.disconnect()
            self.await_next_generation()

    def close(self) -> None:
        """The files go first, so that the next lead starts from them."""
        try:
            with suppress(RainbandError):
                self._lead.flush_files()
        finally:
            self.disconnect()

    def _open(self, assignment: WorkerAssignment) -> Session:
        settings, spec, placement = self._settings, self._spec, assignment.placement
        security = tokens.with_pass(settings.security, assignment.credential, placement.generation)
        streams = Streams.dial(placement, self._layout, spec, security)
        self._placement = placement
        session = self.session = Session(spec, streams.main[0], streams)
        self._review()
        hello = self.exchange.hello()
        hello.run_id, hello.seat, hello.worker = assignment.run_id, assignment.seat, settings.name
        hello.was_lead = self._lead.is_mine
        session.is_lead = streams.greet(hello).is_lead
        self._adopt_threads()
        return session

    def _is_next_generation(self, assignment: WorkerAssignment) -> bool:
        return assignment.placement.generation != self._placement.generation

    def _adopt_threads(self) -> None:
        if (threads := self._feed.current.threads) != self._threads:
            self._threads = threads
            torch.set_num_threads(threads)

    def _follow_lead(self) -> None:
        if self.session:
            self._lead.hear(self.session.is_lead)

    def _review(self) -> None:
        """Closes a session that the assignment has made pointless, which ends any wait on it."""
        session = self.session
        is_moved = self._placement != self._feed.current.placement
        if session and (is_moved or self._is_dawdling(session)):
            session.close()

    def _is_dawdling(self, session: Session) -> bool:
        """It is to leave, and is only waiting. Once shard 0 knows that, it keeps the trainer only
        for the sake of its state."""
        if not self._has_said_leaving:
            return self._feed.leaving and session.idle_seconds > IDLE_SECONDS
        if self._remote.is_transferring:
            self._uploaded_at = time.monotonic()
        idle = min(session.idle_seconds, time.monotonic() - self._uploaded_at)
        return self._feed.must_leave_at_once and idle > HAND_IN_SECONDS
