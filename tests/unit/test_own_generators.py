"""The generators that a model file makes for itself follow the batch, as the global ones do."""

import random
import sys
import textwrap
from itertools import count

import numpy as np
import pytest
import torch

from rainband.spec import RunSpec
from rainband.trainer.code.model_file import ModelFile
from rainband.trainer.data.batches import Batches
from rainband.trainer.randomness import search, seeds
from rainband.trainer.randomness.seeds import own_generators

PREAMBLE = """\
import functools, random
import numpy as np, torch
from torch.utils.data import ConcatDataset, Subset

def build_model(): ...

class Draws:
    def __init__(self, draw): self.draw = draw
    def __len__(self): return 8
    def __getitem__(self, index): return self.draw()

def collate(samples): return samples
def eval_data(): return train_data()
"""
DRAWS = {
    "PCG64": "np.random.default_rng({seed}).random",
    "Philox": "np.random.Generator(np.random.Philox({seed})).random",
    "MT19937": "np.random.Generator(np.random.MT19937({seed})).random",
    "RandomState": "np.random.RandomState({seed}).standard_normal",
    "RandomState on PCG64": "np.random.RandomState(np.random.PCG64({seed})).standard_normal",
    "Random": "random.Random({seed}).gauss",
    "torch": "lambda g=torch.Generator().manual_seed({seed}): torch.rand(1, generator=g).item()",
}
PLACES = {
    "nested": """
        class Compose:
            __slots__ = ["steps"]
            def __init__(self, steps): self.steps = steps
            def __call__(self): return self.steps[0]["noise"]()
        def train_data():
            parts = [Draws(Compose([{"noise": random.Random(n).random}])) for n in range(2)]
            return Subset(ConcatDataset(parts), range(4, 12))
    """,
    "global": """
        rng = np.random.default_rng(0)
        def train_data(): return Draws(lambda: rng.random())
    """,
    "neighbour": """
        import noise
        def train_data(): return Draws(lambda: noise.RNG.random())
    """,
    "base class": """
        def train_data():
            class Base(Draws): rng = random.Random(0)
            class Noisy(Base):
                def __getitem__(self, index): return self.rng.random()
            return Noisy(None)
    """,
    "closure": """
        def train_data():
            rng = random.Random(0)
            return Draws(functools.partial(torch.no_grad()(lambda: rng.random())))
    """,
    "iterator": """
        def endless(rng):
            while True: yield rng.random()
        def train_data(): return Draws(endless(random.Random(0)).__next__)
    """,
    "collate": """
        class Collate:
            def __init__(self): self.rng = np.random.default_rng(0)
            def __call__(self, samples): return self.rng.random(len(samples)).tolist()
        collate = Collate()
        def train_data(): return range(8)
    """,
    "made at the first sample": """
        class Lazy(Draws):
            def __getitem__(self, index):
                self.draw = self.draw or np.random.default_rng(index).random
                return self.draw()
        def train_data(): return Lazy(None)
    """,
}


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    """Each call gives the batches of a new trainer, and ends the one before."""
    numbers = count()
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))

    def forget():
        own_generators.__init__()
        for name in ("drawn", "noise"):
            sys.modules.pop(name, None)

    def trainer(code, **keys):
        forget()
        (folder := tmp_path / str(next(numbers))).mkdir()
        (folder / "drawn.py").write_text(PREAMBLE + textwrap.dedent(code))
        (folder / "noise.py").write_text("import random\nRNG = random.Random(0)")
        own_generators.begin(folder)
        spec = RunSpec(model="drawn.py", batch_size=1, shuffle=False, epochs=2, **keys)
        batches = Batches(ModelFile(folder / "drawn.py", {}).recipe(), spec)
        own_generators.follow = True
        return batches

    yield trainer
    forget()


def drawn(batches, numbers=range(16)):
    return [batches.take(number, [])[0][0][0] for number in numbers]


def drawing(draw):
    return f"def train_data(): return Draws({draw})"


CASES = {name: drawing(draw.format(seed=0)) for name, draw in DRAWS.items()} | PLACES


@pytest.mark.parametrize("code", CASES.values(), ids=CASES)
def test_a_batch_draws_its_own_numbers_whoever_loads_it(trainer, code):
    alone = drawn(trainer(code))
    assert len(set(alone)) == 16
    assert drawn(trainer(code), [13, 5, 5]) == [alone[13], alone[5], alone[5]]
    assert set(alone).isdisjoint(drawn(trainer(code, seed=1)))


@pytest.mark.parametrize("code", CASES.values(), ids=CASES)
def test_every_evaluation_draws_the_same(trainer, code):
    batches = trainer(code)
    first = [batches.take_eval(number)[0][0][0] for number in (0, 1)]
    assert len({*first, *drawn(batches)}) == 18
    assert [batches.take_eval(number)[0][0][0] for number in (1, 0)] == first[::-1]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_generators_draw_alike_only_if_they_were_seeded_alike(trainer, draw):
    draws = ", ".join(draw.format(seed=seed) for seed in (1, 1, 2))
    code = drawing(f"lambda draws=[{draws}]: [draw() for draw in draws]")
    for image, mask, other in drawn(trainer(code)):
        assert image == mask != other


def test_a_generator_that_each_sample_seeds_gives_what_it_always_did(trainer):
    code = """
        class Reseeding(Draws):
            python, base = random.Random(), torch.Generator().manual_seed(7)
            def __getitem__(self, index):
                self.python.seed(index)
                self.numpy = np.random.default_rng(index)
                return self.python.random(), self.numpy.random(), self.base.initial_seed() + index
        def train_data(): return Reseeding(None)
    """
    plain = [
        (random.Random(n).random(), np.random.default_rng(n).random(), 7 + n) for n in range(8)
    ]
    assert drawn(trainer(code)) == 2 * plain


def test_the_data_are_built_with_a_generator_as_in_a_plain_script(trainer):
    code = """
        rng = np.random.default_rng(3)
        def train_data(): return rng.random(8).tolist()
    """
    batches, plain = trainer(code), np.random.default_rng(3).random(16).tolist()
    assert [*drawn(batches, range(8)), batches.take_eval(0)[0][0][0]] == plain[:9]


def test_holding_the_global_generators_changes_nothing(trainer):
    code = drawing("lambda: (random.random(), np.random.rand(), torch.rand(1).item())")
    held = "\nheld = random.gauss, np.random.rand, torch.default_generator, random.SystemRandom()"
    assert drawn(trainer(code + held)) == drawn(trainer(code))


def test_too_many_generators_are_remarked_on_once(trainer, monkeypatch, capsys):
    monkeypatch.setattr(seeds, "MAX_GENERATORS", 3)
    drawn(trainer(drawing("lambda each=[random.Random(n) for n in range(5)]: each[0].random()")))
    assert capsys.readouterr().out.count("holds over 3 random generators") == 1


def test_samples_neither_hide_a_generator_nor_are_all_searched(monkeypatch, tmp_path):
    generator = deep = random.Random()
    for _ in range(20):
        deep = {"transform": deep}
    rows = [[[0] for _ in range(100)] for _ in range(100)]
    visited, held_by = [], search._held_by
    monkeypatch.setattr(search, "_EFFORT", 25_000)
    monkeypatch.setattr(search, "_held_by", lambda *args: visited.append(0) or held_by(*args))
    assert list(search.Search(tmp_path).find((random.Random,), [rows, [None] * 10**6, deep])) == [
        generator
    ]
    assert len(visited) < 100


def test_the_search_runs_none_of_the_users_code(tmp_path):
    class Touchy(dict):
        __getattribute__ = __len__ = __iter__ = __eq__ = None

    generator = torch.Generator()
    assert list(search.Search(tmp_path).find((torch.Generator,), [Touchy(own=generator)])) == [
        generator
    ]
