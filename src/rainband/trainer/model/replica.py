"""A worker's copy of the model, whose trained parameters lie in one buffer if servers fill it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

from torch import Tensor, nn

from rainband.job.blueprint import Blueprint
from rainband.spec import RunSpec
from rainband.tensors.flat import Flat
from rainband.tensors.layout import Layout
from rainband.trainer.code.refusal import refusal
from rainband.trainer.device.device import Device
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.model.buffers import Buffers
from rainband.trainer.model.inventory import Inventory
from rainband.trainer.model.kept import Kept
from rainband.trainer.model.signs import data_of, set_data
from rainband.trainer.model.tables import Tables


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
        self._flats: list[DeviceFlat] = []
        self.module = module
        self.parameters = list(inventory.parameters.values())
        self.tables = Tables(module, list(inventory.tables.values()), blueprint.tables)
        self.trained = [*self.parameters, *self.tables.parameters]
        self.inventory = inventory
        self.layout = Layout(blueprint.parameters)
        # Where the workers step, no server has any business with their weights.
        self._is_private = spec.mode.workers_step
        self._homes: list[Tensor] = []
        if self._is_private:
            self._live_apart(data_of(p).contiguous() for p in self.parameters)
        else:
            self._homes = self.views(self.weights)
            for home, parameter in zip(self._homes, self.parameters, strict=True):
                home.copy_(data_of(parameter))
            self._live_on(self.weights)
        self._recurrent = [each for each in module.modules() if isinstance(each, nn.RNNBase)]
        for layer in () if self._is_private else self._recurrent:
            # On a GPU this would move its parameters out of the buffer again.
            layer.flatten_parameters = lambda: None  # type: ignore[method-assign]
        self.buffers = Buffers(inventory, blueprint, device)
        self.kept = Kept(device.torch)
        """The objects whose state goes with the model."""

    @cached_property
    def weights(self) -> DeviceFlat:
        """The parameters are views of it, so a pull lands in the model without a copy."""
        return self.new_flat()

    def release(self) -> None:
        """Once training is over. Libraries that save models refuse views of one memory."""
        if not self._is_private:
            self._is_private = True
            self._live_apart(data_of(p).clone() for p in self.parameters)
            for layer in self._recurrent:
                del layer.flatten_parameters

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
        for name, parameter in self.inventory.dormant.items():
            if parameter.grad is not None:
                raise refusal(
                    f"{name} was frozen when the run began, and has a gradient now; let it start "
                    "with requires_grad=True, and freeze it for a while in the loop or a hook"
                )

    @contextmanager
    def holding(self, other: tuple[Flat, Flat] | None) -> Iterator[None]:
        """The module has these weights and buffers, if any, and afterwards its own again."""
        own_buffers = self.buffers.gather()
        if other:
            self._live_on(other[0])
            self.buffers.load(other[1])
        try:
            yield
        finally:
            if other:
                self._live_on(self.weights)
            self.buffers.load(own_buffers)

    def _live_on(self, flat: Flat) -> None:
        for parameter, view in zip(self.parameters, self.views(flat), strict=True):
            set_data(parameter, view)

    def _live_apart(self, values: Iterable[Tensor]) -> None:
        self._homes = list(values)
        for parameter, home in zip(self.parameters, self._homes, strict=True):
            set_data(parameter, home)

    def mend(self) -> None:
        """`p.data = ...` takes a parameter out of the flat buffer, which pushes and pulls use."""
        strays = []
        for (name, parameter), home in zip(
            self.inventory.parameters.items(), self._homes, strict=True
        ):
            if _place_of(parameter) != _place_of(home):
                if (parameter.shape, parameter.dtype) != (home.shape, home.dtype):
                    raise refusal(
                        f"{name} has become {parameter.dtype} of shape {tuple(parameter.shape)}, "
                        "but a run's parameters keep the shape and dtype that build_model gave them"
                    )
                if self._is_private:
                    set_data(parameter, data_of(parameter).contiguous())
                else:
                    strays.append((parameter, home, data_of(parameter).clone()))
        for parameter, home, values in strays:
            set_data(parameter, home.copy_(values))


def _place_of(tensor: Tensor) -> tuple[object, ...]:
    """Unlike `is_set_to`, this does not give up the interpreter lock."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.is_contiguous()
