"""Gives a torchrun script's captured files their own names, or sets them aside.

Whatever a crash leaves half done is finished by the next call, before anyone lists the files.
"""

from contextlib import suppress
from dataclasses import asdict, replace

from rainband.errors import LimitError
from rainband.job.captures import UNCONFIRMED, Captured, Provenance
from rainband_coordinator.store.returned import Returned


def sort_out(stored: Returned, confirmed: tuple[int, int], open_start: int | None) -> None:
    """`confirmed` is a start and a step. Only the `open_start` may yet confirm more."""
    start, step = confirmed
    captured = filter(None, map(Captured.from_hidden, stored.listing))
    for each in sorted(captured, key=lambda c: (c.start, c.step, not c.is_deletion, -c.rank)):
        with suppress(LimitError):  # as for a name that clashes with a folder's
            if each.start == start and each.step <= step:
                _confirm(stored, each)
            elif each.start == open_start:
                continue
            elif not each.is_deletion:
                _put(stored, each, UNCONFIRMED + each.name, is_unconfirmed=True)
        stored.discard(each.hidden)
    for name in [name for name in stored.listing if name.startswith(UNCONFIRMED)]:
        if (old := _provenance(stored, name)).is_unconfirmed and old.start < start:
            stored.discard(name)


def _confirm(stored: Returned, captured: Captured) -> None:
    if not captured.is_deletion:
        _put(stored, captured, captured.name, is_unconfirmed=False)
        return
    for name in list(stored.listing):
        if f"{name}/".startswith(f"{captured.name}/") and _may_replace(stored, name, captured):
            stored.discard(name)


def _put(stored: Returned, captured: Captured, name: str, is_unconfirmed: bool) -> None:
    if name not in stored.listing or _may_replace(stored, name, captured):
        own = replace(_provenance(stored, captured.hidden), is_unconfirmed=int(is_unconfirmed))
        stored.copy(captured.hidden, name, asdict(own))


def _may_replace(stored: Returned, name: str, captured: Captured) -> bool:
    """Within one start, the lowest rank wins a clash."""
    old = _provenance(stored, name)
    return (captured.start, -captured.rank) >= (old.start, -old.rank)


def _provenance(stored: Returned, name: str) -> Provenance:
    return Provenance.of(stored.histories[name])
