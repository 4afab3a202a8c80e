"""Samplers and data loaders, as the batches that any worker takes from them."""

import random

import numpy as np
import pytest
import torch

from rainband import RunSpec
from rainband.errors import DataError, ModelError
from rainband.trainer.data.batches import Batches
from rainband.trainer.data.data_view import Sampling
from tests.support.model_files import open_model

NUMBERS = """
import random
import numpy as np
from torch.utils.data import *
def train_data(): return range(20)
del eval_data
class Buckets:
    def __init__(self): self.batches = [[0, 1, 2, 3, 4], [5], [6, 7, 8], [9, 10, 11]]
    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)
"""


def sampler(expression):
    return f"def build_sampler(dataset, epoch): return {expression}\n"


def loader(arguments, name="train_data"):
    return f"def {name}(): return DataLoader(range(20), {arguments})\n"


@pytest.fixture
def opened(tmp_path):
    def opened(changes, **spec):
        recipe = open_model(tmp_path, NUMBERS + changes)
        batches = Batches(recipe, RunSpec(model="model.py", **{"epochs": 3} | spec))
        batches.remarks = "\n".join(recipe.remarks)
        return batches

    return opened


def epoch_of(batches, epoch=0):
    count = batches.plan.batches_per_epoch
    return [
        [index for part, _ in batches.take(batch, []) for index in part.tolist()]
        for batch in range(epoch * count, (epoch + 1) * count)
    ]


@pytest.mark.parametrize(
    "changes",
    [
        sampler("WeightedRandomSampler(range(20), 30)"),
        sampler("RandomSampler(dataset, generator=torch.Generator().manual_seed(1))"),
        sampler("torch.randperm(20).view(5, 4)"),
        sampler("np.random.permutation(20)"),
        sampler("(random.randrange(20) for _ in dataset)"),
        sampler("Buckets()"),
        loader("4, sampler=WeightedRandomSampler(range(20), 30, generator=torch.Generator())"),
        loader("4, sampler=DistributedSampler(range(20), 1, 0)"),
        loader("batch_sampler=Buckets()"),
    ],
)
def test_an_order_follows_from_the_epoch_alone(opened, changes):
    veteran, joiner = opened(changes), opened(changes)
    epochs = [epoch_of(veteran, epoch) for epoch in range(4)]
    assert epoch_of(joiner, 3) == epochs[3]
    assert epoch_of(joiner, 1) == epochs[1]
    assert len(set(map(str, epochs))) > 2
    if "Distributed" not in changes:  # which has a seed of its own
        assert [epoch_of(opened(changes, seed=1), epoch) for epoch in range(4)] != epochs


def test_drawing_an_order_leaves_the_random_state_as_it_was(opened):
    batches = opened(sampler("[[random.randrange(9), np.random.randint(9)], torch.randperm(3)]"))

    def draws(asked):
        batches.take(0, [])
        assert batches.size_of(asked) == 3
        return random.random(), np.random.rand(), torch.rand(1).item(), torch.initial_seed()

    assert draws(1) == draws(101)


def test_indices_are_cut_into_batches(opened):
    changes = sampler("[3, 3, 1, 0, 19]")
    assert epoch_of(opened(changes, batch_size=2)) == [[3, 3], [1, 0], [19]]
    assert epoch_of(opened(changes, batch_size=2, drop_last=True)) == [[3, 3], [1, 0]]
    assert "same order in epochs 0 and 1" in opened(changes).remarks
    with pytest.raises(DataError, match="the sampler gives 5 samples, so drop_last"):
        opened(changes, drop_last=True)


def test_whole_batches_keep_their_sizes_and_may_be_computed_in_parts(opened):
    changes = sampler("[[0, 1, 2, 3, 4], [5]]")
    batches = opened(changes, batch_size=2, drop_last=True)
    assert [[size for _, size in batches.take(batch, [])] for batch in (0, 1)] == [[5], [1]]
    assert [batches.size_of(batch) for batch in range(4)] == [5, 1, 5, 1]
    batches = opened(changes, micro_batch_size=2)
    assert [size for _, size in batches.take(0, [])] == [2, 2, 1]
    assert batches.plan.spec.batch_size == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (sampler("range(5 + epoch)"), "6 indices for epoch 1 and 5 indices for epoch 0"),
        (sampler("[[1]] * (2 - epoch)"), "1 batches for epoch 1 and 2 batches"),
        (sampler("[[1], []]"), "an empty batch"),
        (sampler("[]"), "nothing for epoch 0"),
        (sampler("[0, 20]"), "the index 20 in epoch 0; the dataset's are 0 to 19"),
        (sampler("[-1]"), "the index -1"),
        (sampler("[1, [2]]"), "both indices and lists"),
        (sampler("torch.ones(3)"), "1.0, a float; it must give indices"),
        (sampler("torch.ones(3) > 0"), "True, a bool"),
        (sampler("None"), "None, a NoneType"),
        (sampler("np.random.default_rng().permutation(20)"), "two different orders for epoch 0"),
        (sampler("iter(int, 1)"), "must come to an end"),
        ("def build_sampler(dataset): ...", r"cannot be called as build_sampler\(dataset, epoch\)"),
        (loader("sampler=DistributedSampler(range(20), 2, 0)"), "over 2 replicas"),
        (loader("batch_size=None"), "batch_size=None"),
        ("def train_data(): return DataLoader(ChainDataset([]))", "a map-style dataset"),
        (
            "class Own(DataLoader):\n def __iter__(self): ...\ndef train_data(): return Own([1])",
            "whose own __iter__ would be passed over",
        ),
    ],
)
def test_a_wrong_sampler_or_loader_is_refused(opened, monkeypatch, changes, message):
    monkeypatch.setattr("rainband.trainer.data.sampled._MOST_INDICES", 100)
    with pytest.raises((DataError, ModelError), match=f"^model.py: .*{message}"):
        opened(changes)


def test_a_loaders_settings_are_keys_that_the_spec_overrides(opened):
    spec = opened(loader("8, shuffle=True, drop_last=True")).plan.spec
    assert (spec.batch_size, spec.shuffle, spec.drop_last) == (8, True, True)
    assert epoch_of(opened(loader("8"), batch_size=15)) == [[*range(15)], [*range(15, 20)]]
    assert epoch_of(opened(loader("8, shuffle=True"))) == epoch_of(opened("", batch_size=8))


def test_each_loader_has_its_own_collate_and_a_held_out_sampler_chooses_the_samples(opened):
    held_out = "2, sampler=SubsetRandomSampler([7, 8, 9]), drop_last=True, num_workers=1"
    batches = opened(loader("4, collate_fn=sum") + loader(held_out, "eval_data"))
    assert batches.take(1, []) == [(4 + 5 + 6 + 7, 4)]
    assert batches.plan.eval_samples == 3
    (first, _), (second, _) = batches.take_eval(0)
    assert sorted([*first.tolist(), *second.tolist()]) == [7, 8, 9]
    assert "held-out DataLoader: num_workers (set loader_workers) and drop_last" in batches.remarks


def test_the_data_view_covers_the_samplers_choice(opened):
    def view(expression):
        return Sampling(opened(sampler(expression))).views()[0]

    one = view("[[1, 2], [3]] * 40")
    assert one.statistics
    assert one == view("[[1, 2], [3]] * 40") != view("[[4, 9], [3]] * 40")


ADVANCING = """
class Counting(Sampler):
    turn, step = 0, 1
    def __iter__(self):
        yield from ((4 * self.turn + self.step * n) % 20 for n in range(4))
        self.turn += 1
class Accumulating(Sampler):
    start = 0
    def set_epoch(self, epoch): self.start += epoch
    def __iter__(self): return iter([self.start % 20])
class Pool(Sampler):
    def __init__(self): self.left = list(range(20))
    def __iter__(self): return (self.left.pop(random.randrange(len(self.left))) for _ in "1234")
"""


@pytest.mark.parametrize("kind", ["Counting", "Accumulating"])
def test_a_sampler_that_advances_by_itself_does_so_for_a_worker_that_joins(opened, kind):
    changes = ADVANCING + loader(f"2, sampler={kind}()")
    exec(NUMBERS.replace("del eval_data", "") + changes, names := {})
    own, plain = names["train_data"](), []
    for epoch in range(8):
        getattr(own.sampler, "set_epoch", int)(epoch)
        plain.append([batch.tolist() for batch in own])
    veteran, joiner = opened(changes), opened(changes)
    assert [epoch_of(veteran, epoch) for epoch in range(8)] == plain
    assert [epoch_of(joiner, epoch) for epoch in (7, 2)] == [plain[7], plain[2]]


def test_earlier_epochs_are_replayed_with_the_random_numbers_that_they_had(opened):
    changes = ADVANCING + loader("4, sampler=Pool()")
    drawn = [index for epoch in range(5) for index in epoch_of(opened(changes), epoch)[0]]
    assert sorted(drawn) == list(range(20))


def changing(opened, changes, **spec):
    batches = opened(changes, **spec)
    batches.expect_changes()
    return batches, batches._train.loader


@pytest.mark.parametrize("loader_workers", [0, 1])
def test_the_loops_change_to_a_sampler_reaches_the_epoch_that_it_begins(opened, loader_workers):
    changes = ADVANCING + loader("2, sampler=Counting()")
    batches, own = changing(opened, changes, loader_workers=loader_workers)
    for epoch, expected in enumerate([[0, 2, 4, 6], [4, 7, 10, 13], [8, 12, 16, 0]]):
        own.sampler.step = epoch + 2
        taken = [batches.take(n, [n + 1, n + 2]) for n in (2 * epoch, 2 * epoch + 1)]
        assert [index for [(batch, _)] in taken for index in batch.tolist()] == expected


def test_a_list_that_is_the_sampler_may_be_changed_in_place(opened):
    batches, own = changing(opened, loader("2, sampler=[1, 2]"))
    assert epoch_of(batches, 0) == [[1, 2]]
    own.sampler.reverse()
    assert epoch_of(batches, 1) == [[2, 1]]


def test_a_count_that_both_the_sampler_and_the_loop_move_is_refused(opened):
    batches, own = changing(opened, ADVANCING + loader("2, sampler=Counting()"))
    own.sampler.turn = 3
    assert epoch_of(batches, 3) == [[12, 13], [14, 15]]
    with pytest.raises(DataError, match="counts turn up by itself, and the loop changes it too"):
        epoch_of(batches, 4)


@pytest.mark.parametrize(("processes", "expected"), [(0, [0, 1, 2, 3]), (2, [0, 0, 2, 2])])
def test_a_batch_is_loaded_no_sooner_than_its_loader_would(opened, processes, expected):
    batches, own = changing(opened, loader(f"10, num_workers={processes}"))
    seen = []
    for number in range(4):
        own.collate_fn = lambda _, number=number: number
        seen.append(batches.take(number, [])[0][0])
        batches.prefetch([number + 1])
    assert seen == expected


def test_a_dataset_that_grows_is_refused(opened):
    batches, own = changing(opened, "def train_data(): return DataLoader([1, 2], 2)")
    own.dataset.append(3)
    with pytest.raises(ModelError, match="train_data's length was 2, and is 3 in epoch 1"):
        epoch_of(batches, 1)
