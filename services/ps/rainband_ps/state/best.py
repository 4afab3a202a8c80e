"""The best weights so far, which early stopping returns to."""

from collections.abc import Mapping

from torch import Tensor

from rainband.tensors import wire
from rainband.tensors.flat import Flat
from rainband_ps.state.centre import Centre, Tensors, named

PLANE = "best."


class Best:
    def __init__(self, centre: Centre) -> None:
        self._centre = centre
        self._tensors: Tensors = {}

    def keep(self, snapshot: int, flats: Mapping[str, Flat]) -> None:
        self._tensors = {k: v for part, flat in flats.items() for k, v in named(part, flat).items()}
        for table in self._centre.tables:
            self._tensors[f"{wire.WEIGHTS}/{table.name}"] = table.copy_at(snapshot).view(-1)

    def revert(self) -> None:
        self._centre.load(self._tensors)
        self._centre.buffers_version = self._centre.version + 1

    def state(self) -> Tensors:
        return {PLANE + name: tensor for name, tensor in self._tensors.items()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {
            k.removeprefix(PLANE): v for k, v in tensors.items() if k.startswith(PLANE)
        }
