"""Streaming DiLoCo, the centre's half: an outer step on one fragment's mean change at a time.

Douillard et al., "Streaming DiLoCo with overlapping communication", 2025, algorithm 2.
"""

from collections.abc import Mapping

from torch import Tensor

from rainband.errors import SpecError
from rainband.job.blueprint import Blueprint
from rainband.spec import Diloco, RunSpec
from rainband.tensors import wire
from rainband.v1.shard_pb2 import Commit
from rainband_ps.centre.rule import Rule
from rainband_ps.centre.rules.outer_step import OuterStep
from rainband_ps.centre.weights import Centre, RoundBuffers, Tensors
from rainband_ps.decide.pacing import FreeRunning, Pacing
from rainband_ps.summing.inbox import Staged
from rainband_ps.summing.weighted_average import WeightedAverage


class DilocoRule(Rule):
    part = wire.CHANGE

    def __init__(self, mode: Diloco, spec: RunSpec, blueprint: Blueprint, centre: Centre) -> None:
        super().__init__(blueprint, centre)
        self.pacing = Pacing(FreeRunning(), lease=None)
        self._parts = [wire.fragment(self.part, n) for n in range(len(centre.fragments))]
        self._changes = [WeightedAverage(fragment) for fragment in centre.fragments]
        """They outlast a round: a push that missed its own goes into the fragment's next."""
        self._edited: list[set[int]] = [set() for _ in centre.fragments]
        self._buffers = RoundBuffers(centre)
        self._mode = mode
        self._outer = OuterStep(centre, mode.has_velocity)

    def accept(self, accept: Commit.Accept, staged: Staged) -> None:
        for part, mean, edited, samples in zip(
            self._parts, self._changes, self._edited, accept.fragment_samples, strict=True
        ):
            if samples:
                mean.add(accept, staged.flats[part], samples)
                edited.update(accept.edited)
        if accept.samples:
            self._buffers.add(accept, staged)

    def update(self, update: Commit.Update) -> None:
        self._buffers.apply()
        rate, momentum = self._mode.outer_values(update.live_workers)
        for fragment in update.fragments:
            edited, self._edited[fragment] = self._edited[fragment], set()
            self._step(fragment, rate, momentum, edited)
            self._changes[fragment].clear()

    def release(self, session: int) -> None:
        for mean in self._changes:
            mean.release(session)

    def discard(self) -> None:
        self._buffers.clear()

    def takes(self, part: str) -> bool:
        return part in self._parts

    def check(self, staged: Staged) -> None:
        if staged.flats.keys().isdisjoint(self._parts):
            raise SpecError(f"the push has no fragment of {self.part}")

    def state(self) -> Tensors:
        return self._outer.state()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self._outer.load(tensors)

    def _step(self, fragment: int, rate: float, momentum: float, edited: set[int]) -> None:
        self._outer.apply(self._changes[fragment].result(), rate, momentum, edited)
