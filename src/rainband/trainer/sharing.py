"""Makes a loop's variables come out as in one process, whichever workers compute its batches."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from rainband.errors import ModelError
from rainband.trainer.batch_feed import BatchFeed
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.driver import Driver
from rainband.trainer.keeping import Keeping
from rainband.trainer.probe import Changed, Probe, states_of
from rainband.trainer.setup import Setup
from rainband.trainer.variables import effects
from rainband.trainer.variables.effects import OWN, Effect, Kind, Way
from rainband.trainer.variables.held import KEPT
from rainband.trainer.variables.missing import Missing
from rainband.trainer.variables.parts import WHOLE, Place, name_of
from rainband.trainer.variables.scopes import UNSET
from rainband.trainer.variables.snapshot import SHORT, Change, Snapshot
from rainband.trainer.variables.timers import is_timer

_MOST_PROBES = 8
_HELD_BYTES = 16 << 20
"""What a batch leaves in a variable is not held on to, if it is larger."""


class Sharing:
    """At a worker's first batch it looks at all variables, and after that at the likely ones."""

    def __init__(self, driver: Driver, feed: BatchFeed, setup: Setup, keeping: Keeping) -> None:
        self._driver, self._feed, self._keeping = driver, feed, keeping
        self._plan, self._batches, self._variables = setup.plan, setup.batches, keeping.variables
        self._is_shared = setup.plan.spec.workers > 1
        self._steps_together = driver.loop_steps and setup.plan.mode.workers_step
        self._scopes = {*self._variables.anatomy.code.scopes()}
        self._surveyed: set[frozenset[str]] = set()
        """The inner frames with which a first batch has been seen."""
        self._watched: set[Place] = set()
        self._large: set[Place] = set()
        self._kinds: dict[Place, Kind] = {}
        self._probes = 0
        self._start, self._began = Snapshot.of(self._variables.anatomy, ()), time.monotonic()
        """The variables before the step's batches."""
        self._since_start: list[Change] | None = []
        """What has changed since, while that is known without looking."""
        self._counted = self._own = range(0)
        """The step's batches that the variables have had, and the latest that was computed here."""
        self._counts: list[Effect] = []
        """What the latest batch added to plain numbers."""
        self._leads: set[Place] = set()

    def serve(self, next_batch: Callable[[], MicroBatches | None]) -> Iterator[Any]:
        """A step's batches, or for a loop on `run.batches()` all of them."""
        if self._steps_together:
            self._begin_step()
        while micro_batches := self._take(next_batch):
            batch = self._driver.batch
            assert batch is not None
            if self._steps_together:
                self._go_to(batch)
            if (inner := frozenset(self._variables.inner)) not in self._surveyed:
                self._surveyed.add(inner)
                yield from self._survey(batch, micro_batches)
            elif self._steps_together and self._is_shared and not self._driver.is_alone:
                yield from self._follow(batch, micro_batches)
            else:
                yield from self._feed.serve_one(micro_batches)
        if self._steps_together and (outcome := self._driver.outcome) and outcome.effects:
            yield from self._merge(dict(outcome.effects))

    def _take(self, next_batch: Callable[[], MicroBatches | None]) -> MicroBatches | None:
        if self._surveyed:
            return self._feed.take_batch(next_batch)
        datasets = self._variables.snapshot_datasets()
        micro_batches = self._feed.take_batch(next_batch)
        self._variables.local |= {change.place for change in datasets.changes()}
        return micro_batches

    def _begin_step(self) -> None:
        now, first = time.monotonic(), self._plan.first_batch(self._driver.step)
        if self._keeping.minds_lead and self._is_shared and self._driver.has_lead:
            changes = self._start.changes()
            self._leads |= {c.place for c in changes if not is_timer(c.new, now - self._began)}
        self._start, self._began, self._since_start = self._look(), now, []
        self._counted = self._own = range(first, first)

    def _go_to(self, batch: int) -> None:
        """So that a count is right in each batch, and also in one that is computed again."""
        if batch in self._counted:
            self._go_back()
            self._counted = range(self._counted.start, self._counted.start)
        if batch > self._counted.stop and not self._is_shared:  # a spare has joined the run
            self._is_shared, self._surveyed = True, set()
        if counts := self._counts * (batch - self._counted.stop):
            effects.apply(counts, self._variables)
        self._since_start = None
        self._counted, self._own = range(self._counted.start, batch + 1), range(batch, batch + 1)

    def _go_back(self) -> None:
        """To the step's start, but for what each worker has of its own."""
        changes = self._start.changes() if self._since_start is None else self._since_start
        for change in list(changes):
            is_own = self._is_shared and self._kind_of(change.place).way is Way.OWN
            if not (is_own or change.place in self._large):
                change.undo()

    def _survey(self, batch: int, micro_batches: MicroBatches) -> Iterator[Any]:
        variables, driver, began = self._variables, self._driver, time.monotonic()
        before, states = variables.snapshot(), states_of(self._keeping, driver)
        self._watched |= {
            n.place for n in before.nodes.values() if _is_near(n.place, n.value, n.parts)
        }
        self._start.add(variables.at(self._watched))
        yield from self._feed.serve_one(micro_batches)
        changed = _by_place(before.changes())
        self._note(changed)
        self._start.add_from(before, {at for c in changed.values() for at in (c.at, c.place)})
        if not self._is_shared or driver.is_done:
            return
        probe = Probe(driver, self._feed, self._batches, self._keeping, batch)
        if driver.loop_steps:
            probe.counters.check("a step")
        if not probe.counters.other:
            yield from probe.check_carry_over(changed)
        caches = {c.at for at, c in changed.items() if len(at) > 2 and at in self._large}
        variables.local |= {at for at, change in changed.items() if change.at in caches}
        if self._steps_together:
            for name, (kept, state) in states.items():
                is_optimizer = isinstance(self._keeping.found.get(name), Optimizer)
                if kept.encode() != state and not is_optimizer:
                    raise _changes_in_batches(name)
            self._learn((yield from probe.find_kinds(changed, began)))
            self._record(batch, changed)

    def _follow(self, batch: int, micro_batches: MicroBatches) -> Iterator[Any]:
        is_first, began = len(self._counted) == 1, time.monotonic()
        before = self._start if is_first else self._look()
        yield from self._feed.serve_one(micro_batches)
        changes = list(before.changes())
        changed, self._since_start = _by_place(changes), changes if is_first else None
        is_new = [at for at in changed if at not in self._kinds and at[:-1] not in self._kinds]
        if is_new and self._probes < _MOST_PROBES:
            self._probes += 1
            self._note(changed)
            probe = Probe(self._driver, self._feed, self._batches, self._keeping, batch)
            kinds = yield from probe.find_kinds(changed, began)
            self._learn({at: kinds[at] for at in is_new})
        self._record(batch, changed)

    def _note(self, changed: Changed) -> None:
        self._variables.by_batches |= changed.keys()
        for at, change in changed.items():
            tensors = (each for each in tree_leaves(change.new) if isinstance(each, Tensor))
            if (
                change.key is not WHOLE
                and sum(each.nbytes for each in tensors if not each.is_sparse) > _HELD_BYTES
            ):
                self._large.add(at)

    def _learn(self, kinds: dict[Place, Kind]) -> None:
        """An object's parts are shared all together, since one may describe another."""
        found = dict(self._variables.at(kinds))
        unsent = {
            at[:-1]
            for at in kinds
            if len(at) > 2 and kinds[at] is OWN and effects.size(found[at]) > SHORT
        }
        for at, kind in kinds.items():
            self._kinds[at] = kind = OWN if at[:-1] in unsent else kind
            if at[0] == KEPT and kind is OWN:
                raise _changes_in_batches(name_of(at))
            if kind.way is not Way.OWN:
                self._watched |= (
                    {at[:-1], at} if kind.way in (Way.LINEAR, Way.EXTEND) else {at[:-1]}
                )

    def _kind_of(self, place: Place) -> Kind:
        """A key that is new in a dict is taken to be like the others."""
        if place not in self._kinds and len(place) > 2:
            return next((kind for at, kind in self._kinds.items() if at[:-1] == place[:-1]), OWN)
        return self._kinds.get(place, OWN)

    def _record(self, batch: int, changed: Changed) -> None:
        own = [effects.effect_of(change, self._kind_of(at)) for at, change in changed.items()]
        self._counts = [
            e
            for e in own
            if e and e.way is Way.LINEAR and not (e.in_place or isinstance(e.value, Tensor))
        ]
        leads = self._variables.at(self._leads - self._variables.by_batches)
        own += [
            Effect(at, Way.LEADS, value) for at, value in leads if type(value) in (int, float, str)
        ]
        if any(own):
            self._driver.add_effects(batch, effects.encode(filter(None, own)))

    def _merge(self, recorded: dict[int, bytes]) -> Iterator[Any]:
        """A batch that a skipped step did without is taken to be like the one before it."""
        variables, device = self._variables, self._driver.replica.device.torch
        batches = self._plan.batches_of(self._driver.step)
        is_skipped = not (self._driver.outcome and self._driver.outcome.has_gradient)
        every: list[Effect] = []
        latest = recorded[min(recorded)] if is_skipped else b""
        for batch in batches:
            latest = recorded.get(batch, latest if is_skipped else b"")
            every += effects.decode(latest, device) if latest else ()
        self._go_back()
        left = [] if self._own else variables.at({e.place for e in every if e.way == Way.OWN})
        if unbound := [at for at, value in left if value is UNSET or type(value) is Missing]:
            # The code after the inner loop may look at a batch, and this worker has had none.
            probe = Probe(self._driver, self._feed, self._batches, self._keeping, batches[-1])
            yield from probe.bind(unbound)
            self._driver.seed_for("after")
        variables.by_batches |= {effect.place for effect in every if effect.way != Way.LEADS}
        effects.apply(sorted(every, key=lambda effect: effect.way != Way.LEADS), variables)

    def _look(self) -> Snapshot:
        scopes = {(name,) for name in (*self._scopes, *self._variables.inner)}
        found = self._variables.at([*scopes, *sorted(self._watched - scopes, key=len)])
        snapshot = Snapshot.of(self._variables.anatomy, found)
        snapshot.let_go(self._large)
        return snapshot


def _by_place(found: Iterable[Change]) -> Changed:
    """Where a name has been bound anew, what became of its old value does not matter."""
    changes = sorted(found, key=lambda change: change.key is not WHOLE)
    by_place = {change.place: change for change in changes}
    rebound = {at for at, change in by_place.items() if change.key is not WHOLE}
    return {
        at: c for at, c in by_place.items() if not any(at[:n] in rebound for n in range(2, len(at)))
    }


def _is_near(place: Place, value: object, parts: Any) -> bool:
    """A small container or object in a variable, which a later batch may be the first to change."""
    is_data = callable(value) or isinstance(value, nn.Module | Dataset | tuple | Tensor)
    return len(place) == 2 and parts is not None and len(parts) <= SHORT and not is_data


def _changes_in_batches(name: str) -> ModelError:
    return ModelError(
        f"{name} changes inside `for batch in step`, where each worker sees only its own batches; "
        "change it after that inner loop, or run with --workers 1"
    )
