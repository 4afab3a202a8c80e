"""Brings each run's seats in line with its share of the workers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from rainband.job.release import level_needed
from rainband.text import abridged, counted, listed
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Node, Run
from rainband_coordinator.decide.scheduler import (
    has_device,
    is_new_enough,
    lacks,
    share_workers,
    suits,
)

HAND_OVER_SECONDS = 60.0
"""A trainer that was asked to leave loses its seat, and the batch in hand, after this long."""
_MOST_SHORTAGES = 3


def staff(lives: Sequence[Lifecycle], nodes: Mapping[str, Node], now: float) -> None:
    """`lives` are the active runs, oldest first."""
    for life in lives:
        _dismiss_unwanted(life, nodes, now)
    Staffing(lives, nodes, now).arrange()


def _dismiss_unwanted(life: Lifecycle, nodes: Mapping[str, Node], now: float) -> None:
    run = life.run
    for number, seat in list(run.seats.items()):
        if nodes[seat.node].level < run.worker_level:
            life.unseat(number, "of an older release")
        elif not seat.leaving and nodes[seat.node].drained:
            life.dismiss(number, now)
        elif seat.leaving and now - life.dismissed_at.setdefault(number, now) > HAND_OVER_SECONDS:
            life.unseat(number, "too slow to leave")
    for number in run.staying[run.most_workers + life.stand_ins :]:
        life.dismiss(number, now)


class Staffing:
    """One round of it. Stand-ins come only from workers that no run has a claim on."""

    def __init__(self, lives: Sequence[Lifecycle], nodes: Mapping[str, Node], now: float) -> None:
        self._lives, self._nodes, self._now = lives, nodes, now
        seats = {seat.node: seat for life in lives for seat in life.run.seats.values()}
        self._workers = workers = [
            node
            for node in nodes.values()
            if node.is_worker and node.takes_work and (node.connected or node.id in seats)
        ]
        self._equipped = _equipped([life.run for life in lives], workers)
        sought = Counter(node for able in set(self._equipped.values()) for node in able)
        # GPUs are given out last, and so are workers that some run has benched or requires.
        suspects = {worker for life in lives for worker in life.run.benched}
        workers.sort(
            key=lambda node: (node.has_gpu, node.id in suspects, sought[node.id], -node.level)
        )
        self._idle = [node for node in workers if node.id not in seats]
        self._leaving = [node for node in workers if node.id in seats and seats[node.id].leaving]
        self._pooled: Counter[str] = Counter()
        for life in lives:
            self._pooled[life.run.sweep_id] += max(len(life.run.seats) - life.stand_ins, 0)
        feasible = [life.run for life in lives if self._could_start(life)]
        gpus = sum(node.has_gpu for node in workers)
        self._shares = Counter(share_workers(feasible, len(workers), gpus, self._equipped))

    def arrange(self) -> None:
        lives, shares = self._lives, self._shares
        hiring = [life for life in lives if not life.run.is_ending]
        hiring.sort(key=self._neediest)
        due = [life for life in hiring if shares[life.run.id]]
        for life in due:
            self._seat(life, shares[life.run.id])
        for life in (life for life in lives if life.run.pool):  # its pool may have no room to spare
            for number in life.run.staying[shares[life.run.id] + life.stand_ins :]:
                life.dismiss(number, self._now)
        for life in due:
            for _ in range(shares[life.run.id] - len(life.run.staying)):
                self._claim_one(life)
        for life in (life for life in hiring if self._idle and not life.run.pool):
            self._lend(life)
        for life in (life for life in hiring if life.stand_ins and life.run.seats):
            self._find_stand_ins(life)
        holders = [life.run for life in lives if life.run.seats]
        for life in lives:
            life.note_spare(any(self._is_welcome(life, node) for node in self._idle))
            life.run.reason = "" if life.run.is_ending else self._reason(life, holders)

    def _neediest(self, life: Lifecycle) -> tuple[bool, int, int, int]:
        """Those who need GPUs choose first, and those who have the fewest to choose from."""
        run = life.run
        choice = len(self._equipped.get(run.id, self._workers))
        return not run.spec.gpus_per_worker, choice, -run.spec.priority, len(run.seats)

    def _could_start(self, life: Lifecycle) -> bool:
        """As far as releases and the bench go."""
        run = life.run
        if not (run.worker_level or run.benched or level_needed(run.spec)):
            return True
        seated = {seat.node for seat in run.seats.values()}
        able = (n for n in self._workers if n.id in seated or self._may_try(life, n))
        return any(count >= run.spec.min_workers for count, _ in enumerate(able, 1))

    def _is_welcome(self, life: Lifecycle, node: Node) -> bool:
        return suits(node, life.run) and not life.bench.is_benched(node.id)

    def _may_try(self, life: Lifecycle, node: Node) -> bool:
        is_due = suits(node, life.run) and life.bench.is_rested(node.id, self._now)
        return is_due or self._is_welcome(life, node)

    def _candidates(self, life: Lifecycle) -> list[Node]:
        run, bench = life.run, life.bench
        rested = (n for n in self._idle if suits(n, run) and bench.is_rested(n.id, self._now))
        return sorted(rested, key=lambda node: bench.has_record(node.id))

    def _seat(self, life: Lifecycle, seats: int) -> None:
        run = life.run
        room = min(seats - len(run.seats), run.pool_size - self._pooled[run.sweep_id])
        for node in self._candidates(life)[: int(room)] if room > 0 else ():
            life.seat(node)
            self._idle.remove(node)
            self._pooled[run.sweep_id] += 1

    def _claim_one(self, life: Lifecycle) -> None:
        """A worker that is about to be free, or else one that another run must give up."""
        for spare in (self._idle, self._leaving):
            if coming := next((node for node in spare if self._is_welcome(life, node)), None):
                spare.remove(coming)
                return
        for other in sorted(self._lives, key=lambda other: not self._has_surplus(other)):
            if other is not life and self._must_yield(other, life.run):
                late = [number for number in other.stalls.late if number in other.run.staying]
                for number in (*late, *reversed(other.run.staying)):
                    node = self._nodes[other.run.seats[number].node]
                    if node.takes_work and self._is_welcome(life, node):
                        other.dismiss(number, self._now)
                        return

    def _has_surplus(self, life: Lifecycle) -> bool:
        return len(life.run.staying) > self._shares[life.run.id]

    def _must_yield(self, life: Lifecycle, to: Run) -> bool:
        """Even within its share, if that share counts on workers that are of no use to `to`."""
        spec, held = life.run.spec, len(life.run.staying)
        if self._has_surplus(life) or (to.spec.gpus_per_worker and not spec.gpus_per_worker):
            return True
        if to.id in self._equipped and self._stands_in_the_way(life, to):
            return True
        if bool(spec.gpus_per_worker) > bool(to.spec.gpus_per_worker) or to.pool:
            return False
        is_richer = held > max(len(to.staying) + 1, spec.min_workers)
        return spec.priority < to.spec.priority or (spec.priority == to.spec.priority and is_richer)

    def _stands_in_the_way(self, life: Lifecycle, of: Run) -> bool:
        """Of a run that only some workers are equipped for, and at no loss to itself."""
        run, able = life.run, self._equipped[of.id]
        if len(run.staying) < run.spec.min_workers and len(of.seats) < of.spec.min_workers:
            # Neither can train, and each might hold what the other waits for.
            ranks = [(-each.spec.priority, each.submitted_at, each.id) for each in (of, run)]
            if ranks[0] < ranks[1]:
                return True
        surplus = (other.run for other in self._lives if self._has_surplus(other))
        held = (self._nodes[seat.node] for other in surplus for seat in other.seats.values())
        others = (node for node in chain(self._idle, self._leaving, held) if node.id not in able)
        return any(node.takes_work and self._is_welcome(life, node) for node in others)

    def _lend(self, life: Lifecycle) -> None:
        """What is still idle, because the runs that it was due to cannot use it."""
        run = life.run
        if len(run.seats) + len(self._candidates(life)) >= run.spec.min_workers:
            self._seat(life, run.most_workers)

    def _find_stand_ins(self, life: Lifecycle) -> None:
        run = life.run
        own = self._shares[run.id] if run.pool else run.most_workers
        welcome = [node for node in self._candidates(life) if self._is_welcome(life, node)]
        for node in welcome[: max(own + life.stand_ins - len(run.seats), 0)]:
            life.seat(node)
            self._idle.remove(node)

    def _reason(self, life: Lifecycle, holders: Sequence[Run]) -> str:
        run, spec, bench = life.run, life.run.spec, life.bench
        if len(run.seats) >= spec.min_workers:
            return ""
        workers = [node for node in self._workers if has_device(node, spec)]
        seated = {seat.node for seat in run.seats.values()}
        barred, notes = [], []
        if old := [node for node in workers if not is_new_enough(node, run)]:
            notes.append(f"{_are(old)} of an older release")
        short = _shortages([node for node in workers if is_new_enough(node, run)], run)
        for missing, nodes in list(short.items())[:_MOST_SHORTAGES]:
            notes.append(f"{_are(nodes, 'lacks', 'lack')} {missing}")
        unable = len(old) + sum(map(len, short.values()))
        for node in (node for node in workers if node.id not in seated):
            if (failure := bench.latest_failure(node.id)) and bench.is_benched(node.id):
                barred.append((node, failure))
            elif failure and not bench.is_rested(node.id, self._now):
                return f"{node.name} is starting a new trainer after: {failure.message}"
        if barred:
            cause = abridged(barred[-1][1].message, 200)
            notes.append(f"{_are([node for node, _ in barred])} benched ({cause})")
        others = [other for other in holders if other is not run]
        if others and len(workers) - unable - len(barred) >= spec.min_workers:
            notes.append(
                f"{'the rest' if notes else 'they'} are busy with {_first_of(others, run)}"
            )
        kind = "workers with a GPU" if spec.gpus_per_worker else "workers"
        reason = (
            f"waiting for {kind}: it needs {spec.min_workers} and the cluster has {len(workers)}"
        )
        return f"{reason}, but {' and '.join(notes)}" if notes else reason


def _equipped(runs: Sequence[Run], workers: Sequence[Node]) -> dict[str, frozenset[str]]:
    """For each run with `requires`, the workers that have those, or are yet to say again."""
    known: dict[object, frozenset[str]] = {}
    found = {}
    for run in (run for run in runs if run.spec.requires):
        spec = run.spec
        if (needs := (bool(spec.gpus_per_worker), *(spec.requires or ()))) not in known:
            known[needs] = frozenset(
                node.id
                for node in workers
                if not node.connected or (has_device(node, spec) and not lacks(node, spec))
            )
        found[run.id] = known[needs]
    return found


def _shortages(workers: Sequence[Node], run: Run) -> dict[str, list[Node]]:
    """Those that lack some of what the run requires, by what that is."""
    found: dict[str, list[Node]] = {}
    for node in workers:
        if node.connected and (missing := lacks(node, run.spec)):
            found.setdefault(abridged(listed(missing), 200), []).append(node)
    return found


def _are(nodes: Sequence[Node], one: str = "is", several: str = "are") -> str:
    return f"{listed([node.name for node in nodes])} {one if len(nodes) == 1 else several}"


def _first_of(others: Sequence[Run], run: Run) -> str:
    first = max(others, key=lambda other: other.spec.priority)
    rank = f" (priority {first.spec.priority})" if first.spec.priority > run.spec.priority else ""
    rest = f" and {counted(len(others) - 1, 'other run')}" if others[1:] else ""
    return f"{first.name}{rank}{rest}"
