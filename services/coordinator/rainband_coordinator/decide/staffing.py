"""Brings each run's seats in line with its share of the workers.

Shares count processes, each of which takes one attached worker. A group's seat has several.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from rainband.job.reasons import Waiting
from rainband_coordinator.decide import seating
from rainband_coordinator.decide.absence import PATIENCE_SECONDS
from rainband_coordinator.decide.grouping import Grouping, Price, by_machine, usable
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.matching import Matching
from rainband_coordinator.decide.records import Departure, Node, Run
from rainband_coordinator.decide.scheduler import has_device, lacks, share_workers, suits
from rainband_coordinator.decide.shortage import shortage

HAND_OVER_SECONDS = 60.0
"""A trainer that was asked to leave loses its seat after this long, unless it is handing in."""
GATHER_SECONDS = 2.0
"""A machine's workers that attach within this of each other cost a run one regrouping."""


def staff(lives: Sequence[Lifecycle], nodes: Mapping[str, Node], now: float) -> None:
    """`lives` are the active runs, oldest first."""
    for life in lives:
        _dismiss_unwanted(life, nodes, now)
    Staffing(lives, nodes, now).arrange()


def _dismiss_unwanted(life: Lifecycle, nodes: Mapping[str, Node], now: float) -> None:
    run = life.run
    for number, seat in list(run.seats.items()):
        is_called_off = any(not nodes[place.node].takes_work for place in seat.companions)
        if not seat.leaving and (nodes[seat.node].drained or is_called_off):
            seating.dismiss(life, number, now)
        elif seat.leaving and _has_outstayed(life, number, now):
            life.unseat(number, Departure.TOO_SLOW)
    for number in () if run.has_groups else run.staying[run.most_workers + life.spares :]:
        seating.dismiss(life, number, now)


def _spares(life: Lifecycle) -> int:
    return life.run.spec.processes_of(life.spares)


def _held(run: Run) -> int:
    """By the seats that are staying."""
    return run.processes_in(run.staying)


def _workers_of(run: Run, seats: Iterable[int]) -> list[str]:
    return [place.node for number in seats for place in run.seats[number].places]


def _sizes(run: Run) -> list[int]:
    return [len(seat.places) for seat in run.seats.values()]


def _staying_workers(run: Run) -> list[str]:
    return _workers_of(run, run.staying)


def _has_outstayed(life: Lifecycle, seat: int, now: float) -> bool:
    """One that may hold the run's only state gets as long as a cut link would."""
    run, concerns = life.run, life.concerns
    if seat in concerns.heard and seat not in concerns.overdue:
        life.dismissed_at[seat] = now  # it is in a batch or a transfer, however long that takes
    has_state = run.spec.mode.workers_step and not run.seats[seat].held
    is_out_of_touch = not run.shards or seat not in concerns.heard
    limit = PATIENCE_SECONDS if has_state and is_out_of_touch else HAND_OVER_SECONDS
    return now - life.dismissed_at.setdefault(seat, now) > limit


@dataclass
class _Fitness:
    """How the workers measure up to a run's needs."""

    able: dict[str, Node] = field(default_factory=dict)
    short: dict[tuple[str, ...], list[Node]] = field(default_factory=dict)
    """Those that would be, by the packages that they lack."""


class Staffing:
    """One round of it. Spares come only from workers that no run has a claim on."""

    def __init__(self, lives: Sequence[Lifecycle], nodes: Mapping[str, Node], now: float) -> None:
        self._lives, self._nodes, self._now = lives, nodes, now
        seats = {p.node: s for life in lives for s in life.run.seats.values() for p in s.places}
        # A group that is away goes on using its companions' devices.
        lent = {p.node for life in lives for s in life.run.away.values() for p in s.companions}
        # They are too few to be granted a share, but to take one would end all of their work.
        kept = {p.node for life in lives for seat in life.run.ranks_left for p in seat.places}
        self._workers = workers = [
            node
            for node in nodes.values()
            if node.is_worker and node.takes_work and (node.connected or node.id in seats)
            if node.id not in lent and node.id not in kept
        ]
        # GPUs are given out last, and so are workers that some run has suspended.
        suspects = {worker for life in lives for worker in life.run.suspended}
        workers.sort(key=lambda node: (node.has_gpu, node.id in suspects))
        # A dead companion's successor must wait for the old group to let go of its device.
        in_use = {d for life in lives for s in life.run.all_seats.values() for d in s.lost_devices}
        busy = seats.keys() | {n.id for n in workers if (n.device_pool, n.device_id) in in_use}
        self._holders = {key: life for life in lives for key in _staying_workers(life.run)}
        self._idle = [node for node in workers if node.id not in busy]
        self._leaving = [n for n in workers if n.id in busy and n.id not in self._holders]
        self._pooled: Counter[str] = Counter()
        for life in lives:
            run = life.run
            self._pooled[run.sweep_id] += max(run.processes_in(run.seats) - _spares(life), 0)
        self._gathering: set[str] = set()
        """The runs that wait for more of a machine's workers."""
        self._by_ease = {node.id: node for node in (*self._idle, *self._leaving, *workers)}
        self._known: dict[object, _Fitness] = {}
        self._able = {life.run.id: self._fitness(life.run).able for life in lives}
        self._reserved: dict[str, str] = {}
        """By worker, the only run that it may go to."""
        feasible = [life for life in lives if not life.run.ranks_left and self._could_start(life)]
        gpus = sum(node.has_gpu for node in workers)
        self._options = self._find_options(feasible)
        runs = [life.run for life in feasible]
        share = partial(share_workers, runs, len(workers), gpus, self._options)
        self._shares = Counter(share())  # as if a group could span machines
        self._groupings = self._find_groupings()
        if self._groupings:
            self._shares = Counter(share(self._groupings))
        for run in (life.run for life in lives):
            self._shares[run.id] += sum(len(seat.places) for seat in run.ranks_left)

    def arrange(self) -> None:
        lives, shares = self._lives, self._shares
        self._reserve()
        hiring = [life for life in lives if not life.run.is_ending]
        hiring.sort(key=_neediest)
        for life in (life for life in lives if life.run.has_groups):
            self._regroup(life)
        due = [life for life in hiring if shares[life.run.id] and not life.run.has_groups]
        for life in due:
            self._seat(life, shares[life.run.id])
        for life in (life for life in lives if life.run.pool and not life.run.has_groups):
            for number in life.run.staying[shares[life.run.id] + life.spares :]:  # the pool is full
                seating.dismiss(life, number, self._now)
        for life in (life for life in due if life.run.id not in self._options):
            for _ in range(shares[life.run.id] - _held(life.run)):
                self._claim_one(life)
        for life in (life for life in hiring if self._idle and not life.run.pool):
            if not life.run.has_groups:
                self._lend(life)
        for life in (life for life in hiring if life.spares and life.run.seats):
            self._find_spares(life)
        staffed = [life.run for life in lives if life.run.seats]
        for life in lives:
            welcome = (node for node in self._idle if self._is_welcome(life, node))
            has_spare = bool(usable(life.run, welcome)) if life.run.has_groups else any(welcome)
            life.dirty |= has_spare != life.has_spare and bool(life.run.shards)
            life.has_spare = has_spare
            life.run.reason = "" if life.run.is_ending else self._shortage(life, staffed)

    def _find_options(self, lives: Sequence[Lifecycle]) -> dict[str, tuple[str, ...]]:
        """The workers that each choosy run can use, with those that are easiest to get first.

        Counting is enough for GPUs alone. With `requires`, it matters which run gets which worker.
        """
        if not any(life.run.has_groups or self._is_choosy(life.run) for life in lives):
            return {}
        return {
            life.run.id: tuple(self._choice(life))
            for life in lives
            if self._is_choosy(life.run) or life.run.spec.gpus_per_worker
            if not life.run.has_groups
        }

    def _choice(self, life: Lifecycle) -> dict[str, Node]:
        run, able = life.run, self._able[life.run.id]
        if life.suspensions.suspended:  # they are worth a try, but not worth taking from another
            idle = {node.id for node in self._idle}
            able = {
                key: node
                for key, node in able.items()
                if (self._may_try if key in idle else self._is_welcome)(life, node)
            }
        # After a restart, a seated worker may be yet to say what it has.
        own = (key for key in _workers_of(run, run.seats) if key in self._by_ease)
        return able | {key: self._nodes[key] for key in own}

    def _find_groupings(self) -> dict[str, Grouping]:
        lives = [life for life in self._lives if life.run.has_groups]
        prices: dict[str, Price] = {}
        for run in (life.run for life in self._lives if lives):
            held = _staying_workers(run)
            prices |= dict.fromkeys(held, Price.SURPLUS)
            prices |= dict.fromkeys(held[: self._shares[run.id]], Price.DUE)

        def price(life: Lifecycle, worker: str) -> Price:
            if self._holders.get(worker) is life:
                return Price.SURPLUS
            has_failed = life.suspensions.has_record(worker)
            return prices.get(worker, Price.SURPLUS if has_failed else Price.FREE)

        return {
            life.run.id: Grouping(life.run, self._choice(life), partial(price, life))
            for life in lives
        }

    def _is_choosy(self, run: Run) -> bool:
        return bool(run.spec.requires or self._fitness(run).short)

    def _fitness(self, run: Run) -> _Fitness:
        """Worked out once for all runs with the same needs, such as a sweep's."""
        spec = run.spec
        needs = (
            run.is_trusted,
            bool(run.missing_secrets),
            spec.gpus_per_worker,
            *(spec.requires or ()),
        )
        if needs not in self._known:
            fitness = self._known[needs] = _Fitness()
            for key, node in self._by_ease.items():
                if suits(node, run):
                    fitness.able[key] = node
                elif node.connected and has_device(node, spec):
                    fitness.short.setdefault(tuple(lacks(node, run)), []).append(node)
        return self._known[needs]

    def _reserve(self) -> None:
        """Picks each choosy run's share, its own workers if possible, and frees the others."""
        grouped = {
            worker: life.run.id
            for life in self._lives
            for group in (self._groupings[life.run.id].groups if life.run.has_groups else ())
            for worker in group.workers
            if not life.run.is_ending or self._holders.get(worker) is life
        }
        matching, wanting = Matching(self._options), []
        matching.withhold(grouped, len(grouped))
        for run in (life.run for life in self._lives if life.run.id in self._options):
            own = [key for key in _staying_workers(run) if key not in grouped]
            own = own[: self._shares[run.id]]
            matching.owners |= dict.fromkeys(own, run.id)
            wanting += [] if run.is_ending else [run.id] * (self._shares[run.id] - len(own))
        for run_id in wanting:
            matching.grow(run_id, 1)
        self._reserved = matching.owners | grouped
        for life in self._lives if self._reserved else ():
            for number in life.run.staying:
                members = (self._nodes[node] for node in _workers_of(life.run, [number]))
                if not all(self._is_open_to(life.run, node) for node in members):
                    self._dismiss(life, number)

    def _dismiss(self, life: Lifecycle, seat: int) -> None:
        seating.dismiss(life, seat, self._now)
        workers = _workers_of(life.run, [seat])
        self._leaving += [self._nodes[key] for key in workers if key in self._by_ease]

    def _regroup(self, life: Lifecycle) -> None:
        """A group never changes: it leaves, and the next is seated once its workers are idle."""
        run, planned = life.run, [group.workers for group in self._groupings[life.run.id].groups]
        if run.is_ending:
            return
        others = {frozenset(_workers_of(run, [number])): number for number in run.staying}
        missing = [group for group in planned if not others.pop(frozenset(group), None)]
        due = [group for group in missing if not self._is_gathering(run, group)]
        if due != missing:
            self._gathering.add(run.id)
        else:
            wanted, sizes = {key for group in missing for key in group}, list(map(len, planned))
            for workers, number in others.items():
                if wanted.isdisjoint(workers) and self._may_hold(life, [*sizes, len(workers)]):
                    sizes.append(len(workers))
                else:
                    self._dismiss(life, number)
        ready = {node.id for node in self._candidates(life)} if due else set()
        # In their order: a later one that was seated first would lead to another plan.
        for group in takewhile(ready.issuperset, due):
            has_room = self._pooled[run.sweep_id] + len(group) <= run.pool_size
            if not (has_room and self._may_hold(life, [*_sizes(run), len(group)])):
                return
            self._take(life, [self._nodes[key] for key in group])
            self._pooled[run.sweep_id] += len(group)

    def _is_gathering(self, run: Run, group: Sequence[str]) -> bool:
        is_short = len(group) < run.largest_group and self._shares[run.id] < run.most_processes
        return is_short and any(self._now < self._nodes[k].came_at + GATHER_SECONDS for k in group)

    def _may_hold(self, life: Lifecycle, sizes: Sequence[int]) -> bool:
        """Seats of these sizes. Its servers have room for the pushes of `workers` and no more."""
        run = life.run
        own = self._shares[run.id] if run.pool else run.most_processes
        return sum(sizes) <= own + _spares(life) and len(sizes) <= run.most_workers + life.spares

    def _is_open_to(self, run: Run, node: Node) -> bool:
        return self._reserved.get(node.id, run.id) == run.id

    def _suits(self, node: Node, run: Run) -> bool:
        return node.id in self._able[run.id] and self._is_open_to(run, node)

    def _could_start(self, life: Lifecycle) -> bool:
        """As far as packages and suspensions go."""
        run = life.run
        if run.has_groups or not (run.suspended or self._is_choosy(run)):
            return True
        seated = set(_workers_of(run, run.seats))
        able = (n for n in self._workers if n.id in seated or self._may_try(life, n))
        return any(count >= run.spec.min_workers for count, _ in enumerate(able, 1))

    def _is_welcome(self, life: Lifecycle, node: Node) -> bool:
        return self._suits(node, life.run) and not life.suspensions.is_suspended(node.id)

    def _may_try(self, life: Lifecycle, node: Node) -> bool:
        is_due = self._suits(node, life.run) and life.suspensions.is_rested(node.id, self._now)
        return is_due or self._is_welcome(life, node)

    def _candidates(self, life: Lifecycle) -> list[Node]:
        run, suspensions = life.run, life.suspensions
        rested = (
            n for n in self._idle if self._suits(n, run) and suspensions.is_rested(n.id, self._now)
        )
        return sorted(
            rested, key=lambda n: (suspensions.has_record(n.id), n.id not in self._reserved)
        )

    def _seat(self, life: Lifecycle, count: int) -> None:
        run = life.run
        if (
            room := int(min(count - len(run.seats), run.pool_size - self._pooled[run.sweep_id]))
        ) > 0:
            for node in self._candidates(life)[:room]:
                self._take(life, [node])
                self._pooled[run.sweep_id] += 1

    def _take(self, life: Lifecycle, workers: Sequence[Node]) -> None:
        seating.seat(life, *workers)
        for node in workers:
            self._idle.remove(node)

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
                        self._dismiss(other, number)
                        self._leaving = [each for each in self._leaving if each is not node]
                        return

    def _has_surplus(self, life: Lifecycle) -> bool:
        return _held(life.run) > self._shares[life.run.id]

    def _must_yield(self, life: Lifecycle, to: Run) -> bool:
        """Even within its share, if that share counts on workers that are of no use to `to`."""
        spec, held = life.run.spec, _held(life.run)
        if self._has_surplus(life) or (to.spec.gpus_per_worker and not spec.gpus_per_worker):
            return True
        if bool(spec.gpus_per_worker) > bool(to.spec.gpus_per_worker) or to.pool:
            return False
        if life.run.owner != to.owner:
            is_ahead = self._held_by(life.run.owner) > self._held_by(to.owner) + 1
            return is_ahead and held > life.run.min_processes
        is_richer = held > max(_held(to) + 1, life.run.min_processes)
        return spec.priority < to.spec.priority or (spec.priority == to.spec.priority and is_richer)

    def _held_by(self, owner: str) -> int:
        return sum(_held(life.run) for life in self._lives if life.run.owner == owner)

    def _lend(self, life: Lifecycle) -> None:
        """What is still idle, because the runs that it was due to cannot use it."""
        run = life.run
        if len(run.seats) + len(self._candidates(life)) >= run.spec.min_workers:
            self._seat(life, run.most_workers)

    def _find_spares(self, life: Lifecycle) -> None:
        run, size = life.run, life.run.spec.processes_of(1)
        welcome = [node for node in self._candidates(life) if self._is_welcome(life, node)]
        spares = [[node] for node in welcome]
        if run.has_groups:  # what is reserved for it is for a group that has yet to be seated
            machines = by_machine(run, (n for n in welcome if n.id not in self._reserved)).values()
            spares = [own[at : at + size] for own in machines for at in range(0, len(own), size)]
        for spare in sorted(spares, key=len, reverse=True):
            if len(spare) < run.smallest_group or not self._may_hold(
                life, [*_sizes(run), len(spare)]
            ):
                return
            self._take(life, spare)

    def _shortage(self, life: Lifecycle, staffed: Sequence[Run]) -> str:
        run = life.run
        if run.are_enough(run.seats) or run.ranks_left:
            return ""
        if run.id in self._gathering:
            return Waiting("waiting a moment for more of a machine's workers to attach")
        workers = [node for node in self._workers if has_device(node, run.spec)]
        is_pool_full = self._pooled[run.sweep_id] >= run.pool_size
        others = [other for other in staffed if other is not run]
        return shortage(life, workers, self._fitness(run).short, is_pool_full, others, self._now)


def _neediest(life: Lifecycle) -> tuple[bool, int, int]:
    """Those who need GPUs choose first."""
    return not life.run.spec.gpus_per_worker, -life.run.spec.priority, len(life.run.seats)
