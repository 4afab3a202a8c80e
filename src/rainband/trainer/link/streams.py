"""A worker's streams to all shards of one placement, from their greeting to their end."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat

from rainband.security import Security
from rainband.spec import RunSpec
from rainband.tensors.cuts import holdings
from rainband.tensors.layout import Layout, Span
from rainband.trainer.link.paced import greet_all
from rainband.trainer.link.stream import ShardStream
from rainband.trainer.link.window import Window
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import Placement


@dataclass
class Streams:
    """A trainer that is alone in its process has none."""

    main: Sequence[ShardStream] = ()
    """By shard: for turns, pushes and pulls."""
    second: Sequence[ShardStream] = ()
    """By shard, in some modes: for what comes down while a push goes up."""
    fragment_spans: Sequence[Sequence[Span]] = ()
    """By fragment, and then by shard."""
    terms: pb.Hello = field(default_factory=pb.Hello)
    """What every greeting says about them."""
    window: Window = field(default_factory=Window)

    @classmethod
    def dial(
        cls, placement: Placement, layout: Layout, spec: RunSpec, security: Security
    ) -> "Streams":
        count, mode = len(placement.addresses), spec.mode
        spans, cuts = zip(*holdings(layout, mode, count, placement.shares), strict=True)

        def connect() -> list[ShardStream]:
            return list(map(ShardStream, placement.addresses, spans, repeat(security), cuts))

        main = connect()
        ShardStream.tie(main)
        second = connect() if mode.workers_step or mode.fragment_count else []
        terms = pb.Hello(
            generation=placement.generation,
            layout_checksum=layout.checksum,
            wants_lane=spec.transport != "grpc",
        )
        return cls(main, second, list(zip(*cuts, strict=True)), terms)

    @property
    def shares_memory(self) -> bool:
        return all(stream.shares_memory for stream in self.main if stream.span.size)

    @property
    def round_trip_seconds(self) -> float:
        """The shortest so far; 0 until a push has crossed a network."""
        return self.window.round_trip if math.isfinite(self.window.round_trip) else 0.0

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - max(stream.last_traffic for stream in self.main)

    def greet(self, hello: pb.Hello) -> pb.Reply:
        """Shard 0 first, whose reply this gives, since it numbers the session for the others."""
        hello.MergeFrom(self.terms)
        reply = self.main[0].greet(hello)
        hello.session = reply.session
        del hello.points[:]
        others = [*list(enumerate(self.main))[1:], *enumerate(self.second)]
        try:
            greet_all([(shard, stream, hello) for shard, stream in others])
        except BaseException:
            self.close()
            raise
        lock = threading.Lock()
        for stream in self.main:
            stream.pace(self.window, lock)
        return reply

    def close(self) -> None:
        for stream in (*self.main, *self.second):
            stream.close()

    def finish_writing(self) -> None:
        for stream in (*self.main, *self.second):
            stream.finish_writing()
