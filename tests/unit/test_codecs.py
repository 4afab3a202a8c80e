"""The lossy codecs: their error bounds, their bytes, and that error feedback loses nothing."""

import math
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.errors import SpecError
from rainband.job.blueprint import TensorSpec
from rainband.spec import RunSpec
from rainband.tensors import chunks, positions, wire
from rainband.tensors.codecs import Bf16, Int4, Int8, TopK, mean_codec, pull_codec
from rainband.tensors.flat import bytes_of
from rainband.tensors.layout import Layout
from rainband.trainer.device.device import Device
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.v1 import shard_pb2 as pb
from rainband_ps.centre.mirror import Mirror

CODECS = [Bf16(), Int8(), Int4(), TopK(0.1)]
PACKED = {"codec": pb.CODEC_TOPK, "offset": 2048, "size": 12}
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


@pytest.mark.parametrize(("codec", "steps"), [(Int8(), 127), (Int4(), 7)], ids=["int8", "int4"])
@seeded
@given(vectors())
def test_a_value_is_within_half_a_level_of_its_block(codec, steps, values):
    errors = (round_trip(codec, values) - values).abs()
    for block, error in zip(values.split(256), errors.split(256), strict=True):
        assert (error <= (block.abs().max() if len(block) else 0) / steps / 2 * 1.001).all()


@seeded
@given(vectors(), st.sampled_from([0.01, 0.25]))
def test_topk_keeps_exactly_the_largest(values, fraction):
    keep = min(max(round(len(values) * fraction), 1), len(values))
    expected, largest = torch.zeros_like(values), values.abs().topk(keep).indices
    expected[largest] = values[largest]
    packed, half_a_level = (
        round_trip(TopK(fraction), values),
        max(expected.abs().tolist() or [0]) / 254,
    )
    assert not packed[expected == 0].any()
    assert ((packed - expected).abs() <= half_a_level * 1.001).all()


@seeded
@given(st.data(), st.sampled_from([1, 2, 33, 1000, 2**19, 2**24]))
def test_positions_are_packed_as_the_protocol_defines(data, count):
    chosen = sorted(data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=200)))
    kept, width = len(chosen), math.floor(math.log2(count / len(chosen)))
    bits = sum(
        (p % 2**width << i * width) + (1 << kept * width + p // 2**width + i)
        for i, p in enumerate(chosen)
    )
    size = 4 * math.ceil((kept * width + kept + (count - 1) // 2**width) / 32)
    packed = positions.pack(torch.tensor(chosen), count)
    assert bytes_of(packed) == bits.to_bytes(size, "little")
    assert positions.unpack(packed, kept, count).tolist() == chosen


@pytest.mark.parametrize(
    ("codec", "times"), [(Int4(), 7.75), (TopK(0.01), 190), (TopK(0.1), 24), (TopK(0.25), 10.5)]
)
def test_a_whole_bucket_shrinks_as_the_docs_say(codec, times):
    values = torch.randn(2**19, generator=torch.Generator().manual_seed(0))
    assert values.nbytes / len(codec.encode(values)) == pytest.approx(times, rel=0.02)


def test_what_comes_back_under_topk_has_room_for_every_workers_choice():
    few, many = (RunSpec(model="m.py", compression="topk", workers=n) for n in (4, 40))
    assert (mean_codec(few).fraction, pull_codec(few).fraction) == (0.04, 0.16)
    assert (
        pull_codec(RunSpec(model="m.py", compression="topk", workers=4, mode="elastic")).fraction
        == 0.08
    )
    assert mean_codec(many).id == pull_codec(many).id == pb.CODEC_INT4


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
    # Positions 1 and 2: their low bits 1 and 0, and then marks at 0 + 0 and 1 + 1.
    packed = struct.pack("<IIf2b", 2, 0b101_0_1, 1.0, -127, 63)
    assert bytes_of(TopK(0.5).encode(values)) == packed
    levels = struct.pack("<f3B", 2.0, 0x18, 0x9F, 0x86)
    assert bytes_of(Int4().encode(torch.tensor([0.0, -14.0, 14.0, 2.2, -5.0]))) == levels


@by_codec
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_stays_so(codec, poison):
    values = torch.ones(300)
    values[280] = poison
    assert not round_trip(codec, values)[280].isfinite()


def mixed_flat():
    shapes = {"F32": 600_000, "BF16": 50, "F64": 70}
    specs = [TensorSpec(name=dtype, dtype=dtype, shape=[n]) for dtype, n in shapes.items()]
    return DeviceFlat(Layout(specs).whole, Device())


def unpack(chunk, data, flat):
    """As a worker on a CPU does."""
    into = Destination({chunk.part: flat})
    (room := into.room(flat.span, chunk, len(data)))[:] = data
    into.take(flat.span, chunk, room)


def receive(pulled, flat):
    size = 0
    for chunk, data in pulled:
        unpack(chunk, data, flat)
        size += len(data)
    return size


def test_a_chain_of_int8_pulls_follows_the_weights_without_drifting():
    torch.manual_seed(0)
    weights, follower, latecomer = mixed_flat(), mixed_flat(), mixed_flat()
    for piece in weights.pieces:
        piece.normal_()
    mirror = Mirror(weights, 0, Int8(), wire.WEIGHTS)
    receive(mirror.chunks(None, 0), follower)
    for version in range(1, 21):
        mirror.finish()
        for piece in weights.pieces:
            piece.add_(torch.randn_like(piece), alpha=1e-3)
        assert receive(mirror.chunks(version - 1, version), follower) < 0.27 * weights.span.size
    # Half a level of one step's change, where int8 weights themselves would be off by 1e-2.
    assert (follower.pieces[0] - weights.pieces[0]).abs().max() < 3e-5
    assert all(map(torch.equal, follower.pieces[1:], weights.pieces[1:]))
    receive(mirror.chunks(3, 20), latecomer)
    assert torch.equal(latecomer.raw, follower.raw)


@pytest.mark.parametrize(
    ("codec", "share", "pulls"), [(Int4(), 0.135, 6), (TopK(0.25), 0.1, 12)], ids=["int4", "topk"]
)
def test_what_a_pull_leaves_out_comes_with_later_ones(codec, share, pulls):
    torch.manual_seed(0)
    weights, follower, latecomer = mixed_flat(), mixed_flat(), mixed_flat()
    mirror = Mirror(weights, 0, codec, wire.WEIGHTS)
    receive(mirror.chunks(None, 0), follower)
    mirror.finish()
    change, errors = weights.pieces[0].normal_(), []
    for version in range(1, pulls + 1):
        assert receive(mirror.chunks(version - 1, version), follower) < share * weights.span.size
        errors.append((follower.pieces[0] - change).abs().max())
    assert errors[0] > 0.1
    assert errors[-1] < 1e-4
    receive(mirror.chunks(None, pulls), latecomer)
    assert torch.equal(latecomer.raw, follower.raw)


@by_codec
def test_encoded_values_that_are_cut_decode_as_the_whole_ones_do(codec):
    span = Layout([TensorSpec(name="weight", dtype="F32", shape=[70_001])]).whole
    values, whole, cut = torch.randn(span.size // 4), *torch.empty(2, span.size // 4)
    [bucket] = chunks.buckets(span, codec)
    encoded = chunks.Encoded.read(bucket.describe("gradient"), bytes_of(codec.encode(values)), span)
    encoded.decode(whole)
    for start in range(0, len(values), 4096):
        stop = min(start + 4096, len(values))
        encoded.cut(start, stop).decode(cut[start:stop])
    assert whole.any()
    assert torch.equal(cut, whole)


@pytest.mark.parametrize(
    ("chunk", "data", "complaint"),
    [
        ({"codec": pb.CODEC_BF16, "offset": 0, "size": 8}, bytes(4), "does not cover float32"),
        ({"codec": pb.CODEC_BF16, "offset": 2050, "size": 8}, bytes(4), "does not cover float32"),
        ({"codec": pb.CODEC_INT8, "offset": 2048, "size": 8}, bytes(5), "5 bytes where 6 belong"),
        ({"codec": pb.CODEC_INT4, "offset": 2048, "size": 12}, bytes(5), "5 bytes where 6 belong"),
        (PACKED, b"", "0 bytes where 4 belong"),
        (PACKED, struct.pack("<i", 4), "keeps 4 of its 3"),
        (PACKED, struct.pack("<i", -1), "keeps -1 of its 3"),
        (PACKED, struct.pack("<i", 1), "4 bytes where 13 belong"),
        (PACKED, struct.pack("<IIfb", 1, 0b11_0, 1, 1), "2 positions for 1 values"),
        (PACKED, struct.pack("<IIfb", 1, 0b10_1, 1, 1), "outside"),
        ({"codec": 99, "offset": 2048, "size": 8}, bytes(4), "codec 99 is unknown"),
        (
            {"codec": pb.CODEC_TOPK, "offset": 2048, "size": 2**40},
            b"",
            "within one stripe",
        ),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused(chunk, data, complaint):
    with pytest.raises(SpecError, match=complaint):
        unpack(pb.Chunk(part="gradient", **chunk), data, mixed_flat())
