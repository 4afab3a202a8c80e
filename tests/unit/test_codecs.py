"""The lossy codecs: their error bounds, their bytes, and that error feedback loses nothing."""

import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.errors import SpecError
from rainband.job.blueprint import TensorSpec
from rainband.tensors import chunks, wire
from rainband.tensors.codecs import Bf16, Int8, TopK
from rainband.tensors.flat import Flat, bytes_of
from rainband.tensors.layout import Layout
from rainband.v1 import shard_pb2 as pb
from rainband_ps.state.mirror import Mirror

CODECS = [Bf16(), Int8(), TopK(0.1)]
seeded = settings(derandomize=True, max_examples=25, deadline=None)
by_codec = pytest.mark.parametrize("codec", CODECS, ids=lambda codec: type(codec).__name__)


@st.composite
def vectors(draw):
    count = draw(st.sampled_from([0, 1, 255, 256, 257, 1000, 70_001]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    values = torch.randn(count, generator=generator) * 10.0 ** draw(st.integers(-30, 30))
    return values * (torch.rand(count, generator=generator) < draw(st.sampled_from([0, 0.01, 1])))


def round_trip(codec, values, residual=None):
    out = torch.full_like(values, 7.0)
    codec.decode(codec.encode(values, residual), out)
    return out


@seeded
@given(vectors())
def test_bf16_rounds_as_torch_does(values):
    assert torch.equal(round_trip(Bf16(), values), values.bfloat16().float())


@seeded
@given(vectors())
def test_int8_is_within_half_a_level_of_its_block(values):
    errors = (round_trip(Int8(), values) - values).abs()
    for block, error in zip(values.split(256), errors.split(256), strict=True):
        assert (error <= (block.abs().max() if len(block) else 0) / 254 * 1.001).all()


@seeded
@given(vectors(), st.sampled_from([0.01, 0.25]))
def test_topk_keeps_exactly_the_largest(values, fraction):
    keep = min(max(round(len(values) * fraction), 1), len(values))
    expected, largest = torch.zeros_like(values), values.abs().topk(keep).indices
    expected[largest] = values[largest]
    assert torch.equal(round_trip(TopK(fraction), values), expected)


@by_codec
@seeded
@given(vectors())
def test_what_was_sent_and_the_residual_add_up_to_what_was_given(codec, values):
    residual, received, original = (
        torch.zeros_like(values),
        torch.zeros_like(values),
        values.clone(),
    )
    for _ in range(5):
        codec.decode(codec.encode(values, residual), received, add=True)
    assert torch.equal(values, original)
    torch.testing.assert_close(received + residual, 5 * values, rtol=1e-4, atol=0)


def test_the_bytes_are_as_the_protocol_defines_them():
    values = torch.tensor([0.0, -127.0, 63.0, 1.0])
    assert bytes_of(Bf16().encode(values))[6:] == b"\x80\x3f"
    assert bytes_of(Int8().encode(values)) == struct.pack("<f4b", 1.0, 0, -127, 63, 1)
    assert bytes_of(TopK(0.25).encode(values)) == struct.pack("<if", 1, -127.0)


@by_codec
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_stays_so(codec, poison):
    values = torch.ones(300)
    values[280] = poison
    assert not round_trip(codec, values)[280].isfinite()


def mixed_flat():
    shapes = {"F32": 600_000, "BF16": 50, "F64": 70}
    specs = [TensorSpec(name=dtype, dtype=dtype, shape=[n]) for dtype, n in shapes.items()]
    return Flat(Layout(specs).whole)


def receive(frames, flat):
    size = 0
    for frame in frames:
        response, data = wire.decode(pb.TrainResponse, frame)
        chunks.unpack(response.chunk, data, flat)
        size += len(frame)
    return size


def test_a_chain_of_int8_pulls_follows_the_weights_without_drifting():
    torch.manual_seed(0)
    weights, follower, latecomer = mixed_flat(), mixed_flat(), mixed_flat()
    for piece in weights.pieces:
        piece.normal_()
    mirror = Mirror(weights, 0, Int8())
    receive(mirror.frames(None, 0), follower)
    for version in range(1, 21):
        mirror.finish()
        for piece in weights.pieces:
            piece.add_(torch.randn_like(piece), alpha=1e-3)
        assert receive(mirror.frames(version - 1, version), follower) < 0.27 * weights.span.size
    # Half a level of one step's change, where int8 weights themselves would be off by 1e-2.
    assert (follower.pieces[0] - weights.pieces[0]).abs().max() < 3e-5
    assert all(map(torch.equal, follower.pieces[1:], weights.pieces[1:]))
    receive(mirror.frames(3, 20), latecomer)
    assert torch.equal(latecomer.raw, follower.raw)


@pytest.mark.parametrize("codec", [None, *CODECS], ids=lambda codec: type(codec).__name__)
@pytest.mark.parametrize("most", [1024, 32 << 10])
def test_a_bucket_that_is_cut_into_chunks_arrives_as_the_whole_one_does(codec, most):
    span = Layout([TensorSpec(name="weight", dtype="F32", shape=[70_001])]).whole
    sent, whole, cut = Flat(span), Flat(span), Flat(span)
    sent.pieces[0].normal_()
    [bucket] = chunks.buckets(span, codec)
    data = bytes_of(codec.encode(bucket.values(sent.raw))) if codec else sent.memory
    chunks.unpack(bucket.describe("gradient"), data, whole)
    for chunk, piece in bucket.chunks("gradient", data, most):
        assert len(piece) <= 1.02 * most or isinstance(codec, TopK)
        chunks.unpack(chunk, piece, cut)
    assert whole.pieces[0].any()
    assert torch.equal(cut.raw, whole.raw)


@pytest.mark.parametrize(
    ("chunk", "data", "complaint"),
    [
        ({"codec": pb.CODEC_BF16, "offset": 0, "size": 8}, bytes(4), "does not cover float32"),
        ({"codec": pb.CODEC_BF16, "offset": 2050, "size": 8}, bytes(4), "does not cover float32"),
        ({"codec": pb.CODEC_INT8, "offset": 2048, "size": 8}, bytes(5), "5 bytes where 6 belong"),
        ({"codec": pb.CODEC_TOPK, "offset": 2048, "size": 8}, struct.pack("<if", 2, 1), "outside"),
        ({"codec": 99, "offset": 2048, "size": 8}, bytes(4), "codec 99 is unknown"),
        ({"codec": pb.CODEC_TOPK, "offset": 2048, "size": 2**40}, b"", "ends at byte"),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused(chunk, data, complaint):
    with pytest.raises(SpecError, match=complaint):
        chunks.unpack(pb.Chunk(part="gradient", **chunk), memoryview(data), mixed_flat())
