"""The threads and the lock round one shard of a torchrun script's collectives.

All ranks share one *session*. When any of its streams ends, so do all the others, and the ranks
greet shard 0 again. That is the only way in which a shard deals with a fault.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue

from torch import Tensor

from rainband.errors import SpecError, StateError
from rainband.tensors import wire
from rainband.tensors.codecs import mean_codec
from rainband.tensors.flat import use_threads
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.meeting import REMARKABLE_SECONDS, Meeting, ranks
from rainband_ps.serve.base import POLL_SECONDS, Caller, Host, ServerContext
from rainband_ps.summing.collective import Job, Share, Stripe


@dataclass
class Session:
    number: int
    outboxes: list[SimpleQueue[wire.Frame | None]]
    """By rank."""
    is_over: bool = False
    open: dict[bytes, Stripe] = field(default_factory=dict)
    """Those that some rank has yet to join."""
    residuals: dict[str, Tensor] = field(default_factory=dict)

    def tell(self, replies: dict[int, pb.Reply]) -> None:
        for rank, reply in replies.items():
            self.outboxes[rank].put(wire.frame(pb.TrainResponse(reply=reply)))

    def end(self) -> None:
        self.is_over = True
        for outbox in self.outboxes:
            outbox.put(None)


@dataclass
class _Greeting:
    hello: pb.Hello
    reply: pb.Reply | None = None


class RanksHost(Host):
    def __init__(self, assignment: node_pb2.ShardAssignment, context: ServerContext) -> None:
        super().__init__(assignment, context)
        self._lock = threading.Condition()
        self._codec = mean_codec(self.spec)
        self._pool = ThreadPoolExecutor(assignment.threads or 1, "", use_threads, (1, 0))
        self._session = Session(0, [], is_over=True)
        self._is_first = assignment.shard == 0
        # The rest is for shard 0.
        self._meeting = Meeting(len(assignment.ranks))
        self._meeting.ended = set(assignment.ended_ranks)
        self._greetings: dict[int, _Greeting] = {}
        """By rank, those that wait for the next session."""
        self._latest: dict[int, pb.Hello] = {}
        self._met_at = time.monotonic()

    def close(self) -> None:
        super().close()
        with self._lock:
            self._session.end()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def reassign(self, assignment: node_pb2.ShardAssignment) -> None:
        super().reassign(assignment)
        with self._lock:
            self._meeting.ended = set(assignment.ended_ranks)
            self._lock.notify_all()

    def report(self, first: bool) -> node_pb2.ShardReport:
        report, now, meeting = super().report(first), time.monotonic(), self._meeting
        concerns, seats = report.concerns, self.assignment.ranks
        with self._lock:
            if not self._session.is_over:
                self._met_at, report.reason = now, meeting.reason(now)
                concerns.heard.extend(seats)
                concerns.dead_end = meeting.dead_end(now)
                concerns.timed_out = "" if self.assignment.away else meeting.timed_out(now)
                return report
            concerns.heard.extend(seats[rank] for rank in sorted(self._greetings))
            absent = meeting.absent(self._greetings)
            if self._greetings and absent and now > self._met_at + REMARKABLE_SECONDS:
                report.reason = f"waiting for {ranks(absent)} to join the process group"
                report.is_waiting = True
        return report

    def greet(self, caller: Caller, hello: pb.Hello) -> tuple[pb.Reply, Session, int]:
        """Also gives the caller's rank."""
        if hello.seat not in (seats := list(self.assignment.ranks)):
            raise StateError(f"seat {hello.seat} has no rank")
        if hello.process >= seats.count(hello.seat):
            raise SpecError(f"seat {hello.seat} has no process {hello.process}")
        rank, reply = seats.index(hello.seat) + hello.process, pb.Reply()
        with self._lock:
            if self._is_first and not hello.session:
                reply = self._await_others(caller, rank, hello)
            elif hello.session > self._session.number:
                self._begin(hello.session)
            caller.session = reply.session or hello.session
            self.check(caller)
            if self._session.is_over or self._session.number != caller.session:
                raise StateError(f"session {caller.session} has ended")
            return reply, self._session, rank

    def leave(self, caller: Caller) -> None:
        with self._lock:
            if caller.session == self._session.number:
                self._session.end()

    def announce(self, session: Session, rank: int, collective: pb.Collective) -> Share:
        if rank not in (members := collective.channel.ranks) or max(members) >= len(
            session.outboxes
        ):
            raise SpecError("a collective's channel must be of the run's ranks, and its caller's")
        key = collective.channel.SerializeToString()
        with self._lock:
            _check(session)
            stripe = session.open.pop(key, None) or Stripe(self._codec, session.residuals)
            share = stripe.join(rank, collective)
            if not stripe.is_complete:
                session.open[key] = stripe
            self._work_on(stripe, session)
            if self._is_first:
                session.tell(self._meeting.announce(rank, collective, time.monotonic()))
        return share

    def take(self, session: Session, share: Share, chunk: pb.Chunk, data: memoryview) -> None:
        self.meter.add("bytes_in", len(data))
        with self._lock:
            _check(session)
            share.add(chunk, data)
            self._work_on(share.stripe, session)
        self.meter.receiving(id(share), bool(share.missing))

    def hold(self, session: Session, rank: int, held: pb.Held) -> None:
        with self._lock:
            _check(session)
            session.tell(self._meeting.hold(rank, held.channel))
            if held.HasField("stats"):
                self.meter.hear(rank, self._latest[rank].worker, held.stats)

    def _await_others(self, caller: Caller, rank: int, hello: pb.Hello) -> pb.Reply:
        if hello.greeting <= self._latest.get(rank, pb.Hello()).greeting:
            raise StateError("the rank has greeted again since")
        self._session.end()
        self._latest[rank] = hello
        own = self._greetings[rank] = _Greeting(hello)
        try:
            while self._greetings.get(rank) is own and self._meeting.absent(self._greetings):
                self._lock.wait(POLL_SECONDS)
                self.check(caller)
            if self._greetings.get(rank) is own:
                self._convene()
        finally:
            if self._greetings.get(rank) is own:
                del self._greetings[rank]
        if own.reply is None:
            raise StateError("the rank has greeted again since")
        return own.reply

    def _convene(self) -> None:
        greetings, self._greetings = self._greetings, {}
        self._begin(self._session.number + 1)
        claims = {rank: greeting.hello.held for rank, greeting in greetings.items()}
        for rank, reply in self._meeting.resume(claims).items():
            reply.session, greetings[rank].reply = self._session.number, reply
        self._lock.notify_all()

    def _begin(self, number: int) -> None:
        self._session.end()
        self.meter.stop_receiving()
        self._session = Session(number, [SimpleQueue() for _ in self.assignment.ranks])

    def _work_on(self, stripe: Stripe, session: Session) -> None:
        """In other threads, so that the reading of a rank's inputs is never held up."""
        for job in stripe.jobs():
            self._pool.submit(self._do, job, session)

    def _do(self, job: Job, session: Session) -> None:
        started = time.perf_counter()
        with self.failing("working out a collective"):
            for rank, chunked in job():
                session.outboxes[rank].put(wire.chunk_frame(chunked))
        self.meter.add("applying_seconds", time.perf_counter() - started)


def _check(session: Session) -> None:
    if session.is_over:
        raise StateError(f"session {session.number} has ended")
