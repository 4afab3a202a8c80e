"""What the modes' worker halves have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from rainband import wire
from rainband.errors import ModelError
from rainband.flat import Flat
from rainband.optimizers import ELEMENT_WISE, GroupValues
from rainband.v1 import shard_pb2 as pb
from rainband_worker import kernels
from rainband_worker.gradient import Gradient
from rainband_worker.replica import Replica
from rainband_worker.session import Session
from rainband_worker.solver import Solver
from rainband_worker.updater import Updater


class Exchange(ABC):
    """The loop calls `absorb` after each batch, and `hand_in` when the lease is used up."""

    session: Session

    def __init__(self, replica: Replica, solver: Solver) -> None:
        self.replica = replica
        self.solver = solver
        self.results: list[pb.BatchResult] = []
        """The batches since the last push."""

    def join(self, session: Session) -> None:
        """Starts afresh, as a worker that has just arrived."""
        self.session = session
        self.results = []

    def ask(self, scores: Sequence[pb.Score] = ()) -> None:
        """Waits for work, when there is nothing to push."""
        self.pull(pb.Turn(scores=scores, want=pb.WANT_WORK))

    @abstractmethod
    def absorb(self, result: pb.BatchResult, values: list[GroupValues]) -> None:
        """The batch's gradients are on the parameters, and `values` are those of its step."""

    @abstractmethod
    def hand_in(self, want: pb.Want.ValueType) -> None: ...

    def pull(self, turn: pb.Turn, parts: dict[str, memoryview] | None = None) -> pb.Reply:
        """Takes a turn that leaves the replica equal to the centre."""
        reply = self.session.turn(turn, parts, self.target)
        self.replica.load_buffers(self.replica.served_buffers)
        return reply

    def target(self, part: str, size: int) -> memoryview:
        replica = self.replica
        return (replica.served_buffers if part == wire.BUFFERS else replica.weights).memory

    def wrap(self, part: str, flat: Flat) -> tuple[pb.Push, dict[str, memoryview]]:
        """The push of the batches so far. It has no parts if anything in it is not finite."""
        push = pb.Push(batches=self.results)
        self.results = []
        if not kernels.is_finite(flat):
            push.diverged = True
            return push, {}
        buffers = self.replica.changed_buffers()
        return push, {part: flat.memory} | ({wire.BUFFERS: buffers.memory} if buffers else {})


class GradientExchange(Exchange):
    """Pushes gradients, for the optimizer on the servers."""

    def __init__(self, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver)
        for optimizer in solver.optimizers:
            name = type(optimizer).__name__
            if name not in ELEMENT_WISE or type(optimizer) is not getattr(torch.optim, name):
                raise ModelError(
                    f"the optimizer {name} cannot run on parameter servers, which hold slices of "
                    "each parameter and run none of your code; use mode elastic or averaging, "
                    f"or one of torch.optim's {', '.join(sorted(ELEMENT_WISE))}"
                )
        self.gradient = Gradient(replica)
        self.values: list[GroupValues] = []

    def absorb(self, result: pb.BatchResult, values: list[GroupValues]) -> None:
        if not self.results:
            self.gradient.clear()
        self.gradient.add()
        self.results.append(result)
        self.values = values


class ReplicaExchange(Exchange):
    """Trains the replica with an optimizer of its own."""

    def __init__(self, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver)
        self.updater = Updater(replica, solver)

    def absorb(self, result: pb.BatchResult, values: list[GroupValues]) -> None:
        self.solver.clip(self.replica.parameters)
        self.solver.step(values)
        self.results.append(result)
