"""Shard 0 with the optimizer on the workers, which must first learn from them where the run is."""

import time
from dataclasses import asdict

from rainband.job.position import RunPosition
from rainband.rpc import decode
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.on_workers.recovery import Arrival, Muster
from rainband_ps.decide.on_workers.state import SummingLeader
from rainband_ps.decide.on_workers.step_log import steps_to_keep
from rainband_ps.serve import messages
from rainband_ps.serve.host import Caller
from rainband_ps.serve.leader import LeaderHost


class SummingLeaderHost(LeaderHost):
    _leader: SummingLeader
    _muster: Muster | None
    """Until the generation's starting point is known. There is no `_leader` before that."""

    def hear(self, seat: int, awaits_link: bool) -> None:
        with self.lock:
            if self.ready.is_set() and self._muster is None:
                super().hear(seat, awaits_link)

    def _begin(self, position: RunPosition) -> None:
        self._muster = Muster(position, time.monotonic())
        self._has_begun()

    def _has_begun(self) -> bool:
        instructions, now = messages.decode_instructions(self.assignment), time.monotonic()
        if (muster := self._muster) and not muster.awaited(instructions, now):
            shard, self._muster = self.shard, None
            kept = steps_to_keep(shard.layout.size)
            self._leader = SummingLeader(
                self.plan, shard.rule.pacing, muster, self.generation, kept, self.blueprint, now
            )
            self._obey()
            self.context.report_now()
        return self._muster is None

    def _obey(self) -> None:
        if self._has_begun():
            super()._obey()
            if self._leader.ending(time.monotonic()):
                self.context.report_now()

    def _open(self, caller: Caller, hello: pb.Hello) -> pb.Reply:
        if self._muster and not hello.session:
            position = messages.decode_position(hello.position_json)
            points = list(map(decode.point, hello.points))
            arrival = Arrival(hello.worker, position, points, hello.was_lead)
            self._muster.add(hello.seat, arrival, time.monotonic())
            self.wait(caller, self._has_begun)
        return super()._open(caller, hello)

    def _describe(self, report: node_pb2.ShardReport, first: bool) -> None:
        if not self._has_begun():
            report.reason = "waiting for the workers to say how far they have come"
            report.is_waiting = True
            return
        if ending := self._leader.ending(time.monotonic()):
            report.ending.CopyFrom(node_pb2.Ending(**asdict(ending)))
        report.beginning.step, report.beginning.worker = self._leader.beginning
        super()._describe(report, first)
