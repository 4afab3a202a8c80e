"""The driver of the replica modes, in which a loop may step its own optimizer after each batch."""

import math
from typing import Any, TypeVar

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rainband.tensors.flat import bytes_of
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.device.device import Number
from rainband.trainer.driver import Seat
from rainband.trainer.lease_driver import LeaseDriver
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import Session
from rainband.trainer.model.kept import Kept
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.exchange import ReplicaExchange
from rainband.trainer.optim.schedule import Schedules
from rainband.trainer.optim.stepper import Stepper
from rainband.trainer.setup import Setup

T = TypeVar("T")


class ReplicaDriver(LeaseDriver):
    """Of what the loop keeps, optimizers are treated as the mode treats the run's own, and
    schedulers follow the run's step. The rest goes with each push, for workers that join."""

    _exchange: ReplicaExchange

    def __init__(self, seat: Seat, setup: Setup, replica: Replica) -> None:
        super().__init__(seat, setup, replica)
        self._solver, self.stepper = setup.solver, Stepper(setup.solver, replica.parameters)
        self.kept = self._exchange.kept = Kept(replica.device.torch)
        self._kept_at_first: bytes | None = None
        self._schedules: Schedules | None = None
        """Set once the loop steps the optimizer."""
        self._in_hand: MicroBatches | None = None
        self._result: Result | None = None
        self._groups: list[dict[str, Any]] = []

    @property
    def loss(self) -> float:
        return float(self._result.loss) if self._result else math.nan

    def leave_steps_to_loop(self) -> None:
        built = {f"run.scheduler[{n}]": each for n, each in enumerate(self._solver.schedulers)}
        kept = self.kept.remove(LRScheduler)
        self._schedules = Schedules(
            {k: v for k, v in built.items() if v not in kept.values()} | kept
        )
        self._exchange.leave_steps_to_loop(list(self.kept.remove(Optimizer).values()))

    def begin_step(self) -> bool:
        assert self._schedules is not None
        self._in_hand = self.next_batch()
        if self._in_hand:
            self.stepper.begin(self.step)
            self._schedules.seek(self.step)
        return bool(self._in_hand)

    def batch_of_step(self) -> MicroBatches | None:
        batch, self._in_hand = self._in_hand, None
        if batch is None:
            self._solver.clip(self._replica.trained)
            self._groups = self._solver.copy_groups()
        return batch

    def finish_batch(self, loss: Number, weight: Number) -> bool:
        if self._schedules is None:
            return super().finish_batch(loss, weight)
        self._result = self._result_of(loss, weight)
        return False

    def end_step(self) -> None:
        assert self._schedules is not None
        self._schedules.check_stepped_once()
        self._take_step()

    def stop_run(self) -> None:
        if self._groups:  # the loop was left after its optimizer's step
            self._take_step()
        super().stop_run()

    def _take_step(self) -> None:
        assert self._result is not None
        self._solver.note_group_state(self._groups)
        result, self._result, self._groups = self._result, None, []
        if self._absorb(result):
            for hook in self._hooks:
                hook.after_exchange(self._replica.module)

    def _join(self) -> Session:
        if self._kept_at_first is None:
            self._kept_at_first = self.kept.encode()
        self._exchange.destination.kept = None
        session = super()._join()
        served = self._exchange.destination.kept
        self.kept.decode(self._kept_at_first if served is None else bytes(bytes_of(served)))
        return session
