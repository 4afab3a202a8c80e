"""What becomes of the active runs when a coordinator starts from a copy of another's state."""

from contextlib import suppress

from rainband.errors import SpecError
from rainband_coordinator.decide import gangs
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Departure

_HEADROOM = 1_000
"""The nodes may outlive the old coordinator, with seats and generations from after the copy."""


def start_from_copy(life: Lifecycle, keeps_workers: bool) -> None:
    """A mirror is recent enough for its seats to be of use, and with them the steps that they hold.

    Its servers may have been replaced since, so the shards are always placed again.
    """
    run = life.run
    life.tell("notice", f"the cluster was started from a {'mirror' if keeps_workers else 'backup'}")
    if run.gang or not keeps_workers:
        life.unseat_all(Departure.LOST)
    for place in (place for seat in run.all_seats.values() for place in seat.places):
        place.is_remote |= bool(place.machine)  # so its silence proves nothing
    if run.gang:  # in good order, so that it costs the script none of its restarts
        gangs.fail(life, None, now=0)
    with suppress(SpecError):  # such a run fails at the start
        life.unplace()
        if life.workers_go_on or not life.workers_hold_state:
            life.end_generation()
    run.last_seat += _HEADROOM
    run.generation += _HEADROOM if run.origin or run.gang else 0
