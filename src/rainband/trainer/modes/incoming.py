"""The mean of a step's batches, on its way from the servers to the parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.buffers import blend_buffers
from rainband.tensors.flat import Flat
from rainband.trainer.link.downlink import Destination
from rainband.trainer.model.replica import Replica


@dataclass(frozen=True)
class MeanOfBatches:
    gradients: Mapping[int, Tensor]
    """By parameter."""
    amendments: Amendments | None
    buffers: Flat
    buffers_share: float
    """Of the step's samples, in the batches that changed them."""

    def put_on(self, replica: Replica, has_gradient: bool) -> None:
        """All but the amendments."""
        for index, gradient in self.gradients.items() if has_gradient else ():
            replica.parameters[index].grad = gradient
        if self.buffers_share == 1:
            replica.buffers.load(self.buffers)
        elif self.buffers_share:
            own = replica.buffers.gather()
            blend_buffers(own, self.buffers, self.buffers_share)
            replica.buffers.load(own)


class IncomingGradient:
    """The memory that the mean lands in. The parameters' gradients are views of it, as a rule."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._lends, self._has_lent = True, False

    @cached_property
    def destination(self) -> Destination:
        """A worker that is always alone never needs one."""
        replica = self._replica
        gradient = replica.new_flat()
        self._views = replica.views(gradient)
        if not replica.device.staged:
            _ = gradient.memory  # which then counts as a user too
        self._own_users = users_of(gradient)
        return Destination({wire.GRADIENT: gradient, wire.BUFFERS: replica.buffers.new_flat()})

    def take_mean(self, mask: bytes, buffers_share: float) -> MeanOfBatches:
        """Once the servers have sent all of it."""
        into, self._has_lent = self.destination, self._lends
        gradients = {
            index: view.detach() if self._lends else view.clone()
            for index, view in enumerate(self._views)
            if not mask or mask[index]
        }
        buffers = into.flat(wire.BUFFERS)
        return MeanOfBatches(gradients, into.take_amendments(), buffers, buffers_share)

    def take_back(self) -> None:
        """Code that has kept a gradient keeps this memory too, and gets copies from then on."""
        self._replica.clear_gradients()
        has_lent, self._has_lent = self._has_lent, False
        if (
            has_lent
            and users_of(gradient := self.destination.flat(wire.GRADIENT)) > self._own_users
        ):
            self._replica.disown(gradient)
            self._lends = False
            del self.destination


def users_of(flat: Flat) -> int:
    """How many tensors share its memory."""
    return torch._C._storage_Use_Count(flat.raw.untyped_storage()._cdata)
