"""A worker's copy of the state, as `RunState` keeps it. Weights are the list of their steps."""

from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from rainband.job.position import RunPosition


@dataclass(frozen=True, eq=False)
class Gradient:
    batches: tuple[int, ...]
    based_on: tuple["Mean", ...]
    worker: str
    is_alone: bool = False
    drift: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Mean:
    """Equal only to itself, since two generations may round one step differently."""

    pushes: tuple[Gradient, ...] = ()


class Saved(NamedTuple):
    weights: tuple[Mean, ...]
    best: tuple[Mean, ...] | None
    steps: tuple[Mean, ...]
    drift: float
    is_resumable: bool
    position: RunPosition


ORIGIN = Saved((), None, (), 0.0, True, RunPosition())


class State:
    """`steps` are all that it has had. `weights` are the same, until it reverts to the best."""

    def __init__(self):
        self.load(ORIGIN)

    @property
    def step(self):
        return len(self.steps)

    def observe(self, told):
        if told.best_step == self.step != self._best_step:
            self._best_step, self.best = self.step, self.weights
        if told.frontier == self.position.frontier:
            if told.reverted and not self.position.reverted:
                assert self.best is not None, "a worker had no best weights to revert to"
                self.weights = self.best
            self.position = copy(told)

    def advance(self, mean, after):
        self.weights, self.steps = (*self.weights, mean), (*self.steps, mean)
        self.position.frontier = after.frontier
        self.observe(after)

    def spoil(self):
        """The loop has stepped its optimizer, in a step that the run never took."""
        self.weights, self.is_sound = (*self.weights, Mean()), False

    def copy(self, weights_only, in_step):
        best, is_resumable = None if weights_only else self.best, not (weights_only or in_step)
        return Saved(self.weights, best, self.steps, self.drift, is_resumable, copy(self.position))

    def load(self, saved):
        self.weights, self.best, self.steps, self.drift, self.is_resumable, position = saved
        self.position, self._best_step, self.is_sound = copy(position), position.best_step, True
