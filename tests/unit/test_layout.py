import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.job.blueprint import TensorSpec
from rainband.tensors.flat import DTYPES, Flat, bytes_of
from rainband.tensors.layout import CUT_ALIGNMENT, TENSOR_ALIGNMENT, Layout
from rainband.tensors.tensorfile import WIDTHS

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def layout_of(*tensors):
    return Layout(
        TensorSpec(name=f"t{index}", dtype=dtype, shape=shape)
        for index, (dtype, shape) in enumerate(tensors)
    )


def cut(layout, shards):
    return [layout.shard(shard, shards) for shard in range(shards)]


odd_shapes = st.sampled_from([[], [0], [3, 0], [512], [70_001]])
shapes = odd_shapes | st.lists(st.integers(0, 90), max_size=2)
tensors = st.tuples(st.sampled_from(sorted(WIDTHS)), shapes)
layouts = st.lists(tensors, max_size=8).map(lambda found: layout_of(*found))
shard_counts = st.integers(1, 40)


@seeded
@given(layouts, shard_counts)
def test_every_element_is_in_exactly_one_piece(layout, shards):
    pieces = [piece for span in cut(layout, shards) for piece in span.pieces]
    for index, tensor in enumerate(layout.tensors):
        own = [piece for piece in pieces if piece.index == index]
        ends = [0, *(piece.first + piece.count for piece in own)]
        assert ends == [*(piece.first for piece in own), math.prod(tensor.shape)], "in shard order"
        assert {piece.name for piece in own} == {tensor.name}
        assert all(piece.count for piece in own) or len(own) == 1  # an empty tensor has one home


@seeded
@given(layouts, shard_counts)
def test_shards_tile_the_buffer_evenly(layout, shards):
    spans = cut(layout, shards)
    stripes = sorted((r.origin, r.origin + r.size) for span in spans for r in span.regions)
    assert [0, *(end for _, end in stripes)] == [*(start for start, _ in stripes), layout.size]
    spread = max(s.size for s in spans) - min(s.size for s in spans)
    assert spread <= CUT_ALIGNMENT * len(layout.tensors)
    assert all(sum(region.size for region in span.regions) == span.size for span in spans)


@seeded
@given(layouts, shard_counts)
def test_pieces_are_aligned_wherever_the_cuts_fall(layout, shards):
    for span in cut(layout, shards):
        for piece in span.pieces:
            region = span.regions[piece.region]
            assert (region.start + piece.at * WIDTHS[region.dtype]) % TENSOR_ALIGNMENT == 0
            assert piece.first * WIDTHS[region.dtype] % TENSOR_ALIGNMENT == 0


@seeded
@given(layouts, shard_counts)
def test_tensors_written_whole_are_read_back_from_the_shards(layout, shards):
    generator = torch.Generator().manual_seed(0)
    whole, written = Flat(layout.whole), []
    for view in whole.pieces:
        noise = torch.randint(256, (view.nbytes,), dtype=torch.uint8, generator=generator)
        written.append(noise.numpy().tobytes())
        bytes_of(view)[:] = written[-1]
    read = [b""] * len(layout.tensors)
    for span in cut(layout, shards):
        shard = Flat(span)
        for own, stripe in zip(shard.regions, whole.within(span).regions, strict=True):
            bytes_of(own)[:] = bytes_of(stripe)
        for piece, view in zip(span.pieces, shard.pieces, strict=True):
            assert view.dtype == DTYPES[layout.tensors[piece.index].dtype]
            read[piece.index] += bytes_of(view)
    assert read == written


def test_one_huge_tensor_spreads_over_all_shards():
    spans = cut(layout_of(("F32", [2**20, 2**12])), 4)
    assert [piece.count for span in spans for piece in span.pieces] == [2**30] * 4


@pytest.mark.parametrize("shares", [(1, 1, 1, 1), (3, 1, 2)])
def test_every_shard_gets_its_share_of_each_layer_that_a_backward_pass_finishes(shares):
    layout = layout_of(*[("F32", [384, 384]), ("F32", [384])] * 12)
    for shard, share in enumerate(shares):
        pieces = layout.shard(shard, len(shares), shares).pieces
        for layer in range(12):
            own = sum(piece.count for piece in pieces if piece.index // 2 == layer)
            assert own == pytest.approx(385 * 384 * share / sum(shares), rel=0.03)


def test_the_checksum_tells_shapes_and_dtypes_apart():
    tensors = [("F32", [2, 3]), ("F32", [3, 2]), ("I32", [2, 3])]
    assert len({layout_of(tensor).checksum for tensor in tensors * 2}) == 3
