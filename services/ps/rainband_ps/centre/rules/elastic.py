"""Elastic averaging, the centre's half: centre += d, where a worker sent d = alpha·(x − centre).

Zhang, Choromanska and LeCun, "Deep Learning with Elastic Averaging SGD", 2015, algorithm 1.
"""

from rainband.job.blueprint import Blueprint
from rainband.spec import Elastic, RunSpec
from rainband.tensors import wire
from rainband.v1.shard_pb2 import Commit
from rainband_ps.centre.rule import Rule
from rainband_ps.centre.weights import Centre
from rainband_ps.decide.pacing import FreeRunning, Pacing
from rainband_ps.summing.inbox import Staged


class ElasticRule(Rule):
    part = wire.CHANGE

    def __init__(self, mode: Elastic, spec: RunSpec, blueprint: Blueprint, centre: Centre) -> None:
        super().__init__(blueprint, centre)
        # Exchanges that overlap all start from the same centre. While their alphas add up to
        # 1 at most, it cannot overshoot the replicas. An automatic alpha always satisfies that.
        at_once = int(1 / mode.alpha) if mode.alpha else None
        self.pacing = Pacing(FreeRunning(), lease=mode.sync_freq, max_exchanges=at_once)
        self._pushes: list[Staged] = []

    def accept(self, accept: Commit.Accept, staged: Staged) -> None:
        self._pushes.append(staged)

    def update(self, update: Commit.Update) -> None:
        for staged in self._pushes:
            change = staged.flats[self.part]
            for centre, d in zip(self.centre.master.regions, change.regions, strict=True):
                centre.add_(d)
            self.centre.blend_buffers(staged.buffers, 1 / update.live_workers)

    def discard(self) -> None:
        self._pushes.clear()
