"""A torchrun script's ranks, which start together and all start again if one of them is lost.

The rest is as for any run. Seats are held until all are there, and each start has generations of
its own, so that a server never sees the ranks of two.
"""

from collections.abc import Mapping

from rainband.job.captures import END, latest_in_all
from rainband.text import counted
from rainband_coordinator.decide import seating
from rainband_coordinator.decide.absence import PATIENCE_SECONDS
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import (
    Departure,
    Failure,
    Gang,
    Intent,
    Node,
    RankReport,
    Start,
)
from rainband_coordinator.decide.suspensions import sign

MAX_REPEATS = 20
"""Beyond `max_restarts`, of one error in a row. A script may only seem to get further."""


def arrange(life: Lifecycle, nodes: Mapping[str, Node], now: float) -> None:
    run, gang = life.run, _gang(life)
    if run.intent == Intent.MOVE:  # its servers have nothing to save
        life.end_generation()
    if gang.start.seats and not gang.start.is_closing:
        _watch(life, nodes, now)
    if gang.start.is_closing:
        _close(life, now)
    ready = [number for number in run.staying if _is_steady(nodes[run.seats[number].node])]
    if not (gang.start.seats or run.intent) and len(ready) >= run.spec.workers:
        _start(life, ready[: run.spec.workers])
    run.begun = run.generation


def hear(life: Lifecycle, report: RankReport, now: float) -> int | None:
    """Gives the step that the run has gone back to, if this is the first word of that."""
    gang, back_to = _gang(life), None
    start = gang.start
    if report.seat not in start.seats:
        return None
    rank = start.seats.index(report.seat)
    start.steps, start.stored[rank] = max(start.steps, report.steps), list(report.stored)
    if step := latest_in_all(start.stored.get(each, ()) for each in range(len(start.seats))):
        _confirm(life, step)
    if rank == 0:
        if start.began_at is None and report.began_at is not None:
            back_to = start.began_at = report.began_at
            _tell_of_beginning(life, back_to)
        _note_progress(life, report)
    if report.is_sending and report.seat in life.dismissed_at:
        life.dismissed_at[report.seat] = now
    first = life.run.spec.processes_of(rank)
    ended = {first + process for process in report.ended}
    life.dirty |= not ended <= start.ended
    start.ended |= ended
    if report.failure:
        fail(life, report.failure, now)
    elif report.has_ended and not report.is_sending:
        _note_finish(life, rank)
    return back_to


def trainer_ended(life: Lifecycle, seat: int, failure: Failure | None, now: float) -> None:
    run, start = life.run, _gang(life).start
    if (held := run.seats.get(seat)) is None:
        return
    life.unseat(seat, Departure.FAILED if failure else Departure.LEFT)
    if failure:
        failure.node = held.name
        life.suspensions.strike(held.node, failure, run.progress, now, at_once=False)
    if seat in _unfinished(start) or (failure and not start.seats):
        fail(life, failure, now)


def fail(life: Lifecycle, failure: Failure | None, now: float) -> None:
    """Ends the start. With no failure it ends in good order, which never counts against the run."""
    start = _gang(life).start
    if failure and not start.is_broken:
        start.is_broken = life.dirty = True
    if not start.is_closing:
        start.is_closing, start.failure, life.dirty = True, failure, True
        _dismiss(life, now)


def _watch(life: Lifecycle, nodes: Mapping[str, Node], now: float) -> None:
    run, start = life.run, _gang(life).start
    if run.is_ending:
        fail(life, None, now)
    life.stalls.note(run.seats, (), life.reach.cut_off, 0, now)
    cut_off = life.stalls.outlived(life.reach.cut_off, PATIENCE_SECONDS, 1, now)
    for number, place in _unfinished(start).items():
        rank, seat = run.spec.processes_of(place), run.all_seats.get(number)
        name = start.names[rank]
        if seat is None:
            fail(life, Failure(message=f"rank {rank}: {name} was lost", node=name), now)
        elif seat.leaving or nodes[seat.node].leaving:
            fail(life, None, now)
        elif number in cut_off and life.has_spare:
            seating.reject(life, number, why := f"it {life.reach.cut_off[number]}", now)
            fail(life, Failure(message=f"rank {rank}: {why}", node=name), now)


def _start(life: Lifecycle, seats: list[int]) -> None:
    run, gang = life.run, _gang(life)
    names = [place.name for seat in seats for place in run.seats[seat].places]
    gang.starts += 1
    gang.start = Start(seats=seats, names=names, seconds_before=run.progress.seconds)
    for seat in seats:
        seating.approve(life, seat)


def _dismiss(life: Lifecycle, now: float) -> None:
    for seat in set(life.run.staying) & set(_gang(life).start.seats):
        seating.dismiss(life, seat, now)


def _close(life: Lifecycle, now: float) -> None:
    """A rank that is away is waited for only if it may be saving something because it was told."""
    run, seats = life.run, _gang(life).start.seats
    _dismiss(life, now)  # any that has come back
    if run.seats.keys().isdisjoint(seats):
        for number in run.away.keys() & seats:
            if not run.away[number].leaving or number in life.concerns.heard:
                del run.away[number]
    if run.all_seats.keys().isdisjoint(seats):
        _conclude(life)


def _conclude(life: Lifecycle) -> None:
    """Only now has every rank said how far it came."""
    run, gang = life.run, _gang(life)
    start, gang.start = gang.start, Start()
    reached = (start.began_at or 0) + start.steps
    if reached > gang.furthest:
        gang.furthest, gang.failures = reached, 0
    life.unplace()
    if failure := start.failure:
        most, fault = run.spec.max_restarts or 0, sign(failure) if failure.traceback else ""
        gang.failures += 1
        gang.last_fault, gang.repeats = fault, gang.repeats + 1 if fault == gang.last_fault else 1
        is_stubborn = fault and gang.repeats > most + MAX_REPEATS
        if failure.fatal or gang.failures > most or is_stubborn:
            life.give_up(failure)
        elif not run.is_ending:
            left = counted(most - gang.failures, "more restart")
            text = (
                f"{failure.message}; starting all ranks again, with {left} unless it gets further"
            )
            life.tell("notice", text, failure.node)
    if run.intent:
        life.end_generation()


def _confirm(life: Lifecycle, step: int) -> None:
    """What confirms new files is stored at once, since the ranks may not live to say it again."""
    gang = _gang(life)
    before, gang.confirmed = gang.confirmed, max(gang.confirmed, (gang.starts, step))
    changes = ((gang.starts, first) for own in gang.start.stored.values() for first, _ in own)
    life.dirty |= any(before < change <= gang.confirmed for change in changes)


def _note_progress(life: Lifecycle, report: RankReport) -> None:
    run, start = life.run, _gang(life).start
    news: dict[str, object] = {}
    if start.began_at is not None:
        steps, seconds = start.began_at + report.steps, start.seconds_before + report.seconds
        news |= {"steps": steps, "frontier": steps, "seconds": seconds}
    if report.logged:
        scores = {**run.progress.eval, **report.logged}
        loss = report.logged.get("loss", run.progress.loss)
        news |= {"loss": loss, "eval": scores if scores.keys() - {"loss"} else {}}
    run.progress = run.progress.model_copy(update=news)


def _note_finish(life: Lifecycle, place: int) -> None:
    gang = _gang(life)
    start = gang.start
    life.dirty |= place not in start.finished
    start.finished.add(place)
    if not _unfinished(start):
        gang.confirmed = gang.starts, END
        life.complete()


def _tell_of_beginning(life: Lifecycle, step: int) -> None:
    if step:
        life.tell("notice", f"continuing from the script's own files of step {step:,}", step=step)
    elif _gang(life).furthest:
        text = "the script has begun from nothing: it read no file that an earlier start had saved"
        life.tell("notice", text, step=0)
    life.dirty = True


def _unfinished(start: Start) -> dict[int, int]:
    """The places, by their seats."""
    return {seat: rank for rank, seat in enumerate(start.seats) if rank not in start.finished}


def _is_steady(node: Node) -> bool:
    return node.connected and node.takes_work


def _gang(life: Lifecycle) -> Gang:
    assert life.run.gang is not None
    return life.run.gang
