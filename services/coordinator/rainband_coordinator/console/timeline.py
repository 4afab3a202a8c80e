"""When each worker served a run."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rainband_coordinator.decide.records import FAULTS, Departure
from rainband_coordinator.store.database.history import Stored

KINDS = ("worker_joined", "worker_left")


@dataclass
class Stay:
    """Times are in seconds since the first worker joined."""

    start: float
    end: float
    ending: str = ""
    """A `Departure`; empty if it has not."""

    @property
    def ended_badly(self) -> bool:
        return self.ending in FAULTS


def stays(events: Iterable[Stored], now: float) -> dict[str, list[Stay]]:
    """By worker."""
    found: defaultdict[str, list[Stay]] = defaultdict(list)
    origin = None
    for _, time, event in events:
        origin = time if origin is None else origin
        own = found[event.node]
        if event.kind == "worker_joined":
            own.append(Stay(time - origin, now - origin))
        elif stay := next((stay for stay in own if not stay.ending), None):
            stay.end, stay.ending = time - origin, event.text or Departure.LEFT
    return dict(found)
