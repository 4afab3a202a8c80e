"""The buffers that are averaged over the workers, such as BatchNorm's statistics."""

import torch
from torch import Tensor

from rainband.errors import ModelError
from rainband.job.blueprint import Blueprint
from rainband.tensors.flat import Flat
from rainband.tensors.layout import Layout
from rainband.trainer.device.device import Device
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.model.inventory import Inventory


class Buffers:
    """They stay where their modules put them, and are copied to and from flat memory."""

    def __init__(self, inventory: Inventory, blueprint: Blueprint, device: Device) -> None:
        self._inventory, self._device = inventory, device
        self.span = Layout(blueprint.buffers).whole
        self._own = self.new_flat()

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(*slot) for name, slot in self._inventory.buffer_slots.items()}

    def new_flat(self) -> DeviceFlat:
        return DeviceFlat(self.span, self._device)

    @torch.no_grad()
    def gather(self) -> DeviceFlat:
        """The same flat each time."""
        buffers, views = self.tensors, self._own.pieces
        for (name, buffer), view in zip(buffers.items(), views, strict=True):
            if buffer is None or buffer.numel() != view.numel():
                raise ModelError(
                    f"the buffer {name} changed its size, so it cannot be averaged; "
                    "define averaged_buffers(model), and leave it out"
                )
        if buffers:
            torch._foreach_copy_(views, [buffer.reshape(-1) for buffer in buffers.values()])
        return self._own

    @torch.no_grad()
    def load(self, flat: Flat) -> None:
        if buffers := list(self.tensors.values()):
            pairs = zip(buffers, flat.pieces, strict=True)
            torch._foreach_copy_(buffers, [view.view(buffer.shape) for buffer, view in pairs])
