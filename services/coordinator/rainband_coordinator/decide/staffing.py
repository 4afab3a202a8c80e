"""Brings each run's seats in line with its share of the workers."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rainband.text import counted
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Node, Run
from rainband_coordinator.decide.scheduler import share_workers, suits

HAND_OVER_SECONDS = 60.0
"""A trainer that was asked to leave loses its seat, and the batch in hand, after this long."""


def staff(lives: Sequence[Lifecycle], nodes: Mapping[str, Node], now: float) -> None:
    """`lives` are the active runs, oldest first."""
    for life in lives:
        _dismiss_unwanted(life, nodes, now)
    seats = {seat.node: seat for life in lives for seat in life.run.seats.values()}
    workers = [
        node
        for node in nodes.values()
        if node.is_worker and node.takes_work and (node.connected or node.id in seats)
    ]
    gpus = sum(node.has_gpu for node in workers)
    shares = share_workers([life.run for life in lives], len(workers), gpus)
    # GPUs are given out last, and those who need them choose first.
    workers.sort(key=lambda node: node.has_gpu)
    due = [life for life in lives if shares[life.run.id]]
    due.sort(key=lambda life: (not life.run.spec.gpus_per_worker, -life.run.spec.priority))
    idle = [node for node in workers if node.id not in seats]
    pooled = Counter(life.run.sweep_id for life in lives for _ in life.run.seats)
    for life in due:
        _seat(life, shares[life.run.id], idle, pooled, now)
    for life in (life for life in lives if life.run.pool):  # its pool may have no room to spare
        for number in life.run.staying[shares[life.run.id] :]:
            life.dismiss(number, now)
    spare = idle + [node for node in workers if node.id in seats and seats[node.id].leaving]
    for life in due:
        for _ in range(shares[life.run.id] - len(life.run.staying)):
            if coming := next((node for node in spare if suits(node, life.run.spec)), None):
                spare.remove(coming)
            else:
                _take_one_for(life.run, lives, shares, nodes, now)
    holders = [life.run for life in lives if life.run.seats]
    for run in (life.run for life in lives):
        run.reason = _reason(run, gpus if run.spec.gpus_per_worker else len(workers), holders)


def _dismiss_unwanted(life: Lifecycle, nodes: Mapping[str, Node], now: float) -> None:
    run = life.run
    for number, seat in list(run.seats.items()):
        if not seat.leaving and nodes[seat.node].drained:
            life.dismiss(number, now)
        elif seat.leaving and now - life.dismissed_at.setdefault(number, now) > HAND_OVER_SECONDS:
            life.unseat(number, "too slow to leave")
    for number in run.staying[run.most_workers :]:
        life.dismiss(number, now)


def _seat(life: Lifecycle, share: int, idle: list[Node], pooled: Counter[str], now: float) -> None:
    run, strikes = life.run, life.trainer_strikes
    for node in list(idle):
        if len(run.seats) >= share or pooled[run.sweep_id] >= run.pool_size:
            return
        rested = node.id not in strikes or strikes[node.id].not_before <= now
        if rested and suits(node, run.spec):
            life.seat(node)
            idle.remove(node)
            pooled[run.sweep_id] += 1


def _take_one_for(
    run: Run,
    lives: Sequence[Lifecycle],
    shares: Mapping[str, int],
    nodes: Mapping[str, Node],
    now: float,
) -> None:
    """From a run that has more than its share; or a GPU, from one that can do without."""
    richer = [life for life in lives if len(life.run.staying) > shares[life.run.id]]
    if run.spec.gpus_per_worker:
        richer += [life for life in lives if not life.run.spec.gpus_per_worker]
    for life in richer:
        for number in reversed(life.run.staying):
            node = nodes[life.run.seats[number].node]
            if node.takes_work and suits(node, run.spec):
                life.dismiss(number, now)
                return


def _reason(run: Run, suited: int, holders: Sequence[Run]) -> str:
    spec = run.spec
    if len(run.seats) >= spec.min_workers:
        return ""
    kind = "workers with a GPU" if spec.gpus_per_worker else "workers"
    reason = f"waiting for {kind}: it needs {spec.min_workers} and the cluster has {suited}"
    others = [other for other in holders if other is not run]
    if suited < spec.min_workers or not others:
        return reason
    first = max(others, key=lambda other: other.spec.priority)
    rank = f" (priority {first.spec.priority})" if first.spec.priority > spec.priority else ""
    rest = f" and {counted(len(others) - 1, 'other run')}" if others[1:] else ""
    return f"{reason}, but they are busy with {first.name}{rank}{rest}"
