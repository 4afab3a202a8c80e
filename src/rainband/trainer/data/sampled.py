"""Each epoch's order as a sampler gives it, the same in every process that asks."""

import operator
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rainband.errors import DataError
from rainband.trainer.data.own_sampler import OwnSampler, parts_of, set_epoch
from rainband.trainer.randomness.seeds import derive, seed_held, seeded_apart

Samplers = OwnSampler | Callable[[int], Any]
"""A DataLoader's, or a function that builds each epoch's."""

_MOST_INDICES, _MOST_PASSES = 20_000_000, 20
"""A sampler that gives more than both in one epoch is taken to be endless."""


@dataclass(frozen=True, slots=True)
class Epoch:
    indices: NDArray[np.int64]
    bounds: NDArray[np.int64] | None
    """Where each batch begins and the last one ends, if the sampler gives whole batches."""

    def __len__(self) -> int:
        return len(self.indices) if self.bounds is None else len(self.bounds) - 1

    def __str__(self) -> str:
        return f"{len(self):,} {'indices' if self.bounds is None else 'batches'}"

    def is_like(self, other: "Epoch") -> bool:
        return str(self) == str(other) and np.array_equal(self.indices, other.indices)


class SampledOrder:
    def __init__(self, name: str, samplers: Samplers, samples: int, seed: int) -> None:
        """`name` begins each error."""
        self._name, self._samplers, self._samples, self._seed = name, samplers, samples, seed
        self.first = self._draw(0)
        if not self.first.is_like(self._draw(0)):
            raise DataError(
                f"{name} gave two different orders for epoch 0, so the workers would not agree; "
                "draw from the global random generators or seed your own with the epoch, and "
                "shuffle a copy of any list that outlives the call"
            )
        self.of = lru_cache(maxsize=2)(self._checked)
        self._is_first_stale = False

    def forget(self) -> None:
        """The orders drawn so far, so that each is drawn again when its epoch begins."""
        self.of.cache_clear()
        self._is_first_stale = True

    def _checked(self, epoch: int) -> Epoch:
        drawn = self._draw(epoch) if epoch or self._is_first_stale else self.first
        if str(drawn) != str(self.first):
            raise DataError(
                f"{self._name} gave {drawn} for epoch {epoch} and {self.first} for epoch 0; it "
                "must give as many in each, since the run's steps are counted at the start"
            )
        return drawn

    def _draw(self, epoch: int) -> Epoch:
        with seeded_apart(derive(self._seed, "sampler", epoch)):
            if isinstance(samplers := self._samplers, OwnSampler):
                sampler = samplers.at(epoch, self._as_when_drawn)
            else:
                sampler = samplers(epoch)
            for part in parts_of(sampler):
                if isinstance(shares := getattr(part, "num_replicas", 1), int) and shares > 1:
                    raise DataError(
                        f"{self._name} has a {type(part).__name__} over {shares} replicas, so the "
                        "run would see only one's share; remove it, as the run shares out batches"
                    )
            self._seed_parts(sampler, epoch)
            drawn = self._read(sampler)
        if not len(drawn):
            raise DataError(f"{self._name} gave nothing for epoch {epoch}")
        for index in drawn.indices[(drawn.indices < 0) | (drawn.indices >= self._samples)][:1]:
            raise DataError(
                f"{self._name} gave the index {index:,} in epoch {epoch}; the dataset's are "
                f"0 to {self._samples - 1:,}"
            )
        return drawn

    def _seed_parts(self, sampler: Any, epoch: int) -> None:
        for number, part in enumerate(parts_of(sampler)):
            seed_held(part, derive(derive(self._seed, "sampler", epoch), number))

    @contextmanager
    def _as_when_drawn(self, sampler: Any, epoch: int) -> Iterator[None]:
        with seeded_apart(derive(self._seed, "sampler", epoch)):
            set_epoch(sampler, epoch)
            self._seed_parts(sampler, epoch)
            yield

    def _read(self, sampler: Any) -> Epoch:
        if not isinstance(items := _plain(sampler), Iterable) or isinstance(items, str | Mapping):
            raise self._wrong(items)
        indices, bounds, singles = array("q"), array("q", [0]), 0
        most = max(_MOST_INDICES, _MOST_PASSES * self._samples)
        for item in map(_plain, items):
            if isinstance(item, Iterable) and not isinstance(item, str | Mapping):
                indices.extend(self._index(_plain(each)) for each in item)
                if len(indices) == bounds[-1]:
                    raise DataError(f"{self._name} gave an empty batch; leave it out")
                bounds.append(len(indices))
            else:
                indices.append(self._index(item))
                singles += 1
            if len(indices) > most:
                raise DataError(
                    f"{self._name} gave over {most:,} indices for one epoch; it must come to an "
                    "end, and epochs or max_steps sets the run's length"
                )
        if singles and len(bounds) > 1:
            raise DataError(f"{self._name} gave both indices and lists of them; keep to one kind")
        return Epoch(np.array(indices), None if singles else np.array(bounds))

    def _index(self, value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__") or abs(value) >= 2**63:
            raise self._wrong(value)
        return operator.index(value)

    def _wrong(self, value: object) -> DataError:
        return DataError(
            f"{self._name} gave {value!r:.40}, a {type(value).__name__}; it must give indices, "
            "which are integers, or lists of them as whole batches"
        )


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
