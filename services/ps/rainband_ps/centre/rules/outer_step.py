"""Moves the centre by the replicas' mean change c, with Nesterov momentum.

    v ← momentum·v + c        centre ← centre + rate·(c + momentum·v)

Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023.
"""

from collections.abc import Mapping

from torch import Tensor

from rainband.tensors.flat import Vector
from rainband_ps.centre.weights import Centre, Tensors, fill, named


class OuterStep:
    def __init__(self, centre: Centre, rate: float, has_momentum: bool) -> None:
        self._centre, self._rate = centre, rate
        self._velocity = centre.weights.wide_zeros() if has_momentum else None

    def apply(self, change: Vector, momentum: float) -> None:
        """`change` may be of a part of the centre's span, and is used up."""
        velocities = self._velocity.within(change.span).regions if self._velocity else []
        for velocity, c in zip(velocities, change.regions, strict=False):
            c.add_(velocity.mul_(momentum).add_(c), alpha=momentum)
        centre = self._centre.master.within(change.span)
        for weights, c in zip(centre.regions, change.regions, strict=True):
            weights.add_(c, alpha=self._rate)

    def state(self) -> Tensors:
        return named("velocity", self._velocity) if self._velocity else {}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        if self._velocity:
            fill("velocity", self._velocity, tensors)
