"""The variables of the user's loop, as they were when it began and as they are now."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from rainband.trainer.variables.parts import Anatomy, Place, descend
from rainband.trainer.variables.scopes import UNSET, Scope
from rainband.trainer.variables.snapshot import Snapshot, address, is_dense

KEPT = "keep"
"""The name of the scope that has what the loop has given to `keep`."""


class Variables:
    def __init__(
        self, anatomy: Anatomy, kept: Mapping[str, object], live: Callable[[], dict[str, Tensor]]
    ) -> None:
        """The loop is about to begin. `live` gives the tensors of the model and its optimizers."""
        self.anatomy, self.live, self._kept = anatomy, live, dict(kept)
        closed = {*map(id, kept.values()), *self._live_addresses()}
        self.baseline = Snapshot.of_all(anatomy, anatomy.code.scopes(), closed)
        self.inner: dict[str, Scope] = {}
        """The frames that have been entered since, such as that of `train(epoch)`."""
        self.in_step: dict[str, Scope] = {}
        """Those that last for one step, such as that of `train_step(step)`. They never travel."""
        self.by_batches: set[Place] = set()
        """Those that a batch has been seen to change."""
        self.local: set[Place] = set()
        """Those that stay with each worker, such as what a dataset opens at its first sample."""

    @property
    def scopes(self) -> dict[str, Any]:
        return {KEPT: self._kept} | self.baseline.scopes | self.inner | self.in_step

    def enter(self) -> None:
        """Takes in the frames of the callers."""
        self.inner = self._callers(besides=self.baseline.scopes)

    def enter_step(self) -> None:
        self.in_step = self._callers(besides=self.baseline.scopes | self.inner)

    def found(self) -> Iterator[tuple[Place, Any]]:
        """All that they led to when the loop began."""
        return ((node.place, node.value) for node in self.baseline.nodes.values())

    def at(self, places: Collection[Place]) -> Iterator[tuple[Place, Any]]:
        """What is there now, or UNSET."""
        scopes, read = self.scopes, dict[int, Any]()

        def parts_of(value: Any) -> Any:
            if id(value) not in read:
                read[id(value)] = self.anatomy.parts(value)
            return read[id(value)]

        return ((at, descend(scopes.get(at[0], UNSET), at[1:], parts_of)) for at in places)

    def snapshot(self) -> Snapshot:
        return Snapshot.of_all(self.anatomy, self.scopes, self._live_addresses())

    def snapshot_datasets(self) -> Snapshot:
        """And of their attributes."""
        datasets = {at for at, value in self.found() if issubclass(type(value), Dataset)}
        found = (each for each in self.found() if datasets & {each[0], each[0][:-1]})
        return Snapshot.of(self.anatomy, found, is_thorough=True)

    def _callers(self, besides: Collection[str]) -> dict[str, Scope]:
        return {k: v for k, v in self.anatomy.code.scopes().items() if k not in besides}

    def _live_addresses(self) -> set[int]:
        return {address(tensor) for tensor in self.live().values() if is_dense(tensor)}
