"""The trainer's view of its assignment, which the agent passes on from the coordinator."""

import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from rainband.v1.node_pb2 import WorkerAssignment
from rainband_worker.link.session import Session

_IDLE_SECONDS = 1.0
"""A trainer that is leaving has nothing in hand once shard 0 has kept it waiting this long."""


class Dismissed(BaseException):
    """The trainer is to exit. Not an Exception, so that the user's own loop lets it pass."""


class Orders:
    """Also closes the session when the orders make it pointless, which ends any wait on it."""

    def __init__(self, control: Connection) -> None:
        self._control = control
        self.current = WorkerAssignment.FromString(control.recv_bytes())
        self._session: Session | None = None
        self._changed = threading.Condition()
        self._told_to_leave = False

    def start(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def leaving(self) -> bool:
        return self._told_to_leave or self.current.leave

    def leave(self, *_: object) -> None:
        """Safe in a signal handler."""
        self._told_to_leave = True

    def wait(
        self, ready: Callable[[WorkerAssignment], object], timeout: float | None = None
    ) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.leaving or ready(self.current), timeout)
        if self.leaving:
            raise Dismissed

    def watch(self, session: Session) -> None:
        with self._changed:
            self._session = session
            self._review()

    def _listen(self) -> None:
        while True:
            try:
                message = self._control.recv_bytes() if self._control.poll(0.2) else None
            except (EOFError, OSError):
                return  # the agent is gone, and the spawner is about to kill us
            with self._changed:
                if message is not None:
                    self.current = WorkerAssignment.FromString(message)
                self._review()
                self._changed.notify_all()

    def _review(self) -> None:
        session = self._session
        if session is not None and (
            session.generation != self.current.placement.generation
            or (self.leaving and session.idle_seconds() > _IDLE_SECONDS)
        ):
            self._session = None
            session.close()
