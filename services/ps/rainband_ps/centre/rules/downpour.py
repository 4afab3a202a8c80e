"""DOWNPOUR: an optimizer step for each push as it arrives.

Dean et al., "Large Scale Distributed Deep Networks", 2012. Damping is the workers' business: it
reaches the servers as the group values of each push.
"""

from rainband.job.blueprint import Blueprint
from rainband.spec import Downpour, RunSpec
from rainband.tensors import wire
from rainband.tensors.flat import Vector
from rainband.v1.shard_pb2 import Commit
from rainband_ps.centre.rule import GradientRule
from rainband_ps.centre.weights import Centre
from rainband_ps.decide.pacing import FreeRunning, Pacing
from rainband_ps.summing.inbox import Staged


class DownpourRule(GradientRule):
    part = wire.GRADIENT

    def __init__(self, mode: Downpour, spec: RunSpec, blueprint: Blueprint, centre: Centre) -> None:
        super().__init__(blueprint, centre)
        self.pacing = Pacing(FreeRunning(), lease=mode.n_push, max_staleness=mode.max_staleness)
        self._widened = None if centre.weights.is_wide else centre.weights.wide_zeros()
        self._pushes: list[tuple[Commit.Accept, Staged]] = []

    def accept(self, accept: Commit.Accept, staged: Staged) -> None:
        self._pushes.append((accept, staged))
        self.rows.add(accept, staged, 1)

    def update(self, update: Commit.Update) -> None:
        for accept, staged in self._pushes:
            gradient: Vector = staged.flats[self.part]
            if self._widened is not None:
                self._widened.assign(gradient)
                gradient = self._widened
            self.optimizer.step(gradient, accept.mask, self.rows.means(), update.groups_json)
            self.centre.blend_buffers(staged.buffers, 1 / update.live_workers)

    def discard(self) -> None:
        self._pushes.clear()
        self.rows.clear()
