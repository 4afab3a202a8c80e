"""Watches from outside which steps each generation goes on from, and what everyone held by then."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Beginning:
    step: int
    applied: int
    """The furthest that any worker had come, alive or not."""
    held: int
    """The same, of the live ones that could say so in time."""
    is_from_checkpoint: bool


class Audit:
    def __init__(self, world):
        self.world = world
        self.first, self.furthest = None, ()
        self.beginnings = []
        self.strays = 0
        """Pushes that counted, though computed on other weights than the run's."""

    def applied(self, state):
        if state.step > len(self.furthest) and self._is_on_the_path(state.steps):
            self.furthest = state.steps

    def accepted(self, gradient, steps):
        self.strays += gradient.based_on != steps

    def began(self, first):
        if not self.world.life.is_current(first.generation):
            return
        recovery, held = first.recovery, []
        is_late = recovery.awaited(first.assignment, 0.0)
        for trainer in self.world.trainers:
            seat, state = trainer.assignment.seat, trainer.state
            is_there = seat in first.assignment.seats and seat not in is_late
            if is_there and state.is_sound and self._is_on_the_path(state.steps):
                held.append(state.step)
        self.world.fired["latecomer"] += bool(is_late)
        self.world.fired["uneven"] += len(set(held) - {0}) > 1
        step, from_checkpoint = len(first.steps), not recovery.best.worker
        beginning = Beginning(step, len(self.furthest), max(held, default=0), from_checkpoint)
        self.beginnings.append(beginning)
        self.first, self.furthest = first, first.steps

    def _is_on_the_path(self, steps):
        return bool(self.first) and steps == self.first.steps[: len(steps)]
