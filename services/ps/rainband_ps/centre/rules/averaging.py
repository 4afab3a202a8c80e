"""Parameter averaging: the centre becomes the sample-weighted mean of the replicas.

Stich, "Local SGD Converges Fast and Communicates Little", 2019.
"""

from collections.abc import Mapping

from torch import Tensor

from rainband.job.blueprint import Blueprint
from rainband.spec import Averaging, RunSpec
from rainband.tensors import wire
from rainband.tensors.flat import Flat
from rainband.v1.shard_pb2 import Commit
from rainband_ps.centre.optimizer_state import OptimizerStateMean
from rainband_ps.centre.rule import Rule
from rainband_ps.centre.rules.outer_step import OuterStep
from rainband_ps.centre.weights import Centre, RoundBuffers, Tensors
from rainband_ps.decide.pacing import Barrier, Pacing
from rainband_ps.summing.inbox import Staged
from rainband_ps.summing.weighted_average import WeightedAverage


class AveragingRule(Rule):
    def __init__(
        self, mode: Averaging, spec: RunSpec, blueprint: Blueprint, centre: Centre
    ) -> None:
        super().__init__(blueprint, centre)
        self.pacing = Pacing(Barrier(mode.sync_freq), lease=None)
        self.part = wire.WEIGHTS if spec.compression == "none" else wire.CHANGE
        self._mode = mode
        self._replicas = WeightedAverage(centre.weights)
        self._buffers = RoundBuffers(centre)
        self._optimizer_state = OptimizerStateMean(centre.weights)
        self._outer = OuterStep(centre, mode.has_velocity)
        self._edited: set[int] = set()

    def accept(self, accept: Commit.Accept, staged: Staged) -> None:
        self._replicas.add(accept, staged.flats[self.part], accept.samples)
        self._edited.update(accept.edited)
        self._buffers.add(accept, staged)
        self._optimizer_state.add(accept, staged)

    def update(self, update: Commit.Update) -> None:
        self._buffers.apply()
        self._optimizer_state.apply()
        edited, self._edited = self._edited, set()
        if not self._mode.has_outer_step and self.part == wire.WEIGHTS:
            self._replicas.write_to(self.centre.master)
            return
        change = self._replicas.result()
        if self.part == wire.WEIGHTS:
            for mean, centre in zip(change.regions, self.centre.master.regions, strict=True):
                mean.sub_(centre)
        self._outer.apply(change, self._mode.outer_lr, self._mode.outer_momentum, edited)

    def release(self, session: int) -> None:
        self._replicas.release(session)
        self._optimizer_state.release(session)

    def discard(self) -> None:
        self._replicas.clear()
        self._buffers.clear()
        self._optimizer_state.clear()

    def takes(self, part: str) -> bool:
        return part == self.part or (self._mode.sends_updater and part.startswith(wire.STATE))

    def check(self, staged: Staged) -> None:
        super().check(staged)
        self._optimizer_state.check(staged)

    def published(self) -> dict[str, Flat | bytes]:
        return self._optimizer_state.published()

    def state(self) -> Tensors:
        return self._outer.state() | self._optimizer_state.state()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self._outer.load(tensors)
        self._optimizer_state.load(tensors)
