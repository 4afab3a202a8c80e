"""Says why a run has fewer workers than its `min_workers`."""

from collections.abc import Mapping, Sequence
from itertools import chain

from rainband.job.reasons import Waiting
from rainband.text import abridged, counted, listed
from rainband_coordinator.decide.grouping import by_machine, usable
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Node, Run

_MOST_SHORTAGES = 3


def shortage(
    life: Lifecycle,
    workers: Sequence[Node],
    short: Mapping[tuple[str, ...], Sequence[Node]],
    is_pool_full: bool,
    others: Sequence[Run],
    now: float,
) -> str:
    """`workers` have the device that it needs, and `short` has those that lack packages, by what
    they lack. `others` are the other runs that hold workers."""
    run, spec, suspensions = life.run, life.run.spec, life.suspensions
    if run.missing_secrets:
        return Waiting(f"waiting for {ask_for_secrets(run)}")
    seated, least = set(run.nodes), run.min_processes
    suspended, notes = [], []
    for missing, nodes in list(short.items())[:_MOST_SHORTAGES]:
        notes.append(f"{_are(nodes, 'lacks', 'lack')} {abridged(listed(missing), 200)}")
    for node in (node for node in workers if node.id not in seated):
        if (failure := suspensions.latest_failure(node.id)) and suspensions.is_suspended(node.id):
            suspended.append((node, failure))
        elif failure and not run.gang and not suspensions.is_rested(node.id, now):
            return f"{node.name} is starting a new trainer after: {failure.message}"
    if suspended:
        cause = abridged(suspended[-1][1].message, 200)
        notes.append(f"{_are([node for node, _ in suspended])} suspended ({cause})")
    if is_pool_full and not (notes or run.seats):
        pool = counted(int(run.pool_size), "worker")
        return Waiting(f"waiting for workers: other trials hold the sweep's pool of {pool}")
    unfit = {node.id for node in chain(*short.values(), (node for node, _ in suspended))}
    able = [node for node in workers if node.id not in unfit]
    if run.smallest_group > 1 and len(able) >= least > usable(run, able):
        sizes = sorted(map(len, by_machine(run, able).values()), reverse=True)
        notes.append(f"its machines or containers have {listed(list(map(str, sizes)), most=8)}")
    elif others and len(able) >= least:
        notes.append(f"{'the rest' if notes else 'they'} are busy with {_first_of(others, run)}")
    kind = "workers with a GPU" if spec.gpus_per_worker else "workers"
    kind += f", {run.smallest_group} to a machine" * (run.smallest_group > 1)
    but = f", but {' and '.join(notes)}" if notes else ""
    return Waiting(f"waiting for {kind}: it needs {least} and the cluster has {len(workers)}{but}")


def ask_for_secrets(run: Run) -> str:
    names = run.missing_secrets
    flags = " ".join(f"--secret {name}" for name in names)
    what = f"the secret{'s' * (len(names) > 1)} {listed(names)}, which no backup or mirror has"
    return f"{what}; its owner can run: rainband resume {run.id} {flags}"


def _are(nodes: Sequence[Node], one: str = "is", several: str = "are") -> str:
    return f"{listed([node.name for node in nodes])} {one if len(nodes) == 1 else several}"


def _first_of(others: Sequence[Run], run: Run) -> str:
    first = max(others, key=lambda other: other.spec.priority)
    rank = f" (priority {first.spec.priority})" if first.spec.priority > run.spec.priority else ""
    rank = rank if first.owner == run.owner else f" (of {first.owner})"
    rest = f" and {counted(len(others) - 1, 'other run')}" if others[1:] else ""
    return f"{first.name}{rank}{rest}"
