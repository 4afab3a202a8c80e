"""The processes of one machine that are one worker, and the pipes between them.

Process 0 is the *head*, and has the seat. To each of the others, its *followers*, it is what
shard 0 is to a worker: they take turns with it, and do as it answers.
"""

import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from rainband.v1 import shard_pb2 as pb
from rainband.v1.run_pb2 import Point

T = TypeVar("T")
POLL_SECONDS = 0.1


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
        """The head has a pipe to each follower. `meeting` is a file for their rendezvous."""
        self.rank, self.size, self.meeting = rank, size, meeting
        self._pipes = pipes
        self._turns: dict[int, pb.Turn] = {}
        """By follower, from 0: those that wait for an answer."""
        self.notes: list[Point] = []
        """What the followers have logged."""
        self.is_dissolved = False
        """Any thread may set it."""
        self.due_at: float | None = None
        """While the head waits for the followers' batches: when it would expect them at last."""

    @property
    def is_head(self) -> bool:
        return self.rank == 0

    @property
    def is_overdue(self) -> bool:
        due_at = self.due_at
        return due_at is not None and time.monotonic() > due_at

    # For all processes, at the same point.

    def exchange(self, value: T) -> list[T]:
        """Gives every process's value, by rank. Raises Dissolved."""
        if not self.is_head:
            self.send(value)
            values: list[T] = self.receive()
            return values
        values = [value, *map(self._value_from, range(len(self._pipes)))]
        for follower in range(len(self._pipes)):
            self.send(values, follower)
        return values

    def send(self, value: object, to: int = 0) -> None:
        with suppress(ConnectionError):  # the next read shows it
            self._pipes[to].send_bytes(pickle.dumps(value))

    def receive(self, source: int = 0) -> Any:
        with suppress(EOFError, ConnectionError):
            while not self.is_dissolved:
                if self._pipes[source].poll(POLL_SECONDS):
                    return pickle.loads(self._pipes[source].recv_bytes())  # noqa: S301 (our own fork)
        self.is_dissolved = True
        raise Dissolved

    # For the head.

    def turns(self) -> dict[int, pb.Turn]:
        """Waits until every follower has taken one. There are none once it is dissolved."""
        with suppress(Dissolved):
            for follower in range(len(self._pipes)):
                while follower not in self._turns:
                    self._next_from(follower)
        return {} if self.is_dissolved else dict(self._turns)

    def gather(self) -> list[Any] | None:
        """What each follower has sent ahead of its next turn; None if one has left that out."""
        with suppress(Dissolved):
            sent = list(map(self._value_from, range(len(self._pipes))))
            return None if self._turns else sent
        return None

    def idle(self) -> list[int]:
        """Waits until the followers ask for work. An evaluation that one asks for meanwhile is
        none that the head has reached, so it is left to that follower."""
        while asking := [each for each, turn in self.turns().items() if turn.HasField("asked")]:
            for follower in asking:
                self.answer(follower, Order())
        return list(self.turns())

    def answer(self, follower: int, order: Order) -> None:
        del self._turns[follower]
        self.send(order, follower)

    def _value_from(self, follower: int) -> Any:
        """In the middle of a lease, when nobody can share an evaluation."""
        while isinstance(value := self._next_from(follower), pb.Turn) and value.HasField("asked"):
            self.answer(follower, Order())
        return value

    def _next_from(self, follower: int) -> Any:
        if isinstance(message := self.receive(follower), pb.Turn):
            self._turns[follower] = message
            self.notes += message.notes
        return message
