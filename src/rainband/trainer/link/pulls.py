"""Pulls that belong to no turn: an evaluation's weights, `diloco`'s fragments, a table's rows."""

import time
from concurrent.futures import Future

from torch import Tensor

from rainband.job.blueprint import TensorSpec
from rainband.tensors import wire
from rainband.tensors.flat import bytes_of
from rainband.tensors.rows import split_ids
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.session import Session
from rainband.v1 import shard_pb2 as pb


def pull_snapshot(session: Session, snapshot: int, into: Destination) -> bool:
    """False if the evaluation has been finished by others in the meantime."""
    streams = session.streams.main
    with session.talking():
        for stream, fetch in zip(streams, session.fetches(into), strict=True):
            pull = pb.Pull(commit=snapshot, snapshot=snapshot, fetch=fetch)
            stream.ask(pb.TrainRequest(pull=pull), into)
        replies = [stream.reply() for stream in streams]
        into.flush()
    return all(reply.parts for reply in replies)


def pull_fragments(session: Session, carry: pb.Carry, into: Destination) -> Future[float]:
    """Once their round is over, whatever else is under way. Gives the seconds from then on,
    which are the outer step's and the transfer's."""
    first, *others = streams = session.streams.second

    def pull() -> float:
        request = pb.TrainRequest(pull=pb.Pull(fragments=carry.fragments))
        first.ask(pb.TrainRequest(pull=pb.Pull(round=carry.round)))
        first.ask(request, into)
        request.pull.commit, started = first.reply().commit, time.perf_counter()
        for stream in others:
            stream.ask(request, into)
        for stream in streams:
            stream.reply()
        into.flush()
        return time.perf_counter() - started

    return session.downloads.submit(pull)


def pull_rows(
    session: Session, number: int, table: TensorSpec, ids: Tensor, snapshot: int | None
) -> bytearray:
    """The rows with these sorted ids, back to back."""
    streams = session.streams.main
    with session.talking():
        shares = zip(streams, ids.split(split_ids(table, ids, len(streams))), strict=True)
        asked = [(stream, share, Destination({})) for stream, share in shares if len(share)]
        for stream, share, into in asked:
            lookup = pb.Lookup(table=number, ids=bytes(bytes_of(share)), snapshot=snapshot)
            stream.ask(pb.TrainRequest(lookup=lookup), into)
        for stream, _, _ in asked:
            stream.reply()
        return bytearray().join(into.blobs.get(wire.ROWS, b"") for _, _, into in asked)
