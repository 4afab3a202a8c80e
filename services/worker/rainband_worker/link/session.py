"""A worker's streams to all shards of one placement, and the turns that it takes on them."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from rainband.security import Security
from rainband.spec import RunSpec
from rainband.tensors.codecs import push_codec
from rainband.tensors.layout import Layout
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import Placement
from rainband.v1.run_pb2 import Point
from rainband_worker.link.downlink import Destination
from rainband_worker.link.results import Number
from rainband_worker.link.stopwatch import Stopwatch
from rainband_worker.link.stream import ShardStream
from rainband_worker.link.uplink import Uplink


class Session:
    """Every method that talks raises SessionLost if a stream ends. One thread at a time."""

    def __init__(
        self, placement: Placement, layout: Layout, spec: RunSpec, security: Security
    ) -> None:
        self.generation = placement.generation
        self.shards = count = len(placement.addresses)
        self._layout = layout
        self._collects_stats = spec.collect_stats
        self._streams = [
            ShardStream(address, layout.shard(shard, count), security)
            for shard, address in enumerate(placement.addresses)
        ]
        self.stopwatch = Stopwatch()
        self.uplink = Uplink(self._streams, push_codec(spec), self.stopwatch)
        self._readers = ThreadPoolExecutor(count)
        self._have: list[int | None] = [None] * count
        self._sequence = 0
        self._waiting = False
        self.version = 0
        """Of the weights last pulled from shard 0."""
        self.pulls_exactly = False
        self.live_workers = 1
        self.work = pb.Work()
        self.leased: deque[int] = deque()
        """The batches of `work` that are still to do."""
        self.notes: deque[tuple[int, Mapping[str, Number]]] = deque()
        """By step, from `run.log`. They go with the next turn."""
        self.evaluations: deque[Point] = deque()
        """Those that the run has finished, for the caller to take."""
        self.while_waiting: Callable[[], None] = lambda: None

    @property
    def shares_memory(self) -> bool:
        return all(stream.shares_memory for stream in self._streams if stream.span.size)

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

    def turn(self, turn: pb.Turn, into: Destination | None = None) -> pb.Reply:
        """A push is of what the uplink has sent. With `into`, it pulls what has changed."""
        staging = turn.HasField("push") and not turn.push.diverged
        with self.stopwatch.timing("network"):
            leader, *followers = self._streams
            fetches = self._fetches(into) if into else [None] * len(self._streams)
            if staging:
                self._stage(turn.push)
            if fetches[0]:
                turn.fetch.CopyFrom(fetches[0])
            if self._collects_stats:
                turn.stats.CopyFrom(self.stopwatch.read())
            for step, values in [self.notes.popleft() for _ in range(len(self.notes))]:
                turn.notes.add(step=step, values={k: float(v) for k, v in values.items()})
            leader.send(pb.TrainRequest(turn=turn))
            if turn.want == pb.WANT_WORK:
                self.while_waiting()
            self._waiting, sent_at = True, time.perf_counter()
            reply = leader.read_reply()
            self._waiting = False
            self.stopwatch.waited(min(reply.held_seconds, time.perf_counter() - sent_at))
            self.live_workers = reply.live_workers
            self.evaluations.extend(reply.evaluations)
            if turn.want in (pb.WANT_WORK, pb.WANT_MORE):
                self.take(reply.work)
            if into or (staging and followers):
                pulls = [pb.Pull(commit=reply.commit, fetch=fetch) for fetch in fetches[1:]]
                replies = self._collect(reply, pulls, into or Destination({}))
                if into:
                    self._have, self.version = [each.version for each in replies], reply.version
            return reply

    def take(self, work: pb.Work) -> None:
        self.work, self.leased = work, deque(work.batches)

    def pull_snapshot(self, snapshot: int, into: Destination) -> bool:
        """False if the evaluation has been finished by others in the meantime."""
        with self.stopwatch.timing("network"):
            pulls = [
                pb.Pull(commit=snapshot, snapshot=snapshot, fetch=f) for f in self._fetches(into)
            ]
            self._streams[0].send(pb.TrainRequest(pull=pulls[0]))
            replies = self._collect(self._streams[0].read_reply(), pulls[1:], into)
        return all(reply.parts for reply in replies)

    def look_up(self, lookups: Sequence[pb.Lookup]) -> bytearray:
        """Takes one for each shard, and gives their rows back to back."""
        with self.stopwatch.timing("network"):
            asked = [
                (s, lookup) for s, lookup in zip(self._streams, lookups, strict=True) if lookup.ids
            ]
            for stream, lookup in asked:
                stream.send(pb.TrainRequest(lookup=lookup))
            rows = bytearray()
            for stream, _ in asked:
                size = len(rows) + sum(part.size for part in stream.read_reply().parts)
                while len(rows) < size:
                    rows += stream.read()[1]
            return rows

    def _fetches(self, into: Destination) -> list[pb.Fetch | None]:
        pairs = zip(self._streams, self._have, strict=True)
        return [
            pb.Fetch(have=have, exact=self.pulls_exactly, into=into.segments(stream))
            for stream, have in pairs
        ]

    def _stage(self, push: pb.Push) -> None:
        self._sequence += 1
        own, *others = self.uplink.seal()
        push.sequence = self._sequence
        push.parts.extend(own)
        for stream, theirs in zip(self._streams[1:], others, strict=True):
            stream.send(pb.TrainRequest(stage=pb.Stage(sequence=self._sequence, parts=theirs)))
        # Shard 0 commits on our word that the others have their shares.
        for stream in self._streams[1:]:
            stream.read_reply()

    def _collect(self, first: pb.Reply, pulls: list[pb.Pull], into: Destination) -> list[pb.Reply]:
        """Reads the parts of shard 0's reply while the other shards answer their pulls."""

        def finish(stream: ShardStream) -> pb.Reply:
            reply = stream.read_reply()
            into.receive(stream, reply, self.stopwatch)
            return reply

        leader, *followers = self._streams
        for stream, pull in zip(followers, pulls, strict=True):
            stream.send(pb.TrainRequest(pull=pull))
        if self.shares_memory:  # next to nothing arrives, so threads would only add delay
            into.receive(leader, first, self.stopwatch)
            return [first, *map(finish, followers)]
        others = [self._readers.submit(finish, stream) for stream in followers]
        try:
            into.receive(leader, first, self.stopwatch)
            return [first, *(future.result() for future in others)]
        except BaseException:
            self.close()
            wait(others)  # none may still be writing when the next session pulls
            raise
