"""A worker's turns: each hands something in to shard 0, and is answered with what to do next."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from rainband.spec import RunSpec
from rainband.tensors.codecs import push_codec
from rainband.tensors.pushes import push_to_stage
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.means import MeanLink
from rainband.trainer.link.stopwatch import Stopwatch
from rainband.trainer.link.streams import Streams
from rainband.trainer.link.uplink import Uplink
from rainband.v1 import shard_pb2 as pb
from rainband.v1.run_pb2 import Point

T = TypeVar("T")


class Shard(Protocol):
    """A stream to a server, or what answers in its place when there is no cluster."""

    def ask(self, request: pb.TrainRequest, into: Destination | None = None) -> None: ...

    def reply(self) -> pb.Reply: ...


@dataclass(frozen=True, slots=True)
class SentTurn:
    """A turn that shard 0 has yet to answer."""

    turn: pb.Turn
    into: Destination | None


class Session:
    """Every method that talks raises SessionLost if a stream ends. Its leases end with it.

    It belongs to the thread that made it. The streams carry one request at a time, so that thread
    waits for whatever it has put `in_background` before it talks again. Any thread may `close`.
    """

    def __init__(self, spec: RunSpec, shard_0: Shard, streams: Streams) -> None:
        self.shard_0, self.streams, self._others = shard_0, streams, streams.main[1:]
        self.stopwatch = Stopwatch()
        self.uplink = Uplink(streams.main, push_codec(spec), self.stopwatch)
        self.means = MeanLink(streams.second)
        self.downloads = ThreadPoolExecutor(1)
        """For the second streams, beside whatever the main ones are doing."""
        self.version = 0
        """Of the weights last pulled from shard 0."""
        self.pulls_exactly = self.is_closed = False
        self.hands_in = False
        """Each turn is to say that the generation is about to end."""
        self.live_workers, self.is_lead = 1, False
        """As shard 0 last said."""
        self._collects_stats = spec.collect_stats
        self._have: list[int | None] = [None] * len(streams.main)
        self._sequence, self._is_waiting = 0, False
        self._notes: deque[tuple[int, list[str], Callable[[], list[float]]]] = deque()
        self._evaluations: deque[Point] = deque()
        self._owner, self._background = threading.get_ident(), ThreadPoolExecutor(1)
        self._last_task: Future[Any] | None = None

    def turn(self, turn: pb.Turn, into: Destination | None = None) -> pb.Reply:
        return self.finish_turn(self.send_turn(turn, into))

    def send_turn(self, turn: pb.Turn, into: Destination | None = None) -> SentTurn:
        """A push is of what the uplink has sent. With `into`, it pulls what has changed."""
        with self.talking():
            stages = [pb.Stage() for _ in self._others]
            if into:
                own, *others = self.fetches(into)
                turn.fetch.CopyFrom(own)
                stages = [pb.Stage(fetch=fetch) for fetch in others]
            if push := push_to_stage(turn):
                self._name_parts(push, stages, turn.HasField("final_changes"))
            self._add_reports(turn)
            turn.hands_in = self.hands_in
            turn.with_stages = bool(stages and (into or push))
            for stream, stage in zip(self._others, stages, strict=True):
                if turn.with_stages:
                    stream.ask(pb.TrainRequest(stage=stage), into)
            self.shard_0.ask(pb.TrainRequest(turn=turn), into)
        return SentTurn(turn, into)

    def finish_turn(self, sent: SentTurn) -> pb.Reply:
        with self.stopwatch.timing("network"):
            self._is_waiting, since = True, time.perf_counter()
            reply = self.shard_0.reply()
            self._is_waiting = False
            self.stopwatch.waited(min(reply.held_seconds, time.perf_counter() - since))
            self.live_workers, self.is_lead = reply.live_workers, reply.is_lead
            self._evaluations.extend(reply.evaluations)
            others = [stream.reply() for stream in self._others if sent.turn.with_stages]
            if sent.into:
                sent.into.flush()
                self._have = [each.version for each in (reply, *others)]
                self.version = reply.version
            return reply

    def fetches(self, into: Destination) -> list[pb.Fetch]:
        """By shard: the request for whatever of its weights has changed since the last pull."""
        fetches = []
        for stream, have in zip(self.streams.main, self._have, strict=True):
            names = {part: stream.segment_for(flat) for part, flat in into.flats.items()}
            shared = {part: name for part, name in names.items() if name}
            fetches.append(pb.Fetch(have=have, exact=self.pulls_exactly, into=shared))
        return fetches

    def forget_weights(self) -> None:
        """The pulled weights have been changed, so the next pull must bring them again."""
        self._have = [None] * len(self._have)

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

    def talking(self) -> AbstractContextManager[None]:
        """For a request on the main streams."""
        self.await_background()
        return self.stopwatch.timing("network")

    def await_background(self) -> None:
        """The tasks' errors stay in their futures."""
        if self._last_task and threading.get_ident() == self._owner:
            wait([self._last_task])
            self._last_task = None

    @property
    def is_awaited(self) -> bool:
        """A read of a second stream counts only if it holds up training: it may be awaiting us."""
        return self.stopwatch.is_on_network or any(each.is_awaited for each in self.streams.main)

    @property
    def idle_seconds(self) -> float:
        """For how long the shards have had all that we had to send, and kept us waiting."""
        return self.streams.silent_seconds if self._is_waiting else 0.0

    def close(self) -> None:
        self.is_closed = True
        self.streams.close()

    def finish_writing(self) -> None:
        """After `close`. Nothing may still be writing when the next session pulls."""
        self.await_background()
        self.downloads.shutdown()
        self.streams.finish_writing()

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
            turn.stats.sent_bytes = self.streams.window.delivered
            turn.stats.sending_seconds = self.streams.window.busy_seconds
        for step, names, read in [self._notes.popleft() for _ in range(len(self._notes))]:
            turn.notes.add(step=step, values=dict(zip(names, read(), strict=True)))
