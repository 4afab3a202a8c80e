"""A worker's streams to all shards of one placement, and the turns that it takes on them."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Protocol

from rainband import wire
from rainband.layout import Layout
from rainband.security import Security
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import Placement
from rainband_worker.stream import ShardStream

_UNCUT = (wire.BUFFERS, wire.EXTRAS)


class Targets(Protocol):
    def __call__(self, part: str, size: int, /) -> memoryview:
        """Where a pulled part goes: all of it, of which each shard fills its share."""


class Session:
    """Every method that talks raises SessionLost if a stream ends."""

    def __init__(self, placement: Placement, layout: Layout, security: Security) -> None:
        self.generation = placement.generation
        count = len(placement.addresses)
        self._layout = layout
        self._spans = [layout.shard(shard, count) for shard in range(count)]
        self._streams = [ShardStream(address, security) for address in placement.addresses]
        self._readers = ThreadPoolExecutor(count)
        self._have: list[int | None] = [None] * count
        self._sequence = 0
        self._waiting = False
        self.version = 0
        """Of the weights last pulled from shard 0."""
        self.live_workers = 1
        self.work = pb.Work()
        self.leased: deque[int] = deque()
        """The batches of `work` that are still to do."""
        self.while_waiting: Callable[[], None] = lambda: None

    def open(self, run_id: str, seat: int, worker: str) -> None:
        hello = pb.Hello(
            run_id=run_id,
            generation=self.generation,
            seat=seat,
            worker=worker,
            layout_checksum=self._layout.checksum,
        )
        for shard, stream in enumerate(self._streams):
            hello.shard = shard
            stream.send(pb.TrainRequest(hello=hello))
            if shard == 0:
                hello.session = stream.read_reply().session
        for stream in self._streams[1:]:
            stream.read_reply()

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    def idle_seconds(self) -> float:
        """For how long shard 0 has had all that we had to send, and kept us waiting."""
        return time.monotonic() - self._streams[0].last_traffic if self._waiting else 0.0

    def forget_weights(self) -> None:
        """The pulled weights have been changed, so the next pull must bring them again."""
        self._have = [None] * len(self._streams)

    def turn(
        self,
        turn: pb.Turn,
        parts: Mapping[str, memoryview] | None = None,
        pull_into: Targets | None = None,
    ) -> pb.Reply:
        """Pushes `parts` with the turn, and pulls whatever has changed if given somewhere to."""
        leader, *followers = self._streams
        if parts:
            self._sequence += 1
            turn.push.sequence = self._sequence
            for shard, stream in enumerate(self._streams):
                sent = [
                    stream.send_part(name, self._share(shard, name, memory))
                    for name, memory in parts.items()
                    if shard == 0 or name not in _UNCUT
                ]
                if shard == 0:
                    turn.push.parts.extend(sent)
                else:
                    stage = pb.Stage(sequence=self._sequence, parts=sent)
                    stream.send(pb.TrainRequest(stage=stage))
            # Shard 0 commits on our word that the others have their shares.
            for stream in followers:
                stream.read_reply()
        if pull_into is not None:
            turn.fetch.CopyFrom(pb.Fetch(have=self._have[0]))
        leader.send(pb.TrainRequest(turn=turn))
        self.while_waiting()
        self._waiting = True
        reply = leader.read_reply()
        self._waiting = False
        self.live_workers = reply.live_workers
        if turn.want in (pb.WANT_WORK, pb.WANT_MORE):
            self.work, self.leased = reply.work, deque(reply.work.batches)
        if pull_into is not None:
            pulls = [pb.Pull(commit=reply.commit, fetch=pb.Fetch(have=v)) for v in self._have[1:]]
            self._have = [each.version for each in self._collect(reply, pulls, pull_into)]
            self.version = reply.version
        elif parts:
            for stream in followers:
                stream.send(pb.TrainRequest(pull=pb.Pull(commit=reply.commit)))
            for stream in followers:
                stream.read_reply()
        return reply

    def pull_snapshot(self, snapshot: int, into: Targets) -> bool:
        """False if the evaluation has been finished by others in the meantime."""
        pull = pb.Pull(commit=snapshot, snapshot=snapshot)
        leader, *followers = self._streams
        leader.send(pb.TrainRequest(pull=pull))
        replies = self._collect(leader.read_reply(), [pull] * len(followers), into)
        return all(reply.parts for reply in replies)

    def _collect(self, first: pb.Reply, pulls: list[pb.Pull], into: Targets) -> list[pb.Reply]:
        """Reads the parts of shard 0's reply while the other shards answer their pulls."""

        def target(shard: int, name: str, size: int) -> memoryview:
            return self._share(shard, name, into(name, size))

        def pull(shard: int, request: pb.Pull) -> pb.Reply:
            stream = self._streams[shard]
            stream.send(pb.TrainRequest(pull=request))
            reply = stream.read_reply()
            stream.read_parts(reply, partial(target, shard))
            return reply

        others = [self._readers.submit(pull, *each) for each in enumerate(pulls, start=1)]
        try:
            self._streams[0].read_parts(first, partial(target, 0))
            return [first, *(future.result() for future in others)]
        except BaseException:
            self.close()
            wait(others)  # none may still be writing when the next session pulls
            raise

    def _share(self, shard: int, name: str, memory: memoryview) -> memoryview:
        span = self._spans[shard]
        return memory if name in _UNCUT else memory[span.start : span.start + span.size]
