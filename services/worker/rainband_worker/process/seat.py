"""A trainer's seat on a cluster: its sessions, the coordinator's word, and the part of the lead."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from rainband.errors import NotFoundError, RainbandError, StateError, UnreachableError
from rainband.job.secrets import Mask
from rainband.node.machine import give_back_freed_memory
from rainband.node.run_files import RunFiles
from rainband.rpc import tokens
from rainband.spec import RunSpec
from rainband.tensors.flat import stream_file
from rainband.tensors.layout import Layout
from rainband.trainer.files.project import ProjectFolder
from rainband.trainer.files.relay import Relay
from rainband.trainer.files.returned import ReturnedFiles
from rainband.trainer.link.session import Session
from rainband.trainer.link.streams import Streams
from rainband.trainer.model.result import Result
from rainband.trainer.seat import Dismissed, Seat
from rainband.trainer.state import RunState
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import (
    CheckpointPart,
    Conclusion,
    Placement,
    UploadHeader,
    WorkerAssignment,
)
from rainband.v1.run_pb2 import Failure
from rainband_worker.process.assignment import AssignmentFeed
from rainband_worker.process.lead import Lead
from rainband_worker.process.origin import Origin
from rainband_worker.process.settings import Settings

IDLE_SECONDS = 1.0
"""A trainer that is leaving has nothing in hand once shard 0 has kept it waiting this long."""
HAND_IN_SECONDS = 20.0
"""For which a trainer that must leave at once waits to hear that the run can do without it."""
HAND_IN_TRIES = 3


def load_state(remote: RunFiles, state: RunState, file: str) -> None:
    state.is_sound = False  # it may have been outvoted
    # A newer checkpoint may have replaced it, and we stop waiting only if we are leaving.
    with suppress(NotFoundError, UnreachableError):
        state.load(remote, file)
    give_back_freed_memory()


class ClusterSeat(Seat):
    def __init__(
        self,
        settings: Settings,
        feed: AssignmentFeed,
        remote: RunFiles,
        origin: Origin,
        spec: RunSpec,
        layout: Layout,
        project: ProjectFolder | None,
    ) -> None:
        self._settings, self._feed, self._remote = settings, feed, remote
        self._spec, self._layout, self._origin = spec, layout, origin
        relay = Relay(settings.security, lambda: feed.current)
        files = settings.folder.parent / "files"
        self._lead = Lead(partial(ReturnedFiles, files, remote, relay, project))
        if project:  # whose folder the code writes to without asking
            self._lead.folder(is_done=False)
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

    def after_training(self) -> None:
        self._follow_lead()
        self._lead.await_files()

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
        # The code after a loop may have to run again, and needs what the loop has kept.
        is_needed = self._spec.checkpoint.resumable or self._feed.current.blueprint.awaits_lead
        tensors, metadata = state.copy(weights_only=part.complete and not is_needed)

        def send() -> None:
            self._remote.upload(header, partial(stream_file, tensors, metadata))
            tensors.clear()
            give_back_freed_memory()

        upload = self._uploads.submit(send)
        # Shard 0 waits for the checkpoint for as long as the session lasts.
        upload.add_done_callback(lambda done: session.close() if done.exception() else None)

    def load(self, state: RunState, file: str) -> None:
        load_state(self._remote, state, file)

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

    @property
    def has_lead(self) -> bool:
        """As shard 0 last said."""
        return self.session is not None and self.session.is_lead

    # The end of the user's code.

    def wind_up(self, ended_as_lead: bool, result: Result | None) -> None:
        """Returns if a new trainer must run the code again, since its loop has taken what it kept
        with it: a server was lost before the result was stored, or the lead has died."""
        awaits_lead = self._feed.current.blueprint.awaits_lead
        if awaits_lead and self.session and self.is_lead(is_done=True):
            if not ended_as_lead:
                return
            self._lead.flush_files()
            if not self._conclude(Conclusion(eval=result.scores if result else {}), result):
                return
        self._lead.flush_files()
        if session := self.session:
            with self.surviving():
                session.turn(self.stamp(pb.Turn(wound_up=session.is_lead)))
        # If only our link broke, shard 0 still awaits a lead's word, which a new trainer can give.
        if self.session or not awaits_lead:
            self.disconnect()
            self.await_next_generation()

    def fail_run(self, failure: Failure) -> NoReturn:
        """The session stays open until the run is saved, or another worker would take the lead."""
        failure.node, failure.after_training = self._settings.name, True
        Mask(self._feed.current.secrets).hide_in(failure)
        self._lead.flush_files()
        if self._conclude(Conclusion(failure=failure)):
            self.await_next_generation()
        raise Dismissed

    def close(self) -> None:
        """The files go first, so that the next lead starts from them."""
        try:
            with suppress(RainbandError):
                self._lead.flush_files()
        finally:
            self.disconnect()

    def _conclude(self, conclusion: Conclusion, result: Result | None = None) -> bool:
        """Tells the coordinator. False if the generation has ended meanwhile."""
        conclusion.generation = self._placement.generation
        try:
            self._remote.upload(
                UploadHeader(conclusion=conclusion),
                lambda: stream_file(result.tensors, result.metadata) if result else (),
            )
        except (StateError, UnreachableError):
            return False
        return True

    def _open(self, assignment: WorkerAssignment) -> Session:
        settings, spec, placement = self._settings, self._spec, assignment.placement
        security = tokens.with_pass(settings.security, assignment.credential, placement.generation)
        streams = Streams.dial(placement, self._layout, spec, security)
        self._placement = placement
        session = self.session = Session(spec, streams.main[0], streams)
        self._review()
        hello = self.exchange.hello()
        hello.run_id, hello.seat, hello.worker = assignment.run_id, assignment.seat, settings.name
        hello.processes = self.crew.size if self.crew and not self.crew.is_dissolved else 1
        hello.was_lead = self._lead.is_mine
        session.is_lead = streams.greet(hello).is_lead
        self._adopt_threads()
        self._follow_lead()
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
