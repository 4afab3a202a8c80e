"""Every shard but the first: stages pushes, and applies shard 0's commits as they come."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing

from rainband.errors import AuthError, RainbandError, SpecError
from rainband.job.position import RunPosition
from rainband.rpc import tokens
from rainband.tensors import wire
from rainband.tensors.stream import Stream, StreamEnded
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.centre.publisher import Outgoing
from rainband_ps.serve.backlog import Backlog
from rainband_ps.serve.base import Caller, ServerContext
from rainband_ps.serve.host import ShardHost

_PATIENCE_SECONDS = 90.0
"""For a link to shard 0 that does not work. Giving up may cost a rollback."""
_RETRY_SECONDS = 0.1
_ENTRIES_UNANSWERED = 256
"""After so many with no word, shard 0 is told that it need not keep them."""


class FollowerHost(ShardHost):
    def __init__(self, assignment: node_pb2.ShardAssignment, context: ServerContext) -> None:
        super().__init__(assignment, context)
        self._leader: Stream | None = None
        self._telling = threading.Lock()
        self._backlog: Backlog[pb.Word] = Backlog()
        self._heard = self._answered = 0
        """The log's entries that have been carried out; and of those, what shard 0 knows of."""
        self._outage: tuple[float, str] | None = None
        """Since when shard 0 has been out of reach, and why."""
        self._attached_at = 0.0

    def stage(self, caller: Caller, stage: pb.Stage) -> Outgoing | None:
        """This shard's part in a turn, which lasts until shard 0 has answered it."""
        if stage.sequence:
            with self.lock:
                self.check(caller)
                self.shard.stage(
                    caller.session, stage.sequence, stage.parts, stage.is_final_changes
                )
            self._tell(pb.Word(staged=pb.Staged(session=caller.session, sequence=stage.sequence)))
        self.await_signals(caller, 1)
        with self.lock:
            self.check(caller)
            return self.let_go(caller, stage.fetch if stage.HasField("fetch") else None)

    def close(self) -> None:
        super().close()
        if self._leader:
            self._leader.cancel()

    def report(self, first: bool) -> node_pb2.ShardReport:
        """Time in which the coordinator was away too does not count: it may be the same cut."""
        now, outage = time.monotonic(), self._outage
        self._attached_at = now if first else self._attached_at
        if outage and now > max(outage[0], self._attached_at) + _PATIENCE_SECONDS:
            self.fail(f"following shard 0: {outage[1]}", fatal=False)
        return super().report(first)

    def _open(self, caller: Caller, hello: pb.Hello) -> pb.Reply:
        self.wait(caller, lambda: self.shard.commit >= hello.session)
        caller.session = hello.session
        return pb.Reply()

    def _begin(self, position: RunPosition) -> None:
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        with self.failing("following shard 0"):
            for log in self._entries():
                if log.commits:
                    with self.lock:
                        for commit in log.commits:
                            self._carry_out(commit)
                        self.lock.notify_all()
                for session in log.answered:
                    self.signal(session)
                with self._telling:
                    self._heard = log.count or self._heard
                    self._backlog.forget_up_to(log.heard)
                if self._heard >= self._answered + _ENTRIES_UNANSWERED:
                    self._tell(pb.Word())

    def _entries(self) -> Iterator[pb.Log]:
        """Each once and in order, on as many streams as that takes."""
        security = tokens.with_pass(self.security, self.assignment.credential, self.generation)
        while self.is_serving:
            try:
                with closing(Stream(self.assignment.placement.addresses[0], security)) as stream:
                    self._greet(stream)
                    while self.is_serving:
                        yield stream.read()[0].log
            except StreamEnded:
                return  # the generation is over, as the coordinator is about to tell us
            except (AuthError, SpecError):
                raise
            except RainbandError as error:
                self._outage = self._outage or (time.monotonic(), str(error))
                time.sleep(_RETRY_SECONDS)

    def _greet(self, stream: Stream) -> None:
        assignment = self.assignment
        hello = pb.Hello(run_id=assignment.run_id, generation=self.generation, heard=self._heard)
        hello.follower, hello.wants_lane = assignment.shard, self.plan.spec.transport != "grpc"
        stream.greet(hello)
        with self._telling:
            self._leader, self._outage = stream, None
            for word in self._backlog.unheard:
                stream.send(wire.frame(pb.TrainRequest(word=word)))

    def _carry_out(self, commit: pb.Commit) -> None:
        self.apply(commit)
        if commit.HasField("measure"):
            self._tell(pb.Word(norm=pb.SquaredNorm(blocks=self.shard.rule.squared_norm())))
        elif commit.HasField("save"):
            self.save(commit.save, node_pb2.CheckpointPart(), {})

    def _tell(self, word: pb.Word) -> None:
        with self._telling:
            word.heard = self._answered = self._heard
            self._backlog.add(word)
            assert self._leader is not None  # or no entry would have come
            self._leader.send(wire.frame(pb.TrainRequest(word=word)))
