"""What the driver asks of a mode: what to send for the batches, and what to do with the answer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rainband.tensors.amendments import Amendments
from rainband.trainer.device.device import Number
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import SentTurn, Session
from rainband.v1 import shard_pb2 as pb

OnEvaluation = Callable[[Mapping[str, float], int], None]
"""It is given an evaluation's metrics, and its step."""


@dataclass(frozen=True)
class Outcome:
    """What a step's batches have come to, besides the gradient that is on the parameters."""

    loss: Number = math.nan
    has_gradient: bool = True
    amendments: Amendments | None = None
    """What the batches have changed in the model."""
    changed_values: str = ""
    """Of the optimizers' groups, as `Stepper.changed_values` gave them."""
    effects: Mapping[int, bytes] = field(default_factory=dict)
    """By batch: what it has done to the loop's variables."""


class Exchange(ABC):
    """The methods stand in the order in which the driver calls them.

    Those that are given a turn send it, and the driver passes it to `finish` once it has used the
    wait. Whatever talks to the servers may raise SessionLost.
    """

    # A session.

    @abstractmethod
    def start_afresh(self) -> None:
        """For a new session. Whatever the last one had not handed in is forgotten."""

    def hello(self) -> pb.Hello:
        return pb.Hello()

    def describe_state(self) -> pb.WorkerState | None:
        """For each turn, if the run's state lives on the workers."""
        return None

    @property
    def holds_trained_state(self) -> bool:
        """This worker may have steps that nobody else has."""
        return False

    @abstractmethod
    def ask(self, session: Session, turn: pb.Turn) -> SentTurn:
        """For a turn with no push."""

    @abstractmethod
    def finish(self, session: Session, sent: SentTurn) -> pb.Reply: ...

    def take_served(self) -> Amendments | None:
        """If a pull has made the model the servers' since the last call: their untrained tensors,
        as far as they differ from those that the run began with."""
        return None

    @abstractmethod
    def catch_up(self, session: Session, on_evaluation: OnEvaluation) -> None:
        """With what the run has decided since the last call."""

    @property
    def has_sealed_step(self) -> bool:
        """Shard 0 has all of a step's pushes, and this worker has yet to apply it."""
        return False

    # A step.

    @abstractmethod
    def leave_steps_to_loop(self) -> None:
        """Before the first step. The user's loop will step the optimizer."""

    @abstractmethod
    def begin_step(self, lease: pb.Work.Train) -> tuple[int, int]:
        """Gives its index, and how often a plateau has lowered its rate."""

    @abstractmethod
    def begin_batch(self, session: Session, batch: int, lease: pb.Work.Train) -> None:
        """The lease has the batches that follow it."""

    def expect_backward(self, session: Session, weight: Number | None, is_final: bool) -> None:
        """The next backward pass is the lease's last, so its gradients may leave during it.

        Unless it `is_final`, the user's code may yet change them, and the weight is a guess.
        """
        return

    @property
    def expects_each_backward(self) -> bool:
        """That is to be called for every batch, and not only for a lease's last."""
        return False

    def give_up_backward(self) -> None:
        """That pass has raised, so whatever has left during it must not count."""
        return

    @abstractmethod
    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        """The batch's gradients are on the parameters."""

    @abstractmethod
    def amend(self, amendments: Amendments) -> None:
        """They go with the next push."""

    def add_effects(self, batch: int, effects: bytes) -> None:
        """So do these, where the workers step together."""
        return

    @property
    @abstractmethod
    def has_results(self) -> bool:
        """Of batches that are in no push yet."""

    @property
    def is_dealt(self) -> bool:
        """For a group's head: its followers are busy with their shares of the lease."""
        return False

    @property
    def has_unsent(self) -> bool:
        """Whether giving the lease back without `hand_in` would lose any training."""
        return False

    @abstractmethod
    def hand_in(self, session: Session, turn: pb.Turn) -> SentTurn | pb.Work:
        """Pushes. A mode that has its next lease already gives that, and finishes by itself."""

    @property
    def is_fetch_due(self) -> bool:
        """In the middle of a lease."""
        return False

    def fetch(self, session: Session) -> None:
        """Pulls the trained weights, and leaves the rest of the model as it is."""
        return

    @abstractmethod
    def await_outcome(self, session: Session | None) -> Outcome | None:
        """Puts the step's gradient on the parameters. None while the step needs more batches."""

    def end_step(self, session: Session | None, is_whole: bool) -> None:
        """After the optimizer. Unless the step `is_whole`, the loop was left in its body."""
        return

    @abstractmethod
    def abandon_step(self, session: Session | None) -> None:
        """The optimizer will not take it, although a backward pass may have begun to leave."""

    # The run's end.

    @abstractmethod
    def send_final_changes(self, session: Session, turn: pb.Turn) -> SentTurn:
        """Of the model, since the last push."""

    def pull_result(self, session: Session) -> bool:
        """Makes the model the run's result. False if there is none to be had."""
        return True
