"""The processes of one machine that are one worker, and the pipes between them.

Process 0 is the *head*, and has the seat. To each of the others, its *followers*, it is what
shard 0 is to a worker: they take turns with it, and do as it answers.
"""

import pickle
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from rainband.v1 import shard_pb2 as pb
from rainband.v1.run_pb2 import Point

T = TypeVar("T")
POLL_SECONDS = 0.1
_PATIENCE_SECONDS, _PATIENCE = 10.0, 3
"""The head expects its followers within so long, and so many times its own time for the step."""


class Dissolved(Exception):
    """A follower is gone, so the head is alone from now on."""


@dataclass(frozen=True)
class Order:
    reply: pb.Reply = field(default_factory=pb.Reply)
    detail: Any = None
    """Whatever else the follower's exchange needs, in the form that the head's has given it."""


class Crew:
    """One thread at a time may use the pipes."""

    def __init__(self, rank: int, size: int, pipes: Sequence[Connection], meeting: Path) -> None:
        """The head has a pipe to each follower. `meeting` begins the rendezvous files' names."""
        self.rank, self.size, self.meeting = rank, size, meeting
        self._pipes = pipes
        self._turns: dict[int, pb.Turn] = {}
        """By follower, from 0: those that wait for an answer."""
        self.notes: list[Point] = []
        """What the followers have logged."""
        self.has_stopped = False
        """A follower's code has stopped the run."""
        self.evaluations: dict[str, Order] = {}
        """By key: the answers to those that the head has asked for since the last sum."""
        self.dissolution = threading.Event()
        self._summed_at = time.monotonic()
        self._due_at: float | None = None

    @property
    def is_head(self) -> bool:
        return self.rank == 0

    @property
    def is_dissolved(self) -> bool:
        return self.dissolution.is_set()

    @property
    def is_overdue(self) -> bool:
        """The head is waiting for longer than it would expect. Any thread may ask."""
        due_at = self._due_at
        return due_at is not None and time.monotonic() > due_at

    @contextmanager
    def awaiting(self) -> Iterator[None]:
        """Around whatever a follower can hold up."""
        outer, now = self._due_at, time.monotonic()
        self._due_at = outer or now + _PATIENCE_SECONDS + _PATIENCE * (now - self._summed_at)
        try:
            yield
        finally:
            self._due_at = outer

    def note_sum(self) -> None:
        """All the processes have just been at the same point."""
        self._summed_at = time.monotonic()
        self.evaluations.clear()

    # For all processes, at the same point.

    def exchange(self, value: T) -> list[T]:
        """Gives every process's value, by rank. Raises Dissolved."""
        if not self.is_head:
            self.send(value)
            values: list[T] = self.receive()
            return values
        values = [value, *map(self._next_from, range(len(self._pipes)))]
        for follower in range(len(self._pipes)):
            self.send(values, follower)
        return values

    def send(self, value: object, to: int = 0) -> None:
        with suppress(ConnectionError):  # the next read shows it
            self._pipes[to].send_bytes(pickle.dumps(value))

    def receive(self, source: int = 0) -> Any:
        with suppress(EOFError, OSError):  # the latter also for half a message
            while not self.is_dissolved:
                if self._pipes[source].poll(POLL_SECONDS):
                    return pickle.loads(self._pipes[source].recv_bytes())  # noqa: S301 (our own fork)
        self.dissolution.set()
        raise Dissolved

    # For the head.

    def turns(self) -> dict[int, pb.Turn]:
        """Waits until every follower has taken one. There are none once it is dissolved."""
        with self.awaiting(), suppress(Dissolved):
            for follower in range(len(self._pipes)):
                while follower not in self._turns:
                    self._next_from(follower)
        return {} if self.is_dissolved else dict(self._turns)

    def gather(self) -> list[Any] | None:
        """What each follower has sent ahead of its next turn; None if one has left that out."""
        with self.awaiting(), suppress(Dissolved):
            sent = list(map(self._next_from, range(len(self._pipes))))
            return None if self._turns else sent
        return None

    def idle(self) -> list[int]:
        """Waits until the followers ask for work. One that asks for an evaluation meanwhile gets
        the head's result, and if the head has not made that call, is left to itself."""
        while asking := {f: t.asked.key for f, t in self.turns().items() if t.HasField("asked")}:
            for follower, key in asking.items():
                self.answer(follower, self.evaluations.get(key, Order()))
        return list(self.turns())

    def answer(self, follower: int, order: Order) -> None:
        del self._turns[follower]
        with self.awaiting():
            self.send(order, follower)

    def _next_from(self, follower: int) -> Any:
        if isinstance(message := self.receive(follower), pb.Turn):
            self._turns[follower] = message
            self.notes += message.notes
            self.has_stopped |= message.stop
        return message
