"""Synchronous SGD: one optimizer step on the weighted mean of a step's gradients."""

import torch

from rainband.job.blueprint import Blueprint
from rainband.spec import RunSpec, Synchronous
from rainband.tensors import wire
from rainband.tensors.layout import CUT_ALIGNMENT
from rainband.tensors.pushes import union_of_masks
from rainband.v1.shard_pb2 import Commit
from rainband_ps.centre.rule import GradientRule
from rainband_ps.centre.weights import Centre, RoundBuffers
from rainband_ps.decide.pacing import Barrier, Pacing
from rainband_ps.summing.inbox import Staged
from rainband_ps.summing.weighted_average import WeightedAverage

_NORM_BLOCK = CUT_ALIGNMENT // 8  # in elements; no block of any dtype straddles a cut


class SynchronousRule(GradientRule):
    part = wire.GRADIENT

    def __init__(
        self, mode: Synchronous, spec: RunSpec, blueprint: Blueprint, centre: Centre
    ) -> None:
        super().__init__(blueprint, centre)
        clips = spec.solver.clip_norm is not None
        self.pacing = Pacing(Barrier(steps=1), lease=1, all_or_nothing=True, measures_norm=clips)
        self._solver = spec.solver
        self._deterministic = mode.deterministic
        self._gradient = WeightedAverage(centre.weights, ordered=mode.deterministic)
        self._buffers = RoundBuffers(centre)
        self._masks: set[bytes] = set()

    def accept(self, accept: Commit.Accept, staged: Staged) -> None:
        self._gradient.add(accept, staged.flats[self.part], accept.weight)
        self.rows.add(accept, staged, accept.weight)
        self._buffers.add(accept, staged)
        if accept.weight > 0:
            self._masks.add(accept.mask)

    def update(self, update: Commit.Update) -> None:
        self._buffers.apply()
        if not self._gradient.weight:
            return
        gradient, rows = self._gradient.result(), self.rows.means()
        max_norm, max_value = self._solver.clip_norm, self._solver.clip_value
        for region in (*gradient.regions, *(table.values() for table in rows.values())):
            if max_norm is not None and update.norm > max_norm:
                region.mul_(max_norm / (update.norm + 1e-6))  # as clip_grad_norm_ has it
            if max_value is not None:
                region.clamp_(-max_value, max_value)
        self.optimizer.step(gradient, union_of_masks(self._masks), rows, update.groups_json)

    def squared_norm(self) -> list[float]:
        regions = self._gradient.result().regions if self._gradient.weight else []
        norms = (torch.linalg.vector_norm(r.view(-1, _NORM_BLOCK), dim=1) for r in regions)
        squares = [norm.double().square() for norm in norms] + self.rows.squares()
        if self._deterministic:
            return [block for square in squares for block in square.tolist()]
        return [square.sum().item() for square in squares]

    def release(self, session: int) -> None:
        self._gradient.release(session)

    def discard(self) -> None:
        self._gradient.clear()
        self.rows.clear()
        self._buffers.clear()
        self._masks.clear()
