"""Lets a loop use a `GradScaler` as it would alone.

Its gradients are averaged as they are, scaled. The run skips a step in which any of them has
overflowed, and every worker's scaler must then find that overflow, so that all lower their scale.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from rainband.errors import ModelError
from rainband.spec import Solver
from rainband.trainer.batch_feed import BatchFeed
from rainband.trainer.driver import Driver
from rainband.trainer.optim.clipping import clips
from rainband.trainer.optim.groups import parameters_of


class Scaling:
    def __init__(self, driver: Driver, feed: BatchFeed, settings: Solver) -> None:
        self._driver, self._feed, self._clips = driver, feed, clips(settings)
        self._scales: dict[GradScaler, float] = {}
        """Each is read once a step, since reading waits for the GPU."""

    def watch(self, scaler: object) -> None:
        if isinstance(scaler, GradScaler) and scaler.is_enabled() and scaler not in self._scales:
            # It has no scale before its first use, and a worker may have no batch in a step.
            scaler.scale(torch.ones((), device=self._driver.replica.device.torch))
            self._scales[scaler] = scaler.get_scale()
            vars(scaler).update(
                scale=partial(self._scale, scaler),
                unscale_=partial(self._show_overflow, scaler.unscale_),
                step=partial(self._show_overflow, scaler.step),
            )

    def begin_step(self) -> None:
        self._scales = {scaler: scaler.get_scale() for scaler in self._scales}

    def _scale(self, scaler: GradScaler, outputs: Any) -> Any:
        if self._feed.is_open:
            if not self._driver.loop_steps:
                raise ModelError(
                    "run.step would apply the GradScaler's gradients without unscaling them; write "
                    "the loop on run.steps(), and end each step with scaler.step(optimizer)"
                )
            if self._clips:
                raise ModelError(
                    "the spec's clipping would see the GradScaler's gradients while they are "
                    "scaled; remove it, and clip in the loop after scaler.unscale_(optimizer)"
                )
            self._feed.scale = self._scales[scaler]
        return type(scaler).scale(scaler, outputs)

    def _show_overflow(
        self, method: Callable[..., Any], optimizer: Optimizer, *args: Any, **keywords: Any
    ) -> Any:
        if (outcome := self._driver.outcome) and not outcome.has_gradient:
            for parameter in [p for p in parameters_of(optimizer) if p.requires_grad][:1]:
                parameter.grad = torch.full_like(parameter, math.inf)
        return method(optimizer, *args, **keywords)
