"""What the driver offers a framework's adapter, beyond what it offers the user's hooks."""

import math
from collections.abc import Mapping
from types import MappingProxyType

from rainband.hooks import Hook
from rainband.trainer.device.device import Number


class FrameworkHook(Hook):
    kept: Mapping[str, object] = MappingProxyType({})
    """As for `run.keep`, but from before a worker takes on the run's state."""
    needs_after_step = False
    """Or else it makes do with `after_exchange` where the servers step."""
    step_loss: Number = math.nan
    """The mean over the step's batches, in `after_step`."""

    def before_step(self) -> bool:
        """On every worker that takes the step. True if it may have changed the model."""
        return False
