"""Float32 values behind half-precision parameters, in which small updates are not lost."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class Masters:
    def __init__(self, parameters: Sequence[nn.Parameter], optimizers: Sequence[Optimizer]) -> None:
        self._narrow = {i: p for i, p in enumerate(parameters) if p.element_size() < 4}
        self._optimizers = optimizers
        self.values: dict[int, Tensor] = {}
        """By parameter, from its first step on."""

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the parameters and their gradients have float32 at least."""
        with ExitStack() as stack:
            for index, parameter in self._narrow.items():
                stack.callback(_narrow, parameter, self._widen(index, parameter))
            yield

    @torch.no_grad()
    def _widen(self, index: int, parameter: nn.Parameter) -> Tensor:
        """Puts the master in the place of the parameter's own values, and gives those."""
        own, grad, parameter.grad = parameter.data, parameter.grad, None
        if index not in self.values:
            self.values[index] = own.float()
            for optimizer in self._optimizers:  # Adagrad has state from the start
                state = optimizer.state.get(parameter, {})
                state |= {
                    k: v.float() for k, v in state.items() if getattr(v, "dtype", 0) == own.dtype
                }
        master = self.values[index]
        # Where the two disagree, something besides the optimizer has set the weight.
        parameter.data = torch.where(master.to(own.dtype) == own, master, own, out=master)
        parameter.grad = None if grad is None else grad.float()
        return own


def _narrow(parameter: nn.Parameter, own: Tensor) -> None:
    parameter.grad = None
    parameter.data = own.copy_(parameter.data)
