"""What people can do to runs, nodes and models. Every face of the coordinator calls these."""

import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import PurePath

from rainband.errors import LimitError, SpecError, StateError
from rainband.job.code_checks import mode_problems
from rainband.job.secrets import check_values
from rainband.rpc import decode
from rainband.spec.limits import check_model_name
from rainband.spec.messages import refuse
from rainband.text import abridged, listed
from rainband_coordinator.decide import steering
from rainband_coordinator.decide.callers import Caller
from rainband_coordinator.decide.extension import extension_of
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Gang, Model, Node, Pool, Run, to_remember
from rainband_coordinator.operate import bases, intake
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.intake import Chunk, Package, Submission
from rainband_coordinator.store.database.runs import Selection

MAX_DESCRIPTION = 2_000


async def submit(
    coordinator: Coordinator,
    caller: Caller,
    submission: Submission,
    chunks: AsyncIterator[Chunk],
    base: bases.Base | None = None,
) -> Run:
    async with intake.receive(coordinator, submission, chunks, base) as package:
        # Nothing is awaited from here on, so two tries of one submission cannot both pass.
        if earlier := coordinator.database.runs.submitted_with(submission.idempotency_key):
            return coordinator.find(earlier.id).run
        if problems := mode_problems(package.spec):
            raise refuse(problems)
        values = submission.secrets_of(package.spec)
        with adding_run(coordinator, caller.name, package, submission.idempotency_key) as run:
            coordinator.secrets.add(run.id, values)
            return run


@contextmanager
def adding_run(
    coordinator: Coordinator,
    owner: str,
    package: Package,
    idempotency_key: str = "",
    pool: Pool | None = None,
) -> Iterator[Run]:
    """The block is part of the transaction that stores the run. After it, the run is queued."""
    spec, run_id = package.spec, secrets.token_hex(6)
    name = spec.name or f"{package.model_name or PurePath(spec.code_file).stem}-{run_id[:6]}"
    check_name_is_free(coordinator, name)
    run = Run(
        id=run_id,
        name=name,
        spec_json=spec.with_defaults().to_json() if spec.torchrun else spec.to_submission(),
        gang=Gang() if spec.torchrun else None,
        submitted_json=to_remember(spec),
        owner=owner,
        is_trusted=coordinator.database.accounts.is_admin(owner) and not package.has_users_code,
        submitted_at=time.time(),
        model_name=package.model_name,
        pool=pool,
        digests=package.digests,
        heritage=package.bequest and package.bequest.heritage,
    )
    with package.storing_in(coordinator.folder.run(run_id)), coordinator.database.transaction():
        coordinator.database.runs.add(run, idempotency_key)
        if bequest := package.bequest:
            coordinator.database.history.copy_points(bequest.source.id, run.id, bequest.step)
        yield run
    coordinator.adopt(Lifecycle(run))


def check_name_is_free(coordinator: Coordinator, name: str) -> None:
    if coordinator.database.runs.named(name):
        raise StateError(f"there is already a run named {name!r}; choose another name")


def list_runs(
    coordinator: Coordinator, which: Selection, page_token: str, size: int
) -> tuple[list[Run], str]:
    """A page, newest first, and the token of the next one."""
    if page_token and not (page_token.isdecimal() and len(page_token) < 18):
        raise SpecError("page_token must come from an earlier page")
    before, live = int(page_token) if page_token else None, coordinator.cluster.runs
    runs, rest = coordinator.database.runs.page(which, before, min(size or 100, 1_000))
    return [live[run.id].run if run.id in live else run for run in runs], str(rest or "")


def steer(
    coordinator: Coordinator, caller: Caller, reference: str, change: Callable[[Lifecycle], None]
) -> Run:
    life = coordinator.find(reference)
    caller.check_owns(life.run)
    change(life)
    coordinator.adopt(life)
    if life.dirty and coordinator.storage_fault:
        raise LimitError(f"{coordinator.storage_fault}; this takes effect once it can")
    return life.run


def resume(
    coordinator: Coordinator,
    caller: Caller,
    reference: str,
    epochs: int | None,
    max_steps: int | None,
    values: Mapping[str, str] | None = None,
) -> Run:
    """`values` are for its secrets. A run that is active takes those too."""

    def change(life: Lifecycle) -> None:
        run = life.run
        if values:
            _renew_secrets(coordinator, run, values)
        if epochs or max_steps:
            stored = coordinator.blueprint(run)
            blueprint = decode.blueprint(stored) if stored else None
            steering.extend(life, extension_of(run, blueprint, epochs, max_steps))
        elif not (values and run.state in ACTIVE and not run.is_ending):
            steering.resume(life)

    return steer(coordinator, caller, reference, change)


def _renew_secrets(coordinator: Coordinator, run: Run, values: Mapping[str, str]) -> None:
    for name in sorted(values.keys() - set(run.spec.secrets or ())):
        known = listed(run.spec.secrets or []) or "none"
        raise SpecError(f"{run.name} has no secret {abridged(name)}; it has {known}")
    check_values(values, values)
    coordinator.secrets.add(run.secrets_holder, values)
    for life in coordinator.cluster.active:
        if life.run.secrets_holder == run.secrets_holder:
            coordinator.look_for_secrets(life)


async def delete(coordinator: Coordinator, caller: Caller, reference: str) -> None:
    caller.check_owns(run := coordinator.find(reference).run)
    run_id, folder = run.id, coordinator.folder
    try:
        async with folder.deleting(folder.run(run_id)):
            _forget(coordinator, run_id)
    except sqlite3.OperationalError:  # not even the reserve has room, so the files must make some
        await folder.discard(folder.run(run_id))
        _forget(coordinator, run_id)


def _forget(coordinator: Coordinator, run_id: str) -> None:
    run, database = coordinator.find(run_id).run, coordinator.database
    if run.state in ACTIVE:
        raise StateError(f"cannot delete {run.name}: it is {run.state}; stop it first")
    while coordinator.commit(lambda: database.history.remove_some(run.id)):
        pass

    def remove() -> None:
        database.sweeps.note(run, deleted=True)
        database.runs.remove(run.id)

    coordinator.commit(remove)
    coordinator.cluster.runs.pop(run.id, None)
    coordinator.secrets.remove(run.id)


def drain(coordinator: Coordinator, caller: Caller, reference: str, undo: bool) -> Node:
    caller.check_admin("drain a node")
    node, database = coordinator.cluster.find_node(reference), coordinator.database
    coordinator.commit(lambda: (database.drains.remove if undo else database.drains.add)(node.id))
    node.drained = not undo
    coordinator.settle()
    return node


async def add_model(
    coordinator: Coordinator,
    caller: Caller,
    name: str,
    description: str,
    replace: bool,
    submission: Submission,
    chunks: AsyncIterator[Chunk],
) -> Model:
    check_model_name(name)
    if len(description) > MAX_DESCRIPTION:
        raise SpecError(f"the description is over the limit of {MAX_DESCRIPTION:,} characters")
    database, folder = coordinator.database, coordinator.folder
    async with intake.receive(coordinator, submission, chunks) as package:
        package.check_shareable("a registered model")
        old = database.models.named(name)
        if old and submission.idempotency_key and old.idempotency_key == submission.idempotency_key:
            return old
        if old:
            caller.check_owns(old)
        if old and not replace:
            raise StateError(f"there is already a model named {name!r}; add --replace")
        model = Model(
            id=secrets.token_hex(6),
            name=name,
            owner=old.owner if old else caller.name,
            is_trusted=caller.is_admin and not package.has_users_code,
            description=description,
            # Each run needs a name of its own.
            spec_json=package.spec.replace({"name": None}).to_submission(),
            added_at=time.time(),
            idempotency_key=submission.idempotency_key,
            digests=package.digests,
        )
        async with folder.deleting(folder.model(old.id)) if old else nullcontext():
            with package.storing_in(folder.model(model.id)), database.transaction():
                database.models.put(model)
    return model


async def remove_model(coordinator: Coordinator, caller: Caller, name: str) -> None:
    caller.check_owns(model := coordinator.database.models.find(name))
    async with coordinator.folder.deleting(coordinator.folder.model(model.id)):
        coordinator.commit(lambda: coordinator.database.models.remove(name))
