"""What a parameter server makes of a client that breaks the protocol, or repeats itself."""

import contextlib
import itertools

import grpc
import numpy as np
import psutil
import pytest
from grpc import StatusCode

from rainband.rpc.channels import CHUNK_BYTES
from rainband.v1 import shard_pb2 as pb
from rainband.v1.shard_pb2_grpc import ShardServiceStub
from tests.support.raw import RawRun
from tests.support.waiting import wait_for

SHARE = 2048
"""The bytes on each shard of `shared`."""


@pytest.fixture(scope="module")
def shared(cluster):
    with RawRun(cluster.address, cluster.token, elements=2 * SHARE // 4, shards=2) as raw:
        yield raw


@contextlib.contextmanager
def refused(message, code=StatusCode.INVALID_ARGUMENT):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value.details()
    assert message in caught.value.details()


@contextlib.contextmanager
def changing_nothing(raw):
    """Gives a session. Afterwards its batch is still to do, and counts as usual."""
    session = raw.session()
    [value], leased = session.values(), list(session.leased)
    generation = raw.seats[0].assignment.placement.generation
    yield session
    session = raw.session()
    assert (session.values(), list(session.leased)) == ([value], leased)
    assert session.push() == pb.VERDICT_ACCEPTED
    assert session.values() == [value + 1]
    assert raw.seats[0].assignment.placement.generation == generation, "it rolled back"


BAD_TENSORS = {
    "offset": ([("gradient", 4, SHARE)], SHARE, "a chunk ends at byte 2052"),
    "huge offset": ([("gradient", 2**64 - 1, 4)], SHARE, "a chunk ends at byte"),
    "gap": ([("gradient", 4, SHARE - 4)], SHARE, "exactly once"),
    "overlap": ([("gradient", 0, SHARE // 2)] * 2, SHARE, "exactly once"),
    "no chunks": ([], SHARE, "exactly once"),
    "half precision": ([("gradient", 0, SHARE // 2)], SHARE // 2, "not 1024"),
    "double precision": ([("gradient", 0, 2 * SHARE)], 2 * SHARE, "which has 2048"),
    "another mode's part": ([("weights", 0, SHARE)], SHARE, "no part 'weights'"),
}


@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.parametrize(("chunks", "size", "message"), BAD_TENSORS.values(), ids=BAD_TENSORS)
def test_chunks_that_do_not_make_up_the_share_are_refused(shared, shard, chunks, size, message):
    with changing_nothing(shared) as session:
        push, stream = session.next_push(), session.streams[shard]
        push.parts[0].size = size
        if shard == 0:
            session.stage(push)
        for part, offset, length in chunks:
            stream.send(chunk=pb.Chunk(part=part, offset=offset), data=b"\x40" * length)
        stage = pb.Stage(sequence=push.sequence, parts=push.parts)
        with refused(message):
            stream.ask(**{"stage": stage} if shard else {"turn": pb.Turn(push=push)})


BAD_FIELDS = {
    "mask": ("mask", b"\1\1", "the mask has 2 bytes, not 1"),
    "no groups": ("groups_json", "", "group values"),
    "two groups": ("groups_json", '[{"lr": 1}, {"lr": 1}]', "group values"),
    "text for a number": ("groups_json", '[{"lr": "fast"}]', "group values"),
    "NaN": ("groups_json", '[{"lr": NaN}]', "group values"),
    "beyond a float": ("groups_json", f'[{{"lr": {10**400}}}]', "group values"),
    "endless nesting": ("groups_json", "[" * 100_000, "group values"),
    "the parameters": ("groups_json", '[{"params": []}]', "group values"),
    "alone": ("is_alone", True, "only the push of a whole step that workers apply"),
    "the implementation": ("groups_json", '[{"differentiable": true}]', "group values"),
}


@pytest.mark.parametrize(("field", "value", "message"), BAD_FIELDS.values(), ids=BAD_FIELDS)
def test_a_push_that_the_optimizer_could_not_use_is_refused(shared, field, value, message):
    with changing_nothing(shared) as session:
        push = session.next_push()
        setattr(push, field, value)
        with refused(message):
            session.push(push)


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf")])
def test_a_batch_with_an_impossible_weight_is_refused(shared, weight):
    with changing_nothing(shared) as session:
        push = session.next_push()
        push.batches[0].weight = weight
        with refused("weight must be finite"):
            session.push(push)


def test_a_push_for_a_batch_that_was_not_leased_does_not_count(shared):
    with changing_nothing(shared) as session:
        push = session.next_push()
        push.batches[0].batch += 1000
        assert session.push(push) == pb.VERDICT_LATE


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ({"run_id": "another"}, StatusCode.NOT_FOUND, "no shard of run 'another'"),
        ({"generation": 0}, StatusCode.FAILED_PRECONDITION, "generation 0 was replaced"),
        ({"shard": 1}, StatusCode.INVALID_ARGUMENT, "this is shard 0"),
        ({"layout_checksum": 1}, StatusCode.INVALID_ARGUMENT, "other names, dtypes or shapes"),
    ],
    ids=["run", "generation", "shard", "layout"],
)
def test_a_hello_for_something_else_is_refused(shared, change, code, message):
    with changing_nothing(shared), refused(message, code):
        shared.stream(0).ask(hello=shared.hello(shared.seats[0], **change))


def test_messages_out_of_place_are_refused(shared):
    with changing_nothing(shared) as session:
        with refused("must open with hello"):
            shared.stream(0).ask(turn=pb.Turn())
        with refused("not a TrainRequest"):
            next(
                shared.channel(0).stream_stream("/rainband.v1.ShardService/Train")(iter([b"\xff"]))
            )
        with refused("shard 1 does not take turn"):
            session.streams[1].ask(turn=pb.Turn())
        with refused("shard 0 does not take stage"):
            session.streams[0].ask(stage=pb.Stage())


@pytest.mark.parametrize("mode", ["synchronous", "downpour"])
def test_a_retried_push_counts_once(cluster, mode):
    with RawRun(cluster.address, cluster.token, shards=2, mode=mode, batch_size=4) as raw:
        session = raw.session()
        push = session.next_push()
        assert [session.push(push), session.push(push)] == [pb.VERDICT_ACCEPTED, pb.VERDICT_LATE]
        session = raw.session()  # as a worker does that never got the reply
        assert session.push(push) == pb.VERDICT_LATE
        assert session.values() == [1]
        raw.run.pause()
        assert raw.settle().samples == 4


def test_a_seat_that_was_taken_away_is_fenced_off(cluster):
    with RawRun(cluster.address, cluster.token, shards=2, workers=2, mode="downpour") as raw:
        raw.channel(0)
        wait_for(lambda: raw.seats[1].assignment.HasField("placement"))
        lost, hello = raw.seats[1], raw.hello(raw.seats[1])
        stream = raw.stream(0)
        stream.ask(hello=hello)
        staying = raw.session(0)
        push = staying.next_push()
        [push.batches[0].batch] = stream.ask(turn=pb.Turn(want=pb.WANT_WORK)).work.train.batches
        lost.leave()
        wait_for(lambda: staying.streams[0].ask(turn=pb.Turn()).live_workers == 1)

        stream.send_part(staying.gradient(0))
        with refused("is closed", StatusCode.FAILED_PRECONDITION):
            stream.ask(turn=pb.Turn(push=push))
        with refused(f"seat {hello.seat} has been taken", StatusCode.FAILED_PRECONDITION):
            raw.stream(0).ask(hello=hello)
        assert staying.values() == [0]


def test_a_pull_that_is_read_during_pushes_holds_one_version(cluster):
    # Far more than gRPC buffers, so most of it has yet to be sent when the updates come.
    spec = {"shards": 1, "workers": 2, "mode": "downpour"}
    with RawRun(cluster.address, cluster.token, elements=12 << 20, **spec) as raw:
        reader = raw.stream(0)
        wait_for(lambda: raw.seats[1].assignment.HasField("placement"))
        reader.ask(hello=raw.hello(raw.seats[1]))
        writer = raw.session(0)
        reader.send(turn=pb.Turn(fetch=pb.Fetch()))
        assert reader.read() is None
        assert [writer.push(), writer.push()] == [pb.VERDICT_ACCEPTED] * 2
        assert reader.reply().version == 0
        assert np.array_equal(reader.weights(), np.zeros(12 << 20))
        assert reader.ask(turn=pb.Turn(fetch=pb.Fetch())).version == 2
        assert np.array_equal(reader.weights(), np.full(12 << 20, 2))


def test_a_flood_of_chunks_does_not_grow_the_servers_memory(cluster):
    with RawRun(cluster.address, cluster.token, elements=CHUNK_BYTES // 4, shards=1) as raw:
        stub = ShardServiceStub(raw.channel(0))
        server = psutil.Process(cluster.pids[raw.run.info().servers[0]])
        chunk = pb.TrainRequest(chunk=pb.Chunk(part="gradient"), data=b"\x40" * CHUNK_BYTES)
        sizes = []

        def flood():
            yield pb.TrainRequest(hello=raw.hello(raw.seats[0]))
            for request in itertools.repeat(chunk, 600):
                sizes.append(server.memory_info().rss)
                yield request
            yield pb.TrainRequest(turn=pb.Turn())

        assert len(list(stub.Train(flood(), timeout=90))) == 2
        assert max(sizes) - sizes[0] < 100 * CHUNK_BYTES
        assert raw.session().values() == [0]
