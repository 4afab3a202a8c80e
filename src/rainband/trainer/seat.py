"""A trainer's place in a run: on a cluster, or alone in its process."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from rainband.errors import AuthError, LimitError, SpecError
from rainband.trainer.link.crew import Crew
from rainband.trainer.link.paced import SessionLost
from rainband.trainer.link.session import Session
from rainband.trainer.modes.exchange import Exchange
from rainband.trainer.state import RunState
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import CheckpointPart


class Dismissed(BaseException):
    """The trainer is to exit. Not an Exception, so that the user's own loop lets it pass."""


class Seat(ABC):
    """It has one session at a time, and knows whatever the driver hears from outside of that."""

    session: Session | None = None
    crew: Crew | None = None
    """If this process is one of a group."""
    exchange: Exchange
    """Set by the driver. It has a part in each greeting and each turn."""

    def disconnect(self) -> None:
        if session := self.session:
            self.session = None
            session.close()
            session.finish_writing()

    @contextmanager
    def surviving(self) -> Iterator[None]:
        """A lost session ends the block, and is closed. A refusal would only be repeated."""
        try:
            yield
        except SessionLost as lost:
            self.disconnect()
            if isinstance(lost.cause, AuthError | SpecError | LimitError):
                raise lost.cause from None

    def stamp(self, turn: pb.Turn) -> pb.Turn:
        """Adds what this worker must say of itself in every turn."""
        if state := self.exchange.describe_state():
            turn.state.CopyFrom(state)
        return turn

    @abstractmethod
    def read_origin(self, name: str) -> Tensor:
        """A frozen tensor, as it was when the run began."""

    @abstractmethod
    def is_lead(self, is_done: bool) -> bool:
        """Once training `is_done`, the others wait here for the lead, in case it dies first."""

    @abstractmethod
    def files(self, is_done: bool) -> Path: ...

    # The rest happens only on a cluster.

    def connect(self) -> Session:
        """Opens a session, however long that takes. Raises Dismissed if the trainer is to leave."""
        raise NotImplementedError

    def between_steps(self) -> None:
        return

    def after_training(self) -> None:
        return

    def begin_leaving(self) -> None:
        """As if it had been told to."""
        raise NotImplementedError

    @property
    def must_say_leaving(self) -> bool:
        """The trainer has been told to leave, and shard 0 does not know."""
        return False

    @property
    def must_hand_in(self) -> bool:
        """The generation is about to end, and with it whatever a replica has not pushed."""
        return False

    def await_next_generation(self) -> None:
        raise NotImplementedError

    def save(self, state: RunState, part: CheckpointPart) -> None:
        """Copies the state now, and uploads it while training goes on."""
        raise NotImplementedError

    def load(self, state: RunState, file: str) -> None:
        """From a checkpoint, unless a newer one has replaced it."""
        raise NotImplementedError
