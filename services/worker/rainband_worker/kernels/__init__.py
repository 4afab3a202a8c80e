"""Arithmetic over flat buffers."""

import math

import torch
from torch import Tensor

from rainband.flat import Flat

_TILE = 1 << 17
"""Several operations on this many elements cost one pass over memory, since they stay in cache."""


def is_finite(flat: Flat) -> bool:
    # A sum is the cheapest pass there is. It can overflow, so only a finite one is proof.
    return all(math.isfinite(r.sum()) or bool(r.isfinite().all()) for r in flat.regions)


def elastic_exchange(replica: Flat, centre: Flat, alpha: float, out: Flat) -> None:
    """out = alpha·(replica − centre), and replica −= out."""
    for regions in zip(replica.regions, centre.regions, out.regions, strict=True):
        for x, c, d in zip(*(region.split(_TILE) for region in regions), strict=True):
            x.sub_(torch.sub(x, c, out=d).mul_(alpha))


def difference(replica: Flat, centre: Flat, out: Flat) -> None:
    for x, c, d in zip(replica.regions, centre.regions, out.regions, strict=True):
        torch.sub(x, c, out=d)


def nesterov(
    gradient: Tensor, velocity: Tensor, weights: Tensor, momentum: float, decay: float, out: Tensor
) -> None:
    """With g = gradient + decay·weights, v = momentum·v + g and then out = g + momentum·v."""
    flat = (tensor.reshape(-1) for tensor in (gradient, velocity, weights, out))
    for g, v, w, pushed in zip(*(tensor.split(_TILE) for tensor in flat), strict=True):
        total = torch.add(g, w, alpha=decay, out=pushed) if decay else g
        torch.add(total, v, alpha=momentum, out=v)
        torch.add(total, v, alpha=momentum, out=pushed)
