"""Finds what the user's code has changed in the model, other than by the run's optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from rainband.tensors.amendments import Amendments
from rainband.trainer.changes.untrained import Untrained
from rainband.trainer.changes.weights import Weights
from rainband.trainer.model.inventory import Inventory


class Changes:
    """They are measured from a baseline: the run's model, as this worker last knew it.

    From `take` until `resume`, whatever happens to the trained weights is our own doing.
    """

    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        read_origin: Callable[[str], Tensor],
        mend: Callable[[], None],
        audits_weights: bool,
    ) -> None:
        self._mend = mend
        self.weights = Weights(inventory.parameters, inventory.tables, audits_weights)
        self.untrained = Untrained(model, inventory, read_origin)

    def take(self, audit: bool = False, after_batch: bool = False) -> Amendments:
        """Then comes `undo` or `keep`. An `audit` looks at every value, and not only for signs.

        A worker's first batches are audited, however many steps it has sat out before them.
        """
        untrained = self.untrained.take(audit, after_batch)
        self._mend()
        edits = self.weights.take(after_batch)
        self.weights.is_audit_due |= audit
        return Amendments(edits, untrained, self.untrained.with_gradients & untrained.keys())

    def take_back(self, audit: bool = False, after_batch: bool = False) -> Amendments:
        taken = self.take(audit, after_batch)
        self.weights.undo()
        self.untrained.undo()
        return taken

    def keep(self) -> None:
        """What was taken becomes the baseline."""
        self.untrained.keep()

    def resume(self) -> None:
        if not self.weights.is_watching:
            self.weights.rebase()

    def settle(self) -> None:
        """The model as it is becomes the baseline. For after code that every worker has run."""
        self.untrained.settle()
        self._mend()
        self.weights.rebase()

    def watch(self, weights: bool) -> None:
        """Before a batch. A replica's weights are pushed whatever has changed them."""
        if weights:
            self.resume()
        else:
            self.weights.is_watching = False

    def replace_with(self, amendments: Amendments | None) -> None:
        """Undoes this worker's own changes, and makes those of all of a step's batches."""
        if self.weights.is_watching:
            self.take_back()
        if amendments:
            self.weights.apply(amendments.edits)
            self.untrained.install(amendments.untrained)

    @contextmanager
    def set_aside(self, audit: bool = True) -> Iterator[Amendments]:
        """Inside, the model is the baseline. What is left of the changes is then made again."""
        held = self.take_back(audit)
        try:
            yield held
            self.resume()
            self.weights.apply(held.edits)
        finally:
            self.untrained.install(held.untrained)
