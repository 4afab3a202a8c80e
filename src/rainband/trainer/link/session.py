"""A worker's streams to all shards of one placement, and the turns that it takes on them."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

from torch import Tensor

from rainband.job.blueprint import TensorSpec
from rainband.rpc.channels import CHUNK_BYTES
from rainband.security import Security
from rainband.spec import RunSpec
from rainband.tensors import wire
from rainband.tensors.codecs import push_codec
from rainband.tensors.flat import bytes_of
from rainband.tensors.layout import Layout
from rainband.tensors.pushes import push_to_stage
from rainband.tensors.rows import split_ids
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.means import MeanLink
from rainband.trainer.link.stopwatch import Stopwatch
from rainband.trainer.link.stream import ShardStream
from rainband.trainer.link.uplink import Uplink
from rainband.trainer.link.window import Window
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import Placement
from rainband.v1.run_pb2 import Point

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class SentTurn:
    """A turn that shard 0 has yet to answer."""

    turn: pb.Turn
    into: Destination | None


class Session:
    """Every method that talks raises SessionLost if a stream ends.

    It belongs to the thread that made it. The streams carry one request at a time, so that thread
    waits for whatever it has put `in_background` before it talks again. Any thread may `close`.
    """

    def __init__(
        self, placement: Placement, layout: Layout, spec: RunSpec, security: Security
    ) -> None:
        self.placement, self.generation = placement, placement.generation
        self.shards = count = len(placement.addresses)
        self._layout = layout
        self._collects_stats, self._wants_lanes = spec.collect_stats, spec.transport != "grpc"

        mode = spec.mode
        spans = [layout.shard(shard, count, placement.shares) for shard in range(count)]
        cuts = [layout.fragments(span, mode.fragment_count) for span in spans]
        self.fragment_spans = list(zip(*cuts, strict=True))
        """By fragment, and then by shard."""

        def connect() -> list[ShardStream]:
            return list(map(ShardStream, placement.addresses, spans, repeat(security), cuts))

        self._streams = connect()
        ShardStream.tie(self._streams)
        self._downstreams = connect() if mode.workers_step or mode.fragment_count else []
        """For what comes down while a push goes up."""
        self.means = MeanLink(self._downstreams if mode.workers_step else [])
        self.stopwatch, self._window = Stopwatch(), Window()
        self.uplink = Uplink(self._streams, push_codec(spec), self.stopwatch)
        self._have: list[int | None] = [None] * count
        self._sequence = 0
        self._waiting = self.is_closed = False
        self.version = 0
        """Of the weights last pulled from shard 0."""
        self.pulls_exactly = False
        self.hands_in = False
        """Each turn is to say that the generation is about to end."""
        self.live_workers = 1
        self.is_lead = False
        """As shard 0 last said."""
        self._notes: deque[tuple[int, list[str], Callable[[], list[float]]]] = deque()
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
        hello.wants_lane = self._wants_lanes
        reply = self._streams[0].greet(hello)
        hello.session, self.is_lead = reply.session, reply.is_lead
        del hello.points[:]

        def greet(shard: int, stream: ShardStream) -> None:
            (own := pb.Hello(shard=shard)).MergeFrom(hello)
            stream.greet(own)

        others = [*list(enumerate(self._streams))[1:], *enumerate(self._downstreams)]
        with ThreadPoolExecutor(len(others) or 1) as pool:  # each takes several round trips
            try:
                for greeting in [pool.submit(greet, *other) for other in others]:
                    greeting.result()
            except BaseException:
                self.close()
                raise
        lock = threading.Lock()
        for stream in self._streams:
            stream.pace(self._window, lock)

    def close(self) -> None:
        self.is_closed = True
        for stream in (*self._streams, *self._downstreams):
            stream.close()

    def idle_seconds(self) -> float:
        """For how long the shards have had all that we had to send, and kept us waiting."""
        latest = max(stream.last_traffic for stream in self._streams)
        return time.monotonic() - latest if self._waiting else 0.0

    def forget_weights(self) -> None:
        """The pulled weights have been changed, so the next pull must bring them again."""
        self._have = [None] * len(self._streams)

    def note(self, step: int, names: list[str], read: Callable[[], list[float]]) -> None:
        """From `run.log`. It goes with the next turn."""
        self._notes.append((step, names, read))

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
        self._downloads.shutdown()
        for stream in (*self._streams, *self._downstreams):
            stream.finish_writing()

    def turn(self, turn: pb.Turn, into: Destination | None = None) -> pb.Reply:
        return self.finish_turn(self.send_turn(turn, into))

    def send_turn(self, turn: pb.Turn, into: Destination | None = None) -> SentTurn:
        """A push is of what the uplink has sent. With `into`, it pulls what has changed."""
        self.settle()
        with self.stopwatch.timing("network"):
            fetches = self._fetches(into) if into else [None] * self.shards
            stages = [pb.Stage(fetch=fetch) for fetch in fetches[1:]]
            if push := push_to_stage(turn):
                self._name_parts(push, stages, turn.HasField("final_changes"))
            if fetches[0]:
                turn.fetch.CopyFrom(fetches[0])
            self._add_reports(turn)
            turn.hands_in = self.hands_in
            turn.with_stages = bool(stages and (into or push))
            for stream, stage in zip(self._streams[1:], stages, strict=True):
                if turn.with_stages:
                    stream.ask(pb.TrainRequest(stage=stage), into)
            self._streams[0].ask(pb.TrainRequest(turn=turn), into)
        return SentTurn(turn, into)

    def finish_turn(self, sent: SentTurn) -> pb.Reply:
        with self.stopwatch.timing("network"):
            self._waiting, since = True, time.perf_counter()
            reply = self._streams[0].reply()
            self._waiting = False
            self.stopwatch.waited(min(reply.held_seconds, time.perf_counter() - since))
            self.live_workers, self.is_lead = reply.live_workers, reply.is_lead
            self._evaluations.extend(reply.evaluations)
            others = [stream.reply() for stream in self._streams[1:] if sent.turn.with_stages]
            if sent.into:
                sent.into.flush()
                self._have = [each.version for each in (reply, *others)]
                self.version = reply.version
            return reply

    def pull_snapshot(self, snapshot: int, into: Destination) -> bool:
        """False if the evaluation has been finished by others in the meantime."""
        self.settle()
        with self.stopwatch.timing("network"):
            for stream, fetch in zip(self._streams, self._fetches(into), strict=True):
                pull = pb.Pull(commit=snapshot, snapshot=snapshot, fetch=fetch)
                stream.ask(pb.TrainRequest(pull=pull), into)
            replies = [stream.reply() for stream in self._streams]
            into.flush()
        return all(reply.parts for reply in replies)

    def pull_fragments(self, carry: pb.Carry, into: Destination) -> Future[float]:
        """Once their round is over, whatever else is under way. Gives the transfer's seconds."""

        def pull() -> float:
            leader, *followers = self._downstreams
            request = pb.TrainRequest(pull=pb.Pull(fragments=carry.fragments))
            leader.ask(pb.TrainRequest(pull=pb.Pull(round=carry.round)))
            leader.ask(request, into)
            request.pull.commit, started = leader.reply().commit, time.perf_counter()
            for stream in followers:
                stream.ask(request, into)
            for stream in self._downstreams:
                stream.reply()
            into.flush()
            return time.perf_counter() - started

        return self._downloads.submit(pull)

    def look_up(
        self, number: int, table: TensorSpec, ids: Tensor, snapshot: int | None
    ) -> bytearray:
        """The rows with these sorted ids, back to back."""
        self.settle()
        with self.stopwatch.timing("network"):
            shares = zip(self._streams, ids.split(split_ids(table, ids, self.shards)), strict=True)
            asked = [(stream, share, Destination({})) for stream, share in shares if len(share)]
            for stream, share, into in asked:
                lookup = pb.Lookup(table=number, ids=bytes(bytes_of(share)), snapshot=snapshot)
                stream.ask(pb.TrainRequest(lookup=lookup), into)
            for stream, _, _ in asked:
                stream.reply()
            return bytearray().join(into.blobs.get(wire.ROWS, b"") for _, _, into in asked)

    def send_outputs(self, data: bytes) -> None:
        """Those of the scores that the next turn will hand in."""
        for start in range(0, len(data), CHUNK_BYTES):
            self._carry(pb.Outputs(data=data[start : start + CHUNK_BYTES]))

    def read_outputs(self, snapshot: int) -> bytes | None:
        """All of an evaluation's. None if another worker has scored them in the meantime."""
        data = bytearray()
        while (reply := self._carry(pb.Outputs(snapshot=snapshot, offset=len(data)))).outputs:
            data += reply.outputs
        return bytes(data) if reply.HasField("outputs") else None

    def _carry(self, outputs: pb.Outputs) -> pb.Reply:
        self.settle()
        with self.stopwatch.timing("network"):
            self._streams[0].ask(pb.TrainRequest(outputs=outputs))
            return self._streams[0].reply()

    def _fetches(self, into: Destination) -> list[pb.Fetch | None]:
        fetches: list[pb.Fetch | None] = []
        for stream, have in zip(self._streams, self._have, strict=True):
            names = {part: stream.segment_for(flat) for part, flat in into.flats.items()}
            shared = {part: name for part, name in names.items() if name}
            fetches.append(pb.Fetch(have=have, exact=self.pulls_exactly, into=shared))
        return fetches

    def _name_parts(self, push: pb.Push, stages: Sequence[pb.Stage], is_final: bool) -> None:
        self._sequence += 1
        own, *others = self.uplink.seal()
        push.sequence = self._sequence
        push.parts.extend(own)
        for stage, parts in zip(stages, others, strict=True):
            stage.sequence, stage.is_final_changes = self._sequence, is_final
            stage.parts.extend(parts)

    def _add_reports(self, turn: pb.Turn) -> None:
        if self._collects_stats:
            turn.stats.CopyFrom(self.stopwatch.read())
            turn.stats.sent_bytes = self._window.delivered
            turn.stats.sending_seconds = self._window.busy_seconds
        for step, names, read in [self._notes.popleft() for _ in range(len(self._notes))]:
            turn.notes.add(step=step, values=dict(zip(names, read(), strict=True)))
