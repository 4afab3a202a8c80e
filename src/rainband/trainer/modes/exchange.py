"""What the modes' worker halves have in common."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.flat import bytes_of, tensor_of
from rainband.tensors.optimizers import GroupValues
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.results import Result, read_results
from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.link.uplink import Difference
from rainband.trainer.model.kept import Kept
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.gradient import Gradient
from rainband.trainer.modes.optimizer_state import OptimizerState
from rainband.trainer.optim.solver import Solver
from rainband.v1 import shard_pb2 as pb


class Pusher:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.results: list[Result] = []
        """The batches since the last push."""

    def send(
        self,
        session: Session,
        part: str,
        flat: DeviceFlat,
        source: Difference | None = None,
        fragments: Sequence[int] = (),
    ) -> pb.Push:
        """Sends the push of the batches so far, and takes it back if it proves not to be finite."""
        uplink, replica = session.uplink, self.replica
        for name in [wire.fragment(part, number) for number in fragments] or [part]:
            uplink.send(name, flat, source)
        checked = [*(source.replica if source else flat).regions, *replica.tables.values()]
        squares = list(map(replica.device.kernels.squared_norm, checked))
        if not replica.buffer_span.size:
            push, buffers = self.describe(part, squares)[0], None
        else:
            own = replica.gather_buffers()
            arrival, differs = own.download(0, own.span.size), own.raw != replica.served_buffers.raw
            push, (have_changed,) = self.describe(part, squares, differs.any())
            buffers = bytes_of(arrival()) if have_changed else None
        push.version = session.version
        if push.diverged:
            uplink.withdraw()
        elif buffers:
            uplink.send_blob(wire.BUFFERS, 0, buffers)
        return push

    def describe(
        self, part: str, squares: Sequence[Tensor], *others: Tensor
    ) -> tuple[pb.Push, list[float]]:
        """The batches so far, whose push has these squared norms; and the values of the others."""
        results, self.results = self.results, []
        batches, numbers = read_results(self.replica.device, results, [*others, *squares])
        square = sum(numbers[len(others) :])
        push = pb.Push(batches=batches, diverged=math.isnan(square), norm=math.sqrt(square))
        if part == wire.GRADIENT:
            push.batches[-1].push_norm = push.norm
        return push, numbers[: len(others)]


class Exchange(Pusher, ABC):
    """For each batch the driver calls `begin` and `absorb`; then `hand_in` if it was the last.

    `hand_in` and `ask` send a turn, which the driver passes to `finish` once it has used the wait.
    """

    def __init__(self, replica: Replica, solver: Solver, centre: DeviceFlat | None = None) -> None:
        super().__init__(replica)
        self.solver = solver
        self.centre = centre or replica.weights
        """Where pulled weights go."""
        self.destination = Destination(
            {wire.WEIGHTS: self.centre, wire.BUFFERS: replica.served_buffers}, replica.new_flat
        )
        self._served = Amendments()
        """How the centre's untrained tensors differ from the origin's, as of the last pull."""
        self.kept: Kept | None = None

    @property
    def has_unsent(self) -> bool:
        """Whether leaving without `hand_in` would lose anything."""
        return bool(self.results)

    def start_afresh(self) -> None:
        """For a new session, as a worker that has just arrived."""
        self.results, self._served = [], Amendments()
        self.destination.blobs.clear()

    def send(
        self,
        session: Session,
        part: str,
        flat: DeviceFlat,
        source: Difference | None = None,
        fragments: Sequence[int] = (),
    ) -> pb.Push:
        amendments = self.replica.changes.take(after_batch=True)
        push = super().send(session, part, flat, source, fragments)
        if not push.diverged:
            if self.kept and (state := self.kept.encode()):
                amendments.untrained[wire.KEPT] = tensor_of(state)
            session.uplink.amend(amendments)
        self.replica.changes.keep()
        return push

    @contextmanager
    def between_batches(self, session: Session | None) -> Iterator[None]:
        """For turns with no push. Changes since the last outlive them, unless others got ahead."""
        version = session and session.version
        with self.replica.changes.set_aside() as held:
            yield
            if session is None or session.version != version:
                held.edits.clear()
                for name in self._served.untrained:
                    held.untrained.pop(name, None)

    def last_word(self, session: Session) -> SentTurn:
        amendments = self.replica.changes.take_back(audit=True)
        session.uplink.amend(amendments)
        push = pb.Push() if amendments else None
        changes = pb.FinalChanges(push=push)
        return session.send_turn(pb.Turn(final_changes=changes, want=pb.WANT_WORK))

    def ask(self, session: Session, scores: Sequence[pb.Score] = ()) -> SentTurn:
        """Asks for work, when there is nothing to push."""
        return session.send_turn(
            pb.Turn(scores=pb.Scores(batches=scores), want=pb.WANT_WORK), self.destination
        )

    def begin(self, session: Session, batch: int, left: int) -> None:
        """The lease has `left` batches after it."""
        return

    def expect_backward(self, session: Session, is_final: bool) -> None:
        """The next backward pass is the lease's last. `Gradient.finish_early` has the rest."""
        return

    def abandon_batch(self, session: Session) -> None:
        """The loop has been left, perhaps between a backward pass and its step."""
        return

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        """The batch's gradients are on the parameters."""
        self.results.append(result)

    @abstractmethod
    def hand_in(self, session: Session, want: pb.Want.ValueType) -> SentTurn | pb.Work:
        """Pushes. A mode that has its next lease already gives that, and finishes by itself."""

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply = session.finish_turn(sent)
        if sent.into:
            self._become_centre()
        return reply

    def pull(self, session: Session) -> None:
        """Makes the replica equal to the centre."""
        session.turn(pb.Turn(), self.destination)
        self._become_centre()

    def _become_centre(self) -> None:
        self.replica.weights.assign(self.centre)
        self.replica.load_buffers(self.replica.served_buffers)
        if (served := self.destination.take_amendments()) is not None:
            self._served = served
        self.replica.changes.untrained.adopt(self._served.untrained)


class GradientExchange(Exchange):
    """Pushes gradients, for the optimizer on the servers."""

    def __init__(self, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver, replica.new_flat() if replica.pulls_changes else None)
        self.gradient = Gradient(replica)

    def begin(self, session: Session, batch: int, left: int) -> None:
        if not self.results:
            self.gradient.clear()
            self.replica.tables.clear()

    def expect_backward(self, session: Session, is_final: bool) -> None:
        if session.uplink.has_sent(wire.GRADIENT):
            offer = partial(session.uplink.offer, wire.GRADIENT, self.gradient.flat)
            self.gradient.finish_early(offer, is_final)

    def abandon_batch(self, session: Session) -> None:
        self.gradient.expect_nothing()
        session.uplink.withdraw()

    def send_gradient(self, session: Session, values: list[GroupValues]) -> pb.Push:
        with session.stopwatch.timing("encoding"):
            tables = self.replica.tables
            self.gradient.finish()
            tables.collect()
            if self.gradient.reopened:
                session.uplink.withdraw()
            push = self.send(session, wire.GRADIENT, self.gradient.flat)
            if tables.parameters and not push.diverged:
                for shard, rows in enumerate(tables.encode(session.shards)):
                    session.uplink.send_blob(wire.ROWS, shard, rows)
        push.mask, push.groups_json = self.gradient.mask, json.dumps(values)
        return push


class ReplicaExchange(Exchange):
    """Trains the replica with an optimizer of its own."""

    def __init__(self, replica: Replica, solver: Solver, centre: DeviceFlat | None) -> None:
        super().__init__(replica, solver, centre)
        self.optimizer_state = OptimizerState(replica, solver, self.destination)
        self._steps = True

    def leave_steps_to_loop(self, optimizers: list[Optimizer]) -> None:
        self.solver.leave_steps_to_loop(optimizers)
        self.optimizer_state = OptimizerState(self.replica, self.solver, self.destination)
        self._steps = False

    def begin(self, session: Session, batch: int, left: int) -> None:
        self.replica.changes.weights.is_watching = False  # whatever changes them, they are pushed

    def absorb(self, session: Session, result: Result, is_last: bool) -> None:
        super().absorb(session, result, is_last)
        if self._steps:
            self.solver.clip(self.replica.trained)
            self.solver.step()
