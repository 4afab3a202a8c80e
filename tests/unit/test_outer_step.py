"""`diloco`'s outer steps: which one a run gets, the isotropic one's arithmetic, and its cuts."""

import math
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.job.blueprint import Blueprint, TensorSpec
from rainband.spec import Diloco, RunSpec
from rainband.tensors import wire
from rainband.tensors.cuts import as_matrix, holdings
from rainband.tensors.flat import Flat
from rainband.tensors.layout import Layout
from rainband.v1.shard_pb2 import Commit
from rainband_ps.centre.rules import isotropic
from rainband_ps.centre.rules.isotropic import isotropic_step, level_singular_values
from rainband_ps.centre.weights import Centre
from rainband_ps.summing.inbox import Staged


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("keys", "workers", "steps", "is_adaptive", "chosen"),
    [
        ({}, 4, 1000, True, ("isotropic", 1.8, 0.8)),
        ({}, 4, 1000, False, ("isotropic", 1.2, 0.5)),
        ({}, 1, 1000, True, ("mean", 1, 0)),
        ({"sync_freq": 30}, 4, 90, True, ("mean", 1, 0)),
        ({"sync_freq": 30}, 4, 150, True, ("nesterov", 1.4, 0.5)),
        ({"sync_freq": 30}, 16, 150, False, ("isotropic", 1.6, 0.5)),
        ({"outer_lr": 0.6}, 4, 1000, True, ("nesterov", 0.6, 0.5)),
        ({"outer_momentum": 0}, 4, 10, True, ("nesterov", 0.7, 0)),
        ({"outer_step": "isotropic", "outer_lr": 1.1}, 4, 1, True, ("isotropic", 1.1, 0.8)),
    ],
)
def test_the_choice_follows_the_keys_and_the_run(keys, workers, steps, is_adaptive, chosen):
    mode, _ = Diloco(**keys).decided(workers, steps, is_adaptive)
    assert (mode.outer_step, *mode.outer_values(workers)) == chosen


def test_nesterov_has_the_values_that_stored_runs_began_with():
    stored = Diloco(outer_lr=0.7)
    momenta = [stored.outer_values(workers)[1] for workers in (1, 4, 9, 16, 256)]
    assert momenta == pytest.approx([0.5, 0.5, 2 / 3, 0.7, 0.7])
    assert Diloco(outer_momentum=0).outer_values(16) == (0.7, 0)
    assert not stored.needs_whole_matrices


def levelled(matrix):
    level_singular_values(matrix := matrix.clone())
    return matrix


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("shape", [(5, 40), (40, 5), (200, 400)])
def test_every_singular_value_becomes_their_mean(shape, scale, dtype):
    matrix = torch.randn(shape, dtype=dtype)
    u, s, vt = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(
        levelled(matrix * scale) / scale, s.mean() * u @ vt, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e30])
def test_a_change_whose_squares_do_not_fit_is_left_as_it_is(scale):
    matrix = torch.randn(5, 40) * scale
    assert torch.equal(levelled(matrix), matrix)


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_a_change_of_low_rank_gains_no_direction(rank):
    matrix = torch.randn(200, rank) @ torch.randn(rank, 300)
    before, after = torch.linalg.svdvals(matrix), torch.linalg.svdvals(levelled(matrix))
    torch.testing.assert_close(after[:rank], before[:rank].mean().expand(rank))
    assert after[rank] <= 1e-5 * before[0]


def test_rows_and_columns_that_did_not_change_stay_as_they_are():
    """As an embedding's unused rows, or the weights of an input that is always zero."""
    matrix = torch.randn(50, 8)
    matrix[::2], matrix[:, 3] = 0, 0
    assert not levelled(matrix)[::2].any()
    assert levelled(matrix)[:, 3].abs().max() < 1e-5


@pytest.mark.parametrize("workers", [1, 2, 4, 256])
@pytest.mark.parametrize("columns", [1, 16])
@pytest.mark.parametrize("reach", [(1, 1), (0.7, 0.7), (0.1, 1)])
@pytest.mark.parametrize(("steps", "is_adaptive"), [(50, True), (1000, True), (1000, False)])
def test_the_defaults_converge_however_far_a_period_gets(
    workers, columns, reach, steps, is_adaptive
):
    """The replicas go that share of the way to zero, which differs from column to column."""
    mode, _ = Diloco().decided(workers, steps, is_adaptive)
    rate, momentum = mode.outer_values(workers)
    weights, velocity = torch.randn(8, 16), torch.zeros(8 * 16)
    for _ in range(150):
        change = (-weights * torch.linspace(*reach, 16)).flatten()
        if mode.outer_step == "isotropic":
            isotropic_step(change, velocity, columns, rate, momentum)
        else:
            change = rate * (change + momentum * velocity.mul_(momentum).add_(change))
        weights += change.view(8, 16)
    assert weights.abs().max() < 0.01


def test_pushes_go_on_while_a_step_is_worked_out(monkeypatch):
    may_end = threading.Event()
    monkeypatch.setattr(isotropic, "isotropic_step", lambda *_: may_end.wait())
    mode = Diloco(outer_step="isotropic", fragments=1)
    blueprint = Blueprint(parameters=(TensorSpec("w", "F32", (8, 8)),))
    [(span, fragments)] = holdings(Layout(blueprint.parameters), mode, shards=1)
    centre = Centre(span, Layout([]).whole, fragments=fragments)
    rule = isotropic.IsotropicRule(mode, RunSpec(model="model.py"), blueprint, centre)
    inbox = Flat(fragments[0])
    for change in (1, 2):
        inbox.pieces[0].fill_(change)
        staged = Staged(change, {wire.fragment(wire.CHANGE, 0): inbox})
        rule.accept(Commit.Accept(fragment_samples=[4]), staged)
        rule.update(Commit.Update(fragments=[0], live_workers=1))
    assert [step.done() for step in rule.under_way([0])] == [False, False]
    may_end.set()
    rule.finish([0])
    assert centre.master.pieces[0].unique().tolist() == [3]


def test_a_convolution_is_a_matrix_and_a_row_is_not():
    assert as_matrix((32, 3, 5, 5)) == (32, 75)
    assert as_matrix((1, 197, 768)) == (197, 768)
    assert as_matrix((1, 10)) == as_matrix((10,)) == (10, 1)
    assert as_matrix(()) == (1, 1)


TENSORS = st.tuples(st.sampled_from(["F32", "BF16"]), st.lists(st.integers(0, 90), max_size=3))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(TENSORS, max_size=8), st.integers(1, 5), st.integers(1, 9))
def test_the_fragments_hold_every_row_once_and_whole(tensors, shards, fragments):
    layout = Layout(TensorSpec(str(n), dtype, tuple(s)) for n, (dtype, s) in enumerate(tensors))
    covered = [0] * len(tensors)
    for holding in holdings(layout, Diloco(outer_step="isotropic", fragments=fragments), shards):
        assert len(holding.fragments) == fragments
        assert sum(span.size for span in holding.fragments) == holding.span.size
        for piece in (piece for span in holding.fragments for piece in span.pieces if piece.count):
            assert piece.first == covered[piece.index]
            assert piece.count % as_matrix(tensors[piece.index][1])[1] == 0
            covered[piece.index] += piece.count
    assert covered == [math.prod(shape) for _, shape in tensors]


def test_only_a_matrix_that_is_too_large_for_a_round_is_cut_and_the_rounds_are_level():
    layer = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (768,)]
    shapes = [(50257, 768), *layer * 12]
    layout = Layout(TensorSpec(str(n), "F32", shape) for n, shape in enumerate(shapes))
    held = holdings(layout, Diloco(outer_step="isotropic"), shards=4)
    assert {p.index for h in held for span in h.fragments for p in span.pieces if p.first} == {0}
    rounds = [sum(holding.fragments[n].size for holding in held) for n in range(8)]
    assert max(rounds) < 1.2 * layout.size / 8
