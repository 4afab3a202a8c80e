"""Random state as a function of the run's seed and the batch, whoever computes it."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from rainband.trainer.randomness import generators
from rainband.trainer.randomness.search import Search

MAX_GENERATORS = 1_000
"""Seeding one takes some microseconds, and each is seeded several times for a batch."""


def derive(seed: int, *purpose: object) -> int:
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class OwnGenerators:
    """The generators that the user's code has made for itself.

    Each is known by the state that it was found in. So two that the user seeded alike, as for an
    image and its mask, go on drawing alike, and any others draw differently.
    """

    def __init__(self) -> None:
        self._search: Search | None = None
        """None while no more are looked for."""
        self.follow = False
        """Whether `seed_all` seeds them. Until all is built, they draw as in a plain script."""
        self._found: dict[int, tuple[generators.Generator, int]] = {}
        self._remembered: list[Callable[[], object]] = []

    def begin(self, folder: Path, is_imported: bool = False) -> None:
        """Before the user's code is imported from there, unless it already `is_imported`."""
        self._search, self.follow, self._found = Search(folder, is_imported), False, {}

    def find(self, *holders: object) -> None:
        for generator in self._new(holders):
            self._found[id(generator)] = generator, derive(0, generators.state_of(generator))

    def find_used(self, place: str, *holders: object) -> bool:
        """Those that were made for a first batch, whose state depends on which batch that was."""
        numbers: dict[object, int] = {}
        for generator in self._new(holders):
            number = numbers.setdefault(generators.state_of(generator), len(numbers))
            self._found[id(generator)] = generator, derive(0, "used", place, number)
        return bool(numbers)

    def remember(self) -> None:
        """The states of those found so far, for `rewind`."""
        self._remembered = [generators.bookmark(each) for each, _ in self._found.values()]

    def rewind(self) -> None:
        for go_back in self._remembered:
            go_back()

    def seed(self, seed: int) -> None:
        for generator, key in self._found.values() if self.follow else ():
            generators.reseed(generator, seed ^ key)

    @property
    def found(self) -> list[generators.Generator]:
        """In an order that is the same on every worker."""
        return [generator for generator, _ in self._found.values()]

    def _new(self, holders: tuple[object, ...]) -> Iterator[generators.Generator]:
        for generator in self._search.find(generators.KINDS, holders) if self._search else ():
            if id(generator) in self._found or not generators.is_own(generator):
                continue
            if len(self._found) == MAX_GENERATORS:
                self._search = None
                print(
                    f"the model file holds over {MAX_GENERATORS:,} random generators; the rest are "
                    "not seeded for each batch, so they draw the same numbers on every worker. "
                    "Share one generator, or use the global ones"
                )
                return
            yield generator


own_generators = OwnGenerators()


def seed_all(seed: int) -> None:
    """As `torch.manual_seed`, which takes a hundred times as long, and all other generators."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    own_generators.seed(seed)


@contextmanager
def seeded_apart(seed: int) -> Iterator[None]:
    """Seeds all generators for what is drawn inside, and then puts them back as they were."""
    every = [*generators.in_common(), *own_generators.found]
    bookmarks = [generators.bookmark(each) for each in every]
    try:
        for generator in generators.in_common():
            generators.reseed(generator, seed)
        for number, generator in enumerate(own_generators.found):
            generators.reseed(generator, derive(seed, "own", number))
        torch.default_generator.manual_seed(seed)  # for `initial_seed` too
        yield
    finally:
        for go_back in bookmarks:
            go_back()


def seed_held(holder: object, seed: int) -> None:
    """Seeds the generators among an object's attributes."""
    for name, held in getattr(holder, "__dict__", {}).items():
        generator = held.bit_generator if isinstance(held, np.random.Generator) else held
        if isinstance(generator, generators.KINDS) and generators.is_own(generator):
            generators.reseed(generator, derive(seed, name))
