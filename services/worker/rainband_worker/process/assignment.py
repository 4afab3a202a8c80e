"""Each form of a trainer's assignment, as its agent passes it on."""

import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from rainband.rpc.address import Address
from rainband.trainer.seat import Dismissed
from rainband.v1.node_pb2 import AttachRequest, DataView, WorkerAssignment


class AssignmentFeed:
    """The trainer's assignment, which the agent passes on from the coordinator."""

    def __init__(self, control: Connection) -> None:
        self._control = control
        self.current = WorkerAssignment.FromString(control.recv_bytes())
        self.review: Callable[[], None] = lambda: None
        """Called from the feed's own thread at each change, and a few times a second."""
        self._changed = threading.Condition()
        self._told_to_leave = False

    def start(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def leaving(self) -> bool:
        return self._told_to_leave or self.current.leave

    @property
    def must_leave_at_once(self) -> bool:
        return self._told_to_leave or self.current.at_once

    def coordinator(self) -> Address:
        return Address.parse(self.current.coordinator)

    def leave(self) -> None:
        """Safe in a signal handler."""
        self._told_to_leave = True

    def close(self) -> None:
        """In a child that has a feed of its own."""
        self._control.close()

    def say(self, news: AttachRequest) -> None:
        """For the agent to pass on to the coordinator."""
        self._control.send_bytes(news.SerializeToString())

    def await_approval(self, train: DataView, evaluation: DataView) -> None:
        """Of this trainer's data, which the coordinator compares with that of the others."""
        said = AttachRequest()
        said.data.run_id, said.data.seat = self.current.run_id, self.current.seat
        said.data.train.CopyFrom(train)
        said.data.eval.CopyFrom(evaluation)
        self.say(said)
        self.wait(lambda assignment: not assignment.held)

    def wait(
        self,
        ready: Callable[[WorkerAssignment], object],
        timeout: float | None = None,
        has_state: bool = False,
    ) -> None:
        """A trainer that `has_state` to hand in stays even if it was asked to leave, if it can."""

        def gives_up() -> bool:
            return self.must_leave_at_once if has_state else self.leaving

        with self._changed:
            self._changed.wait_for(lambda: gives_up() or ready(self.current), timeout)
        if gives_up():
            raise Dismissed

    def _listen(self) -> None:
        while True:
            try:
                message = self._control.recv_bytes() if self._control.poll(0.2) else None
            except (EOFError, OSError):
                return  # the agent is gone, and the spawner is about to kill us
            with self._changed:
                if message is not None:
                    self.current = WorkerAssignment.FromString(message)
                self.review()
                self._changed.notify_all()
