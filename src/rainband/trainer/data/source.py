"""What `train_data` or `eval_data` gave: a dataset, or a DataLoader that is taken apart."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from rainband.errors import DataError
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.data.own_sampler import OwnSampler
from rainband.trainer.data.sampled import Samplers


@dataclass(slots=True)
class Source:
    dataset: Any = ()
    collate: Callable[..., Any] | None = None
    """For where the loader has none of its own."""
    sampler: Samplers | None = None
    loader: DataLoader[Any] | None = None
    keys: dict[str, Any] = field(default_factory=dict)
    """The spec's keys for a loader's settings."""
    unhonoured: list[str] = field(default_factory=list)

    def present_collate(self) -> Callable[..., Any] | None:
        """A loop may give its loader another."""
        own = default_collate if self.loader is None else self.loader.collate_fn
        return self.collate if own is default_collate else own

    def sizes(self) -> dict[str, int]:
        """What the run's steps are counted from, unless a sampler gives that."""
        sizes = {} if self.sampler else {"length": len(self.dataset)}
        if self.loader is not None and type(batches := self.loader.batch_sampler) is BatchSampler:
            sizes["batch_size"] = batches.batch_size
        return sizes


def open_source(recipe: Recipe, name: str, given: Any) -> Source:
    if not isinstance(given, DataLoader):
        return Source(_checked(recipe, name, given))
    source = Source(_checked(recipe, name, given.dataset), loader=given)
    if type(given).__iter__ is not DataLoader.__iter__:
        raise DataError(
            f"{recipe.name}: {name} returned a {type(given).__name__}, whose own __iter__ would be "
            "passed over; return a plain DataLoader, or the dataset"
        )
    if (sampler := given.batch_sampler) is None:
        raise DataError(
            f"{recipe.name}: {name} returned a DataLoader with batch_size=None; give it a "
            "batch_size or a batch_sampler, or return its dataset and define collate(samples)"
        )
    if type(sampler) is BatchSampler:
        source.keys = {"batch_size": sampler.batch_size, "drop_last": sampler.drop_last}
        sampler = sampler.sampler  # type: ignore[assignment]
    if _is_plain(sampler, source.dataset):
        source.keys["shuffle"] = isinstance(sampler, RandomSampler)
    else:
        source.sampler = OwnSampler(f"{recipe.name}: {name}'s sampler", sampler, source.dataset)
    if given.num_workers:
        source.unhonoured.append("num_workers (set loader_workers)")
        source.unhonoured += ["worker_init_fn"] if given.worker_init_fn else []
    return source


def _checked(recipe: Recipe, name: str, dataset: Any) -> Any:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not indexed:
        wanted = "a map-style dataset, with __len__ and __getitem__"
        if isinstance(dataset, Iterable):
            wanted += (
                ", so that any worker can compute any batch; for data that does not fit in "
                'memory, use rainband.data.Files("parts/*.npz")'
            )
        raise recipe.wrong(name, dataset, wanted)
    if isinstance(dataset, tuple) and all(hasattr(item, "shape") for item in dataset or [0]):
        raise recipe.wrong(name, dataset, "a dataset, such as TensorDataset(inputs, labels)")
    if len(dataset) == 0:
        raise DataError(f"{recipe.name}: {name} returned an empty dataset")
    return dataset


def _is_plain(sampler: Any, dataset: Any) -> bool:
    """It gives each sample once, in order or shuffled."""
    return (
        type(sampler) in (SequentialSampler, RandomSampler)
        and not getattr(sampler, "replacement", False)
        and len(sampler) == len(sampler.data_source) == len(dataset)
    )
