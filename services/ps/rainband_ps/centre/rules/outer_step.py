"""Moves the centre by the replicas' mean change c, with Nesterov momentum.

    v ← momentum·v + c        centre ← centre + rate·(c + momentum·v)

Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023.
"""

from collections.abc import Mapping

from torch import Tensor

from rainband.tensors.flat import Vector
from rainband_ps.centre.weights import Centre, Tensors, fill, named


class OuterStep:
    def __init__(self, centre: Centre, has_velocity: bool) -> None:
        self._centre = centre
        self.velocity = centre.weights.wide_zeros() if has_velocity else None

    def apply(self, change: Vector, rate: float, momentum: float) -> None:
        """`change` may be of a part of the centre's span, and is used up."""
        velocities = self.velocity.within(change.span).regions if self.velocity else []
        for velocity, c in zip(velocities, change.regions, strict=False):
            c.add_(velocity.mul_(momentum).add_(c), alpha=momentum)
        self._centre.move(change, rate)

    def state(self) -> Tensors:
        return named("velocity", self.velocity) if self.velocity else {}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        if self.velocity:
            fill("velocity", self.velocity, tensors)
