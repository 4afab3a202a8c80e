"""The mean of the replicas' optimizer state, which `save_updater` asks for.

State with a value for each weight travels in planes that are sharded as the weights are. The
rest, such as step counts, goes to shard 0 as named tensors: the extras.
"""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.tensors import wire
from rainband.tensors.flat import Flat, blend, bytes_of
from rainband.v1.shard_pb2 import Commit
from rainband_ps.centre.weights import Tensors, fill, named
from rainband_ps.summing.inbox import Staged
from rainband_ps.summing.weighted_average import WeightedAverage


class OptimizerStateMean:
    def __init__(self, like: Flat) -> None:
        self._like = like
        self._planes: dict[str, Flat] = {}
        self._means: dict[str, WeightedAverage] = {}
        self._extras = b""
        self._round: dict[str, tuple[Tensor, int]] = {}

    def check(self, staged: Staged) -> None:
        try:
            _decode(staged.blob)
        except (safetensors.SafetensorError, KeyError):
            raise SpecError(f"{wire.EXTRAS} is not a safetensors file") from None

    def add(self, accept: Commit.Accept, staged: Staged) -> None:
        for part, flat in staged.flats.items():
            if part.startswith(wire.STATE):
                self._means.setdefault(part, WeightedAverage(self._like)).add(
                    accept, flat, accept.samples
                )
        for name, tensor in _decode(staged.blob).items():
            mean, samples = self._round.get(name, (tensor, 0))
            if samples and (mean.shape, mean.dtype) == (tensor.shape, tensor.dtype):
                blend(mean, tensor, accept.samples / (samples + accept.samples))
            self._round[name] = mean, samples + accept.samples

    def apply(self) -> None:
        for part, mean in self._means.items():
            if mean.weight:
                plane = self._plane(part)
                if plane.is_wide:
                    mean.write_to(plane)
                else:
                    plane.assign(mean.result())
        if self._round:
            self._extras = safetensors.torch.save({k: v for k, (v, _) in self._round.items()})

    def release(self, session: int) -> None:
        for mean in self._means.values():
            mean.release(session)

    def clear(self) -> None:
        self._round.clear()
        for mean in self._means.values():
            mean.clear()

    def published(self) -> dict[str, Flat | bytes]:
        return {**self._planes, **({wire.EXTRAS: self._extras} if self._extras else {})}

    def state(self) -> Tensors:
        tensors: Tensors = {}
        for part, plane in self._planes.items():
            tensors |= named(part, plane)
        if self._extras:
            tensors[wire.EXTRAS] = torch.frombuffer(bytearray(self._extras), dtype=torch.uint8)
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for part in {name.partition("/")[0] for name in tensors if name.startswith(wire.STATE)}:
            fill(part, self._plane(part), tensors)
        if wire.EXTRAS in tensors:
            self._extras = bytes(bytes_of(tensors[wire.EXTRAS]))

    def _plane(self, part: str) -> Flat:
        if part not in self._planes:
            self._planes[part] = Flat(self._like.span)
        return self._planes[part]


def _decode(extras: bytes) -> Tensors:
    return safetensors.torch.load(extras) if extras else {}
