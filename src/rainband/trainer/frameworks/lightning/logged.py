"""What a hook finds as `self.trainer.callback_metrics`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rainband.trainer.frameworks.lightning.log_book import Entry


class Logged(Mapping[str, Tensor]):
    def __init__(self, on_own: Callable[[], None]) -> None:
        """`on_own` is called when a value is read that only this worker's batches have given."""
        self._on_own = on_own
        self.shared: dict[str, Any] = {}
        """From evaluations."""
        self.own: dict[str, Any] = {}
        self.weights: dict[str, int] = {}
        """Of those that are means over the epoch so far."""

    def add_batch(self, entries: Mapping[str, Entry], samples: int) -> None:
        for name, entry in entries.items():
            value = torch.as_tensor(entry.of_batch()).detach()
            if entry.on_step is not False:
                self.own[name] = value
            if entry.on_epoch and entry.on_step is not False:
                self.own[f"{name}_step"], name = value, f"{name}_epoch"
            if entry.on_epoch:
                weight = entry.batch_size or samples
                total = self.weights[name] = self.weights.get(name, 0) + weight
                mean = value if total == weight else self.own[name]
                self.own[name] = mean + (value.float() - mean.float()) * (weight / total)

    def __getitem__(self, name: str) -> Tensor:
        if name in self.own:
            self._on_own()
        return torch.as_tensor((self.shared | self.own)[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.own | self.shared)

    def __len__(self) -> int:
        return len(self.own | self.shared)
