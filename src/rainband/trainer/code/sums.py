"""Tells a loss that is a sum over its batch from a mean, by the last operations in its graph."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

SUM = "sum"
"""In the place of a loss's weight."""

_MEAN, _SUM = 1, 2
"""ATen's numbers for a loss function's `reduction`."""
_REDUCTIONS = {"MeanBackward0": _MEAN, "SumBackward0": _SUM}
_JOINS = ("AddBackward0", "SubBackward0", "NegBackward0")


def is_sum(loss: Tensor) -> bool:
    """It comes straight from a loss function with `reduction="sum"`."""
    return getattr(loss.grad_fn, "_saved_reduction", None) == _SUM


def may_be_sum(loss: Tensor) -> bool:
    """One of its terms is a sum, of who knows what, and none is a mean."""
    found = {
        getattr(term, "_saved_reduction", _REDUCTIONS.get(term.name()))
        for term in _terms(loss.grad_fn)
    }
    return _SUM in found and _MEAN not in found


def _terms(root: Any) -> Iterator[Any]:
    nodes, seen = [root], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if node.name() in _JOINS:
                nodes += [earlier for earlier, _ in node.next_functions]
            else:
                yield node
