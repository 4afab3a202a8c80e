"""The kernels in plain PyTorch: the definition of each, and what CPUs run.

All take one-dimensional, contiguous tensors of one length and dtype. Half precision is computed
in float32 and rounded once.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rainband.tensors.codecs import Codec, Dense

_CPU_TILE = 1 << 17
"""Several operations on this many elements cost one pass over memory, since they stay in cache."""


@dataclass(frozen=True, slots=True)
class Change:
    """d = alpha·(values − centre). With `moves`, values −= d as well: an elastic exchange."""

    centre: Tensor
    alpha: float = 1.0
    moves: bool = False


@dataclass(frozen=True, slots=True)
class Momentum:
    """With g += decay·weights: velocity = factor·velocity + g, and then g += factor·velocity."""

    velocity: Tensor
    weights: Tensor
    factor: float
    decay: float


class Kernels:
    def change(self, values: Tensor, change: Change, out: Tensor) -> None:
        for x, centre, d in _tiles(values, change.centre, out):
            if x.element_size() < 4:
                d.copy_(x.float().sub_(centre).mul_(change.alpha))
            elif change.alpha == 1:
                torch.sub(x, centre, out=d)
            else:
                torch.sub(x, centre, out=d).mul_(change.alpha)
            if change.moves:
                x.sub_(d)

    def encode(
        self, codec: Codec, values: Tensor, residual: Tensor | None, change: Change | None = None
    ) -> Tensor:
        """`codec.encode` of the values, or of their change."""
        if change is not None:
            self.change(values, change, difference := torch.empty_like(values))
            values = difference
        return codec.encode(values, residual)

    def decode(self, codec: Dense, data: Tensor, out: Tensor, add: bool) -> None:
        codec.decode(data, out, add)

    def accumulate(self, gradient: Tensor, out: Tensor, add: bool, momentum: Momentum) -> None:
        """out = g with momentum, where g is the gradient, plus `out` if `add`."""
        for g, pushed, v, weights in _tiles(gradient, out, momentum.velocity, momentum.weights):
            narrow = g.element_size() < 4
            work, velocity = (pushed.float(), v.float()) if narrow else (pushed, v)
            total = work.add_(g) if add else g.to(work.dtype)
            if momentum.decay:
                total = torch.add(total, weights, alpha=momentum.decay, out=work)
            torch.add(total, velocity, alpha=momentum.factor, out=velocity)
            torch.add(total, velocity, alpha=momentum.factor, out=work)
            if narrow:
                pushed.copy_(work)
                v.copy_(velocity)

    def squared_norm(self, values: Tensor) -> Tensor:
        """A scalar on the device. It is NaN just if a value is not finite; overflow is infinity."""
        wide = values if values.element_size() >= 4 else values.float()
        total = torch.dot(wide, wide)
        # On a GPU, looking at the total first would make the host wait.
        if values.is_cpu and total.isfinite():
            return total
        return torch.where(values.isfinite().all(), total, torch.nan)


def _tiles(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if not tensors[0].is_cpu or len(tensors[0]) <= _CPU_TILE:
        return iter([tensors])
    return zip(*(tensor.split(_CPU_TILE) for tensor in tensors), strict=True)
