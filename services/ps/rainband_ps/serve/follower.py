"""Every shard but the first: stages pushes, and applies shard 0's commits as they come."""

import threading
import time
from queue import SimpleQueue

import grpc

from rainband.errors import StateError
from rainband.job.position import RunPosition
from rainband.rpc.channels import error_of, open_channel
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband.v1.shard_pb2_grpc import ShardServiceStub
from rainband_ps.decide import commits
from rainband_ps.serve import messages
from rainband_ps.serve.host import Caller, ServerContext, ShardHost

_CONNECT_SECONDS = 20.0


class FollowerHost(ShardHost):
    def __init__(self, assignment: node_pb2.ShardAssignment, context: ServerContext) -> None:
        super().__init__(assignment, context)
        self._leader = assignment.placement.addresses[0]
        self._channel = open_channel(self._leader, self.security)

    def stage(self, caller: Caller, stage: pb.Stage) -> None:
        with self.lock:
            self.check(caller)
            self.shard.stage(caller.session, stage.sequence, stage.parts, stage.last_word)

    def close(self) -> None:
        super().close()
        self._channel.close()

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
                    return  # the generation is over, as the coordinator is about to tell us
                except grpc.RpcError as failure:
                    # The log is sent once, so a link that breaks later means a rollback.
                    error = error_of(failure, f"the server at {self._leader}")
                    has_broken = self.shard.commit or isinstance(error, StateError)
                    if has_broken or time.monotonic() > deadline:
                        raise error from None
                    time.sleep(0.1)

    def _read_log(self) -> None:
        assignment = self.assignment
        requests: SimpleQueue[pb.FollowRequest | None] = SimpleQueue()
        hello = pb.Hello(
            run_id=assignment.run_id, generation=self.generation, shard=assignment.shard
        )
        requests.put(pb.FollowRequest(hello=hello))
        try:
            for message in ShardServiceStub(self._channel).Follow(iter(requests.get, None)):
                commit = messages.decode_commit(message)
                with self.lock:
                    self.apply(commit)
                    if isinstance(commit, commits.Measure):
                        norm = pb.SquaredNorm(blocks=self.shard.rule.squared_norm())
                        requests.put(pb.FollowRequest(norm=norm))
                    elif isinstance(commit, commits.Save):
                        self.save(commit, node_pb2.CheckpointPart(), {})
                    self.lock.notify_all()
        finally:
            requests.put(None)
