"""Moves the centre by the replicas' mean change c, with Nesterov momentum.

    v ← momentum·v + c        centre ← centre + rate·(c + momentum·v)

Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023.
"""

from collections.abc import Container, Mapping

from torch import Tensor

from rainband.tensors.flat import Vector
from rainband_ps.centre.weights import Centre, Tensors, fill, named


class OuterStep:
    def __init__(self, centre: Centre, has_velocity: bool) -> None:
        self._centre = centre
        self.velocity = centre.weights.wide_zeros() if has_velocity else None

    def apply(self, change: Vector, rate: float, momentum: float, edited: Container[int]) -> None:
        """`change` may be of a part of the centre's span, and is used up.

        The parameters that were `edited` move by the plain mean, and their momentum starts again.
        """
        velocity = self.velocity.within(change.span) if self.velocity else None
        pieces = enumerate(change.span.pieces)
        plain = {n: change.pieces[n] / rate for n, piece in pieces if piece.index in edited}
        for v, c in zip(velocity.regions if velocity else (), change.regions, strict=False):
            c.add_(v.mul_(momentum).add_(c), alpha=momentum)
        for number, values in plain.items():
            change.pieces[number].copy_(values)
            if velocity:
                velocity.pieces[number].zero_()
        self._centre.move(change, rate)

    def state(self) -> Tensors:
        return named("velocity", self.velocity) if self.velocity else {}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        if self.velocity:
            fill("velocity", self.velocity, tensors)
