"""Keeps a trainer in its run: opens a session, and another whenever that one is lost."""

import time

from rainband.errors import AuthError, LimitError, SpecError, UnreachableError
from rainband.security import Security
from rainband.spec import RunSpec
from rainband.tensors.layout import Layout
from rainband_worker.link.session import Session
from rainband_worker.link.stream import SessionLost
from rainband_worker.training.assignment import AssignmentFeed

_UNREACHABLE_SECONDS = 30.0
"""The coordinator replaces a dead server well within this; after it, the fault is our link's."""


class Membership:
    def __init__(
        self, feed: AssignmentFeed, layout: Layout, spec: RunSpec, security: Security, name: str
    ) -> None:
        self._feed, self._layout, self._security, self._name = feed, layout, security, name
        self._spec = spec
        self._session: Session | None = None

    def join(self) -> Session:
        """Waits for a placement, and for its shards to answer."""
        failing: tuple[int, float] | None = None
        while True:
            self._feed.wait(lambda assignment: assignment.HasField("placement"))
            assignment = self._feed.current
            generation = assignment.placement.generation
            if not generation:
                continue
            self._session = Session(assignment.placement, self._layout, self._spec, self._security)
            self._feed.watch(self._session)
            try:
                self._session.open(assignment.run_id, assignment.seat, self._name)
                return self._session
            except SessionLost as lost:
                self.lose(lost)
                if failing is None or failing[0] != generation:
                    failing = generation, time.monotonic()
                waited = time.monotonic() - failing[1]
                if isinstance(lost.cause, UnreachableError) and waited > _UNREACHABLE_SECONDS:
                    raise lost.cause from None
            self.await_change(timeout=0.2)

    def lose(self, lost: SessionLost) -> None:
        """Closes the session. A refusal that would only be repeated is raised."""
        self.leave()
        if isinstance(lost.cause, AuthError | SpecError | LimitError):
            raise lost.cause from None

    def leave(self) -> None:
        if self._session is not None:
            self._session.close()

    def await_change(self, timeout: float | None = None) -> None:
        """Waits for the run to move on from the last session's generation."""
        generation = self._session.generation if self._session else 0
        self._feed.wait(lambda now: now.placement.generation != generation, timeout)
