"""Finds out by experiment what a batch depends on, and what it does to the loop's variables.

The loop is handed a batch again as a *trial*, which gives no gradient and leaves no trace.
"""

import io
import math
import sys
import time
from collections.abc import Container, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from copy import deepcopy
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from rainband.text import listed
from rainband.trainer.batch_feed import BatchFeed
from rainband.trainer.code.refusal import refusal
from rainband.trainer.data.batches import Batches, MicroBatches
from rainband.trainer.driver import Driver
from rainband.trainer.keeping import Keeping
from rainband.trainer.model.kept import Kept
from rainband.trainer.variables import effects
from rainband.trainer.variables.counters import Counters
from rainband.trainer.variables.effects import Kind
from rainband.trainer.variables.parts import Place, name_of, put
from rainband.trainer.variables.scopes import UNSET
from rainband.trainer.variables.snapshot import Change
from rainband.trainer.variables.timers import is_timer

_ROUNDING, _NOISE = 1e-6, 1e-3
"""How far two losses may differ, where kernels repeat themselves and where they do not."""

_UNSENT = object()

Changed = Mapping[Place, Change]


class Probe:
    """Of the batch that the loop has just been through. Its methods yield the trials' batches."""

    def __init__(
        self, driver: Driver, feed: BatchFeed, batches: Batches, keeping: Keeping, batch: int
    ) -> None:
        self._driver, self._feed, self._batches, self._batch = driver, feed, batches, batch
        self._variables, self._keeping = keeping.variables, keeping
        self._real, self._loaded = list(feed.losses), driver.reload(batch)
        self._after, self._states = self._variables.snapshot(), states_of(keeping, driver)
        self.counters = Counters(self._variables.anatomy.code)

    def check_carry_over(self, changed: Changed) -> Iterator[Any]:
        """The batch must give the same loss from the variables as it found them and left them."""
        loop_steps, anatomy = self._driver.loop_steps, self._variables.anatomy
        self._after.copy_too(change.holder for change in changed.values())
        is_undone = all([change.undo() for change in changed.values()])  # noqa: C419 (all of them)
        before = yield from self._trial(repeats=True)
        self._restore()
        # A loop on `run.batches()` may end on a count, so it must see none that it has not seen.
        for change in () if loop_steps else changed.values():
            if type(change.old) is int:
                change.undo()
        after = yield from self._trial(repeats=not loop_steps)
        self._restore()
        real = list(map(float, self._real))
        is_comparable = loop_steps and self._batches.plan.mode.workers_step
        repeats = self._driver.replica.device.torch.type == "cpu" or real == before
        references = [before, real] if is_comparable and not is_undone else [before]
        if any(_differ(each, after, _ROUNDING if repeats else _NOISE) for each in references):
            suspects = [name_of(at) for at, change in changed.items() if change.old is not UNSET]
            suspects += [
                name_of(at) for at, v in self._variables.found() if anatomy.is_advancing(v)
            ]
            such_as = f", such as {listed(suspects, 6, 'or')}" if suspects else ""
            raise refusal(
                f"the same batch gave the loss {sum(before):.7g} and then {sum(after):.7g}, so "
                f"something carries over from batch to batch{such_as}; any worker may get any "
                "batch, so work that out from the batch and step.index, or run with --workers 1"
            )

    def find_kinds(self, changed: Changed, began: float) -> Generator[Any, None, dict[Place, Kind]]:
        """`began` is when the batch did, by the monotonic clock."""
        first = self._values(changed)
        timers = {at for at in changed if is_timer(first[at], time.monotonic() - began)}
        numbers = [at for at in changed if effects.is_number(first[at]) and at not in timers]
        self._after.copy_too(change.holder for change in changed.values())
        second = yield from self._values_after(changed, {})
        nudged = []
        for upward in (True, False):
            start = {at: effects.nudge(first[at], upward, n) for n, at in enumerate(numbers)}
            nudged.append((start, (yield from self._values_after(changed, start))))
        kinds: dict[Place, Kind] = {}
        for at in (at for at in changed if at not in timers):
            pairs = [(start[at], end[at]) for start, end in nudged if at in start]
            kinds[at] = effects.kind_from(changed[at], (first[at], second[at]), pairs)
        kinds |= effects.find_quotients(kinds, [first, second, *(end for _, end in nudged)])
        kinds |= dict.fromkeys(effects.keep_together(kinds, changed), effects.OWN)
        return kinds | dict.fromkeys(timers, effects.TIMER)

    def bind(self, places: Container[Place]) -> Iterator[Any]:
        """Leaves only these variables as the batch sets them."""
        yield from self._trial(repeats=False)
        self._restore(besides=places)

    def _trial(self, repeats: bool) -> Generator[Any, None, list[float]]:
        """If it `repeats`, an `enumerate` gives the numbers that it gave for the batch itself."""
        micro_batches: MicroBatches = tree_map(_copy, self._loaded)
        self.counters.shift(-len(micro_batches) if repeats else 0)
        with self._driver.leaving_no_trace(), _silence():
            self._batches.seed_for(self._batch)
            yield from self._feed.serve_one(micro_batches, is_trial=True)
        self.counters.shift(0)
        return list(map(float, self._feed.losses))

    def _restore(self, besides: Container[Place] = ()) -> None:
        for change in list(self._after.changes()):
            if change.place not in besides:
                change.undo()
        for kept, state in self._states.values():
            if kept.encode() != state:
                kept.decode(state)

    def _values_after(
        self, changed: Changed, start: Mapping[Place, Any]
    ) -> Generator[Any, None, dict[Place, Any]]:
        for at, value in start.items():
            put(changed[at].holder, changed[at].key, _copy(value))
        yield from self._trial(repeats=False)
        values = self._values(changed)
        self._restore()
        return values

    def _values(self, changed: Changed) -> dict[Place, Any]:
        """Only copies, since a trial's own tensors would keep all of its activations alive."""
        return {
            at: tree_map(_copy, value) if effects.size(value) <= 2 * effects.MANY else _UNSENT
            for at, value in self._variables.at(changed)
        }


def states_of(keeping: Keeping, driver: Driver) -> dict[str, tuple[Kept, bytes]]:
    """Of the loop's schedulers and the like, which we do not look into."""
    states = {}
    for name, each in (keeping.named | keeping.found).items():
        if keeping.variables.anatomy.saves_itself(each) and not keeping.trains(each):
            (kept := Kept(driver.replica.device.torch)).add(name, each)
            states[name] = kept, kept.encode()
    return states


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad and value.is_leaf)
    return deepcopy(value)


def _differ(losses: list[float], others: list[float], tolerance: float) -> bool:
    pairs = (pair for pair in zip(losses, others, strict=True) if math.isfinite(pair[0]))
    return not all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs)


@contextmanager
def _silence() -> Iterator[None]:
    """But not on a terminal, where a breakpoint may be waiting."""
    with ExitStack() as stack:
        if not sys.stdout.isatty():
            stack.enter_context(redirect_stdout(io.StringIO()))
        yield
