"""What people can do to sweeps."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import PurePath

from rainband.errors import NotFoundError, StateError
from rainband.node.machine import require_extra
from rainband.spec import limits
from rainband.spec.sweep import SweepSpec
from rainband_coordinator.decide import steering
from rainband_coordinator.decide.callers import Caller
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Run, State
from rainband_coordinator.decide.standings import Standings
from rainband_coordinator.decide.trials import Sweep, Trial
from rainband_coordinator.operate import intake, operations
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.intake import Chunk, Submission
from rainband_coordinator.sweeps.choices import why_unstarted


async def submit(
    coordinator: Coordinator, caller: Caller, submission: Submission, chunks: AsyncIterator[Chunk]
) -> Sweep:
    limits.check_spec_size(submission.spec_json)
    spec, table = SweepSpec.from_json(submission.spec_json), coordinator.database.sweeps
    if spec.settings.strategy == "bayesian":
        require_extra("optuna", "strategy bayesian")
    found = await asyncio.to_thread(spec.candidates)
    trials = [Trial(number=n, point=c.point, values=c.values) for n, c in enumerate(found, 1)]
    if spec.settings.strategy == "bayesian":
        trials = [Trial(number=n + 1) for n in range(spec.settings.trials or 0)]
    first = found[0].spec
    submission = replace(submission, spec_json=first.to_json(), model_name="")
    async with intake.receive(coordinator, submission, chunks) as package:
        if earlier := table.submitted_with(submission.idempotency_key):
            return earlier
        package.check_shareable("a sweep")
        sweep_id, values = secrets.token_hex(6), submission.secrets_of(first)
        name = first.name or f"{PurePath(first.code_file).stem}-{sweep_id[:6]}"
        if table.named(name):
            raise StateError(f"there is already a sweep named {name!r}; choose another name")
        sweep = Sweep(
            id=sweep_id,
            name=name,
            spec_json=spec.to_json(),
            submitted_at=time.time(),
            owner=caller.name,
            digests=package.digests,
        )
        folder = coordinator.folder.sweep(sweep_id)
        with package.storing_in(folder), coordinator.database.transaction():
            table.add(sweep, submission.idempotency_key)
            for trial in trials:
                table.put_trial(sweep_id, trial)
            coordinator.secrets.add(sweep_id, values)
    coordinator.reassigned.fire()
    return sweep


def occupancy(coordinator: Coordinator, sweep: Sweep) -> tuple[list[Run], int]:
    """The sweep's active runs, and how many workers the cluster has."""
    cluster = coordinator.cluster
    runs = [life.run for life in cluster.active if life.run.sweep_id == sweep.id]
    return runs, sum(node.is_worker and node.takes_work for node in cluster.nodes.values())


def standings(coordinator: Coordinator, sweep: Sweep) -> Standings:
    trials = coordinator.database.sweeps.trials(sweep.id)
    in_line = why_unstarted(sweep.spec.settings, *occupancy(coordinator, sweep))
    for trial in trials:
        if life := coordinator.cluster.runs.get(trial.run_id):
            trial.follow(life.run)
        elif not trial.run_id:
            trial.wait = in_line
    return Standings.rank(sweep, trials)


def stop(
    coordinator: Coordinator,
    caller: Caller,
    reference: str,
    number: int | None,
    skip_evaluation: bool,
) -> None:
    """One trial, or all. One that has been stopped already goes on waiting for its evaluation,
    unless that is to be skipped."""
    table = coordinator.database.sweeps
    caller.check_owns(sweep := table.find(reference))
    trials = table.trials(sweep.id) if number is None else [_trial(coordinator, sweep, number)]
    unfinished = [trial for trial in trials if trial.state in (*ACTIVE, State.PAUSED)]
    if not unfinished:
        what = sweep.name if number is None else f"trial {number} of {sweep.name}"
        raise StateError(f"cannot stop {what}: it is over")

    def write() -> None:
        if number is None:
            sweep.stopped = True
            table.save(sweep)
        for trial in unfinished:
            if not trial.run_id:
                trial.state = State.STOPPED
                table.put_trial(sweep.id, trial)

    coordinator.commit(write)
    change = steering.stop if skip_evaluation else stop_once
    for trial in unfinished:
        if trial.run_id:
            operations.steer(coordinator, caller, trial.run_id, change)


def stop_once(life: Lifecycle) -> None:
    """A second stop would cost a trial the evaluation that it waits for, and so its rank."""
    if not life.run.awaits_evaluation:
        steering.stop(life)


def restart(coordinator: Coordinator, caller: Caller, reference: str, number: int) -> None:
    """The trial's old run stays, as one of the sweep's that no trial points to."""
    table = coordinator.database.sweeps
    caller.check_owns(sweep := table.find(reference))
    old = _trial(coordinator, sweep, number)
    if old.state in ACTIVE:
        raise StateError(f"cannot restart trial {number}: it is {old.state}; stop it first")
    with coordinator.database.transaction():
        table.put_trial(sweep.id, old.restarted(sweep.spec.settings.goal))
        if sweep.stopped and all(each.state != State.STOPPED for each in table.trials(sweep.id)):
            sweep.stopped = False
            table.save(sweep)
    coordinator.reassigned.fire()


async def delete(coordinator: Coordinator, caller: Caller, reference: str) -> None:
    database = coordinator.database
    caller.check_owns(sweep := database.sweeps.find(reference))
    busy = any(life.run.sweep_id == sweep.id for life in coordinator.cluster.active)
    if busy or database.sweeps.next_to_start(sweep.id):
        raise StateError(f"cannot delete {sweep.name}: it is running; stop it first")
    for run_id in database.runs.ids_in_sweep(sweep.id):
        await operations.delete(coordinator, caller, run_id)
    async with coordinator.folder.deleting(coordinator.folder.sweep(sweep.id)):
        coordinator.commit(lambda: database.sweeps.remove(sweep.id))
    coordinator.secrets.remove(sweep.id)


def _trial(coordinator: Coordinator, sweep: Sweep, number: int) -> Trial:
    if (trial := coordinator.database.sweeps.trial(sweep.id, number)) is None:
        raise NotFoundError(f"{sweep.name} has no trial {number}")
    return trial
