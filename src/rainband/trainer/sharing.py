"""Makes a loop's variables come out as in one process, whichever workers compute its batches."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from rainband.errors import ModelError
from rainband.trainer.batch_feed import BatchFeed
from rainband.trainer.code.refusal import refusal
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.driver import Driver
from rainband.trainer.keeping import Keeping
from rainband.trainer.packing import PLAIN
from rainband.trainer.probe import Changed, Probe, states_of
from rainband.trainer.setup import Setup
from rainband.trainer.variables import effects
from rainband.trainer.variables.effects import OWN, Effect, Kind, Way
from rainband.trainer.variables.held import KEPT
from rainband.trainer.variables.missing import Missing
from rainband.trainer.variables.parts import WHOLE, Place, name_of
from rainband.trainer.variables.scopes import UNSET, Locals
from rainband.trainer.variables.snapshot import SHORT, Change, Snapshot
from rainband.trainer.variables.timers import is_timer

_MOST_PROBES = 8
"""Of keys that are new in a container. Further ones are taken to be like those."""
_HELD_BYTES = 16 << 20
"""What a batch leaves in a variable is not held on to, if it is larger."""


class Sharing:
    """At a worker's first batch it looks at all variables, and after that at the likely ones."""

    def __init__(self, driver: Driver, feed: BatchFeed, setup: Setup, keeping: Keeping) -> None:
        self._driver, self._feed, self._keeping = driver, feed, keeping
        self._plan, self._batches, self._variables = setup.plan, setup.batches, keeping.variables
        self._is_shared = setup.plan.spec.processes > 1
        self._steps_together = driver.loop_steps and setup.plan.mode.workers_step
        self._scopes = {*self._variables.anatomy.code.scopes()}
        self._surveyed: set[frozenset[str]] = set()
        """The inner frames with which a first batch has been seen."""
        self._watched: set[Place] = set()
        """What is looked into at every batch, besides the scopes."""
        self._large: set[Place] = set()
        self._kinds: dict[Place, Kind] = {}
        self._holders: set[Place] = set()
        """Those that have a part which is shared."""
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
        variables = self._variables
        if self._driver.loop_steps:
            variables.enter_step()
        yield from self._serve(next_batch)
        for scope in variables.in_step.values():  # so that its locals end with the function
            self._start.nodes.pop(id(scope), None)
        variables.in_step = {}

    def _serve(self, next_batch: Callable[[], MicroBatches | None]) -> Iterator[Any]:
        if self._steps_together:
            self._begin_step()
        while micro_batches := self._take(next_batch):
            batch = self._driver.batch
            assert batch is not None
            if self._steps_together:
                self._go_to(batch)
            if (inner := frozenset(self._inner_scopes())) not in self._surveyed:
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
        self._variables.local |= {
            change.at if type(change.holder) is list else change.place
            for change in datasets.changes()
        }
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
            at = change.place
            is_shared = self._kind_of(at).way is not Way.OWN or at in self._holders
            if (is_shared or not self._is_shared) and at not in self._large:
                change.undo()

    def _survey(self, batch: int, micro_batches: MicroBatches) -> Iterator[Any]:
        variables, driver, began = self._variables, self._driver, time.monotonic()
        before, states = variables.snapshot(), states_of(self._keeping, driver)
        self._watched |= {
            n.place for n in before.nodes.values() if _is_near(n.place, n.value, n.parts)
        }
        self._start.add(variables.at(self._watched))
        yield from self._feed.serve_one(micro_batches)
        changes = list(before.changes())
        self._note(changed := self._by_place(changes))
        self._start.add_from(before, {at for change in changes for at in (change.at, change.place)})
        if not self._is_shared or driver.is_done:  # a lost server may have a batch computed again
            self._watched |= {change.at for change in (*changes, *changed.values())}
            self._watched |= {
                at for at, c in changed.items() if effects.is_number(c.new) or type(c.new) is list
            }
            return
        probe = Probe(driver, self._feed, self._batches, self._keeping, batch)
        if driver.loop_steps:
            probe.counters.check("a step")
        if not probe.counters.other:
            yield from probe.check_carry_over(changed)
        self._leave_caches(changed)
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
        changed, self._since_start = self._by_place(changes), changes if is_first else None
        new = [at for at in changed if at not in self._kinds and at[:-1] not in self._kinds]
        are_keys = all(isinstance(changed[at].holder, dict | list) for at in new)
        if new and not (are_keys and self._probes >= _MOST_PROBES):
            self._probes += are_keys
            self._note(changed)
            probe = Probe(self._driver, self._feed, self._batches, self._keeping, batch)
            kinds = yield from probe.find_kinds(changed, began)
            self._learn({at: kinds[at] for at in new})
        self._record(batch, changed)

    def _note(self, changed: Changed) -> None:
        self._variables.by_batches |= changed.keys()
        for at, change in changed.items():
            tensors = (each for each in tree_leaves(change.new) if isinstance(each, Tensor))
            size = sum(each.nbytes for each in tensors if not each.is_sparse)
            if change.key is not WHOLE and size > _HELD_BYTES:
                self._large.add(at)

    def _leave_caches(self, changed: Changed) -> None:
        """A large attribute stays with each worker, and in a layer so does what goes with it."""
        large = {at for at in self._large & changed.keys() if len(at) > 2}
        layers = {at[:-1] for at in large if isinstance(changed[at].holder, nn.Module)}
        self._variables.local |= large | {at for at in changed if at[:-1] in layers}

    def _learn(self, kinds: dict[Place, Kind]) -> None:
        self._kinds |= kinds
        for at, kind in kinds.items():
            if at[0] == KEPT and kind is OWN:
                raise _changes_in_batches(name_of(at))
            if kind.way is not Way.OWN:
                self._holders.add(at[:-1])
                self._watched |= {at[:-1], at[:-2] or at[:-1]}
            if kind.way in (Way.LINEAR, Way.EXTEND):
                self._watched.add(at)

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
        own = {effect.place for effect in every if effect.way == Way.OWN}
        if not self._own and self._lacks_any(own):
            probe = Probe(self._driver, self._feed, self._batches, self._keeping, batches[-1])
            yield from probe.bind(own)
            self._driver.seed_for("after")
        variables.by_batches |= {effect.place for effect in every if effect.way != Way.LEADS}
        effects.apply(every, variables)

    def _lacks_any(self, places: set[Place]) -> bool:
        """The code after the inner loop may look at a batch, although this worker has had none."""
        for name, scope in self._variables.in_step.items():
            if isinstance(scope, Locals):  # they are unbound at every step, and a trial takes time
                places = {at for at in places if at[:-1] != (name,) or scope.may_use_later(at[1])}
        return any(v is UNSET or type(v) is Missing for _, v in self._variables.at(places))

    def _look(self) -> Snapshot:
        scopes = {(name,) for name in (*self._scopes, *self._inner_scopes())}
        found = self._variables.at([*scopes, *sorted(self._watched - scopes, key=len)])
        snapshot = Snapshot.of(self._variables.anatomy, found)
        snapshot.let_go(self._large)
        return snapshot

    def _inner_scopes(self) -> list[str]:
        return [*self._variables.inner, *self._variables.in_step]

    def _by_place(self, found: Iterable[Change]) -> Changed:
        """Where a name has been bound anew, what became of its old value does not matter."""
        changes = [part for change in found for part in self._from_default(change)]
        by_place = {c.place: c for c in sorted(changes, key=lambda c: c.key is not WHOLE)}
        rebound = {at for at, change in by_place.items() if change.key is not WHOLE}
        return {
            at: change
            for at, change in by_place.items()
            if rebound.isdisjoint(at[:n] for n in range(2, len(at)))
        }

    def _from_default(self, change: Change) -> list[Change]:
        """A meter that is new in a `defaultdict` has changed from a blank one."""
        anatomy, holder, new = self._variables.anatomy, change.holder, change.new
        make = isinstance(holder, defaultdict) and change.old is UNSET and holder.default_factory
        if not (make and anatomy.is_own(type(new)) and type(blank := make()) is type(new)):
            return [change]
        was: Any = anatomy.parts(blank)
        now = anatomy.parts(new)
        if not isinstance(now, dict) or not all(type(part) in PLAIN for part in was.values()):
            return [change]
        parts = (Change(change.place, new, k, was.get(k, UNSET), v) for k, v in now.items())
        return [part for part in parts if part.old is not part.new]


def _is_near(place: Place, value: object, parts: Any) -> bool:
    """A small container or object in a variable, which a later batch may be the first to change."""
    is_data = callable(value) or isinstance(value, nn.Module | Dataset | tuple | Tensor)
    return len(place) == 2 and parts is not None and len(parts) <= SHORT and not is_data


def _changes_in_batches(name: str) -> ModelError:
    return refusal(
        f"{name} changes inside `for batch in step`, where each worker sees only its own batches; "
        "change it after that inner loop, or run with --workers 1"
    )
