"""Arithmetic over flat buffers."""

import math

import torch

from rainband.flat import Flat


def is_finite(flat: Flat) -> bool:
    # A sum is the cheapest pass there is. It can overflow, so only a finite one is proof.
    return all(math.isfinite(r.sum()) or bool(r.isfinite().all()) for r in flat.regions)


def elastic_exchange(replica: Flat, centre: Flat, alpha: float) -> None:
    """With d = alpha·(replica − centre): replica −= d, and `centre` is overwritten with d."""
    for x, c in zip(replica.regions, centre.regions, strict=True):
        x.sub_(torch.sub(x, c, out=c).mul_(alpha))
