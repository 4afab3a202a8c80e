"""A worker's streams to all shards of one placement, and the turns that it takes on them."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

from torch import Tensor

from rainband.job.blueprint import TensorSpec
from rainband.rpc.channels import CHUNK_BYTES
from rainband.security import Security
from rainband.spec import RunSpec
from rainband.tensors.codecs import push_codec, unpacked
from rainband.tensors.flat import bytes_of
from rainband.tensors.layout import Layout
from rainband.tensors.rows import split_ids
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import Placement
from rainband.v1.run_pb2 import Point
from rainband_worker.link.downlink import Destination
from rainband_worker.link.means import MeanLink
from rainband_worker.link.results import Number
from rainband_worker.link.stopwatch import Stopwatch
from rainband_worker.link.stream import ShardStream
from rainband_worker.link.uplink import Uplink
from rainband_worker.link.window import Window

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class SentTurn:
    """A turn that shard 0 has yet to answer."""

    turn: pb.Turn
    into: Destination | None
    pulls: Sequence[pb.Fetch | None]
    """What to ask of the other shards then, if they need asking."""


class Session:
    """Every method that talks raises SessionLost if a stream ends.

    It belongs to the thread that made it. The streams carry one request at a time, so that thread
    waits for whatever it has put `in_background` before it talks again. Any thread may `close`.
    """

    def __init__(
        self, placement: Placement, layout: Layout, spec: RunSpec, security: Security
    ) -> None:
        self.generation = placement.generation
        self.shards = count = len(placement.addresses)
        self._layout = layout
        self._collects_stats = spec.collect_stats

        mode = spec.mode
        spans = [layout.shard(shard, count, placement.shares) for shard in range(count)]
        cuts = [layout.fragments(span, mode.fragment_count) for span in spans]
        self.fragment_spans = list(zip(*cuts, strict=True))
        """By fragment, and then by shard."""

        def connect() -> list[ShardStream]:
            return list(map(ShardStream, placement.addresses, spans, repeat(security), cuts))

        self._streams = connect()
        self._downstreams = connect() if mode.workers_step or mode.fragment_count else []
        """For what comes down while a push goes up."""
        self.means = MeanLink(self._downstreams if mode.workers_step else [])
        self.stopwatch, self._window = Stopwatch(), Window()
        self.uplink = Uplink(self._streams, push_codec(spec), self.stopwatch)
        self._readers = ThreadPoolExecutor(count)
        self._have: list[int | None] = [None] * count
        self._sequence = 0
        self._waiting = self.is_closed = False
        self.version = 0
        """Of the weights last pulled from shard 0."""
        self.pulls_exactly = False
        self.live_workers = 1
        self.is_lead: bool | None = None
        """As shard 0 last said. One of the first release does not."""
        self._notes: deque[tuple[int, Mapping[str, Number]]] = deque()
        self._evaluations: deque[Point] = deque()
        self._owner = threading.get_ident()
        self._background, self._downloads = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._last_task: Future[Any] | None = None

    @property
    def shares_memory(self) -> bool:
        return all(stream.shares_memory for stream in self._streams if stream.span.size)

    @property
    def round_trip_seconds(self) -> float:
        """The shortest so far; 0 until a push has crossed a network."""
        return self._window.round_trip if math.isfinite(self._window.round_trip) else 0.0

    @property
    def is_awaited(self) -> bool:
        """A read of a downstream counts only if it holds up training, as it may be awaiting us."""
        return self.stopwatch.is_on_network or any(stream.is_awaited for stream in self._streams)

    def open(self, hello: pb.Hello) -> None:
        hello.generation, hello.layout_checksum = self.generation, self._layout.checksum
        hello.reads_packed = True
        self._streams[0].send(pb.TrainRequest(hello=hello))
        replies = [self._streams[0].read_reply()]
        hello.session = replies[0].session
        self._hear(replies[0])
        del hello.points[:]
        others = [*list(enumerate(self._streams))[1:], *enumerate(self._downstreams)]
        for shard, stream in others:
            hello.shard = shard
            stream.send(pb.TrainRequest(hello=hello))
        replies += [stream.read_reply() for _, stream in others]
        self.uplink.takes_amendments = replies[0].gives_receipts  # one release brought both
        if not all(reply.reads_packed for reply in replies):
            self.uplink.codec = unpacked(self.uplink.codec)
        lock = threading.Lock()
        for stream, reply in zip(self._streams, replies, strict=False):
            if reply.gives_receipts:
                stream.pace(self._window, lock)

    def close(self) -> None:
        self.is_closed = True
        for stream in (*self._streams, *self._downstreams):
            stream.close()

    def idle_seconds(self) -> float:
        """For how long shard 0 has had all that we had to send, and kept us waiting."""
        return time.monotonic() - self._streams[0].last_traffic if self._waiting else 0.0

    def forget_weights(self) -> None:
        """The pulled weights have been changed, so the next pull must bring them again."""
        self._have = [None] * len(self._streams)

    def note(self, step: int, values: Mapping[str, Number]) -> None:
        """From `run.log`. It goes with the next turn."""
        self._notes.append((step, values))

    def new_evaluations(self) -> Iterator[Point]:
        """Those that the run has finished since the last call."""
        while self._evaluations:
            yield self._evaluations.popleft()

    def in_background(self, task: Callable[[], T]) -> Future[T]:
        """For turns that training need not wait for. They are taken in order."""
        self._last_task = future = self._background.submit(task)
        return future

    def settle(self) -> None:
        """Waits for the tasks in the background. Their errors stay in their futures."""
        if self._last_task and threading.get_ident() == self._owner:
            wait([self._last_task])
            self._last_task = None

    def finish_writing(self) -> None:
        """After `close`. Nothing may still be writing when the next session pulls."""
        self.settle()
        self.means.settle()
        self._downloads.shutdown()

    def turn(self, turn: pb.Turn, into: Destination | None = None) -> pb.Reply:
        return self.finish_turn(self.send_turn(turn, into))

    def send_turn(self, turn: pb.Turn, into: Destination | None = None) -> SentTurn:
        """A push is of what the uplink has sent. With `into`, it pulls what has changed."""
        self.settle()
        staging = turn.HasField("push") and not turn.push.diverged
        with self.stopwatch.timing("network"):
            first, *others = self._fetches(into) if into else [None] * self.shards
            if staging:
                self._stage(turn.push, turn.last_word)
            if first:
                turn.fetch.CopyFrom(first)
            if self._collects_stats:
                turn.stats.CopyFrom(self.stopwatch.read())
                turn.stats.sent_bytes = self._window.delivered
                turn.stats.sending_seconds = self._window.busy_seconds
            for step, values in [self._notes.popleft() for _ in range(len(self._notes))]:
                turn.notes.add(step=step, values={k: float(v) for k, v in values.items()})
            self._streams[0].send(pb.TrainRequest(turn=turn))
        return SentTurn(turn, into, others if into or staging else ())

    def finish_turn(self, sent: SentTurn) -> pb.Reply:
        with self.stopwatch.timing("network"):
            self._waiting, since = True, time.perf_counter()
            reply = self._streams[0].read_reply()
            self._waiting = False
            self.stopwatch.waited(min(reply.held_seconds, time.perf_counter() - since))
            self.live_workers = reply.live_workers
            self._hear(reply)
            self._evaluations.extend(reply.evaluations)
            if sent.into or sent.pulls:
                pulls = [pb.Pull(commit=reply.commit, fetch=fetch) for fetch in sent.pulls]
                replies = self._collect(self._streams, reply, pulls, sent.into or Destination({}))
                if sent.into:
                    self._have, self.version = [each.version for each in replies], reply.version
            return reply

    def pull_snapshot(self, snapshot: int, into: Destination) -> bool:
        """False if the evaluation has been finished by others in the meantime."""
        self.settle()
        with self.stopwatch.timing("network"):
            pulls = [
                pb.Pull(commit=snapshot, snapshot=snapshot, fetch=f) for f in self._fetches(into)
            ]
            self._streams[0].send(pb.TrainRequest(pull=pulls[0]))
            replies = self._collect(self._streams, self._streams[0].read_reply(), pulls[1:], into)
        return all(reply.parts for reply in replies)

    def pull_fragments(self, carry: pb.Carry, into: Destination) -> Future[float]:
        """Once their round is over, whatever else is under way. Gives the transfer's seconds."""

        def pull() -> float:
            leader, *followers = streams = self._downstreams
            leader.send(pb.TrainRequest(pull=pb.Pull(fragments=carry.fragments, round=carry.round)))
            reply, started = leader.read_reply(), time.perf_counter()
            pulls = [pb.Pull(fragments=carry.fragments, commit=reply.commit)] * len(followers)
            self._collect(streams, reply, pulls, into)
            return time.perf_counter() - started

        return self._downloads.submit(pull)

    def look_up(
        self, number: int, table: TensorSpec, ids: Tensor, snapshot: int | None
    ) -> bytearray:
        """The rows with these sorted ids, back to back."""
        self.settle()
        with self.stopwatch.timing("network"):
            shares = zip(self._streams, ids.split(split_ids(table, ids, self.shards)), strict=True)
            asked = [(stream, share) for stream, share in shares if len(share)]
            for stream, share in asked:
                lookup = pb.Lookup(table=number, ids=bytes(bytes_of(share)), snapshot=snapshot)
                stream.send(pb.TrainRequest(lookup=lookup))
            rows = bytearray()
            for stream, _ in asked:
                size = len(rows) + sum(part.size for part in stream.read_reply().parts)
                while len(rows) < size:
                    rows += stream.read()[1]
            return rows

    def send_outputs(self, data: bytes) -> None:
        """Those of the scores that the next turn will hand in."""
        for start in range(0, len(data), CHUNK_BYTES):
            self._carry(pb.Outputs(data=data[start : start + CHUNK_BYTES]))

    def read_outputs(self, snapshot: int) -> bytes | None:
        """All of an evaluation's. None if another worker has scored them in the meantime."""
        data = bytearray()
        while (reply := self._carry(pb.Outputs(snapshot=snapshot, offset=len(data)))).outputs:
            data += reply.outputs
        return None if reply.gone else bytes(data)

    def _carry(self, outputs: pb.Outputs) -> pb.Reply:
        self.settle()
        with self.stopwatch.timing("network"):
            self._streams[0].send(pb.TrainRequest(outputs=outputs))
            return self._streams[0].read_reply()

    def _hear(self, reply: pb.Reply) -> None:
        self.is_lead = reply.is_lead if reply.HasField("is_lead") else None

    def _fetches(self, into: Destination) -> list[pb.Fetch | None]:
        pairs = zip(self._streams, self._have, strict=True)
        return [
            pb.Fetch(have=have, exact=self.pulls_exactly, into=into.segments(stream))
            for stream, have in pairs
        ]

    def _stage(self, push: pb.Push, last_word: bool) -> None:
        self._sequence += 1
        own, *others = self.uplink.seal()
        push.sequence = self._sequence
        push.parts.extend(own)
        for stream, theirs in zip(self._streams[1:], others, strict=True):
            stage = pb.Stage(sequence=self._sequence, parts=theirs, last_word=last_word)
            stream.send(pb.TrainRequest(stage=stage))
        # Shard 0 commits on our word that the others have their shares.
        for stream in self._streams[1:]:
            stream.read_reply()

    def _collect(
        self, streams: list[ShardStream], first: pb.Reply, pulls: list[pb.Pull], into: Destination
    ) -> list[pb.Reply]:
        """Reads the parts of shard 0's reply while the other shards answer their pulls."""

        def finish(stream: ShardStream) -> pb.Reply:
            reply = stream.read_reply()
            into.receive(stream, reply, self.stopwatch)
            return reply

        leader, *followers = streams
        for stream, pull in zip(followers, pulls, strict=True):
            stream.send(pb.TrainRequest(pull=pull))
        # With shared memory next to nothing arrives, so threads would only add delay.
        if streams is self._streams and self.shares_memory:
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
