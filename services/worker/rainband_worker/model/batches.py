"""The user's datasets, as numbered batches."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from rainband.data.files import Files, Order
from rainband.data.order import ComputedOrder
from rainband.errors import DataError, ModelError
from rainband.job.plan import Plan
from rainband.spec import RunSpec
from rainband_worker.model.loaders import Loaders
from rainband_worker.model.model_file import ModelFile
from rainband_worker.model.seeds import derive, own_generators, seed_all

MicroBatches = list[tuple[Any, int]]
"""A batch's micro-batches, each with its count of samples. Usually there is just one."""

MAX_STORED_ORDER = 10_000_000
"""In samples, each of which takes 8 bytes in every process that loads batches."""


class Batches:
    def __init__(self, file: ModelFile, spec: RunSpec) -> None:
        spec = spec.over(file.keys)
        self._seed, self._shuffle = spec.seed, spec.shuffle
        self._micro_size = spec.micro_batch_size or spec.batch_size
        self._collate = file.optional("collate", "samples")
        self._train = self._open(file, "train_data", file.required("train_data"))
        eval_data = file.optional("eval_data")
        self._eval = self._open(file, "eval_data", eval_data) if eval_data else ()
        if spec.drop_last and len(self._train) < spec.batch_size:
            raise DataError(
                f"{file.name}: train_data has {len(self._train)} samples, so drop_last leaves "
                f"no batch of {spec.batch_size}"
            )
        if spec.early_stopping and not eval_data:
            raise ModelError(f"{file.name} must define eval_data() for early_stopping")
        self.plan = Plan(spec, len(self._train), len(self._eval))
        is_large = len(self._train) > MAX_STORED_ORDER and not isinstance(self._train, Files)
        self.computes_order = spec.shuffle and is_large
        """What a new run would do, until it is set from the run's blueprint."""
        self._order = lru_cache(maxsize=2)(self._permutation)
        self._depth = spec.prefetch
        self._unread = {"load": self._train, "eval": self._eval}
        own_generators.find(self._train, self._eval, self._collate)
        self._loaders = Loaders(self._load, spec.loader_workers) if spec.loader_workers else None
        self._ahead: dict[int, Any] = {}

    def take(self, batch: int, following: Sequence[int]) -> MicroBatches:
        """A training batch, with the random state set for computing on it."""
        if self._loaders:
            wanted = [batch, *following[: self._depth]]
            start = self._loaders.start
            self._ahead = {b: self._ahead.get(b) or start(b, self.computes_order) for b in wanted}
            loaded: MicroBatches = self._loaders.finish(self._ahead.pop(batch))
        else:
            loaded = self._ahead.pop(batch, None) or self._load(batch, self.computes_order)
        seed_all(derive(self._seed, "compute", batch))
        return loaded

    def size_of(self, batch: int) -> int:
        """The samples in a training batch."""
        return len(self.plan.positions(batch))

    def prefetch(self, batches: Sequence[int]) -> None:
        """Loads the next of these, in time that would be spent waiting for the servers."""
        if self._depth and not self._loaders:
            self._ahead = {b: loaded for b, loaded in self._ahead.items() if b in batches}
            if batches and batches[0] not in self._ahead:
                self._ahead[batches[0]] = self._load(batches[0], self.computes_order)

    def take_eval(self, batch: int) -> MicroBatches:
        seed_all(derive(self._seed, "eval", batch))
        positions = self.plan.eval_positions(batch)
        loaded = self._fetch(self._eval, np.arange(positions.start, positions.stop), None)
        return self.take_eval(batch) if self._made_generators("eval") else loaded

    def sample(self, held_out: bool, indices: list[int]) -> MicroBatches:
        """The same on any worker with the same data, if its randomness follows the seeds."""
        dataset = self._eval if held_out else self._train
        return self._fetch(dataset, np.array(indices), derive(self._seed, "sample"))

    def _open(self, file: ModelFile, name: str, function: Callable[[], Any]) -> Any:
        seed_all(self._seed)  # a random split must fall alike for both sets and all workers
        dataset = function()
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, IterableDataset) or not indexed:
            wanted = "a map-style dataset, with __len__ and __getitem__"
            if isinstance(dataset, Iterable):
                wanted += (
                    ", so that any worker can compute any batch; for data that does not fit in "
                    'memory, use rainband.data.Files("parts/*.npz")'
                )
            raise file.wrong(name, dataset, wanted)
        if isinstance(dataset, tuple) and all(hasattr(item, "shape") for item in dataset or [0]):
            raise file.wrong(name, dataset, "a dataset, such as TensorDataset(inputs, labels)")
        if len(dataset) == 0:
            raise DataError(f"{file.name}: {name} returned an empty dataset")
        return dataset

    def _permutation(self, epoch: int, computed: bool) -> NDArray[np.int64] | Order | ComputedOrder:
        seed = derive(self._seed, "order", epoch)
        if computed:
            return ComputedOrder(len(self._train), seed)
        if isinstance(self._train, Files):
            return self._train.shuffled(seed % 2**32)
        # Unlike torch's and NumPy's newer generators, this one is the same in every release.
        return np.random.RandomState(seed % 2**32).permutation(len(self._train))

    def _load(self, batch: int, computed: bool) -> MicroBatches:
        """Loaders are forked before the blueprint is known, so each call names the order."""
        positions = self.plan.positions(batch)
        if self._shuffle:
            order = self._order(self.plan.epoch_of(batch), computed)
            indices = order[positions.start : positions.stop]
        else:
            indices = np.arange(positions.start, positions.stop)
        loaded = self._fetch(self._train, indices, derive(self._seed, "load", batch))
        return self._load(batch, computed) if self._made_generators("load") else loaded

    def _made_generators(self, purpose: str) -> bool:
        """A dataset may make its generator at its first sample, too late to be seeded for that."""
        dataset = self._unread.pop(purpose, None)
        return dataset is not None and own_generators.find_used(purpose, dataset, self._collate)

    def _fetch(self, dataset: Any, indices: NDArray[np.int64], seed: int | None) -> MicroBatches:
        slices = [
            slice(at, at + self._micro_size) for at in range(0, len(indices), self._micro_size)
        ]
        if type(dataset) is TensorDataset and self._collate is None:
            shares = [torch.from_numpy(indices[own]) for own in slices]
            return [
                ([t.index_select(0, rows.to(t.device)) for t in dataset.tensors], len(rows))
                for rows in shares
            ]
        if seed is not None:
            seed_all(seed)
        collate, micro_batches = self._collate or _collate, []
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
    except RuntimeError as error:
        if "equal size" not in str(error):
            raise
        raise ModelError(
            f"the samples of a batch differ in size ({error}); "
            "define collate(samples) to pad them, or to keep them as a list"
        ) from None
