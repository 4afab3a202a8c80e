"""Acts on what is known of one run's workers: their data, their delays and their failures."""

from collections.abc import Mapping

from rainband.job.reasons import Waiting
from rainband.job.requirements import unmet
from rainband.text import abridged, duration, listed
from rainband_coordinator.decide import first_worker, seating
from rainband_coordinator.decide.absence import PATIENCE_SECONDS
from rainband_coordinator.decide.data_vote import Outcome, difference
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, DataGroup, Departure, Failure, Node
from rainband_coordinator.decide.scheduler import suits
from rainband_coordinator.decide.stalls import HUNG_SECONDS, LOADING_SECONDS
from rainband_coordinator.decide.suspensions import sign

_UNTOLD_SECONDS = 3.0
"""A mistake in the code suspends every worker within this, and is told once, as the failure."""


def screen(life: Lifecycle, nodes: Mapping[str, Node], now: float) -> None:
    run = life.run
    for number, how in life.concerns.unsound.items():
        if number in run.seats:
            seating.reject(life, number, how, now)
    _watch_stalls(life, now)
    is_tied = _count_votes(life, nodes, now)
    if life.suspensions.awaits_verdict:
        suited = {
            node.id: node
            for node in nodes.values()
            if node.is_worker and node.takes_work and (suits(node, run) or not node.connected)
        }
        if failure := life.suspensions.verdict(run, suited):
            life.give_up(failure)
    if run.state in ACTIVE:
        # On a full link a probe may wait too long, while the worker's own bytes get through.
        life.stalls.note_links(bool(life.reach.cut_off.keys() - life.concerns.heard), now)
        life.spares = life.stalls.spares(now) + life.concerns.spares + is_tied
        _show_suspensions(life, now)


def waiting_reason(life: Lifecycle, nodes: Mapping[str, Node], now: float) -> str:
    """Names the workers that are still loading, if the run cannot go on without them."""
    run = life.run
    awaited = [number for number, seat in run.seats.items() if seat.held]
    if not run.origin and run.first_seat in run.seats:
        awaited = [run.first_seat]
    elif not awaited or (run.origin and run.are_enough(run.seats.keys() - set(awaited))):
        return ""
    loading = [number for number in awaited if number not in life.data_vote.views]
    if not loading:
        return "comparing the data that the workers see"
    names = listed([run.seats[number].name for number in loading])
    first = nodes[run.seats[loading[0]].node]
    lacking = first.python and unmet(run.spec.requires or (), first.packages, first.python)
    install = f"install {abridged(listed(lacking), 200)}, " if lacking else ""
    reason = f"waiting for {names} to {install}build the model and open the data"
    if (age := life.stalls.age(loading[0], now)) > LOADING_SECONDS:
        reason += f", for {age:.0f} s now"
    if failure := life.suspensions.latest_failure(run.seats[loading[0]].node):
        reason += f", after: {failure.message}"
    return Waiting(reason)


def _loading(life: Lifecycle) -> list[int]:
    seats = life.run.seats.items()
    return [number for number, seat in seats if seat.held and number not in life.data_vote.views]


def _watch_stalls(life: Lifecycle, now: float) -> None:
    run, stalls = life.run, life.stalls
    cut_off = life.reach.cut_off
    overdue = [n for n in life.concerns.overdue if n in run.seats and not run.seats[n].held]
    # The fault is a worker's only if others get through.
    is_one_at_work = any(not (seat.held or n in cut_off) for n, seat in run.seats.items())
    blamed = cut_off.keys() if is_one_at_work and not life.absences.is_healing else set()
    late = [*(number for number in overdue if number not in cut_off), *blamed]
    stalls.note(run.seats, _loading(life), late, run.progress.steps, now)
    for number in stalls.outlived(blamed, PATIENCE_SECONDS, run.progress.steps, now):
        seating.reject(life, number, f"it {cut_off[number]}", now)
    if stalls.ending_for(run.is_ending, now) > PATIENCE_SECONDS:
        for number in cut_off.keys() & run.seats.keys():
            life.unseat(number, Departure.LOST)
    for number in stalls.outlived(run.seats, HUNG_SECONDS, run.progress.steps, now):
        seating.reject(life, number, f"its trainer has hung for over {duration(HUNG_SECONDS)}", now)
    in_touch = not (cut_off or run.away)  # or else it may be the link, and not the code
    if stalls.outstayed(in_touch and run.is_ending, in_touch and life.concerns.is_stranded, now):
        for number in (number for number in stalls.late if number in run.seats):
            name = run.seats[number].name
            life.tell("notice", f"{name}'s trainer does not answer, so it is being killed", name)
            seating.trainer_ended(life, number, Failure(message="its trainer hung"), now)


def _count_votes(life: Lifecycle, nodes: Mapping[str, Node], now: float) -> bool:
    """True if one more worker is needed, to break a tie."""
    run, vote, is_tied = life.run, life.data_vote, False
    undecided = sum(number not in life.stalls.late for number in _loading(life))
    for number in list(vote.views):
        if number not in vote.views:  # an earlier seat's outcome has settled this one too
            continue
        own, group = run.data_groups[0], vote.group_of(number)
        match vote.outcome(number, undecided):
            case Outcome.AGREES:
                seating.approve(life, number)
            case Outcome.UNCONFIRMED:
                vote.ask_again(number)
                workers = [nodes[place.node] for place in run.seats[number].places]
                life.unseat(number, Departure.REOPENING)
                seating.seat(life, *workers)
                undecided += 1
            case Outcome.LOST:
                seating.reject(life, number, f"its data differs: {difference(group, own)}", now)
            case Outcome.TIED if life.has_spare:
                is_tied = True
            case Outcome.TIED:
                _give_up(life, f"the workers disagree on the data: {difference(own, group)}")
            case Outcome.WON if run.saved and run.saved.name:
                _give_up(life, f"it has trained on data that most lack: {difference(own, group)}")
            case Outcome.WON:
                _change_sides(life, group, nodes, now)
                return _count_votes(life, nodes, now)
    return is_tied


def _change_sides(
    life: Lifecycle, winner: DataGroup, nodes: Mapping[str, Node], now: float
) -> None:
    run, why = life.run, f"its data differs: {difference(life.run.data_groups[0], winner)}"
    for number in [number for number, seat in run.seats.items() if not seat.held]:
        seating.reject(life, number, why, now)
    for node in (node for node in nodes.values() if node.name in winner.names):
        life.suspensions.forget(node.id)
    life.data_vote.promote(winner)
    first_worker.begin_again(life)


def _give_up(life: Lifecycle, why: str) -> None:
    life.give_up(Failure(message=f"{why}; give them the same data, or drain those that are wrong"))


def _show_suspensions(life: Lifecycle, now: float) -> None:
    """One that is being tried again stays on the list until it has lasted a while."""
    run = life.run
    back = {
        seat.node
        for number, seat in run.seats.items()
        if not seat.held and life.stalls.age(number, now) > LOADING_SECONDS
    }
    suspended = {
        worker: f for worker, f in life.suspensions.suspended.items() if worker not in back
    }
    suspended |= life.reach.suspended
    news = [failure for worker, failure in suspended.items() if worker not in run.suspended]
    if news and run.origin is None and now < life.failed_at + _UNTOLD_SECONDS:
        return
    told = set(map(sign, run.suspended.values()))
    for failure in news:
        text = f"{failure.node} is suspended, and will be tried again later: {failure.message}"
        traceback = "" if sign(failure) in told else failure.traceback
        told.add(sign(failure))
        life.tell("notice", f"{text}\n{traceback}".rstrip(), failure.node)
    if suspended != run.suspended:
        run.suspended, life.dirty = suspended, True
