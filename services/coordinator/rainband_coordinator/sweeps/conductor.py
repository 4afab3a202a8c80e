"""Starts each sweep's trials as room appears. All that it knows is in the database."""

import asyncio
import errno
import sqlite3

import structlog

from rainband_coordinator.decide.records import Pool, State
from rainband_coordinator.decide.trials import Sweep, Trial
from rainband_coordinator.operate import operations
from rainband_coordinator.operate.coordinator import Coordinator, cause_of
from rainband_coordinator.operate.intake import Package
from rainband_coordinator.sweeps.choices import choose, has_room
from rainband_coordinator.sweeps.operations import occupancy

log = structlog.get_logger()

_REST_SECONDS = 5.0


async def conduct(coordinator: Coordinator) -> None:
    while True:
        change = coordinator.reassigned.next
        try:
            sweeps = coordinator.database.sweeps.with_trials_to_start()
            moved = [await _advance(coordinator, sweep) for sweep in sweeps]
        except Exception as error:  # such as a full disk, which may pass
            log.error("cannot start a trial", why=cause_of(error))
            await asyncio.sleep(_REST_SECONDS)
        else:
            await (asyncio.sleep(0) if any(moved) else change.wait())


async def _advance(coordinator: Coordinator, sweep: Sweep) -> bool:
    """Takes the sweep's next trial one stage on. False if it must wait for room."""
    table = coordinator.database.sweeps
    if (trial := table.next_to_start(sweep.id)) is None:
        return False
    try:
        return await _start(coordinator, sweep, trial)
    except sqlite3.OperationalError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        log.exception("cannot start a trial", sweep=sweep.name)
        trial.state, trial.failure = State.FAILED, f"it could not be started: {error}"
        with coordinator.database.transaction():
            table.put_trial(sweep.id, trial)
        return True


async def _start(coordinator: Coordinator, sweep: Sweep, trial: Trial) -> bool:
    wanted = sweep.spec.candidate(trial.point).spec.processes if trial.point else 1
    runs, workers = occupancy(coordinator, sweep)
    if not has_room(sweep.spec.settings, runs, wanted, workers):
        return False
    if trial.point is None:
        await _choose_point(coordinator, sweep, trial)
    else:
        _add_run(coordinator, sweep, trial)
    return True


async def _choose_point(coordinator: Coordinator, sweep: Sweep, trial: Trial) -> None:
    table = coordinator.database.sweeps
    chosen = await asyncio.to_thread(choose, sweep.spec, table.trials(sweep.id), trial.number)
    if table.next_to_start(sweep.id) == trial:  # or else it was stopped meanwhile
        with coordinator.database.transaction():
            if chosen is None:
                table.remove_unchosen(sweep.id)
            else:
                trial.point, trial.values = chosen.point, chosen.values
                table.put_trial(sweep.id, trial)


def _add_run(coordinator: Coordinator, sweep: Sweep, trial: Trial) -> None:
    assert trial.point is not None
    name = stem = f"{sweep.name[:180]}-{trial.number}"
    attempt = 1
    while coordinator.database.runs.named(name):
        name = f"{stem}.{(attempt := attempt + 1)}"
    spec = sweep.spec.candidate(trial.point).spec.replace({"name": name})
    package = Package.stored_in(coordinator.folder.sweep(sweep.id), spec, sweep.digests)
    pool = Pool(sweep_id=sweep.id, trial=trial.number, size=sweep.spec.settings.pool_size)
    with operations.adding_run(coordinator, sweep.owner, package, pool=pool) as run:
        trial.follow(run)
        coordinator.database.sweeps.put_trial(sweep.id, trial)
