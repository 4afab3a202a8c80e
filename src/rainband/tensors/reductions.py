"""What each of `torch.distributed`'s reductions means, for the servers that work them out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    **_BITWISE,
}
_ONLY_STORED = {torch.uint16, torch.uint32, torch.uint64}
"""PyTorch has no arithmetic for them."""


def can_reduce(reduction: str, dtype: torch.dtype) -> bool:
    if dtype.is_complex:
        return reduction in ("SUM", "AVG", "PRODUCT")
    if dtype.is_floating_point:
        return reduction in _OPERATIONS.keys() - _BITWISE.keys()
    is_meaningless = dtype == torch.bool and reduction == "AVG"
    return reduction in _OPERATIONS and not (dtype in _ONLY_STORED or is_meaningless)


def reduce_into_first(reduction: str, terms: Sequence[Tensor]) -> Tensor:
    """In their order. Narrow floats are worked out in float32, and rounded once."""
    first, *rest = terms
    total = first.float() if first.is_floating_point() and first.element_size() < 4 else first
    for term in rest:
        _OPERATIONS[reduction](total, term.to(total.dtype), out=total)
    if reduction == "AVG":
        is_whole = not (total.is_floating_point() or total.is_complex())
        total.div_(len(terms), rounding_mode="trunc" if is_whole else None)
    return first.copy_(total)
