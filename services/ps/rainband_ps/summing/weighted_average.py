"""The weighted mean of pushes, taken in as few passes over memory as possible."""

from dataclasses import dataclass

import torch

from rainband.tensors.flat import Flat, Vector
from rainband.v1.shard_pb2 import Commit


@dataclass
class _Term:
    session: int | None
    """Whose inbox `values` lies in; None once it is ours."""
    order: int
    values: Vector
    weight: float


class WeightedAverage:
    """Reads pushes where they were staged, and copies one only if its worker needs the room.

    With `ordered`, the result does not depend on the order of arrival, at the price of keeping
    every push until the last has come.
    """

    def __init__(self, like: Flat, ordered: bool = False) -> None:
        self._like = like
        self._ordered = ordered
        self._terms: list[_Term] = []
        self._own: Vector | None = None
        self.weight = 0.0

    def add(self, accept: Commit.Accept, values: Vector, weight: float) -> None:
        if weight > 0:
            self._terms.append(_Term(accept.session, accept.first_batch, values, weight))
            self.weight += weight
        if len(self._terms) > 2 and not self._ordered:
            self._fold()

    def release(self, session: int) -> None:
        """Stops relying on the session's inbox."""
        for term in self._terms:
            if term.session == session:
                if not self._ordered:
                    self._fold()
                    return
                copy = term.values.wide_zeros()
                copy.assign(term.values)
                term.session, term.values = None, copy

    def result(self) -> Vector:
        """In full precision, and the caller's to change until `clear`."""
        first = min(self._terms, key=lambda term: term.order)
        if not first.values.is_wide:
            self._fold()
        elif len(self._terms) > 1:  # in place, which writes to memory that is being read anyway
            self.write_to(first.values)
            first.weight, self._terms = self.weight, [first]
        return self._terms[0].values

    def write_to(self, out: Vector) -> None:
        first, *rest = sorted(self._terms, key=lambda term: term.order)
        mean, weight = first.values, first.weight
        for term in rest:
            weight += term.weight
            for to, old, new in zip(out.regions, mean.regions, term.values.regions, strict=True):
                torch.lerp(old.to(to.dtype), new.to(to.dtype), term.weight / weight, out=to)
            mean = out
        out.assign(mean)

    def clear(self) -> None:
        self._terms, self.weight = [], 0.0

    def _fold(self) -> None:
        self._own = self._own or self._like.wide_zeros()
        self.write_to(self._own)
        self._terms = [_Term(None, -1, self._own, self.weight)]
