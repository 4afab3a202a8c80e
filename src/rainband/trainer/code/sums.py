"""Tells a loss that is a sum over its batch from a mean: by its last operations, or by trying."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

from torch import Tensor

SUM = "sum"
"""In the place of a loss's weight."""

_MEAN, _SUM = 1, 2
"""ATen's numbers for a loss function's `reduction`."""
_ARITHMETIC = ("AddBackward", "SubBackward", "NegBackward", "MulBackward", "DivBackward")
_TRIALS, _ROUNDING = 8, 0.01


def is_sum(loss: Tensor) -> bool:
    """It comes straight from a loss function with `reduction="sum"`."""
    return getattr(loss.grad_fn, "_saved_reduction", None) == _SUM


def is_mean(loss: Tensor) -> bool:
    """It is made of means alone, so the user's code need not be run for an experiment."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        node: Any = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node.name().startswith(_ARITHMETIC) and not _may_scale_by_count(node):
            nodes += [earlier for earlier, _ in node.next_functions]
        elif node.name() != "MeanBackward0" and getattr(node, "_saved_reduction", None) != _MEAN:
            return False
    return True


def grows_with_batch(loss_of: Callable[[int, int], float]) -> bool:
    """Whether it has a term that doubles with the batch.

    `loss_of(copies, seed)` is the loss of so many copies of the same few samples. A mean stays as
    it is, but for noise such as dropout's, and a contrastive loss gains log 2 with each doubling.
    """
    once, twice, four_times = losses = list[float](), list[float](), list[float]()
    for seed in range(_TRIALS):
        for found, copies in zip(losses, (1, 2, 4), strict=True):
            found.append(loss_of(copies, seed))
        gap = max(min(four_times) - max(once), min(once) - max(four_times))
        if not (math.isfinite(gap) and gap > _ROUNDING * abs(once[0])):
            return False
        if seed and len(set(once)) == 1:  # there is no noise
            break
    first, second = fmean(twice) - fmean(once), fmean(four_times) - fmean(twice)
    return abs(second) > 1.5 * abs(first)


def _may_scale_by_count(node: Any) -> bool:
    """As `mean * len(batch)` does."""
    if not node.name().startswith("MulBackward"):
        return False
    factors = zip(node.next_functions, ("_saved_self", "_saved_other"), strict=False)
    return any(not edge and abs(float(getattr(node, name))) >= 2 for (edge, _), name in factors)
