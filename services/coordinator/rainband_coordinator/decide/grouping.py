"""Which workers are to be a run's groups. A share is of no use to a group unless it is on one
machine, so each claim that such a run is granted is for particular workers."""

import enum
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from rainband_coordinator.decide.matching import Matching
from rainband_coordinator.decide.records import Node, Run


class Price(enum.IntEnum):
    """What it disturbs to take a worker."""

    FREE = 0
    SURPLUS = 1
    """Its run holds more than its share."""
    DUE = 2


@dataclass
class Group:
    machine: Hashable
    workers: list[str] = field(default_factory=list)
    seated: list[str] = field(default_factory=list)
    """The workers of the seat that it continues, if any. It claims those before any other."""


def by_machine(run: Run, workers: Iterable[Node]) -> dict[Hashable, list[Node]]:
    machines: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for worker in workers:
        machines[_machine_of(run, worker)].append(worker)
    return machines


def usable(run: Run, workers: Iterable[Node]) -> int:
    """How many of them could be in its groups."""
    unit = run.smallest_group
    return sum(len(own) // unit * unit for own in by_machine(run, workers).values())


def _machine_of(run: Run, worker: Node) -> Hashable:
    """A group has GPUs in all of its processes, or in none."""
    return worker.machine, worker.device_pool, run.uses_gpu_of(worker)


class Grouping:
    """The groups that one run should have, as its claims are granted.

    It first claims what it holds, so a run that has its share is left as it is.
    """

    def __init__(self, run: Run, able: Mapping[str, Node], price: Callable[[str], Price]) -> None:
        self.groups: list[Group] = []
        self._run, self._able, self._price = run, able, price
        self._size = run.largest_group
        self._fewest = 1 if run.spec.group_size == "auto" else run.spec.min_workers
        self._unclaimed = deque(self._as_seated())

    def grow(self, matching: Matching, count: int) -> bool:
        """By all of `count` processes, or by none. More than one only ever go to new groups."""
        before = len(self.groups)
        if all(self._add(matching) for _ in range(count // self._run.smallest_group)):
            return True
        while self.groups[before:]:
            matching.release(self.groups.pop().workers)
        return False

    @cached_property
    def _machines(self) -> dict[Hashable, list[Node]]:
        return by_machine(self._run, self._able.values())

    def _as_seated(self) -> list[Group]:
        """Largest first. Seats of one machine that fit into one group become one."""
        run, groups = self._run, list[Group]()
        seats = ([place.node for place in run.seats[n].places] for n in run.staying)
        held = [able for seat in seats if (able := [key for key in seat if key in self._able])]
        has_spares = len(held) > run.most_workers or sum(map(len, held)) > run.most_processes
        mergers = 0 if has_spares else len(held) - self._fewest
        latest: dict[Hashable, Group] = {}
        for workers in sorted(held, key=len, reverse=True):
            other = latest.get(machine := _machine_of(run, self._able[workers[0]]))
            if other and mergers > 0 and len(other.seated) + len(workers) <= self._size:
                other.seated += workers
                mergers -= 1
            else:
                latest[machine] = Group(machine, seated=workers)
                groups.append(latest[machine])
        return groups

    def _add(self, matching: Matching) -> bool:
        if len(self.groups) < self._fewest or not self._run.takes_short_groups:
            return self._continue(matching) or any(self._open(matching, each) for each in Price)
        if self._keep(matching) or self._continue(matching):
            return True
        short = [group for group in self.groups if len(group.workers) < self._size]
        short.sort(key=lambda group: len(group.workers))
        return any(
            self._enlarge(matching, short, price)
            or self._move(matching, [group for group in short if not group.seated], price)
            or self._open(matching, price)
            or self._move(matching, short, price)
            for price in Price
        )

    def _keep(self, matching: Matching) -> bool:
        for group in self.groups:
            if len(group.workers) < len(group.seated) and (
                taken := matching.withhold(group.seated, 1)
            ):
                group.workers += taken
                return True
        return False

    def _continue(self, matching: Matching) -> bool:
        """Begins a group with the next of its seats."""
        while self._unclaimed and len(self.groups) < self._run.most_workers:
            group = self._unclaimed.popleft()
            if taken := matching.withhold(group.seated, self._run.smallest_group):
                group.workers = taken
                self.groups.append(group)
                return True
        return False

    def _enlarge(self, matching: Matching, short: list[Group], price: Price) -> bool:
        for group in reversed(short):
            if taken := matching.withhold(self._offer(matching, group.machine, price), 1):
                group.workers += taken
                return True
        return False

    def _open(self, matching: Matching, price: Price) -> bool:
        has_room = len(self.groups) < self._run.most_workers
        return has_room and self._begin(matching, self._run.smallest_group, price)

    def _move(self, matching: Matching, short: list[Group], price: Price) -> bool:
        """The smallest group, to a machine where it can have one more."""
        if not (short and self._begin(matching, len(short[0].workers) + 1, price)):
            return False
        self.groups.remove(short[0])
        matching.release(short[0].workers)
        return True

    def _begin(self, matching: Matching, count: int, price: Price) -> bool:
        """Where it can grow furthest, and of such machines on the one that it fills best."""

        def drawbacks(machine: Hashable) -> tuple[int, int, bool, int]:
            top = offers[machine][: self._size]
            has_gpu = self._machines[machine][0].has_gpu
            return -len(top), sum(map(self._price, top)), has_gpu, len(offers[machine])

        offers = {machine: self._offer(matching, machine, price) for machine in self._machines}
        for machine in sorted((m for m in offers if len(offers[m]) >= count), key=drawbacks):
            if taken := matching.withhold(offers[machine], count):
                self.groups.append(Group(machine, taken))
                return True
        return False

    def _offer(self, matching: Matching, machine: Hashable, price: Price) -> list[str]:
        """What a machine has left for at most that price, cheapest first."""
        left = (node.id for node in self._machines[machine] if not matching.is_withheld(node.id))
        return sorted((key for key in left if self._price(key) <= price), key=self._price)
