"""Takes the place of `self.log`, which `self.log_dict` calls too."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True, slots=True)
class Entry:
    value: Any
    batch_size: int | None
    is_mean: bool
    on_step: bool | None
    on_epoch: bool | None

    @property
    def is_metric(self) -> bool:
        return isinstance(self.value, nn.Module)

    def now(self) -> Any:
        """A metric's value over the updates since it was emptied."""
        return self.value.compute() if self.is_metric else self.value

    def of_batch(self) -> Any:
        """A metric that was called has the batch's value at hand."""
        value = self.value._forward_cache if self.is_metric else None
        return self.now() if value is None else value


class LogBook:
    def __init__(self) -> None:
        self._entries: dict[str, Entry] | None = None

    def attach(self, module: Any) -> None:
        # A function, unlike a method, is shared with a deep copy of the module.
        def log(
            name: str,
            value: Any,
            *_: object,
            reduce_fx: object = "mean",
            batch_size: int | None = None,
            on_step: bool | None = None,
            on_epoch: bool | None = None,
            **__: object,
        ) -> None:
            if self._entries is not None:
                is_mean = reduce_fx in ("mean", "avg", torch.mean)
                self._entries[name] = Entry(value, batch_size, is_mean, on_step, on_epoch)

        module.log = log

    @contextmanager
    def collecting(self) -> Iterator[dict[str, Entry]]:
        """At other times, what is logged belongs to no step and is dropped."""
        outer, self._entries = self._entries, {}
        try:
            yield self._entries
        finally:
            self._entries = outer
