"""The latest steps, from which a worker that is a little behind catches up."""

from collections import deque
from itertools import islice

from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband_ps.decide.turns import Step

_KEPT_BYTES = 64 << 20


def steps_to_keep(model_bytes: int) -> int:
    """Each costs the servers one copy of the gradient, so a small model gets more."""
    return min(max(_KEPT_BYTES // max(model_bytes, 1), 4), 256)


class StepLog:
    def __init__(self, plan: Plan, generation: int, start: RunPosition, most: int) -> None:
        self._plan, self._generation, self.most = plan, generation, most
        self._start = start.generation, start.frontier
        self._steps: deque[Step] = deque()
        self.next = plan.step_of(start.frontier)
        """The step that is open."""
        self.alone = -1, 0
        """The latest step whose mean never left its one worker, and that worker's seat."""

    @property
    def oldest(self) -> int:
        return self.next - len(self._steps)

    def step_of(self, position: RunPosition | None, seat: int = 0) -> int | None:
        """How many steps that state has had; None unless this generation leads on from it.

        Across a step that a worker took alone, it does so only for that worker's `seat`.
        """
        if position and (
            position.generation == self._generation
            or (position.generation, position.frontier) == self._start
        ):
            step = self._plan.step_of(position.frontier)
            return step if step > self.alone[0] or (step, seat) == self.alone else None
        return None

    def reaches(self, step: int | None) -> bool:
        """Whether a state of that many steps can be brought up to date."""
        return step is not None and self.oldest <= step <= self.next

    def since(self, step: int) -> list[Step]:
        return list(islice(self._steps, step - self.oldest, None))

    def add(self, step: Step, needed_from: int) -> None:
        self._steps.append(step)
        self.next += 1
        while self.oldest < max(needed_from, self.next - self.most):
            self._steps.popleft()
