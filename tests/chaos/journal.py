"""Finds where a run has gone back behind a finished step, from what `witness.py` wrote down.

A trainer that was frozen or cut off may compute an old batch, so a batch that comes twice proves
nothing. The weights do: they never get older, and no step has two results.
"""

import math
from bisect import bisect
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from tests.chaos.rig import CountingTrial

_WITNESSES = {"synchronous": "Witness", "downpour": "Witness", "summing": "SteppingWitness"}


class Sighting(NamedTuple):
    time: float
    pid: int
    began: float
    position: int
    stamp: float
    has_batch: int
    """0 after a step, which may be an old one that a joiner applies to catch up."""


def read_sightings(folder):
    lines = (folder / "journal.log").read_text().split("\n")[:-1]
    kinds = Sighting.__annotations__.values()
    return sorted(
        Sighting(*(kind(word) for kind, word in zip(kinds, line.split(), strict=True)))
        for line in lines
    )


def older_weights(sightings):
    """For a batch, than that trainer has had before, or than any had had when it began."""
    times = [each.time for each in sightings]
    furthest = [0, *accumulate((each.position for each in sightings), max)]
    latest = {}
    for each in sightings:
        before = latest.get(each.pid, furthest[bisect(times, each.began)])
        if each.has_batch and each.position < before:
            yield f"trainer {each.pid} had the weights of {each.position} after those of {before}"
        latest[each.pid] = each.position if each.has_batch else max(each.position, before)


def steps_taken_twice(sightings, killed=frozenset()):
    """Unless all who had the first result are among the `killed` processes."""
    results = defaultdict(lambda: defaultdict(set))
    for each in sightings:
        results[each.position][each.stamp].add(each.pid)
    for step, by_stamp in results.items():
        *earlier, _ = by_stamp.values()
        if living := set().union(*earlier) - killed:
            yield f"step {step} was taken again, although trainers {sorted(living)} had its result"


class Witnessed:
    """For a `Trial` whose model has a witness."""

    _excused_until, _excused_events = -math.inf, 0
    has_stamps = True
    """Only a synchronous step has one result for all workers."""
    has_positions = True
    """A replica that is a group's cannot tell the servers' batches from its other processes'."""

    def start(self, run=None):
        (self.folder / "journal.log").touch()
        self.killed = set()
        """The trainers that the test itself has ended, and what they held with them."""
        return super().start(run)

    def sightings(self):
        return [each for each in read_sightings(self.folder) if each.time > self._excused_until]

    def position(self):
        return max((each.position for each in self.sightings()), default=0)

    def excuse(self):
        """Forgets all that has happened so far, once the test has destroyed finished steps."""
        self._excused_until = max(each.time for each in read_sightings(self.folder))
        self._excused_events = len(self.events)

    def setbacks(self):
        sightings, events = self.sightings(), self.events[self._excused_events :]
        return [
            *(f"a notice says: {e.text}" for e in events if "rolling back" in e.text),
            *(older_weights(sightings) if self.has_positions else ()),
            *(steps_taken_twice(sightings, self.killed) if self.has_stamps else ()),
        ]

    def check_nothing_lost(self):
        setbacks = self.setbacks()
        assert not setbacks, "finished steps were thrown away:\n  " + "\n  ".join(setbacks[:6])

    def story(self):
        """The run's events, as lines of text."""
        return "".join(f"{e.time:.1f} {e.kind} {e.node} @{e.step} {e.text}\n" for e in self.events)


class WitnessedCountingTrial(Witnessed, CountingTrial):
    def __init__(self, rig, folder, mode, batches, *, pace, slowing=0.0, **spec):
        keys = {"batch_size": 1, "model": "witnessed.py", "params": {"pace": pace}}
        super().__init__(rig, folder, mode, batches, **keys, **spec)
        witness = _WITNESSES.get(mode, "ReplicaWitness")
        more = {"rate": self.spec.solver.lr, "slowing": slowing, "witness": witness}
        self.spec = self.spec.replace({f"params.{key}": value for key, value in more.items()})
        self.has_stamps = self.mode == "synchronous"
        self.has_positions = self.has_stamps or self.spec.group_size == 1
