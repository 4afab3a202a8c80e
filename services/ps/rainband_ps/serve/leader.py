"""Shard 0: holds each turn until `Leader` answers it, and sends the commits to the others."""

import io
import time

from rainband.errors import LimitError
from rainband.job.position import POSITION_KEY, RunPosition
from rainband.job.reasons import Waiting
from rainband.node.run_files import RunFiles
from rainband.rpc.channels import CHUNK_BYTES
from rainband.tensors.pushes import push_to_stage
from rainband.tensors.wire import MAX_OUTPUT_BYTES
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.centre.publisher import Outgoing
from rainband_ps.decide import assembly
from rainband_ps.decide.leader import Counted, Held, Idle, Leader
from rainband_ps.decide.on_workers.recovery import Recovery
from rainband_ps.decide.on_workers.step_log import steps_to_keep
from rainband_ps.decide.run import Run
from rainband_ps.decide.tally import progress_of
from rainband_ps.serve.backlog import Followers
from rainband_ps.serve.base import POLL_SECONDS, Caller, ServerContext
from rainband_ps.serve.host import ShardHost
from rainband_ps.serve.relay import Relay


class LeaderHost(ShardHost):
    _leader: Leader
    """Set when the shard is `ready`, or after that when `_recovery` is over."""

    def __init__(self, assignment: node_pb2.ShardAssignment, context: ServerContext) -> None:
        super().__init__(assignment, context)
        self.followers = Followers(len(assignment.placement.addresses))
        self._recovery: Recovery | None = None
        """With the optimizer on the workers, until they have said where the run is."""
        self._news = 0
        security = self.security  # the relay outlives this shard, and must not keep it alive
        self.relay = Relay(
            lambda: RunFiles(context.coordinator, security, assignment.run_id, lambda: False)
        )

    def turn(self, caller: Caller, turn: pb.Turn) -> tuple[pb.Reply, Outgoing | None]:
        session, push = caller.session, push_to_stage(turn)
        if push:
            self.await_signals(caller, len(self.followers), push.sequence)
        arrived = time.monotonic()
        with self.lock:
            self.check(caller)
            name = self._leader.run.member(session).name
            if turn.HasField("push") and not turn.push.diverged:
                self.shard.rule.check_push(turn.push)
            if push:
                self.shard.stage(session, push.sequence, push.parts, turn.HasField("final_changes"))
            if turn.HasField("stats"):
                self.meter.hear(session, name, turn.stats)
            reply = self._await_reply(caller, turn)
            if turn.with_stages:
                self.followers.publish(pb.Log(answered=[session]))
            outgoing = self.let_go(caller, turn.fetch if turn.HasField("fetch") else None)
        reply.held_seconds = time.monotonic() - arrived
        return reply, outgoing

    def pull(self, caller: Caller, pull: pb.Pull) -> Outgoing | None:
        def has_closed() -> bool:
            is_over = self._leader.rounds.has_closed(caller.session, pull.round, time.monotonic())
            self._flush()
            return is_over

        if pull.round:
            with self.lock:
                self.wait(caller, has_closed)
        return super().pull(caller, pull)

    def carry_outputs(self, caller: Caller, piece: pb.Outputs) -> pb.Reply:
        if not piece.HasField("snapshot"):
            if caller.outputs.tell() + len(piece.data) > MAX_OUTPUT_BYTES:
                raise LimitError(f"an evaluation's outputs may have {MAX_OUTPUT_BYTES:,} bytes")
            caller.outputs.write(piece.data)
            return pb.Reply()
        with self.lock:
            outputs = self._leader.run.outputs_of(piece.snapshot)
        if outputs is None:
            return pb.Reply()
        return pb.Reply(outputs=outputs[piece.offset : piece.offset + CHUNK_BYTES])

    def hear(self, seat: int, awaits_link: bool) -> None:
        with self.lock:
            if self.ready.is_set() and not self._recovery:
                self._leader.run.roster.attendance.hear(seat, awaits_link, time.monotonic())

    def leave(self, caller: Caller) -> None:
        super().leave(caller)
        if caller.session:
            with self.lock:
                self._leader.close(caller.session, time.monotonic())
                self._flush()

    def take_word(self, shard: int, word: pb.Word) -> None:
        if not self.followers.is_news(shard, word):
            return
        if word.HasField("staged"):
            self.signal(word.staged.session, word.staged.sequence)
        elif word.HasField("norm"):
            with self.lock:
                self._leader.add_norm(shard, word.norm.blocks)
                self._flush()

    def reassign(self, assignment: node_pb2.ShardAssignment) -> None:
        with self.lock, self.failing("taking the coordinator's word"):
            super().reassign(assignment)
            if self.ready.is_set():
                self._obey()

    def close(self) -> None:
        super().close()
        self.followers.close()

    def report(self, first: bool) -> node_pb2.ShardReport:
        report = super().report(first)
        if not self.ready.is_set():
            report.reason = "loading the weights onto the servers"
        # Reports are heartbeats too, so they do not wait for a long update to finish.
        elif self.lock.acquire(timeout=POLL_SECONDS):
            try:
                with self.failing("reporting"):
                    self._describe(report, first)
            finally:
                self.lock.release()
        return report

    def _describe(self, report: node_pb2.ShardReport, first: bool) -> None:
        if not self._has_begun():
            report.reason = "waiting for the workers to say how far they have come"
            report.is_waiting = True
            return
        self._flush()  # the time alone may have decided something
        leader, now = self._leader, time.monotonic()
        report.MergeFrom(leader.report(now))
        report.progress.CopyFrom(progress_of(self.plan, leader.run.position()))
        report.points.extend(leader.run.tally.take_points(again=first))
        report.reason = reason = leader.reason(now)
        report.is_waiting = isinstance(reason, Waiting)

    def _open(self, caller: Caller, hello: pb.Hello) -> pb.Reply:
        if hello.session:  # its second stream
            self.wait(caller, lambda: self.shard.commit >= hello.session)
            self._leader.run.member(hello.session)
            caller.session = hello.session
            return pb.Reply()
        if self._recovery:
            self._recovery.add(hello, time.monotonic())
            self.wait(caller, self._has_begun)
        caller.session = self._leader.open(hello, time.monotonic())
        self._flush()
        is_lead = self._leader.is_lead(caller.session, time.monotonic())
        return pb.Reply(session=caller.session, is_lead=is_lead)

    def _begin(self, position: RunPosition) -> None:
        now = time.monotonic()
        if self.plan.mode.workers_step:
            self._recovery = Recovery(position, now)
        else:
            run = Run(self.plan, self.shard.rule.pacing, self.blueprint, position, now)
            self._leader = assembly.with_state_on_servers(run, 1 + len(self.followers), now)
        self._obey()

    def _has_begun(self) -> bool:
        """Whether there is a leader. It makes one if the recovery has just ended."""
        recovery, now = self._recovery, time.monotonic()
        if recovery and not recovery.awaited(self.assignment, now):
            run = Run(self.plan, self.shard.rule.pacing, self.blueprint, recovery.position, now)
            shards, kept = 1 + len(self.followers), steps_to_keep(self.shard.layout.size)
            self._leader = assembly.with_state_on_workers(
                run, shards, recovery, self.generation, kept, now
            )
            self._recovery = None
            self._obey()
            self.context.report_now()
        return self._recovery is None

    def _obey(self) -> None:
        if self._has_begun():
            self._leader.obey(self.assignment, time.monotonic())
            self._flush()
            if self._leader.report(time.monotonic()).HasField("ending"):
                self.context.report_now()

    def _await_reply(self, caller: Caller, turn: pb.Turn) -> pb.Reply:
        """Takes the turn through the leader, and lets go of the lock wherever it must wait."""
        outputs, caller.outputs = caller.outputs.getvalue(), io.BytesIO()
        events = self._leader.turn(caller.session, turn, outputs, time.monotonic)
        while True:
            asked, event = time.monotonic(), next(events)
            self._flush()
            match event:
                case Held():
                    self.lock.wait(POLL_SECONDS)
                case Counted(pb.VERDICT_ACCEPTED, staleness):
                    self.meter.count_push(staleness=staleness)
                case Idle(patience):
                    self.lock.wait(min(patience, POLL_SECONDS))
                    self.meter.add("waiting_seconds", time.monotonic() - asked)
                case pb.Reply():
                    return event
            self.check(caller)

    def _flush(self) -> None:
        """Carries out what has been decided."""
        leader = self._leader
        with self.failing("updating the weights"):
            while self.is_serving and (decided := leader.drain(time.monotonic())):
                # The others get them first, so that all shards work at the same time.
                if self.followers:
                    self.followers.publish(pb.Log(commits=decided))
                for commit in decided:
                    self._carry_out(commit)
        if leader.news != self._news:
            self._news = leader.news
            self.lock.notify_all()

    def _carry_out(self, commit: pb.Commit) -> None:
        self.apply(commit)
        if commit.HasField("measure"):
            self._leader.add_norm(0, self.shard.rule.squared_norm())
        elif commit.HasField("save"):
            run = self._leader.run
            header, position = run.saves.pop(self.shard.commit)
            header.points.extend(run.tally.take_points_to_save())
            self.save(commit.save, header, {POSITION_KEY: position.to_json()})
