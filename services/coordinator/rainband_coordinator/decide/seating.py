"""What happens to a run as its nodes come, fail, fall silent and go."""

from rainband_coordinator.decide import generations
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Departure, Failure, Node, Place, Seat

MAX_SERVER_LOSSES = 8


def seat(life: Lifecycle, node: Node, *companions: Node) -> None:
    run = life.run
    run.last_seat += 1
    # A run that began with no view of its data has nothing to compare a newcomer's with.
    held = bool(run.data_groups or not run.origin)
    is_early = not run.progress.frontier
    new = run.seats[run.last_seat] = Seat(**node.place, held=held, is_early=is_early)
    if companions:
        has_gpus = run.spec.gpus_per_worker != 0
        new.companions = [Place(**each.place) for each in companions]
        new.devices = [each.device_id if has_gpus else "" for each in (node, *companions)]
    life.tell("worker_joined", node=node.name)


def approve(life: Lifecycle, seat: int) -> None:
    life.run.seats[seat].held, life.dirty = False, True
    life.data_vote.views.pop(seat, None)


def dismiss(life: Lifecycle, seat: int, now: float) -> None:
    life.run.seats[seat].leaving = life.dirty = True
    life.dismissed_at[seat] = now


def miss(life: Lifecycle, node: Node) -> None:
    """It is away."""
    run = life.run
    for number, seat in list(run.seats.items()):
        if seat.node == node.id:
            life.unseat(number, Departure.LOST)
            if not seat.held:
                run.away[number] = seat
    if node.id in run.nodes and not node.has_hung_up:
        life.tell("notice", f"{node.name} does not answer, and may be cut off", node.name)


def welcome_back(life: Lifecycle, node: Node, was_away: bool, now: float) -> None:
    run = life.run
    for number in [number for number, seat in run.away.items() if seat.node == node.id]:
        run.seats = dict(sorted([*run.seats.items(), (number, run.away.pop(number))]))
        life.tell("worker_joined", node=node.name)
    for shard in run.shards:
        if shard.node == node.id and shard.address != node.address:
            shard.address = node.address
            life.tell("notice", f"{node.name} is now at {node.shown_address}", node.name)
    if was_away and node.id in run.nodes:
        life.absences.note_return(node, now)
        life.tell("notice", f"{node.name} is back", node.name)


def lose_node(life: Lifecycle, node: Node, is_heaviest: bool, now: float) -> None:
    """The run that `is_heaviest` on a server is the one that may have exhausted its memory."""
    run = life.run
    life.suspensions.forget(node.id)
    for number in [number for number, seat in run.all_seats.items() if seat.node == node.id]:
        if not run.away.pop(number, None):
            life.unseat(number, Departure.LOST)
        if not run.gang:  # which has a word of its own
            life.tell("notice", f"{node.name} was lost; its batches go to the others", node.name)
    for seat in run.all_seats.values():
        if any(place.node == node.id for place in seat.companions):
            seat.companions = [place for place in seat.companions if place.node != node.id]
            seat.leaving, verb = True, "has left" if node.leaving else "was lost"
            life.tell("notice", f"{node.name} {verb}; its group is seated again", node.name)
    if any(shard.node == node.id for shard in run.shards):
        if is_heaviest:
            life.server_losses.add(run.progress.frontier, now)
        generations.roll_back(life, f"{node.name} was lost")
        if life.server_losses.in_a_row >= MAX_SERVER_LOSSES and run.state in ACTIVE:
            message = (
                f"{MAX_SERVER_LOSSES} servers in a row died while they held it, perhaps for "
                "lack of memory; add servers and raise shards, or resume it"
            )
            life.give_up(Failure(message=message, node=node.name))


def trainer_ended(
    life: Lifecycle, seat: int, failure: Failure | None, now: float, process: int = 0
) -> None:
    run = life.run
    if seat not in run.seats:
        return
    places = run.seats[seat].places
    held = places[process] if len(places) == len(run.seats[seat].devices) > process else places[0]
    life.unseat(seat, Departure.FAILED if failure else Departure.LEFT)
    if failure is None:
        return
    failure.node = held.name
    life.failed_at = now
    if failure.fatal or run.failing:
        life.give_up(failure)
    else:
        # One that cannot even start is of no use, and others would wait for it each time.
        failure.before_training |= run.origin is None and bool(failure.traceback)
        at_once = failure.before_training and bool(run.seats or not run.origin)
        is_news = not life.suspensions.has_record(held.node)
        life.suspensions.strike(held.node, failure, run.progress, now, at_once)
        if is_news and not life.suspensions.is_suspended(held.node):
            verb = "stopped" if run.is_ending else "is starting a new trainer"
            life.tell("notice", f"{held.name} {verb} after: {failure.message}", held.name)


def reject(life: Lifecycle, seat: int, why: str, now: float) -> None:
    """Suspends a worker whose trainer is alive, and wrong."""
    held = life.run.seats[seat]
    life.unseat(seat, Departure.SUSPENDED)
    failure = Failure(message=why, node=held.name, before_training=True)
    life.suspensions.strike(held.node, failure, life.run.progress, now, at_once=True)
