"""Every shard but the first: stages pushes, and applies shard 0's commits as they come."""

import threading
import time
from contextlib import closing

from rainband.errors import RainbandError, StateError
from rainband.job.position import RunPosition
from rainband.tensors import wire
from rainband.tensors.stream import Stream, StreamEnded
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide import commits
from rainband_ps.serve import messages
from rainband_ps.serve.host import Caller, ServerContext, ShardHost
from rainband_ps.state.publisher import Outgoing

_CONNECT_SECONDS = 20.0


class FollowerHost(ShardHost):
    def __init__(self, assignment: node_pb2.ShardAssignment, context: ServerContext) -> None:
        super().__init__(assignment, context)
        self._leader: Stream | None = None

    def stage(self, caller: Caller, stage: pb.Stage) -> Outgoing | None:
        """This shard's part in a turn, which lasts until shard 0 has answered it."""
        if stage.sequence:
            with self.lock:
                self.check(caller)
                self.shard.stage(caller.session, stage.sequence, stage.parts, stage.last_word)
            self._tell(staged=pb.Staged(session=caller.session, sequence=stage.sequence))
        self.await_signals(caller, 1)
        with self.lock:
            self.check(caller)
            return self.let_go(caller, stage.fetch if stage.HasField("fetch") else None)

    def close(self) -> None:
        super().close()
        if self._leader:
            self._leader.cancel()

    def _open(self, caller: Caller, hello: pb.Hello) -> pb.Reply:
        self.wait(caller, lambda: self.shard.commit >= hello.session)
        caller.session = hello.session
        return pb.Reply()

    def _begin(self, position: RunPosition) -> None:
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        deadline = time.monotonic() + _CONNECT_SECONDS
        with self.failing("following shard 0"):
            while not self.closed.is_set():
                try:
                    self._read_log()
                except StreamEnded:
                    return  # the generation is over, as the coordinator is about to tell us
                except RainbandError as error:
                    # The log is sent once, so a link that breaks later means a rollback.
                    has_broken = self.shard.commit or isinstance(error, StateError)
                    if has_broken or time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)

    def _read_log(self) -> None:
        assignment = self.assignment
        hello = pb.Hello(run_id=assignment.run_id, generation=self.generation)
        hello.follower, hello.wants_lane = assignment.shard, self.plan.spec.transport != "grpc"
        self._leader = Stream(assignment.placement.addresses[0], self.security)
        with closing(self._leader) as leader:
            leader.greet(hello)
            while not self.closed.is_set():
                log = leader.read()[0].log
                if log.commits:
                    with self.lock:
                        for message in log.commits:
                            self._carry_out(messages.decode_commit(message))
                        self.lock.notify_all()
                for session in log.answered:
                    self.signal(session)

    def _carry_out(self, commit: commits.Commit) -> None:
        self.apply(commit)
        if isinstance(commit, commits.Measure):
            self._tell(norm=pb.SquaredNorm(blocks=self.shard.rule.squared_norm()))
        elif isinstance(commit, commits.Save):
            self.save(commit, node_pb2.CheckpointPart(), {})

    def _tell(self, staged: pb.Staged | None = None, norm: pb.SquaredNorm | None = None) -> None:
        assert self._leader is not None  # or no session would have opened
        self._leader.send(wire.frame(pb.TrainRequest(staged=staged, norm=norm)))
