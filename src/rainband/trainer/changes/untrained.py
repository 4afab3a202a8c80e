"""Changes to the rest of the state dict: frozen parameters, buffers that are not statistics, and
extra state. They may change their shapes, and a buffer may come and go."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor, nn

from rainband.trainer.changes.outline import Outline
from rainband.trainer.code.refusal import refusal
from rainband.trainer.model.installing import install
from rainband.trainer.model.inventory import Inventory, check_storable
from rainband.trainer.model.signs import (
    SMALL_BYTES,
    data_of,
    digest,
    listen,
    stop_listening,
)

_FIRST_AUDITS = 3
_AUDIT_SECONDS = 10.0
_AUDIT_SHARE = 0.002

Values = Mapping[str, Tensor | None]
_Occasion = Literal["batch", "step", "other"]
"""Different code runs before each, so each has first audits of its own."""


@dataclass
class _Mark:
    tensor: Tensor
    version: int
    digest: int | None


class Untrained:
    def __init__(
        self, model: nn.Module, inventory: Inventory, read_origin: Callable[[str], Tensor]
    ) -> None:
        self._model, self._inventory, self._read_origin = model, inventory, read_origin
        self.moved: dict[str, Tensor | None] = {}
        """Those in which the baseline differs from the run's origin, with their values if known."""
        self.with_gradients: set[str] = set()
        self.copied_buffer = ""
        """One that has changed, and whose values could have been averaged."""
        self._marks: dict[str, _Mark] = {}
        self._touched: set[str] = set()
        self._by_batch: set[str] = set()
        self._taken: dict[str, Tensor | None] = {}
        # Kernels such as a quantizer's write to their buffers and leave no sign.
        self._unsigned = {
            name
            for name, tensor in inventory.frozen.items()
            if tensor.nbytes <= SMALL_BYTES and not isinstance(tensor, nn.Parameter)
        }
        self._origin = {name: _copy(inventory.frozen[name]) for name in self._unsigned}
        self._scans: Counter[_Occasion] = Counter()
        self._next_audit = 0.0
        self._mark(inventory.frozen)
        self._outline, self._current = Outline(model), inventory.frozen

    def current(self) -> dict[str, Tensor]:
        """The model's own tensors."""
        if not self._outline.is_current():
            self._current = self._inventory.untrained_of(self._model)
            self._outline = Outline(self._model) if self._outline.is_plain else self._outline
        return self._current

    def take(self, audit: bool, after_batch: bool) -> dict[str, Tensor | None]:
        """Copies of those that differ from the baseline, and of what goes with them."""
        tensors = self.current()
        self.with_gradients.update(
            name
            for name, t in tensors.items()
            if t.requires_grad and t.is_leaf and t.grad is not None
        )
        changed = self._scan(tensors, "batch" if after_batch else "other", audit)
        for name in () if self.copied_buffer else filter(tensors.__contains__, changed):
            if tensors[name].is_floating_point() and not isinstance(tensors[name], nn.Parameter):
                self.copied_buffer = name
        modules = {name.rpartition(".")[0] for name in changed}
        changed += [name for name in self.moved if name.rpartition(".")[0] in modules]
        self._taken = {name: _copy(tensors[name]) if name in tensors else None for name in changed}
        return dict(self._taken)

    def audit_soon(self) -> None:
        self._next_audit = 0.0

    def undo(self) -> None:
        taken, self._taken = self._taken, {}
        self._by_batch.update(taken)
        # A value that `settle` did not keep is lost, until the step's amendments replace it.
        kept = {name: value for name in taken if (value := self.moved.get(name)) is not None}
        self._become({name: self._origin_of(name) for name in taken.keys() - self.moved} | kept)

    def keep(self) -> None:
        taken, self._taken = self._taken, {}
        if taken:
            self._mark(self.current(), taken)
            self.moved = {k: v for k, v in (self.moved | taken).items() if v is not None}

    def settle(self) -> None:
        """Values are kept only where a batch is likely to change them too."""
        tensors = self.current()
        for name in self._scan(tensors, "step", audit=False):
            if name in self.with_gradients and name not in self._by_batch:
                raise refusal(
                    f"{name} is stepped on one worker's gradient, because the run's optimizer does "
                    "not have it; let build_optimizer return every optimizer, in a list"
                )
            if name not in tensors:
                self.moved.pop(name, None)
                self._mark(tensors, [name])
            elif name in self._unsigned or name in self._by_batch:
                self.moved[name] = _copy(tensors[name])
                self._mark(tensors, [name])
            else:
                self.moved[name] = None
                self._mark(tensors, [name], digests=False)

    def adopt(self, values: Values) -> None:
        """The baseline becomes the origin with these. The model must be the baseline."""
        fresh = {k: v for k, v in values.items() if self.moved.get(k) is not v}
        self._become({k: self._origin_of(k) for k in self.moved if k not in values} | fresh)
        self.moved = dict(values)

    def install(self, values: Values) -> None:
        if values:
            install(self._model, values.items(), self._inventory)
            self._touched.update(values)
            self._by_batch.update(values)

    def _become(self, values: Values) -> None:
        if values:
            install(self._model, values.items(), self._inventory)
            self._mark(self.current(), values)

    def _scan(self, tensors: Mapping[str, Tensor], after: _Occasion, audit: bool) -> list[str]:
        now, trusts_signs = time.monotonic(), after == "step"
        self._scans[after] += 1
        audit = audit or self._scans[after] <= _FIRST_AUDITS or now > self._next_audit
        changed = [name for name in self._marks if name not in tensors]
        for name, tensor in tensors.items():
            if (mark := self._marks.get(name)) is None:
                check_storable(name, tensor)
                changed.append(name)
                continue
            has_sign = name in self._touched or tensor._version != mark.version
            has_sign = has_sign or tensor is not mark.tensor
            if has_sign and (mark.digest is None or (trusts_signs and name in self.moved)):
                changed.append(name)
            elif mark.digest is not None and (has_sign or audit or name in self._unsigned):
                if digest(tensor) != mark.digest:
                    changed.append(name)
                    self._unsigned.update(() if has_sign else [name])
                elif has_sign:
                    self._set_mark(name, _Mark(tensor, tensor._version, mark.digest))
        if audit:
            self._next_audit = now + max(_AUDIT_SECONDS, (time.monotonic() - now) / _AUDIT_SHARE)
        return changed

    def _mark(
        self,
        tensors: Mapping[str, Tensor],
        names: Iterable[str] | None = None,
        digests: bool = True,
    ) -> None:
        for name in tensors if names is None else names:
            t = tensors.get(name)
            self._set_mark(
                name, None if t is None else _Mark(t, t._version, digest(t) if digests else None)
            )

    def _set_mark(self, name: str, mark: _Mark | None) -> None:
        self._touched.discard(name)
        if earlier := self._marks.pop(name, None):
            stop_listening(earlier.tensor)
        if mark:
            self._marks[name] = mark
            listen(mark.tensor, partial(self._touched.add, name))

    def _origin_of(self, name: str) -> Tensor | None:
        if name in self._inventory.frozen and name not in self._origin:
            self._origin[name] = self._read_origin(name)
        return self._origin.get(name)


def _copy(tensor: Tensor) -> Tensor:
    return data_of(tensor).to("cpu", copy=True)
