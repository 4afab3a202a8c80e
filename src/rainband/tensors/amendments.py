"""What a model's own code changes besides its gradients, in the form in which that travels.

A clamp, an average of the weights or a queue in a buffer changes one worker's model. So that the
run's model changes with it, a push says what differs from the model that its batches began with.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.tensors.flat import read_file, stream_file


class Edit(NamedTuple):
    """To some values of a trained parameter. `before` is NaN where it is not known."""

    places: Tensor
    before: Tensor
    after: Tensor

    def apply(self, values: Tensor, first: int = 0) -> None:
        """To a row of the parameter's values from `first` on, which may have moved meanwhile."""
        mine = (self.places >= first) & (self.places < first + len(values))
        places = (self.places[mine] - first).to(values.device)
        now = values[places]
        before, after = self.before[mine].to(now), self.after[mine].to(now)
        is_done = (now - after).abs() < (before - after).abs() / 2  # by another worker
        moved = torch.where(is_done, now, after + (now - before))
        values[places] = torch.where(before.isnan() | (now == before), after, moved)


@dataclass
class Amendments:
    edits: dict[str, Edit] = field(default_factory=dict)
    untrained: dict[str, Tensor | None] = field(default_factory=dict)
    """Whole tensors, by their names in the state dict. None is one that has gone again."""
    averaged: set[str] = field(default_factory=set)
    """Those of them that have gradients, so that another optimizer must be training them."""

    def __bool__(self) -> bool:
        return bool(self.edits or self.untrained)

    def encode(self) -> bytes:
        """A safetensors file."""
        tensors = {f"whole/{k}": v for k, v in self.untrained.items() if v is not None}
        for name, edit in self.edits.items():
            tensors |= {f"{kind}/{name}": each for kind, each in edit._asdict().items()}
        gone = [name for name, tensor in self.untrained.items() if tensor is None]
        lists = {"gone": json.dumps(gone), "averaged": json.dumps(sorted(self.averaged))}
        return b"".join(stream_file(tensors, lists))

    @classmethod
    def decode(cls, data: bytes | bytearray) -> "Amendments":
        if not data:
            return cls()
        try:
            tensors, lists = read_file(data)
            found = cls({}, dict.fromkeys(json.loads(lists["gone"])))
            found.averaged.update(json.loads(lists["averaged"]))
            for kind, _, name in (key.partition("/") for key in tensors):
                if kind == "whole":
                    found.untrained[name] = tensors[f"whole/{name}"]
                elif kind == "places":
                    places, *values = (tensors[f"{each}/{name}"] for each in Edit._fields)
                    shaped = (each.view(places.numel()) for each in (places.long(), *values))
                    found.edits[name] = Edit(*shaped)
        except (LookupError, RuntimeError, TypeError, ValueError):
            raise SpecError("the push's amendments cannot be read") from None
        return found


def merge(terms: Sequence[tuple[Amendments, int]]) -> Amendments:
    """Of batches that began with the same model, in batch order and each with its samples.

    An edited value becomes the mean over the batches that edited it. A module's other tensors all
    come from the first batch that changed any, since a queue must go with its pointer.
    """
    merged, owners = Amendments(), dict[str, int]()
    edits, whole = defaultdict(list), defaultdict(list)
    for number, (term, samples) in enumerate(terms):
        merged.averaged |= term.averaged
        for name, edit in term.edits.items():
            edits[name].append((edit, samples))
        for name, tensor in term.untrained.items():
            if name in term.averaged and tensor is not None:
                whole[name].append((tensor, samples))
            elif owners.setdefault(name.rpartition(".")[0], number) == number:
                merged.untrained[name] = tensor
    merged.edits = {name: _mean_edit(each) for name, each in edits.items()}
    merged.untrained |= {name: _mean(each) for name, each in whole.items()}
    return merged


def _mean(terms: Sequence[tuple[Tensor, int]]) -> Tensor:
    (mean, total), *rest = terms
    for tensor, samples in rest:
        total += samples
        mean = mean.lerp(tensor, samples / total)
    return mean


def _mean_edit(terms: Sequence[tuple[Edit, int]]) -> Edit:
    if len(terms) == 1:
        return terms[0][0]
    places, before, after = (torch.cat(each) for each in zip(*(e for e, _ in terms), strict=True))
    places, slots = places.unique(return_inverse=True)
    weights = torch.cat([torch.full(e.places.shape, n, dtype=torch.float64) for e, n in terms])
    totals = slots.bincount(weights)
    means = ((slots.bincount(weights * each) / totals).to(each.dtype) for each in (before, after))
    return Edit(places, *means)
