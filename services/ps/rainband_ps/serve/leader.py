"""Shard 0: holds each turn until `Leader` answers it, and sends the commits to the others."""

import io
import time
from dataclasses import asdict

from rainband.errors import LimitError
from rainband.job.position import POSITION_KEY, RunPosition
from rainband.job.reasons import Waiting
from rainband.node.run_files import RunFiles
from rainband.rpc.channels import CHUNK_BYTES
from rainband.rpc.decode import encode_point
from rainband.tensors.pushes import push_to_stage
from rainband.tensors.wire import MAX_OUTPUT_BYTES
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.centre.publisher import Outgoing
from rainband_ps.decide import log as commits
from rainband_ps.decide.leader import Leader
from rainband_ps.decide.turns import Answer, Turn, Verdict
from rainband_ps.serve import messages
from rainband_ps.serve.backlog import Followers
from rainband_ps.serve.host import POLL_SECONDS, Caller, ServerContext, ShardHost
from rainband_ps.serve.relay import Relay


class LeaderHost(ShardHost):
    _leader: Leader

    def __init__(self, assignment: node_pb2.ShardAssignment, context: ServerContext) -> None:
        super().__init__(assignment, context)
        self.followers = Followers(len(assignment.placement.addresses))
        self._news = 0
        security = self.security  # the relay outlives this shard, and must not keep it alive
        self.relay = Relay(
            lambda: RunFiles(context.coordinator, security, assignment.run_id, lambda: False)
        )

    def turn(self, caller: Caller, message: pb.Turn) -> tuple[pb.Reply, Outgoing | None]:
        turn = messages.decode_turn(message, caller.outputs, len(self.blueprint.parameters))
        session = caller.session
        if turn.push and turn.push.has_tensors:
            self.await_signals(caller, len(self.followers), turn.push.sequence)
        caller.outputs, arrived = io.BytesIO(), time.monotonic()
        with self.lock:
            self.wait(caller, lambda: self._leader.may_hand_in(session, turn, time.monotonic()))
            name, version = self._leader.name_of(session), self._leader.sequencer.version
            if turn.push and not (turn.push.diverged or turn.last_word):
                self.shard.rule.check_push(turn.push)
            if push := push_to_stage(message):
                self.shard.stage(session, push.sequence, push.parts, turn.last_word)
            verdict = self._leader.hand_in(session, turn, time.monotonic())
            if turn.push and verdict is Verdict.ACCEPTED:
                self.meter.count_push(staleness=max(version - turn.push.version, 0))
            if message.HasField("stats"):
                self.meter.hear(session, name, message.stats)
            self._flush()
            reply = messages.encode_answer(self.plan, self._await_answer(caller, turn), verdict)
            if message.with_stages:
                self.followers.publish(pb.Log(answered=[session]))
            outgoing = self.let_go(caller, message.fetch if message.HasField("fetch") else None)
        reply.held_seconds = time.monotonic() - arrived
        return reply, outgoing

    def pull(self, caller: Caller, pull: pb.Pull) -> Outgoing | None:
        def has_closed() -> bool:
            is_over = self._leader.sequencer.has_closed(
                caller.session, pull.round, time.monotonic()
            )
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
            outputs = self._leader.sequencer.outputs_of(piece.snapshot)
        if outputs is None:
            return pb.Reply()
        return pb.Reply(outputs=outputs[piece.offset : piece.offset + CHUNK_BYTES])

    def hear(self, seat: int, awaits_link: bool) -> None:
        with self.lock:
            if self.ready.is_set():
                self._leader.sequencer.roster.attendance.hear(seat, awaits_link, time.monotonic())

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
        self._flush()  # the time alone may have decided something
        position = self._leader.sequencer.position()
        report.progress.CopyFrom(messages.encode_progress(self.plan, position))
        report.points.extend(map(encode_point, self._leader.take_points(again=first)))
        report.reason = reason = self._leader.reason(now := time.monotonic())
        report.is_waiting = isinstance(reason, Waiting)
        report.notices.extend(self._leader.notices())
        report.concerns.CopyFrom(node_pb2.Concerns(**asdict(self._leader.concerns(now))))

    def _open(self, caller: Caller, hello: pb.Hello) -> pb.Reply:
        if hello.session:  # its second stream
            self.wait(caller, lambda: self.shard.commit >= hello.session)
            self._leader.name_of(hello.session)
            caller.session = hello.session
            return pb.Reply()
        position = messages.decode_position(hello.position_json)
        caller.session = self._leader.open(hello.seat, hello.worker, position, time.monotonic())
        self._flush()
        is_lead = self._leader.is_lead(caller.session, time.monotonic())
        return pb.Reply(session=caller.session, is_lead=is_lead)

    def _begin(self, position: RunPosition) -> None:
        pacing, shards, now = self.shard.rule.pacing, 1 + len(self.followers), time.monotonic()
        self._leader = Leader(self.plan, pacing, position, shards, self.blueprint, now)
        self._obey()

    def _obey(self) -> None:
        self._leader.obey(messages.decode_instructions(self.assignment), time.monotonic())
        self._flush()

    def _await_answer(self, caller: Caller, turn: Turn) -> Answer:
        while True:
            self.check(caller)
            asked = time.monotonic()
            answer = self._leader.answer(caller.session, turn, asked)
            self._flush()  # the time alone may have decided something
            if answer:
                return answer
            self.lock.wait(min(self._leader.sequencer.patience(caller.session), POLL_SECONDS))
            self.meter.add("waiting_seconds", time.monotonic() - asked)

    def _flush(self) -> None:
        """Carries out what has been decided."""
        leader = self._leader
        with self.failing("updating the weights"):
            while self.is_serving and (decided := leader.drain(time.monotonic())):
                # The others get them first, so that all shards work at the same time.
                if self.followers:
                    self.followers.publish(pb.Log(commits=map(messages.encode_commit, decided)))
                for commit in decided:
                    self._carry_out(commit)
        if leader.news != self._news:
            self._news = leader.news
            self.lock.notify_all()

    def _carry_out(self, commit: commits.Commit) -> None:
        self.apply(commit)
        if isinstance(commit, commits.Measure):
            self._leader.add_norm(0, self.shard.rule.squared_norm())
        elif isinstance(commit, commits.Save):
            saved, points = self._leader.take_save_point(self.shard.commit)
            part = node_pb2.CheckpointPart(
                progress=messages.encode_progress(self.plan, saved.position),
                last=saved.last,
                complete=saved.complete,
                stopped=saved.stopped,
                points=map(encode_point, points),
            )
            self.save(commit, part, {POSITION_KEY: saved.position.to_json()})
