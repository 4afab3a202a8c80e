"""Calls the user's code in an evaluation: without gradients, unless it turns out to need them."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_LACKS_GRADIENT = re.compile(r"requires?[ _]grad")


class Scorer:
    """A gradient penalty needs them, as does a loss on the derivatives of the outputs."""

    def __init__(self, function: Callable[[nn.Module, Any], Any], device: torch.device) -> None:
        self._function = function
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._needs_gradients = False

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        if not self._needs_gradients:
            # A second attempt must start as the first did, whatever that drew or changed in place.
            states = [generator.get_state() for generator in self._generators]
            spare = tree_map_only(Tensor, torch.clone, batch)
            try:
                return self._function(model, batch)
            except RuntimeError as error:
                if not _LACKS_GRADIENT.search(str(error)):
                    raise
            self._needs_gradients, batch = True, spare
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
        return self._with_gradients(model, batch)

    def _with_gradients(self, model: nn.Module, batch: Any) -> Any:
        """What a backward pass leaves on the parameters must not reach the training."""
        held = [(parameter, parameter.grad) for parameter in model.parameters()]
        for parameter, _ in held:
            parameter.grad = None
        try:
            with torch.enable_grad():
                return self._function(model, batch)
        finally:
            for parameter, grad in held:
                parameter.grad = grad
