"""The latest steps, from which a worker that is a little behind catches up."""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.v1.shard_pb2 import Commit, SealedStep

_KEPT_BYTES = 64 << 20
_TOLD_BYTES = 16 << 20
"""Of the steps themselves, with their batches' effects. One reply may have to hold them all."""


def steps_to_keep(model_bytes: int) -> int:
    """Each costs the servers one copy of the gradient, so a small model gets more."""
    return min(max(_KEPT_BYTES // max(model_bytes, 1), 4), 256)


@dataclass(frozen=True)
class AloneStep:
    """A step whose mean never left its one worker."""

    step: int
    seat: int


class StepLog:
    def __init__(self, plan: Plan, generation: int, start: RunPosition, most: int) -> None:
        self._plan, self.generation, self.most = plan, generation, most
        self._start = start.generation, start.frontier
        self._steps: deque[SealedStep] = deque()
        self._size = 0
        self.next = plan.step_of(start.frontier)
        """The step that is open."""
        self.alone: AloneStep | None = None
        """The latest."""

    @property
    def oldest(self) -> int:
        return self.next - len(self._steps)

    @property
    def has_all(self) -> bool:
        """Whether the kept steps lead all the way from the run's starting weights."""
        return self.oldest == 0 and self.alone is None

    def step_of(self, position: RunPosition | None, seat: int | None) -> int | None:
        """How many steps that state has had; None unless this generation leads on from it.

        `seat` is that of the worker that has the state, or None for a checkpoint. Across a step
        that a worker took alone, the generation leads on only for that worker.
        """
        if position is None:
            return None
        is_start = (position.generation, position.frontier) == self._start
        step, alone = self._plan.step_of(position.frontier), self.alone
        is_cut_off = alone and step <= alone.step and (step, seat) != (alone.step, alone.seat)
        return (
            step
            if (is_start or position.generation == self.generation) and not is_cut_off
            else None
        )

    def reaches(self, step: int | None) -> bool:
        """Whether a state of that many steps can be brought up to date."""
        return step is not None and self.oldest <= step <= self.next

    def since(self, step: int) -> list[SealedStep]:
        return list(islice(self._steps, step - self.oldest, None))

    def seal_commit(self) -> Commit:
        """Tells the shards which means are final, and which they must keep."""
        return Commit(seal=Commit.Seal(next_step=self.next, oldest_step=self.oldest))

    def add(self, step: SealedStep, needed_from: int) -> None:
        self._steps.append(step)
        self.next += 1
        self._size += step.ByteSize()
        while self.oldest < max(needed_from, self.next - self.most) or (
            self._size > _TOLD_BYTES and len(self._steps) > 1
        ):
            self._size -= self._steps.popleft().ByteSize()
