"""What the modes' worker halves have in common."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch

from rainband.errors import ModelError
from rainband.tensors import wire
from rainband.tensors.optimizers import ELEMENT_WISE, GroupValues
from rainband.v1 import shard_pb2 as pb
from rainband_worker.device.flat import DeviceFlat
from rainband_worker.link.downlink import Destination
from rainband_worker.link.results import Result, read_results
from rainband_worker.link.session import Session
from rainband_worker.link.uplink import Difference
from rainband_worker.model.solver import Solver
from rainband_worker.modes.gradient import Gradient
from rainband_worker.modes.optimizer_state import OptimizerState
from rainband_worker.modes.replica import Replica


class Exchange(ABC):
    """For each batch the loop calls `begin` and `absorb`; then `hand_in` if it was the last."""

    session: Session

    def __init__(self, replica: Replica, solver: Solver, centre: DeviceFlat | None = None) -> None:
        self.replica = replica
        self.solver = solver
        self.centre = centre or replica.weights
        """Where pulled weights go."""
        self.destination = Destination(
            {wire.WEIGHTS: self.centre, wire.BUFFERS: replica.served_buffers}, replica.new_flat
        )
        self.values: list[GroupValues] = []
        self.results: list[Result] = []
        """The batches since the last push."""

    def join(self, session: Session) -> None:
        """Starts afresh, as a worker that has just arrived."""
        self.session = self.replica.tables.session = session
        self.results = []

    def ask(self, scores: Sequence[pb.Score] = ()) -> None:
        """Waits for work, when there is nothing to push."""
        self.pull(pb.Turn(scores=scores, want=pb.WANT_WORK))

    def begin(self, batch: int, values: list[GroupValues]) -> None:
        """`values` are those of the batch's step."""
        self.values = values

    def expect_backward(self) -> None:
        """The next backward pass is the batch's last, and nothing will touch its gradients."""
        return

    def absorb(self, result: Result) -> None:
        """The batch's gradients are on the parameters."""
        self.results.append(result)

    @abstractmethod
    def hand_in(self, want: pb.Want.ValueType) -> None: ...

    def settle(self) -> None:
        """Waits for whatever is under way in the background, so that the session is free."""
        return

    def pull(self, turn: pb.Turn) -> pb.Reply:
        """Takes a turn that leaves the replica equal to the centre."""
        reply = self.session.turn(turn, self.destination)
        self.replica.weights.assign(self.centre)
        self.replica.load_buffers(self.replica.served_buffers)
        return reply

    def send(self, part: str, flat: DeviceFlat, source: Difference | None = None) -> pb.Push:
        """Sends the push of the batches so far, and takes it back if it proves not to be finite."""
        uplink, kernels = self.session.uplink, self.replica.device.kernels
        uplink.send(part, flat, source)
        checked = source.replica if source else flat
        results, self.results = self.results, []
        squares = map(kernels.squared_norm, [*checked.regions, *self.replica.tables.values()])
        batches, square = read_results(results, list(squares))
        push = pb.Push(batches=batches, version=self.session.version, diverged=math.isnan(square))
        if push.diverged:
            uplink.withdraw()
        elif buffers := self.replica.changed_buffers():
            uplink.send(wire.BUFFERS, buffers)
        if part == wire.GRADIENT:
            push.batches[-1].push_norm = math.sqrt(square)
        return push


class GradientExchange(Exchange):
    """Pushes gradients, for the optimizer on the servers."""

    def __init__(self, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver, replica.new_flat() if replica.pulls_changes else None)
        for optimizer in solver.optimizers:
            name = type(optimizer).__name__
            if name not in ELEMENT_WISE or type(optimizer) is not getattr(torch.optim, name):
                raise ModelError(
                    f"the optimizer {name} cannot run on parameter servers, which hold slices of "
                    "each parameter and run none of your code; use mode elastic or averaging, "
                    f"or one of torch.optim's {', '.join(sorted(ELEMENT_WISE))}"
                )
        self.gradient = Gradient(replica)

    def begin(self, batch: int, values: list[GroupValues]) -> None:
        super().begin(batch, values)
        if not self.results:
            self.gradient.clear()
            self.replica.tables.clear()

    def expect_backward(self) -> None:
        if not self.session.leased and self.session.uplink.has_sent(wire.GRADIENT):
            offer = partial(self.session.uplink.offer, wire.GRADIENT, self.gradient.flat)
            self.gradient.finish_early(offer)

    def send_gradient(self) -> pb.Push:
        with self.session.stopwatch.timing("encoding"):
            mask, tables = self.gradient.finish(), self.replica.tables
            tables.collect()
            if self.gradient.reopened:
                self.session.uplink.withdraw()
            push = self.send(wire.GRADIENT, self.gradient.flat)
            if tables.parameters and not push.diverged:
                for shard, rows in enumerate(tables.encode(self.session.shards)):
                    self.session.uplink.send_blob(wire.ROWS, shard, rows)
        push.mask, push.groups_json = mask, json.dumps(self.values)
        return push


class ReplicaExchange(Exchange):
    """Trains the replica with an optimizer of its own."""

    def __init__(self, replica: Replica, solver: Solver, centre: DeviceFlat | None) -> None:
        super().__init__(replica, solver, centre)
        self.optimizer_state = OptimizerState(replica, solver, self.destination)

    def absorb(self, result: Result) -> None:
        super().absorb(result)
        self.solver.clip(self.replica.trained)
        self.solver.step(self.values)
