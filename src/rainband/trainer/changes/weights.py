"""Edits to trained parameters: a clamp, `max_norm`, or values set from the first batch."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.tensors.amendments import Edit
from rainband.trainer.code.refusal import refusal
from rainband.trainer.model.signs import RESIDUE, data_of, digest, listen, set_data

_FIRST_AUDITS = 6
_AUDIT_SECONDS = 10.0
_AUDIT_SHARE = 0.002
"""Of the time, at most."""
_AUDIT_ROOM, _HOST = 1 / 16, torch.device("cpu")


class Weights:
    """A parameter is copied beforehand only if it is likely to be edited, or for an audit."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        tables: Mapping[str, nn.Parameter],
        audits: bool,
    ) -> None:
        self._parameters, self._tables = parameters, tables
        self._place = _place_for_copies(list(parameters.values()))
        self._likely: set[str] = set()
        self._touches: Counter[str] = Counter()
        self._edited: list[str] = []
        self._table_digests: dict[str, int] = {}
        self._table_versions = {name: table._version for name, table in tables.items()}
        self._audits, self._next_audit = 0, 0.0
        self._has_audits, self._audit_seconds = audits, 0.0
        self.is_audit_due = False
        for name, parameter in parameters.items():
            listen(parameter, partial(self._touch, name))
        for name, table in tables.items():
            listen(table, partial(self._touch_table, name))
        self.rebase()

    def rebase(self) -> None:
        self.is_watching = True
        self._marks = {k: (p._version, p.data_ptr()) for k, p in self._parameters.items()}
        self._before = {name: data_of(self._parameters[name]).clone() for name in self._likely}
        self._touches.clear()
        now = time.monotonic()
        self.is_audit_due |= self._audits < _FIRST_AUDITS or now > self._next_audit
        if self.is_audit_due and self._has_audits:
            for name in self._parameters.keys() - self._likely:
                self._before[name] = data_of(self._parameters[name]).to(self._place, copy=True)
            self._audit_seconds = 2 * (time.monotonic() - now)

    def take(self, after_batch: bool) -> dict[str, Edit]:
        self.check_tables()
        edits, self._edited = {}, []
        for name, parameter in self._parameters.items() if self.is_watching else ():
            writes = self._touches.get(name, 0) + parameter._version - self._marks[name][0]
            if (writes or name in self._before) and (edit := self._edit(name, writes)):
                edits[name] = edit
        if self.is_watching and self._audit_seconds:
            rest = max(_AUDIT_SECONDS, self._audit_seconds / _AUDIT_SHARE)
            self._audits, self._next_audit = self._audits + after_batch, time.monotonic() + rest
            self.is_audit_due, self._audit_seconds = False, 0.0
        self._before = {name: self._before[name] for name in self._edited}
        self.is_watching = False
        return edits

    def undo(self) -> None:
        for name in self._edited:
            parameter, before = self._parameters[name], self._before[name]
            if parameter.data_ptr() == self._marks[name][1]:
                data_of(parameter).copy_(before)
            else:  # its memory is now the user's
                set_data(parameter, before.to(parameter.device))
        self._edited = []

    def apply(self, edits: Mapping[str, Edit]) -> None:
        for name, edit in edits.items():
            edit.apply(self._parameters[name].data.view(-1))

    def check_tables(self) -> None:
        """Also before each lookup, which changes a table too."""
        digests, self._table_digests = self._table_digests, {}
        for name, table in self._tables.items():
            is_changed = name in digests and digests[name] != digest(table)
            if is_changed or table._version != self._table_versions[name]:
                raise ModelError(
                    f"{name} was changed outside the optimizer, but it is a sparse table whose "
                    "rows the servers hold; use mode synchronous with optimizer_on workers"
                )

    def _touch(self, name: str) -> None:
        parameter = self._parameters[name]
        if self.is_watching:
            if name not in self._before and parameter._version == self._marks[name][0]:
                self._before[name] = data_of(parameter).clone()
            self._touches[name] += 1

    def _touch_table(self, name: str) -> None:
        if name not in self._table_digests:
            self._table_digests[name] = digest(self._tables[name])

    def _edit(self, name: str, writes: int) -> Edit | None:
        parameter = self._parameters[name]
        after = data_of(parameter).reshape(-1)
        if parameter._version != self._marks[name][0]:
            self._likely.add(name)
        if name not in self._before:
            whole = after.to("cpu", copy=True)
            return Edit(torch.arange(len(whole)), torch.full_like(whole, torch.nan), whole)
        before = self._before[name].to(after.device).reshape(-1)
        if torch.equal(before, after):
            return None
        self._edited.append(name)
        if writes != 1 and _is_restored(before, after):
            return None
        if not (writes or name in self._likely or self._audits < _FIRST_AUDITS):
            raise refusal(
                f"{name} was changed outside the optimizer by means that PyTorch does not record, "
                "such as NumPy, so earlier changes may have been missed; make the change in place "
                "under torch.no_grad(), or in a hook's after_step"
            )
        self._likely.add(name)
        places = (before != after).nonzero().view(-1)
        return Edit(places.cpu(), before[places].cpu(), after[places].cpu())


def _place_for_copies(parameters: Sequence[Tensor]) -> torch.device:
    """Their own device, unless an audit's copy would take room there that a batch may need."""
    device, size = next((p.device for p in parameters), _HOST), sum(p.nbytes for p in parameters)
    if device.type == "cuda":
        fits = size <= _AUDIT_ROOM * torch.cuda.get_device_properties(device).total_memory
        return device if fits else _HOST
    return device


def _is_restored(before: Tensor, after: Tensor) -> bool:
    rounding = 2 * torch.finfo(before.dtype).eps * before.abs().max()
    return bool((after - before).abs().max() <= rounding.clamp(min=RESIDUE))
