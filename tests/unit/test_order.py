"""The order of an epoch's samples: computed for a large set, and as ever for the others."""

import numpy as np
import pytest

from rainband import RunSpec
from rainband.data.order import ComputedOrder
from rainband.trainer.data.batches import MAX_STORED_ORDER, Batches
from tests.support.model_files import open_model


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 63, 64, 65, 1000, 65_537])
def test_it_is_a_permutation_however_it_is_sliced(length):
    order = ComputedOrder(length, seed=7)
    whole = order[0:length].tolist()
    assert sorted(whole) == list(range(length))
    assert [*order[0 : length // 3], *order[length // 3 : length]] == whole


@pytest.mark.parametrize("length", [10**9, 2**32 + 1, 2**63 - 1])
def test_the_end_of_a_huge_order_is_distinct_and_from_all_over(length):
    indices = ComputedOrder(length, seed=2**63 - 1)[length - 10_000 : length]
    assert len(set(indices.tolist())) == 10_000
    assert 0 <= indices.min() < length / 100 < length * 0.99 < indices.max() < length


def is_even(cells, count):
    """Whether the chi-square is within five standard deviations of chance, on either side."""
    seen, expected = np.bincount(cells, minlength=count), len(cells) / count
    return abs(((seen - expected) ** 2 / expected).sum() - count + 1) < 5 * (2 * count) ** 0.5


@pytest.mark.parametrize("length", [MAX_STORED_ORDER + 1, 10**9])
def test_a_sample_says_nothing_of_its_neighbours_or_of_another_seeds(length):
    one, other = (ComputedOrder(length, seed)[0:100_000] for seed in (0, 1))
    places = np.arange(len(one)) * 32 // len(one)
    for coarse in (lambda indices: indices * 32 // length, lambda indices: indices % 32):
        assert is_even(coarse(one) * 32 + places, 1024)
        assert is_even(coarse(one) * 32 + coarse(other), 1024)
        for lag in (1, 2, 64, int(length**0.5) + 1):
            assert is_even(coarse(one[lag:]) * 32 + coarse(one[:-lag]), 1024)


@pytest.fixture
def batches_of(tmp_path):
    def batches_of(length, **spec):
        recipe = open_model(tmp_path, f"def train_data(): return range({length})")
        return Batches(recipe, RunSpec(model="model.py", batch_size=4, **spec))

    return batches_of


def samples(batches, batch=0):
    [(indices, _)] = batches.take(batch, [])
    return indices.tolist()


def test_a_large_set_has_an_order_for_each_epoch_and_seed_that_must_never_change(batches_of):
    batches = batches_of(10**9)
    assert batches.computes_order
    assert samples(batches) == [111171208, 146665025, 201786660, 478693206]
    next_epoch = samples(batches, batches.plan.batches_per_epoch)
    assert len({*samples(batches), *next_epoch, *samples(batches_of(10**9, seed=1))}) == 12
    assert samples(batches_of(10**9, shuffle=False)) == [0, 1, 2, 3]


def test_a_small_set_keeps_the_order_of_the_first_release(batches_of):
    assert samples(batches_of(1000)) == [454, 944, 201, 121]
    assert not batches_of(MAX_STORED_ORDER).computes_order


def test_a_large_set_keeps_it_too_if_its_run_began_with_it(batches_of):
    batches = batches_of(MAX_STORED_ORDER + 1)
    assert batches.computes_order
    batches.computes_order = False
    assert samples(batches) == [4201312, 9117919, 5143047, 6479425]
