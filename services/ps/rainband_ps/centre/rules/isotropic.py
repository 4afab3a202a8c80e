"""`diloco` with an outer step that gives a matrix's change the same size in all of its directions.

A few directions make up most of the replicas' mean change, and overshoot at the rate that the
others need. "IsoLoCo", arXiv 2607.03011.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from rainband.job.blueprint import Blueprint
from rainband.spec import Diloco, RunSpec
from rainband.tensors.cuts import as_matrix
from rainband.tensors.flat import Vector
from rainband_ps.centre.rules.diloco import DilocoRule
from rainband_ps.centre.weights import Centre

_LEAST_SINGULAR_VALUE = 2e-3
"""As a share of the largest. A Gram matrix in float32 cannot tell a smaller one from zero."""
_LEAST_SQUARES = 1e-28
"""Their sum. Below it the smaller ones vanish in float32, and the change is left as it is."""
_GRAM_ROWS = 192


class IsotropicRule(DilocoRule):
    """A step takes long, so another thread works it out. Only that thread touches the velocity."""

    def __init__(self, mode: Diloco, spec: RunSpec, blueprint: Blueprint, centre: Centre) -> None:
        super().__init__(mode, spec, blueprint, centre)
        self._columns = [as_matrix(tensor.shape)[1] for tensor in blueprint.parameters]
        self._thread = ThreadPoolExecutor(1, "outer-step")
        self._steps: list[deque[Future[Vector]]] = [deque() for _ in centre.fragments]

    def under_way(self, fragments: Sequence[int]) -> list[Future[Vector]]:
        return [step for steps in self._steps_of(fragments) for step in steps]

    def finish(self, fragments: Sequence[int]) -> None:
        for steps in self._steps_of(fragments):
            while steps:
                self.centre.move(steps.popleft().result())

    def _steps_of(self, fragments: Sequence[int]) -> list[deque[Future[Vector]]]:
        return [steps for n, steps in enumerate(self._steps) if n in fragments or not fragments]

    def _step(self, fragment: int, rate: float, momentum: float, edited: set[int]) -> None:
        change, threads = self._changes[fragment].result().clone(), torch.get_num_threads()
        step = self._thread.submit(self._work_out, change, rate, momentum, edited, threads)
        self._steps[fragment].append(step)

    def _work_out(
        self, change: Vector, rate: float, momentum: float, edited: set[int], threads: int
    ) -> Vector:
        assert self._outer.velocity is not None
        torch.set_num_threads(threads)
        velocity = self._outer.velocity.within(change.span)
        for piece, c, v in zip(change.span.pieces, change.pieces, velocity.pieces, strict=True):
            if piece.index in edited:
                v.zero_()
            else:
                isotropic_step(c, v, self._columns[piece.index], rate, momentum)
        return change


def isotropic_step(
    change: Tensor, velocity: Tensor, columns: int, rate: float, momentum: float
) -> None:
    """Turns the mean change of some whole rows, flattened, into the centre's step.

    Where the replicas get to their goal within one period, any such rate overshoots further each
    time. The sign of that is a change that would turn the velocity round. The step is then the
    plain mean, and the momentum starts again: O'Donoghue and Candès, "Adaptive restart", 2015.
    """
    if torch.vdot(velocity, change).real < -momentum * torch.vdot(velocity, velocity).real:
        velocity.zero_()
        return
    if 1 < columns < len(change):
        level_singular_values(change.view(-1, columns))
    velocity.mul_(momentum).add_(change)
    change.add_(velocity, alpha=momentum).mul_(rate)


def level_singular_values(matrix: Tensor) -> None:
    """U·S·Vᵀ becomes mean(S)·U·Vᵀ, in place. Directions in which it is zero stay zero.

    With C·Cᵀ = U·S²·Uᵀ, that is U·(mean(S) ÷ S)·Uᵀ·C, which needs only the shorter side's U.
    """
    is_wide = len(matrix) <= matrix.shape[1]
    gram = _lower_gram(matrix if is_wide else matrix.mH)
    if not _LEAST_SQUARES < gram.trace().real < torch.inf:
        return
    squares, vectors = torch.linalg.eigh(gram)
    first = int((squares <= squares[-1] * _LEAST_SINGULAR_VALUE**2).sum())
    values, vectors = squares[first:].sqrt(), vectors[:, first:]
    leveller = (vectors * (values.mean() / values)) @ vectors.mH
    matrix.copy_(leveller @ matrix if is_wide else matrix @ leveller)


def _lower_gram(rows: Tensor) -> Tensor:
    """`eigh` reads only the lower triangle, so most of the upper one is left out."""
    gram = rows.new_zeros(len(rows), len(rows))
    for start in range(0, len(rows), _GRAM_ROWS):
        stop = start + _GRAM_ROWS
        gram[start:stop, :stop] = rows[start:stop] @ rows[:stop].mH
    return gram
