"""The buffers that are averaged over the workers, such as BatchNorm's statistics."""

from collections import defaultdict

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
        for buffers, views in self._paired_with(self._own):
            torch._foreach_copy_(views, buffers)
        return self._own

    @torch.no_grad()
    def load(self, flat: Flat) -> None:
        for buffers, views in self._paired_with(flat):
            torch._foreach_copy_(buffers, views)

    def _paired_with(self, flat: Flat) -> list[tuple[list[Tensor], list[Tensor]]]:
        """By dtype, since a GPU copies a mixed list with a launch for each tensor."""
        pairs = defaultdict[torch.dtype, tuple[list[Tensor], list[Tensor]]](lambda: ([], []))
        for (name, buffer), view in zip(self.tensors.items(), flat.pieces, strict=True):
            if buffer is None or buffer.numel() != view.numel():
                raise ModelError(
                    f"the buffer {name} changed its size, so it cannot be averaged; "
                    "define averaged_buffers(model), and leave it out"
                )
            buffers, views = pairs[view.dtype]
            buffers.append(buffer)
            views.append(view if buffer.dim() == 1 else view.view(buffer.shape))
        return list(pairs.values())
