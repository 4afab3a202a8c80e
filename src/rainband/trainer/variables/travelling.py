"""The loop's variables as one kept object, whose state is what has changed since the loop began."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rainband.trainer.packing import PLAIN
from rainband.trainer.variables.encoding import Decoder, Encoder, EpochNumber, Shared
from rainband.trainer.variables.held import Variables
from rainband.trainer.variables.missing import Missing, kind_of
from rainband.trainer.variables.parts import SEQUENCES, WHOLE, descend, name_of, put
from rainband.trainer.variables.scopes import UNSET, Globals, Locals, is_ours
from rainband.trainer.variables.snapshot import Change
from rainband.trainer.variables.timers import is_timer

_LEFTOVER_BYTES, _REPLICAS_LEFTOVER_BYTES = 16 << 20, 1 << 10
"""The most that travels of what a batch leaves in a variable, such as its inputs."""


class Entry(NamedTuple):
    """One change, as it is stored."""

    at: list[Any]
    key: list[Any]
    """Empty where the holder's whole content has changed."""
    value: Any
    is_whole: bool
    """Nothing in the value is lost."""
    is_timer: bool


class TravellingVariables:
    def __init__(self, variables: Variables, is_replica: bool) -> None:
        """A replica's state goes with every push, and it takes on another's only as it begins."""
        self._variables, self._anatomy, self._is_replica = variables, variables.anatomy, is_replica
        self.is_used = self._is_in_epoch = False
        """Whether the loop has had a step."""
        self.epoch: int | None = None
        """The one whose steps are under way, here or in the state that was last loaded."""
        self._awaited: dict[str, Any] | None = None
        """The loaded state, while the frames that it is about are not there yet."""

    def enter_epoch(self, index: int) -> bool:
        """True if a state from the middle of this epoch is to be loaded again, now that the code
        before the epoch's steps has run here too, and the frames around them are there."""
        self._variables.enter()
        awaited, self._awaited, self._is_in_epoch, self.epoch = self._awaited, None, True, index
        return awaited is not None and not self._is_replica

    def leave_epoch(self) -> None:
        self._variables.inner, self._is_in_epoch, self.epoch = {}, False, None

    def has(self, value: object) -> bool:
        """Whether this object, which the loop has made, would travel."""
        encoder = Encoder(shared := self._shared())
        for change in self._changes():
            self._entry(change, encoder, shared)
        return encoder.has_met(value)

    def names(self) -> tuple[set[str], set[str]]:
        """Of the variables that have changed: those that travel, and those that cannot."""
        encoder, travelling, lost = Encoder(shared := self._shared()), set[str](), set[str]()
        for change in self._changes():
            entry, is_the_runs = self._entry(change, encoder, shared), _is_the_runs(change.new)
            is_leftover = change.place in self._variables.by_batches and change.old is UNSET
            if not (is_leftover or is_the_runs or entry.is_timer or change.new is UNSET):
                (travelling if entry.is_whole else lost).add(name_of(change.place[:2]))
        return travelling - lost, lost

    def state_dict(self) -> dict[str, Any]:
        if self._awaited:
            return self._awaited
        encoder = Encoder(shared := self._shared())
        entries = [self._entry(change, encoder, shared) for change in self._changes()]
        return {"epoch": self.epoch, "changes": json.dumps(entries), "arrays": encoder.arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._is_replica and self.is_used:
            return
        for change in list(self._variables.baseline.changes()):
            if not (self._stays(change) or is_timer(change.new)):
                change.undo()
        decoder = Decoder(self._shared(), state["arrays"])
        for entry in json.loads(state["changes"]):
            self._apply(Entry(*entry), decoder)
        self.epoch = state["epoch"]
        self._awaited = None if self._is_in_epoch or self.epoch is None else state

    def _changes(self) -> Iterator[Change]:
        variables = self._variables
        changes = list(variables.baseline.changes())
        for name, scope in variables.inner.items():
            changes += [Change((name,), scope, k, UNSET, v) for k, v in scope.read().items()]
        yield from (change for change in changes if not self._stays(change))
        if self.is_used and not self._is_replica:
            yield from self._iterators(besides={change.place for change in changes})

    def _iterators(self, besides: set[Any]) -> Iterator[Change]:
        """Any that the loop began with may have moved on."""
        for node in self._variables.baseline.nodes.values():
            for key, part in node.parts.items() if isinstance(node.parts, dict) else ():
                if type(part) not in PLAIN and self._anatomy.is_advancing(part):
                    change = Change(node.place, node.value, key, part, Missing("", kind_of(part)))
                    yield from () if change.place in besides else [change]

    def _entry(self, change: Change, encoder: Encoder, shared: Shared) -> Entry:
        key = [] if change.key is WHOLE else [encoder.encode(change.key)]
        losses, value = encoder.losses, change.new
        if change.key is WHOLE:
            encoded = encoder.encode_content(value)
        elif self._is_large_leftover(change, shared):
            encoded = encoder.lose(f"large {kind_of(value)} from one batch")
        else:
            encoded = encoder.encode(value)
        return Entry(list(change.at), key, encoded, encoder.losses == losses, is_timer(value))

    def _is_large_leftover(self, change: Change, shared: Shared) -> bool:
        if len(change.place) > 2 or change.place not in self._variables.by_batches:
            return False
        (scales := Encoder(shared)).encode(change.new)
        return scales.size > (_REPLICAS_LEFTOVER_BYTES if self._is_replica else _LEFTOVER_BYTES)

    def _apply(self, entry: Entry, decoder: Decoder) -> None:
        at, variables = tuple(entry.at), self._variables
        holder = variables.inner.get(at[0]) or variables.baseline.find(at)
        key = decoder.decode(entry.key[0]) if entry.key else WHOLE
        change = Change(at, holder, key, UNSET, UNSET)
        decoder.name = name_of(change.place)
        value = decoder.decode(entry.value)  # even if it has no place here, since others may share
        if holder is UNSET or type(key) is Missing:
            return
        own = UNSET if key is WHOLE else descend(holder, (key,), self._anatomy.parts)
        if not self._keeps_own(change._replace(old=own, new=value), entry):
            put(holder, key, value)
            if key is WHOLE:  # or else the next state that is saved here might go without it
                variables.baseline.count_as_changed(holder)

    def _keeps_own(self, change: Change, entry: Entry) -> bool:
        own, value, anatomy = change.old, change.new, self._anatomy
        if _is_the_runs(own):
            return not isinstance(own, EpochNumber) or (type(value) is EpochNumber and own == value)
        if entry.is_whole:  # a score may look like a clock's reading, so one that fits is taken
            return entry.is_timer and is_timer(own) and not is_timer(value)
        # This worker may have made the like itself, as it does at the start of an epoch.
        is_made_here = own is not UNSET and id(own) not in self._variables.baseline.nodes
        has_a_course = anatomy.is_advancing(own) or isinstance(
            own, (dict, *SEQUENCES, np.random.Generator, np.random.RandomState)
        )
        if is_made_here and kind_of(own) == kind_of(value) and not has_a_course:
            return True
        # What a library has changed in its own objects, it will change here too.
        holder = change.holder
        is_the_users = isinstance(holder, (Globals, Locals, dict, *SEQUENCES))
        return not (is_the_users or (anatomy.is_own(type(holder)) and str(change.key)[0] != "_"))

    def _stays(self, change: Change) -> bool:
        local = self._variables.local
        return change.place in local or change.at in local or self._anatomy.stays(change.new)

    def _shared(self) -> Shared:
        return Shared(self._anatomy, self._variables.baseline, self._variables.live())


def _is_the_runs(value: object) -> bool:
    """Such as `run`, a step or an epoch."""
    return is_ours(str(type(value).__module__)) and type(value) is not Missing
