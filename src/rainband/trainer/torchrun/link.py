"""Takes a rank's collectives to the servers, and repeats them if a server or a link is lost.

A result counts only once shard 0 has *settled* it, which says that all of its ranks hold it.
Until then the inputs stay as they are. So the script never hears of such a fault.
"""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NoReturn

from torch.futures import Future

from rainband.rpc import tokens
from rainband.security import Security
from rainband.spec import RunSpec
from rainband.trainer.link.paced import SessionLost
from rainband.trainer.link.window import Window
from rainband.trainer.torchrun.collective import Collective
from rainband.trainer.torchrun.streams import RankStreams
from rainband.trainer.torchrun.timing import Timing
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import WorkerAssignment

_RETRY_SECONDS = 0.2


def resolve(future: Future[None]) -> None:
    """In a thread of its own, since the script's callbacks may wait for another collective."""
    threading.Thread(target=future.set_result, args=(None,), daemon=True).start()


@dataclass
class _Channel:
    settled: int = 0
    open: deque[Collective] = field(default_factory=deque)

    @property
    def held(self) -> int:
        """One that wants nothing must still be sent, for shard 0 to compare it with the others'."""
        held = itertools.takewhile(lambda each: each.is_held and each.was_sent, self.open)
        return self.settled + sum(1 for _ in held)


class Link:
    """Any thread may call it. `give_up` gets a fault of our own or of the device, and ends the
    process, since an error in a future would not reach a script that waits in PyTorch's C++."""

    def __init__(
        self,
        assignment: Callable[[], WorkerAssignment],
        process: int,
        worker: str,
        security: Security,
        give_up: Callable[[BaseException], NoReturn],
    ) -> None:
        self._assignment, self._worker, self._security = assignment, worker, security
        self._give_up = give_up
        self.spec, self.process = RunSpec.from_json(assignment().spec_json), process
        self.rank = self.spec.processes_of(assignment().rank.number) + process
        self.timing = Timing()
        self._changed = threading.Condition()
        self._channels: defaultdict[tuple[str, tuple[int, ...]], _Channel] = defaultdict(_Channel)
        self._open: dict[str, Collective] = {}
        """By their parts, oldest first."""
        self._parts = map(str, itertools.count())
        self._streams: RankStreams | None = None
        self._is_in_session = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def connect(self) -> None:
        """In the background, and for as long as the process lasts."""
        if self.spec.workers > 1 and self._thread.ident is None:
            self._thread.start()

    def review(self) -> None:
        """The assignment may have changed."""
        with self._changed:
            self._changed.notify_all()
        if (streams := self._streams) and streams.placement != self._assignment().placement:
            streams.close()

    def start(self, collective: Collective) -> None:
        with self._changed:
            channel = self._channel(collective.message.channel)
            collective.number(channel.settled + len(channel.open), next(self._parts))
            channel.open.append(collective)
            self._open[collective.message.part] = collective
            self.timing.note_call()
            if self._is_in_session and self._streams:
                self._streams.send(collective)
        self._say_if_held(collective)

    def drain(self, seconds: float) -> bool:
        """Others may need the collectives that the script has started and not waited for.

        False if some are still open after that time.
        """
        with self._changed:
            return self._changed.wait_for(lambda: not self._open, seconds)

    # What the streams bring.

    def room(self, chunk: pb.Chunk, size: int) -> memoryview:
        with self.giving_up():
            return self._open[chunk.part].room(chunk, size)

    def take(self, chunk: pb.Chunk, data: memoryview) -> None:
        with self.giving_up():
            collective = self._open[chunk.part]
            collective.take(chunk, data)
            with self._changed:
                collective.count(chunk, data)
            self._say_if_held(collective)

    def _say_if_held(self, collective: Collective) -> None:
        with self._changed:
            streams = self._streams if self._is_in_session and collective.is_held else None
            if streams is None:
                return
            held = pb.Held(channel=collective.message.channel)
            held.channel.count = self._channel(held.channel).held
            if self.spec.collect_stats:
                held.stats.CopyFrom(self.timing.read())
        streams.hold(held)

    # Sessions.

    def _run(self) -> None:
        with self.giving_up():
            for greeting in itertools.count(1):
                with self._changed:
                    self._changed.wait_for(lambda: self._assignment().HasField("placement"))
                with suppress(SessionLost), self._dialling(self._assignment()) as streams:
                    self._take_part(streams, greeting)
                with self._changed:
                    self._changed.wait(_RETRY_SECONDS)

    @contextmanager
    def _dialling(self, assignment: WorkerAssignment) -> Iterator[RankStreams]:
        placement, self.timing.window = assignment.placement, Window()
        security = tokens.with_pass(self._security, assignment.credential, placement.generation)
        streams = self._streams = RankStreams(placement, security, self, self.timing.window)
        try:
            self.review()
            yield streams
        finally:
            with self._changed:
                self._streams, self._is_in_session = None, False
            streams.close()
            streams.finish_writing()

    def _take_part(self, streams: RankStreams, greeting: int) -> NoReturn:
        assignment = self._assignment()
        hello = pb.Hello(
            run_id=assignment.run_id,
            generation=streams.placement.generation,
            seat=assignment.seat,
            worker=self._worker,
            wants_lane=self.spec.transport != "grpc",
            greeting=greeting,
            process=self.process,
        )
        with self._changed:
            for (name, ranks), channel in self._channels.items():
                hello.held.add(name=name, ranks=ranks, count=channel.held)
        reply = streams.greet(hello)
        self._settle(reply.settled)
        self._forget_results()
        hello.session = reply.session
        del hello.held[:]
        streams.open(hello)
        with self._changed:
            self._is_in_session, again = True, list(self._open.values())
            for collective in again:
                streams.send(collective)
        for collective in again:
            self._say_if_held(collective)
        while True:
            reply = streams.settled()
            self._settle(reply.settled, reply.held_seconds)

    def _forget_results(self) -> None:
        with self._changed:
            unsettled = list(self._open.values())
        for collective in unsettled:
            collective.forget_result()
            for given in collective.given:
                given.arrival()  # raises if a fault of the device has ended the last session

    def _settle(self, settled: Iterable[pb.Channel], waited: float = 0.0) -> None:
        for message in settled:
            with self._changed:
                channel = self._channel(message)
            while channel.settled < message.count:
                (collective := channel.open[0]).finish()
                with self._changed:
                    channel.open.popleft()
                    channel.settled += 1
                    del self._open[collective.message.part]
                    if not self._open:
                        self.timing.note_all_done(waited)
                        self._changed.notify_all()
                resolve(collective.future)

    def _channel(self, message: pb.Channel) -> _Channel:
        return self._channels[message.name, tuple(message.ranks)]

    @contextmanager
    def giving_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(error)
