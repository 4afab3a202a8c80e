"""Where a batch stands in the run, for a framework's code, which is given only its contents."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class InHand:
    """The batch that this process took last."""

    step: int = 0
    """Of the last training batch."""
    eval_batch: int | None = None
    """None while the batch is for training."""
    micro_batches: list[tuple[Any, int]] = field(default_factory=list)
    """Each with its count of samples."""
    is_trial: bool = False
    """The loss is being tried on another batch, of which nothing is to be logged or gathered."""
