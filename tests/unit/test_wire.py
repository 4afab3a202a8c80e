"""The hand-written framing must be indistinguishable from protobuf's."""

import random

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.rpc.channels import CHUNK_BYTES
from rainband.tensors import wire
from rainband.v1.shard_pb2 import Chunk, Hello, TrainRequest, TrainResponse

seeded = settings(derandomize=True, deadline=None)

kinds = st.sampled_from([TrainRequest, TrainResponse])
chunks = st.builds(Chunk, part=st.text(max_size=20), offset=st.integers(0, 2**64 - 1))
# A length takes one more byte at each power of 128.
sizes = st.integers(0, 300) | st.sampled_from([127, 128, 2**14 - 1, 2**14, CHUNK_BYTES, 2**21])
payloads = sizes.map(lambda size: random.Random(size).randbytes(size))


def by_protobuf(kind, frame):
    message = kind.FromString(frame)
    return message, message.data


def outcome(decode, kind, frame):
    try:
        message, data = decode(kind, frame)
    except DecodeError:
        return "refused"
    message.ClearField("data")
    return message, bytes(data)


@seeded
@given(kinds, chunks, payloads)
def test_protobuf_reads_what_we_write(kind, chunk, data):
    frame = wire.encode(*wire.chunk_frame((chunk, memoryview(data))))
    assert kind.FromString(frame) == kind(chunk=chunk, data=data)


@seeded
@given(kinds, chunks, payloads)
def test_we_read_what_protobuf_writes_without_a_copy(kind, chunk, data):
    frame = kind(chunk=chunk, data=data).SerializeToString()
    message, view = wire.decode(kind, frame)
    assert (message.chunk, bytes(view)) == (chunk, data)
    assert view.obj is frame or not data


FIELDS = [
    TrainRequest(data=b"first").SerializeToString(),
    TrainRequest(data=bytes(200)).SerializeToString(),
    TrainRequest(chunk=Chunk(part="weights", offset=7)).SerializeToString(),
    TrainRequest(hello=Hello(run_id="abc")).SerializeToString(),
]


@seeded
@given(st.lists(st.sampled_from(FIELDS), max_size=4), st.integers(0, 8))
def test_reordered_repeated_and_truncated_fields_read_as_in_protobuf(fields, lost):
    frame = b"".join(fields)[: -lost or None]
    assert outcome(wire.decode, TrainRequest, frame) == outcome(by_protobuf, TrainRequest, frame)


@seeded
@given(kinds, st.binary(max_size=12))
def test_noise_after_the_data_tag_reads_as_in_protobuf(kind, noise):
    frame = b"\x0a" + noise
    assert outcome(wire.decode, kind, frame) == outcome(by_protobuf, kind, frame)


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES - 1])
def test_a_part_is_cut_into_chunks_that_say_where_they_belong(size):
    data = random.Random(0).randbytes(size)
    pieces = list(wire.cut("gradient", data))
    assert [chunk for chunk, _ in pieces] == [
        Chunk(part="gradient", offset=offset) for offset in range(0, size, CHUNK_BYTES)
    ]
    assert b"".join(piece for _, piece in pieces) == data
