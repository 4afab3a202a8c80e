"""Shard 0: runs the sequencer for the workers' turns, and sends its commits to the others."""

import dataclasses
import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from queue import SimpleQueue
from typing import TypeVar

from rainband.errors import SpecError, StateError
from rainband.rpc.decode import encode_point
from rainband.v1 import node_pb2, run_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide import commits
from rainband_ps.decide.sequencer import Sequencer
from rainband_ps.decide.tally import RunPosition
from rainband_ps.decide.turns import Verdict
from rainband_ps.serve import messages
from rainband_ps.serve.host import POLL_SECONDS, Caller, ServerContext, ShardHost
from rainband_ps.state.publisher import Outgoing
from rainband_ps.state.restore import POSITION_KEY

T = TypeVar("T")

_POINTS_IN_DOUBT = 2_000
"""The newest points that were reported; they are sent again if the report may have been lost."""


class Leader(ShardHost):
    _sequencer: Sequencer

    def __init__(self, assignment: node_pb2.ShardAssignment, context: ServerContext) -> None:
        super().__init__(assignment, context)
        others = range(1, len(assignment.placement.addresses))
        self._logs: dict[int, SimpleQueue[pb.FollowResponse | None]] = {
            shard: SimpleQueue() for shard in others
        }
        self._following: set[int] = set()
        self._norms: dict[int, Iterable[float]] = {}
        self._news = 0
        self._reported: deque[run_pb2.Point] = deque(maxlen=_POINTS_IN_DOUBT)

    def turn(self, caller: Caller, turn: pb.Turn) -> tuple[pb.Reply, Outgoing | None]:
        reply, session, arrived = pb.Reply(), caller.session, time.monotonic()
        with self.lock:
            sequencer = self._admit(caller)
            if turn.HasField("push"):
                push = messages.decode_push(turn.push)
                if not push.diverged:
                    self.shard.rule.check_push(push)
                    self.shard.stage(session, push.sequence, turn.push.parts)
                staleness = max(sequencer.version - push.version, 0)
                verdict = sequencer.push(session, push, time.monotonic())
                self.meter.staleness[staleness] += verdict == Verdict.ACCEPTED
                reply.verdict = messages.encode_verdict(verdict)
            if turn.HasField("stats"):
                turn.stats.name = sequencer.roster.members[session].name
                self.meter.workers[session] = turn.stats
            sequencer.score(session, [messages.decode_score(score) for score in turn.scores])
            for note in turn.notes:
                sequencer.tally.note(note.step, note.values)
            if turn.stop:
                sequencer.stop(time.monotonic())
            if turn.want == pb.WANT_WORK:
                sequencer.release(session)
                work = self._until(caller, lambda: sequencer.work(session, time.monotonic()))
                reply.work.CopyFrom(messages.encode_work(work))
            elif turn.want == pb.WANT_EXCHANGE:
                self._until(caller, lambda: sequencer.may_exchange(session))
            if turn.want == pb.WANT_MORE or turn.lease_ahead:
                reply.work.CopyFrom(messages.encode_work(sequencer.more(session, time.monotonic())))
            self._flush()
            self.check(caller)
            reply.commit, reply.live_workers = sequencer.log.length, len(sequencer.roster.members)
            unseen = sequencer.tally.evaluations[caller.evaluations_seen :]
            reply.evaluations.extend(map(encode_point, unseen))
            caller.evaluations_seen += len(unseen)
            outgoing = self.let_go(caller, turn.fetch if turn.HasField("fetch") else None)
        reply.held_seconds = time.monotonic() - arrived
        return reply, outgoing

    def leave(self, caller: Caller) -> None:
        if caller.session:
            with self.lock:
                self._sequencer.close(caller.session)
                self._flush()

    def log_for(self, shard: int) -> Iterator[pb.FollowResponse]:
        """Every commit from the first on. It can be read only once."""
        with self.lock:
            if shard not in self._logs or shard in self._following:
                raise SpecError(f"shard {shard} cannot follow this generation")
            self._following.add(shard)
        return iter(self._logs[shard].get, None)

    def end_log(self, shard: int) -> None:
        self._logs[shard].put(None)

    def add_norm(self, shard: int, blocks: Iterable[float]) -> None:
        with self.lock:
            self._norms[shard] = blocks
            self._flush()

    def reassign(self, assignment: node_pb2.ShardAssignment) -> None:
        with self.lock:
            super().reassign(assignment)
            if self.ready:
                self._obey()

    def close(self) -> None:
        super().close()
        for shard in self._logs:
            self.end_log(shard)

    def report(self, first: bool) -> node_pb2.ShardReport:
        report = super().report(first)
        if not self.ready:
            report.reason = "loading the weights onto the servers"
        # Reports are heartbeats too, so they do not wait for a long update to finish.
        elif self.lock.acquire(timeout=POLL_SECONDS):
            try:
                sequencer = self._sequencer
                report.progress.CopyFrom(messages.encode_progress(self.plan, sequencer.position()))
                report.points.extend(self._take_points(again=first))
                report.reason = sequencer.reason(time.monotonic())
            finally:
                self.lock.release()
        return report

    def _open(self, caller: Caller, hello: pb.Hello) -> pb.Reply:
        caller.session = self._sequencer.open(hello.seat, hello.worker, time.monotonic())
        caller.evaluations_seen = len(self._sequencer.tally.evaluations)
        self._flush()
        return pb.Reply(session=caller.session, commit=self._sequencer.log.length)

    def _begin(self, position: RunPosition) -> None:
        pacing, winds_up = self.shard.rule.pacing, self.blueprint.winds_up
        self._sequencer = Sequencer(self.plan, pacing, position, time.monotonic(), winds_up)
        self._obey()

    def _obey(self) -> None:
        assignment, sequencer = self.assignment, self._sequencer
        sequencer.reseat(assignment.seats, assignment.last_seat)
        sequencer.saver.confirm(assignment.saved_commit)
        if assignment.halt == node_pb2.HALT_PAUSE:
            sequencer.pause()
        elif assignment.halt == node_pb2.HALT_STOP:
            sequencer.stop(time.monotonic())
        sequencer.save(assignment.save_step, time.monotonic())
        self._flush()

    def _admit(self, caller: Caller) -> Sequencer:
        self.check(caller)
        if caller.session not in self._sequencer.roster.members:
            raise StateError(f"session {caller.session} is closed")
        return self._sequencer

    def _until(self, caller: Caller, ask: Callable[[], T | None]) -> T:
        self._flush()
        while self._admit(caller) and not (answer := ask()):
            began = time.perf_counter()
            self.lock.wait(min(self._sequencer.patience(caller.session), POLL_SECONDS))
            self.meter.waiting_seconds += time.perf_counter() - began
        assert answer
        return answer

    def _flush(self) -> None:
        """Carries out the sequencer's decisions."""
        sequencer = self._sequencer
        with self.failing("updating the weights"):
            while not (self.failure or self.closed):
                if len(self._norms) > len(self._logs):
                    squared, self._norms = math.fsum(chain(*self._norms.values())), {}
                    sequencer.measured(math.sqrt(squared), time.monotonic())
                if not (decided := sequencer.log.drain()):
                    break
                # The others get them first, so that all shards work at the same time.
                for message in map(messages.encode_commit, decided if self._logs else ()):
                    for log in self._logs.values():
                        log.put(message)
                for commit in decided:
                    self._carry_out(commit)
        if sequencer.failure:
            self.fail(sequencer.failure, fatal=True)
        if sequencer.news != self._news:
            self._news = sequencer.news
            self.lock.notify_all()

    def _carry_out(self, commit: commits.Commit) -> None:
        self.apply(commit)
        if isinstance(commit, commits.Measure):
            self._norms[0] = self.shard.rule.squared_norm()
        elif isinstance(commit, commits.Save):
            point = self._sequencer.saver.points.pop(self.shard.commit)
            part = node_pb2.CheckpointPart(
                progress=messages.encode_progress(self.plan, point.position),
                last=point.last,
                complete=point.complete,
                stopped=point.stopped,
                points=self._points_since_last_save(),
            )
            self.save(commit, part, {POSITION_KEY: json.dumps(dataclasses.asdict(point.position))})

    def _points_since_last_save(self) -> list[run_pb2.Point]:
        """A checkpoint brings its points, since no rollback will compute them again."""
        points = [*self._reported, *map(encode_point, self._sequencer.tally.points)]
        self._reported.clear()
        return points

    def _take_points(self, again: bool) -> list[run_pb2.Point]:
        unsent = self._sequencer.tally.points
        fresh = [encode_point(point) for point in unsent]
        unsent.clear()
        points = [*self._reported, *fresh] if again else fresh
        self._reported.extend(fresh)
        return points
