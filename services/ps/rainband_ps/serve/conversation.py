"""What a shard answers to each request of one stream, whichever way the frames travel."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from google.protobuf.message import DecodeError

from rainband.errors import RainbandError, SpecError, StateError
from rainband.tensors import wire
from rainband.tensors.chunks import scratch
from rainband.v1 import shard_pb2 as pb
from rainband_ps.centre.publisher import Outgoing
from rainband_ps.serve.backlog import Feed
from rainband_ps.serve.base import Caller
from rainband_ps.serve.follower import FollowerHost
from rainband_ps.serve.host import ShardHost
from rainband_ps.serve.leader import LeaderHost
from rainband_ps.serve.ranks import RanksHost, Session
from rainband_ps.summing.collective import Share
from rainband_ps.summing.inbox import Inbox

Requests = Callable[[wire.Room], Iterator[tuple[pb.TrainRequest, memoryview]]]
"""Gives a stream's requests until it ends, with each chunk read into its room."""


def with_worker(
    host: ShardHost, caller: Caller, inbox: Inbox, requests: Requests
) -> Iterator[wire.Frame]:
    session, meter = caller.session, host.meter
    host.set_threads()
    for request, data in requests(inbox.room):
        kind = request.WhichOneof("kind")
        if kind in ("chunk", "stage", "turn"):
            meter.receiving(session, kind == "chunk")
        match kind:
            case "chunk":
                if request.chunk.wants_receipt:
                    yield wire.RECEIPT
                meter.add("bytes_in", len(data))
                inbox.take(request.chunk, data)
            case "ping":
                yield wire.ECHO
            case "offer":
                inbox.expect(request.offer.segment)
                host.shard.means.offer(session, request.offer)
            case "withdraw":
                if means := host.shard.rule.means:
                    means.release(session)
                inbox.withdraw()
            case _:
                for answer in _answer(host, caller, inbox, request):
                    if isinstance(answer, pb.Reply):
                        yield wire.frame(pb.TrainResponse(reply=answer))
                    else:
                        meter.add("bytes_out", len(answer[1]))
                        yield wire.chunk_frame(answer)


def with_follower(
    leader: LeaderHost, shard: int, feed: Feed, requests: Requests
) -> Iterator[wire.Frame]:
    def listen() -> None:
        with suppress(RainbandError, DecodeError):
            for request, _ in requests(lambda _, size: scratch(size)):
                if request.HasField("word"):
                    leader.take_word(shard, request.word)
                else:  # a ping
                    feed.put(pb.Log())
        feed.put(None)

    threading.Thread(target=listen, daemon=True).start()
    yield from (wire.frame(pb.TrainResponse(log=log)) for log in leader.followers.read(shard, feed))
    if not leader.closed.is_set():
        raise StateError(f"shard {shard}'s link to this generation has broken")


def inputs_of(
    host: RanksHost, session: Session, rank: int, requests: Requests
) -> Iterator[wire.Frame]:
    """It never waits for another rank, so ranks may call their groups in any order."""
    share: Share | None = None
    for request, data in requests(lambda _, size: scratch(size)):
        match request.WhichOneof("kind"):
            case "collective":
                share = host.announce(session, rank, request.collective)
            case "chunk" if share:
                if request.chunk.wants_receipt:
                    yield wire.RECEIPT
                host.take(session, share, request.chunk, data)
            case "ping":
                yield wire.ECHO
            case kind:
                raise SpecError(f"a rank's first stream does not take {kind} here")


def results_to(
    host: RanksHost, session: Session, rank: int, requests: Requests
) -> Iterator[wire.Frame]:
    outbox = session.outboxes[rank]

    def listen() -> None:
        with suppress(RainbandError, DecodeError):
            for request, _ in requests(lambda _, size: scratch(size)):
                if request.HasField("held"):
                    host.hold(session, rank, request.held)
                else:
                    outbox.put(wire.ECHO)
        outbox.put(None)

    threading.Thread(target=listen, daemon=True).start()
    for frame in iter(outbox.get, None):
        host.meter.add("bytes_out", len(frame[1]))
        yield frame


def _answer(
    host: ShardHost, caller: Caller, inbox: Inbox, request: pb.TrainRequest
) -> Iterator[wire.Chunked | pb.Reply]:
    """Any number of chunks, and then the reply."""
    reply, kind = pb.Reply(), request.WhichOneof("kind")
    outgoing: Outgoing | None = None
    match kind:
        case "turn" if isinstance(host, LeaderHost):
            reply, outgoing = host.turn(caller, request.turn)
        case "stage" if isinstance(host, FollowerHost):
            outgoing = host.stage(caller, request.stage)
        case "mean":
            step, segment = request.mean.step, request.mean.segment
            target = inbox.segment(wire.GRADIENT, segment) if segment else None
            reply = yield from host.shard.means.send(step, target, partial(host.check, caller))
        case "pull":
            outgoing, reply.commit = host.pull(caller, request.pull), host.shard.commit
        case "lookup":
            outgoing = host.look_up(caller, request.lookup)
        case "outputs" if isinstance(host, LeaderHost):
            reply = host.carry_outputs(caller, request.outputs)
        case "share":
            reply.shared = inbox.share(request.share)
        case _:
            shard = host.assignment.shard
            raise SpecError(f"shard {shard} does not take {kind or 'an empty message'}")
    if outgoing is not None:
        outgoing.write_shared()
        yield from outgoing
        reply.version = outgoing.version
        reply.parts.extend(outgoing.parts)
    yield reply
