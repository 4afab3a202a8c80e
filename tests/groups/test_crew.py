"""The pipes between a group's processes, with both ends in this one."""

import os
import struct
from multiprocessing.connection import Pipe

import pytest

from rainband.trainer.link.crew import Crew, Order
from rainband.v1 import shard_pb2 as pb


@pytest.fixture
def pipe():
    return Pipe()


@pytest.fixture
def head(pipe, tmp_path):
    return Crew(0, 2, [pipe[0]], tmp_path)


@pytest.fixture
def follower(pipe, tmp_path):
    return Crew(1, 2, [pipe[1]], tmp_path)


def test_a_death_in_the_middle_of_a_message_dissolves_the_group(head, pipe):
    os.write(pipe[1].fileno(), struct.pack("!i", 100) + b"half")
    pipe[1].close()
    assert head.idle() == []
    assert head.is_dissolved


def test_a_stop_outlasts_the_follower(head, follower):
    follower.send(pb.Turn(stop=True))
    assert head.idle() == [0]
    head.dissolution.set()
    assert (head.idle(), head.has_stopped) == ([], True)


def test_a_follower_that_is_late_gets_the_heads_evaluation(head, follower):
    head.evaluations["made"] = made = Order(detail="its result")
    for key in ("made", "not made"):
        follower.send(pb.Turn(asked=pb.AskedEvaluation(key=key)))
    follower.send(pb.Turn())
    assert head.idle() == [0]
    assert [follower.receive(), follower.receive()] == [made, Order()]
