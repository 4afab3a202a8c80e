"""Synchronous SGD with the optimizer on the workers: the servers only take the weighted mean.

Jiang et al., "A Unified Architecture for Accelerating Distributed DNN Training in Heterogeneous
GPU/CPU Clusters" (BytePS), 2020.
"""

from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.spec import RunSpec, Synchronous
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.codecs import mean_codec
from rainband.v1.shard_pb2 import Commit, Push
from rainband_ps.centre.rule import Rule
from rainband_ps.centre.weights import Centre
from rainband_ps.decide.pacing import Barrier, Pacing
from rainband_ps.summing.inbox import Staged
from rainband_ps.summing.streamed_means import StreamedMeans


class SummingRule(Rule):
    part = wire.GRADIENT
    means: StreamedMeans

    def __init__(
        self, mode: Synchronous, spec: RunSpec, blueprint: Blueprint, centre: Centre
    ) -> None:
        super().__init__(blueprint, centre)
        # How a worker's own sum rounds would depend on which batches it happened to get.
        lease = 1 if mode.deterministic else None
        self.pacing = Pacing(Barrier(steps=1), lease, in_one_push=not lease, all_or_nothing=True)
        self._plan = Plan(spec, blueprint.train_samples)
        self.means = StreamedMeans(self._plan, centre.span, mean_codec(spec))

    def may_be_alone(self, push: Push) -> bool:
        return self._plan.is_step([result.batch for result in push.batches])

    def accept(self, accept: Commit.Accept, staged: Staged) -> None:
        self.means.accept(accept, staged.buffers)

    def amend(self, amendments: Amendments) -> None:
        self.means.amend(amendments.encode())

    def update(self, update: Commit.Update) -> None:
        self.means.update()

    def release(self, session: int) -> None:
        self.means.release(session)

    def discard(self) -> None:
        self.means.discard()
