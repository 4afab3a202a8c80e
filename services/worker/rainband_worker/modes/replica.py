"""A worker's copy of the model, with its trained parameters moved into one flat buffer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.job.blueprint import Blueprint
from rainband.spec import RunSpec
from rainband.tensors.codecs import pull_codec
from rainband.tensors.flat import Flat
from rainband.tensors.layout import Layout
from rainband_worker.device.device import Device
from rainband_worker.device.flat import DeviceFlat
from rainband_worker.model.inventory import Inventory
from rainband_worker.modes.tables import Tables


class Replica:
    def __init__(
        self,
        module: nn.Module,
        inventory: Inventory,
        blueprint: Blueprint,
        spec: RunSpec,
        device: Device,
    ) -> None:
        self.device = device
        # A codec changes the arithmetic, which should not depend on where the servers are.
        self._shared = spec.transport == "auto" and spec.compression == "none"
        self.pulls_changes = pull_codec(spec) is not None
        """A pull then adds to the last one, which must have been kept as it came."""
        self._flats: list[DeviceFlat] = []
        self.module = module
        self.parameters = list(inventory.parameters.values())
        self.tables = Tables(module, list(inventory.tables.values()), blueprint.tables)
        self.trained = [*self.parameters, *self.tables.parameters]
        self._dormant = inventory.dormant
        self.layout = Layout(blueprint.parameters)
        # Where the workers step, no server has any business with their weights.
        is_private = spec.mode.workers_step
        self.weights = DeviceFlat(self.layout.whole, device) if is_private else self.new_flat()
        """The parameters are views of it, so a pull lands in the model without a copy."""
        self._live_on(self.weights)
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):  # on a GPU this would move its parameters out again
                layer.flatten_parameters = lambda: None  # type: ignore[method-assign]
        # Modules may replace a buffer instead of changing it, so buffers are found by name.
        paths = (name.rpartition(".") for name in inventory.buffers)
        self._buffer_slots = [(module.get_submodule(path), name) for path, _, name in paths]
        self.buffer_span = Layout(blueprint.buffers).whole
        self.served_buffers = DeviceFlat(self.buffer_span, device)
        """The servers' buffers, as of the last pull."""
        self._own_buffers = DeviceFlat(self.buffer_span, device)

    @property
    def buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._buffer_slots]

    def new_flat(self) -> DeviceFlat:
        self._flats.append(DeviceFlat(self.layout.whole, self.device, self._shared))
        return self._flats[-1]

    def disown(self, flat: DeviceFlat) -> None:
        """It keeps its values, when the others lose theirs to `shut_out_servers`."""
        self._flats.remove(flat)

    def shut_out_servers(self) -> None:
        for flat in self._flats:
            flat.shut_out_servers()

    def views(self, flat: Flat) -> list[Tensor]:
        """A view for each parameter, in its shape."""
        return [v.view(p.shape) for p, v in zip(self.parameters, flat.pieces, strict=True)]

    def clear_gradients(self) -> None:
        for parameter in self.trained:
            parameter.grad = None

    def check_frozen(self) -> None:
        for name, parameter in self._dormant.items():
            if parameter.grad is not None:
                raise ModelError(
                    f"{name} was frozen when the run began, and has a gradient now; let it start "
                    "with requires_grad=True, and freeze it for a while in the loop or a hook"
                )

    def changed_buffers(self) -> DeviceFlat | None:
        """The module's buffers, unless they are the servers' own."""
        if not self._buffer_slots:
            return None
        own = self.gather_buffers()
        return None if torch.equal(own.raw, self.served_buffers.raw) else own

    @torch.no_grad()
    def load_buffers(self, flat: Flat) -> None:
        if buffers := self.buffers:
            pairs = zip(buffers, flat.pieces, strict=True)
            torch._foreach_copy_(buffers, [view.view(buffer.shape) for buffer, view in pairs])

    @contextmanager
    def evaluating(self, other: tuple[Flat, Flat] | None) -> Iterator[nn.Module]:
        """The module in eval mode, perhaps on other weights and buffers, and then as it was."""
        modes = [(module, module.training) for module in self.module.modules()]
        own_buffers = self.gather_buffers()
        if other:
            self._live_on(other[0])
            self.load_buffers(other[1])
        self.module.eval()
        try:
            with torch.no_grad():
                yield self.module
        finally:
            for module, training in modes:
                module.training = training
            if other:
                self._live_on(self.weights)
            self.load_buffers(own_buffers)

    def _live_on(self, flat: Flat) -> None:
        for parameter, view in zip(self.parameters, self.views(flat), strict=True):
            parameter.data = view

    @torch.no_grad()
    def gather_buffers(self) -> DeviceFlat:
        buffers, views = self.buffers, self._own_buffers.pieces
        for (module, name), buffer, view in zip(self._buffer_slots, buffers, views, strict=True):
            if buffer.numel() != view.numel():
                raise ModelError(
                    f"the buffer {name} of {type(module).__name__} changed its size; "
                    "register it with persistent=False to keep it out of the exchange"
                )
        if buffers:
            torch._foreach_copy_(views, [buffer.reshape(-1) for buffer in buffers])
        return self._own_buffers
