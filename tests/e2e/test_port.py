"""A server's port gives a lane only for a ticket that is still due, and keeps nobody waiting."""

import contextlib
import socket

import grpc
import pytest

from rainband.rpc import lane
from rainband.rpc.address import Address
from rainband.tensors import wire
from rainband.tensors.chunks import scratch
from rainband.v1 import shard_pb2 as pb
from rainband.v1.shard_pb2_grpc import ShardServiceStub
from tests.support.proxy import flipped
from tests.support.raw import RawRun
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def standing_run(cluster):
    with RawRun(cluster.address, cluster.token) as raw:
        wait_for(lambda: raw.seats[0].assignment.placement.addresses)
        yield raw


@pytest.fixture
def raw(standing_run):
    """After the test, the run goes on as if nothing had happened."""
    generation = placement(standing_run).generation
    [value] = standing_run.session().values()
    yield standing_run
    session = standing_run.session()
    assert session.push() == pb.VERDICT_ACCEPTED
    assert session.values() == [value + 1]
    assert placement(standing_run).generation == generation, "it rolled back"


def placement(raw):
    return raw.seats[0].assignment.placement


def address(raw):
    return Address.parse(placement(raw).addresses[0])


def hello(raw):
    return raw.hello(raw.seats[0], wants_lane=True)


def offered(raw):
    stream = raw.stream(0)
    return stream, stream.ask(hello=hello(raw)).lane


def connect(raw):
    return socket.create_connection((address(raw).host, address(raw).port), timeout=20)


def assert_turned_away(raw, ticket):
    with connect(raw) as connection:
        connection.sendall(lane.MARK + ticket)
        assert connection.recv(1) == b""


def assert_takes_a_turn(stream, dialled):
    assert dialled is not None
    stream.send(on_lane=True)
    dialled.send(*wire.frame(pb.TrainRequest(turn=pb.Turn(want=pb.WANT_WORK))))
    response, _ = wire.read_lane(pb.TrainResponse, dialled, lambda _, size: scratch(size))
    assert response.reply.work.train.batches


def test_a_wrong_ticket_gets_no_lane_and_leaves_the_right_one_good(raw):
    stream, offer = offered(raw)
    for wrong in (flipped(offer.ticket, 0), flipped(offer.ticket, -1), bytes(lane.TICKET_BYTES)):
        assert_turned_away(raw, wrong)
    assert_takes_a_turn(stream, lane.dial(address(raw), offer))


def test_a_ticket_is_good_once_and_its_second_use_leaves_the_lane_alone(raw):
    stream, offer = offered(raw)
    dialled = lane.dial(address(raw), offer)
    assert_turned_away(raw, offer.ticket)
    assert_takes_a_turn(stream, dialled)
    assert_turned_away(raw, offer.ticket)


def test_a_ticket_ends_with_its_stream(raw):
    call = ShardServiceStub(raw.channel(0)).Train(iter([pb.TrainRequest(hello=hello(raw))]), 30)
    [response] = call
    ticket = response.reply.lane.ticket
    assert len(ticket) == lane.TICKET_BYTES
    assert_turned_away(raw, ticket)


def test_a_ticket_ends_when_its_caller_stays_on_the_stream(raw):
    stream, offer = offered(raw)
    stream.send(on_lane=False)
    assert stream.ask(turn=pb.Turn(want=pb.WANT_WORK)).work.train.batches
    assert_turned_away(raw, offer.ticket)


def test_a_lane_ends_with_its_stream(raw):
    stream, offer = offered(raw)
    assert_takes_a_turn(stream, dialled := lane.dial(address(raw), offer))
    stream.close()
    with pytest.raises(ConnectionError):
        dialled.read_message()


def test_connections_that_say_nothing_hold_up_no_others(raw):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(raw)) for _ in range(90)]
        for connection, said in zip(idle, 30 * [b"", lane.MARK, lane.MARK + b"half"], strict=True):
            connection.sendall(said)
        stream, offer = offered(raw)
        assert_takes_a_turn(stream, lane.dial(address(raw), offer))
        for connection in idle:  # the server has not had to give up on any of them first
            connection.setblocking(False)
            with pytest.raises(BlockingIOError):
                connection.recv(1)


@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer wrong")]], ids=["no", "wrong"])
def test_a_caller_without_the_token_is_offered_no_ticket(raw, metadata):
    with grpc.insecure_channel(str(address(raw)), [("grpc.enable_http_proxy", 0)]) as channel:
        requests = iter([pb.TrainRequest(hello=hello(raw))])
        call = ShardServiceStub(channel).Train(requests, timeout=30, metadata=metadata)
        with pytest.raises(grpc.RpcError) as caught:
            next(call)
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
