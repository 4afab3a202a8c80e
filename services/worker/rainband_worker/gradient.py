"""Collects the parameters' gradients in a flat buffer, for a push."""

import torch

from rainband_worker.replica import Replica


class Gradient:
    def __init__(self, replica: Replica) -> None:
        self._parameters = replica.parameters
        self.flat = replica.new_flat()
        self.views = replica.views(self.flat)
        self.present = bytearray(len(self.views))
        """For each parameter, whether it has had a gradient since `clear`."""

    def clear(self) -> None:
        self.present = bytearray(len(self.views))

    @torch.no_grad()
    def add(self) -> None:
        """The first gradient is copied, which spares a pass to zero the buffer."""
        for index, (parameter, view) in enumerate(zip(self._parameters, self.views, strict=True)):
            if (grad := parameter.grad) is not None:
                if self.present[index]:
                    view.add_(grad)
                else:
                    view.copy_(grad.to_dense())
                    self.present[index] = 1

    def finish(self) -> bytes:
        """Makes the buffer whole, and returns the push's mask."""
        if all(self.present):
            return b""
        for view, present in zip(self.views, self.present, strict=True):
            if not present:
                view.zero_()
        return bytes(self.present)
