"""The user's datasets, as numbered batches."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset, default_collate

from rainband.data.files import Files, Order
from rainband.data.order import ComputedOrder
from rainband.errors import DataError, ModelError
from rainband.job.plan import Plan
from rainband.spec import RunSpec
from rainband.spec.messages import listing
from rainband.trainer.code.in_hand import InHand
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import refusal
from rainband.trainer.data.loaders import Loaders
from rainband.trainer.data.sampled import SampledOrder
from rainband.trainer.data.source import Source, open_source
from rainband.trainer.randomness.seeds import derive, own_generators, seed_all

MicroBatches = list[tuple[Any, int]]
"""A batch's micro-batches, each with its count of samples. Usually there is just one."""

MAX_STORED_ORDER = 10_000_000
"""In samples, each of which takes 8 bytes in every trainer."""
_SAMPLED_AHEAD = 4096
"""How far a sampler's indices are searched for the files that come next."""


class Batches:
    def __init__(self, recipe: Recipe, spec: RunSpec) -> None:
        """It may fork, so it comes before a GPU or a channel is opened."""
        self.in_hand = InHand()
        self._recipe, self._remarks = recipe, recipe.remarks
        self._seed = spec.over(recipe.keys).seed
        self._train = self._open("train_data", recipe.train_data)
        eval_data = recipe.eval_data
        self._eval = self._open("eval_data", eval_data) if eval_data else Source()
        self._choose_collates()
        own_generators.find(self._train, self._eval)
        self._sampled = self._open_sampler()
        self._eval_indices = self._choose_held_out()
        recipe.keys |= self._train.keys | recipe.keys
        spec = spec.over(recipe.keys)
        self._shuffle = spec.shuffle
        is_whole = self._sampled is not None and self._sampled.first.bounds is not None
        self._micro_size = spec.micro_batch_size or (sys.maxsize if is_whole else spec.batch_size)
        if spec.early_stopping and not eval_data:
            raise ModelError(f"{recipe.name} must define eval_data() for early_stopping")
        held_out = self._eval.dataset if self._eval_indices is None else self._eval_indices
        self.plan = Plan(spec, self._count_positions(spec), len(held_out))
        self._remark_on_settings(spec)
        dataset = self._train.dataset
        is_large = len(dataset) > MAX_STORED_ORDER and not isinstance(dataset, Files)
        self.computes_order = spec.shuffle and is_large and not self._sampled
        """What a new run would do, until it is set from the run's blueprint."""
        self._order = lru_cache(maxsize=2)(self._permutation)
        self._depth = spec.prefetch if self.plan.has_dataset else 0
        self._unread = {"load": self._train, "eval": self._eval}
        self._loaders = Loaders(self._load, spec.loader_workers) if spec.loader_workers else None
        self._ahead: dict[int, Any] = {}
        self._may_change, self._sizes, self._epoch = False, self._train.sizes(), -1

    def expect_changes(self) -> None:
        """The user's code runs between batches, where it may change the dataset or the sampler."""
        self._may_change = True
        if self._sampled:
            self._sampled.forget()

    def take(self, batch: int, following: Sequence[int]) -> MicroBatches:
        """A training batch, with the random state set for computing on it."""
        self._enter(self.plan.epoch_of(batch))
        self._fetch_ahead(batch)
        if not self.plan.has_dataset:
            loaded: MicroBatches = [(batch % self.plan.batches_per_step, 1)]
        elif loaders := self._loaders:
            wanted = [batch, *filter(self._may_load_ahead, following[: self._depth])]
            self._ahead = {
                b: self._ahead.get(b) or loaders.start(b, self._indices(b)) for b in wanted
            }
            loaded = loaders.finish(self._ahead.pop(batch))
        else:
            loaded = self._ahead.pop(batch, None) or self._load(batch, self._indices(batch))
        self.seed_for(batch)
        self.in_hand.step, self.in_hand.eval_batch = self.plan.step_of(batch), None
        self.in_hand.micro_batches = loaded
        return loaded

    def seed_for(self, batch: int) -> None:
        seed_all(derive(self._seed, "compute", batch))

    def size_of(self, batch: int) -> int:
        """The samples in a training batch. One that the script draws itself counts as one."""
        return len(self._positions(batch)) if self.plan.has_dataset else 1

    def prefetch(self, batches: Sequence[int]) -> None:
        """Loads the next of these, in time that would be spent waiting for the servers."""
        if self._depth and not self._loaders:
            self._ahead = {b: loaded for b, loaded in self._ahead.items() if b in batches}
            for batch in filter(self._may_load_ahead, batches[:1]):
                if batch not in self._ahead:
                    self._ahead[batch] = self._load(batch, self._indices(batch))

    def take_eval(self, batch: int) -> MicroBatches:
        seed_all(derive(self._seed, "eval", batch))
        self.in_hand.eval_batch = batch
        positions = self.plan.eval_positions(batch)
        indices = np.arange(positions.start, positions.stop)
        if self._eval_indices is not None:
            indices = self._eval_indices[indices]
        self._fetch_held_out_ahead(positions.start)
        loaded = self.in_hand.micro_batches = self._fetch(self._eval, indices, None)
        return self.take_eval(batch) if self._made_generators("eval") else loaded

    def sample(self, held_out: bool, positions: list[int]) -> MicroBatches:
        """The same on any worker with the same data and sampler, if they follow the seeds."""
        source, indices = self._eval if held_out else self._train, np.array(positions)
        chosen = self._sampled.first.indices if self._sampled else None
        if (chosen := self._eval_indices if held_out else chosen) is not None:
            indices = chosen[indices % len(chosen)]
        return self._fetch(source, indices, derive(self._seed, "sample"))

    def repeated(self, copies: int) -> Any:
        """One batch of so many copies of a few training samples: a quarter of a micro-batch."""
        size = min(self._micro_size, self.plan.spec.batch_size)
        few = np.linspace(0, len(self._train.dataset) - 1, max(size // 4, min(size, 2)), dtype=int)
        if self._sampled:
            few = self._sampled.first.indices[: len(few)]
        return self._fetch(self._train, np.tile(few, copies), None, is_whole=True)[0][0]

    def _open(self, name: str, function: Callable[[], Any]) -> Source:
        seed_all(self._seed)  # a random split must fall alike for both sets and all workers
        given = function()
        if given is None and self._recipe.is_script:  # which draws its own batches
            return Source()
        return open_source(self._recipe, name, given)

    def _enter(self, epoch: int) -> None:
        was, self._epoch = self._epoch, epoch
        for name, size in self._train.sizes().items() if epoch != was else ():
            if size != self._sizes[name]:
                raise refusal(
                    f"{self._recipe.name}: train_data's {name} was {self._sizes[name]:,}, and is "
                    f"{size:,} in epoch {epoch}, but the run's steps are counted at the start; "
                    "leave it as it is, and choose each epoch's batches with a batch_sampler"
                )

    def _may_load_ahead(self, batch: int) -> bool:
        """Only where a DataLoader would not have seen the loop's changes either.

        One with processes of its own sees them when an epoch begins. Our `loader_workers` are
        forked once, so of those changes they see only the sampler's.
        """
        if not self._may_change or (self._loaders and not self._sampled):
            return True
        loader = self._train.loader
        has_processes = self._loaders or (loader is not None and loader.num_workers)
        return bool(has_processes) and self.plan.epoch_of(batch) == self._epoch

    def _fetch_ahead(self, batch: int) -> None:
        """Remote files: the group that this batch is in, the next, and at least the next step's."""
        if isinstance(files := self._train.dataset, Files) and files.is_remote:
            samples = 2 * self.plan.batches_per_step * self.plan.spec.batch_size
            files.fetch_ahead(self._files_from(files, batch, samples), 2 * files.window, samples)
        if "eval" in self._unread:
            self._fetch_held_out_ahead(0)

    def _files_from(self, files: Files, batch: int, samples: int) -> Iterator[int]:
        epoch, start = self.plan.epoch_of(batch), self._positions(batch).start
        if self._sampled:  # whose next epoch the loop may yet change
            indices = self._sampled.of(epoch).indices
            yield from files.files_of(indices[start : start + max(samples, _SAMPLED_AHEAD)])
            return
        last = min(epoch + 1, self.plan.epoch_of(self.plan.total_batches - 1))
        for each, position in zip(range(epoch, last + 1), (start, 0), strict=False):
            order = self._order(each, self.computes_order) if self._shuffle else files
            if isinstance(order, Order | Files):
                yield from order.files_from(position)

    def _fetch_held_out_ahead(self, start: int) -> None:
        if isinstance(files := self._eval.dataset, Files) and files.is_remote:
            if self._eval_indices is None:  # and round to the next evaluation's first
                upcoming = chain(files.files_from(start), files.files_from(0))
            else:
                upcoming = chain(files.files_of(self._eval_indices[start : start + _SAMPLED_AHEAD]))
            files.fetch_ahead(upcoming, max(files.window, 2))

    def _choose_collates(self) -> None:
        """A loader's own goes first. Held-out data that has no loader is collated as the rest."""
        collate = self._recipe.collate
        inherited = None if self._eval.loader is not None else self._train.present_collate()
        self._train.collate, self._eval.collate = collate, collate or inherited

    def _open_sampler(self) -> SampledOrder | None:
        train, name = self._train, "train_data's sampler"
        if build := self._recipe.build_sampler:
            if not len(train.dataset):
                raise ModelError(f"{self._recipe.name}: build_sampler needs train_data; give both")
            train.unhonoured += ["sampler (build_sampler goes first)"] if train.sampler else []
            train.sampler, name = partial(build, train.dataset), "build_sampler"
            train.keys.pop("shuffle", None)
        if not train.sampler:
            return None
        name = self._recipe.sources.get("build_sampler", name)
        order = SampledOrder(
            f"{self._recipe.name}: {name}", train.sampler, len(train.dataset), self._seed
        )
        first = order.first
        if first.bounds is not None:  # for the evaluations, and the run's description
            train.keys["batch_size"] = round(len(first.indices) / len(first))
        self._remarks.append(f"{name} gives each epoch's {first}")
        return order

    def _choose_held_out(self) -> NDArray[np.int64] | None:
        """A sampler may choose a part of the dataset, and it is the same part each time."""
        if not self._eval.sampler:
            return None
        name, samples = f"{self._recipe.name}: eval_data's sampler", len(self._eval.dataset)
        chosen = SampledOrder(name, self._eval.sampler, samples, self._seed).first
        if chosen.bounds is not None:
            self._eval.unhonoured.append("batch_sampler (its samples are, but not its batches)")
        return chosen.indices

    def _count_positions(self, spec: RunSpec) -> int:
        """A plan cuts an epoch by `batch_size`, so a sampler's whole batch counts for that many."""
        if self._sampled and self._sampled.first.bounds is not None:
            return len(self._sampled.first) * spec.batch_size
        count = len(self._sampled.first if self._sampled else self._train.dataset)
        if spec.drop_last and 0 < count < spec.batch_size:
            giver = "the sampler gives" if self._sampled else "train_data has"
            raise DataError(
                f"{self._recipe.name}: {giver} {count} samples, so drop_last leaves no batch of "
                f"{spec.batch_size}"
            )
        return count

    def _remark_on_settings(self, spec: RunSpec) -> None:
        if order := self._sampled:
            if not spec.shuffle:
                self._remarks.append("shuffle has no effect, as the sampler sets the order")
            if order.first.bounds is not None:
                self._remarks.append(
                    "those batches are trained on whole, whatever batch_size and drop_last say"
                )
            # Drawing it now also finds a wrong length before an epoch has been spent.
            has_second = self.plan.total_steps > self.plan.steps_per_epoch
            is_same = has_second and order.of(1).is_like(order.first)
            if is_same and not self._recipe.has_own_loop:  # which may yet change it
                self._remarks.append("the sampler gives the same order in epochs 0 and 1")
        if spec.micro_batch_size and not self.plan.has_dataset:
            self._remarks.append("micro_batch_size cannot divide the batches that the script draws")
        if self._eval.keys.get("batch_size", 0) > spec.batch_size:
            self._eval.unhonoured.append(f"batch_size (it is the run's, {spec.batch_size})")
        if self._eval.keys.get("drop_last"):
            self._eval.unhonoured.append("drop_last (every sample counts)")
        for kind, source in (("training", self._train), ("held-out", self._eval)):
            if source.unhonoured:
                settings = listing(source.unhonoured, "and")
                self._remarks.append(f"not honoured, of the {kind} DataLoader: {settings}")

    def _permutation(self, epoch: int, computed: bool) -> NDArray[np.int64] | Order | ComputedOrder:
        dataset, seed = self._train.dataset, derive(self._seed, "order", epoch)
        if computed:
            return ComputedOrder(len(dataset), seed)
        if isinstance(dataset, Files):
            return dataset.shuffled(seed % 2**32)
        # Unlike torch's and NumPy's newer generators, this one is the same in every release.
        return np.random.RandomState(seed % 2**32).permutation(len(dataset))

    def _positions(self, batch: int) -> range:
        """Where a batch's samples stand in its epoch's order."""
        epoch, number = divmod(batch, self.plan.batches_per_epoch)
        if self._sampled and (bounds := self._sampled.of(epoch).bounds) is not None:
            return range(bounds[number], bounds[number + 1])
        return self.plan.positions(batch)

    def _indices(self, batch: int) -> NDArray[np.int64]:
        """Never in a loader, which has neither the run's blueprint nor the loop's sampler."""
        positions, epoch = self._positions(batch), self.plan.epoch_of(batch)
        if self._recipe.tell_epoch:
            self._recipe.tell_epoch(self._train.dataset, epoch)
        if self._sampled:
            return self._sampled.of(epoch).indices[positions.start : positions.stop]
        if self._shuffle:
            return self._order(epoch, self.computes_order)[positions.start : positions.stop]
        return np.arange(positions.start, positions.stop)

    def _load(self, batch: int, indices: NDArray[np.int64]) -> MicroBatches:
        loaded = self._fetch(self._train, indices, derive(self._seed, "load", batch))
        return self._load(batch, indices) if self._made_generators("load") else loaded

    def _made_generators(self, purpose: str) -> bool:
        """A dataset may make its generator at its first sample, too late to be seeded for that."""
        source = self._unread.pop(purpose, None)
        if source is None:
            return False
        return own_generators.find_used(purpose, source.dataset, source.present_collate())

    def _fetch(
        self, source: Source, indices: NDArray[np.int64], seed: int | None, is_whole: bool = False
    ) -> MicroBatches:
        dataset, collate = source.dataset, source.present_collate()
        size = len(indices) if is_whole else self._micro_size
        if source is self._eval:
            size = min(size, source.keys.get("batch_size", size))
        slices = [slice(at, at + size) for at in range(0, len(indices), size)]
        if type(dataset) is TensorDataset and collate is None:
            shares = [torch.from_numpy(indices[own]) for own in slices]
            return [
                ([t.index_select(0, rows.to(t.device)) for t in dataset.tensors], len(rows))
                for rows in shares
            ]
        if seed is not None:
            seed_all(seed)
        collate, micro_batches = collate or _collate, []
        for share in (indices[own].tolist() for own in slices):
            if getattr(dataset, "__getitems__", None):
                samples = dataset.__getitems__(share)
            else:
                samples = [dataset[index] for index in share]
            micro_batches.append((collate(samples), len(share)))
        return micro_batches


def _collate(samples: Any) -> Any:
    try:
        return default_collate(samples)
    except TypeError as error:
        if "NoneType" not in str(error):
            raise
        raise ModelError(
            "a sample holds None, of which no batch can be made; "
            "define collate(samples) to fill it in, or to leave it out"
        ) from None
    except RuntimeError as error:
        if "equal size" not in str(error):
            raise
        raise ModelError(
            f"the samples of a batch differ in size ({error}); "
            "define collate(samples) to pad them, or to keep them as a list"
        ) from None
