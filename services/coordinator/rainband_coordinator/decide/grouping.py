"""Which of a run's workers are to be seated together, as the processes of one group."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from rainband_coordinator.decide.records import Node, Run


@dataclass
class Plan:
    groups: list[list[Node]] = field(default_factory=list)
    awaited: list[Node] = field(default_factory=list)
    """To be kept idle, until the run's seats on their machines have been given up."""
    outgrown: list[int] = field(default_factory=list)
    """The seats that are to leave, so that a larger group can take their place."""


def by_machine(run: Run, workers: Iterable[Node]) -> dict[Hashable, list[Node]]:
    machines: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for worker in workers:
        machines[machine_of(run, worker)].append(worker)
    return machines


def machine_of(run: Run, worker: Node) -> Hashable:
    """A group has GPUs in all of its processes, or in none."""
    return worker.machine, worker.device_pool, worker.has_gpu and run.spec.gpus_per_worker != 0


def in_whole_groups(run: Run, workers: Iterable[Node]) -> list[Node]:
    """Those that it can use, a machine at a time. The machines keep their order."""
    size, machines = _size(run), by_machine(run, workers).values()
    unit = 1 if run.takes_short_groups else size
    return [worker for own in machines for worker in own[: len(own) // unit * unit]]


def plan(
    run: Run, idle: Sequence[Node], room: int, seated: dict[int, Node], resting: Iterable[Node]
) -> Plan:
    """For up to `room` of the `idle` workers, in their order but for the largest groups first.

    `seated` has the first worker of each of the run's seats. Those that are `resting` after a
    failure will be idle in a moment.
    """
    size, result = _size(run), Plan()
    if size == 1:
        return Plan([[worker] for worker in idle[:room]])
    unsettled = {machine_of(run, worker) for worker in resting}
    short: dict[Hashable, int] = {}
    for number, first in seated.items():
        if run.seats[number].leaving:
            unsettled.add(machine_of(run, first))
        elif run.processes_in([number]) < size:
            short[machine_of(run, first)] = number
    machines = by_machine(run, idle).values()
    groups = [own[at : at + size] for own in machines for at in range(0, len(own), size)]
    for whole in sorted(groups, key=len, reverse=True):
        if not (group := whole[:room]):
            break
        machine, is_short = machine_of(run, group[0]), len(group) < size
        if is_short and machine in short and machine not in unsettled:
            result.outgrown.append(short[machine])
            unsettled.add(machine)
        if is_short and machine in unsettled:
            result.awaited += group
        elif not is_short or run.takes_short_groups:
            result.groups.append(group)
        room -= len(group)
    return result


def _size(run: Run) -> int:
    size = run.spec.group_size
    return run.most_processes if size == "auto" else size
