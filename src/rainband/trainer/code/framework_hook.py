"""What the driver offers a framework's adapter, beyond what it offers the user's hooks."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from rainband.hooks import Hook
from rainband.trainer.device.device import Number


class FrameworkHook(Hook):
    kept: Mapping[str, object] = MappingProxyType({})
    """As for `run.keep`, but from before a worker takes on the run's state."""
    needs_after_step = False
    """Or else it makes do with `after_exchange` where the servers step."""
    step_loss: Number = math.nan
    """The mean over the step's batches, in `after_step`."""
    has_hooks = False
    """The user has written some of the framework's, whose variables are to travel."""
    holders: Sequence[object] = ()
    """The objects beside the model that those may change."""
    opaque: Sequence[object] = ()
    """Those whose state is looked after elsewhere."""

    def follow(self, variables: Any) -> None:
        """Is given the `HookVariables`, if there are any, before the first step."""

    def before_step(self) -> bool:
        """On every worker that takes the step. True if it may have changed the model."""
        return False

    def after_users_hooks(self) -> None:
        """Their `after_step` has been called too."""
