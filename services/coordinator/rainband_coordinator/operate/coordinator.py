"""Connects the cluster's decisions to the world: the clock, the database and the listeners.

Everything runs on one event loop, so there are no locks. Whoever changes a run or a node calls
`settle`, which reconciles, stores the outcome, and only then lets nodes and watchers know.
"""

import asyncio
import copy
import itertools
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import structlog

from rainband.errors import RainbandError
from rainband.records import Mirror, Point
from rainband.v1 import node_pb2, run_pb2
from rainband_coordinator.decide import generations
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Event, Failure, Node, Run
from rainband_coordinator.decide.shortage import ask_for_secrets
from rainband_coordinator.operate.assignments import assignments, nothing_to_do
from rainband_coordinator.operate.recovery import catch_up, newest_whole
from rainband_coordinator.operate.room import Room
from rainband_coordinator.store.secrets import Secrets
from rainband_coordinator.store.state_folder import StateFolder
from rainband_coordinator.store.weights_folder import WeightsFolder

log = structlog.get_logger()
T = TypeVar("T")

_LOSING = "go on without a node"
_MAX_CAUSE = 1_000
_TICK_SECONDS = 0.1
_SIGNAL_SECONDS = 2.0
"""When everything is told to shut down at once, the nodes have said so within this."""
_QUIET_TICKS = 4
"""Between reconciliations for what only time changes, such as a failed trainer's rest."""


class Signal:
    """Wakes all who wait. Take `next` before looking at the state, and await it afterwards."""

    def __init__(self) -> None:
        self.next = asyncio.Event()

    def fire(self) -> None:
        fired, self.next = self.next, asyncio.Event()
        fired.set()


class Coordinator:
    def __init__(self, folder: StateFolder, weights_folder: WeightsFolder, token: str) -> None:
        self.folder, self.weights_folder, self.token = folder, weights_folder, token
        self.database = folder.open_database()
        self.secrets = Secrets(folder.secrets, token)
        if self.secrets.holders():
            self.secrets.keep_only({owner.id for owner in self.database.owners()})
        self.signposts: list[str] = []
        """By which the nodes find the next coordinator, if this one is lost."""
        self.mirror_status: Callable[[], Mirror | None] = lambda: None
        self.cluster = Cluster(self.database.runs.active(), time.monotonic())
        self.room = Room(folder, self.cluster)
        self.assignments: defaultdict[str, node_pb2.AttachResponse] = defaultdict(nothing_to_do)
        self.on_points: Callable[[Run, list[Point]], None] = lambda run, points: None
        """Gets each measurement once."""
        self.reassigned = Signal()
        self.progressed = Signal()
        self._blueprints: dict[str, tuple[str | None, run_pb2.Blueprint]] = {}
        """By run, each with the digest that tells it from a later first worker's."""
        self._verifying: dict[str, asyncio.Task[None]] = {}
        self.storage_fault = ""
        """Why the database cannot be written to, if the last attempt failed."""
        self._nodes_changed = False
        for life in self.cluster.active:
            self._read_spec(life)
            with self.failing(life, "look for the run's checkpoints"):
                catch_up(life, folder.files(life.run).checkpoints)

    async def keep_time(self) -> None:
        for tick in itertools.count():
            self._nodes_changed |= self._for_all(_LOSING, lambda c: c.expire(time.monotonic()))
            if self._nodes_changed or tick % _QUIET_TICKS == 0:
                self.settle()
            await asyncio.sleep(_TICK_SECONDS)

    async def see_nodes_off(self) -> None:
        """Before shutting down. Nodes that got the same signal have work to hand in first."""
        deadline = time.monotonic() + _SIGNAL_SECONDS
        while True:
            work = self.cluster.work()
            busy = [
                node for node in self.cluster.nodes.values() if node.connected and work[node.id]
            ]
            if not any(node.leaving or time.monotonic() < deadline for node in busy):
                return
            await asyncio.sleep(_TICK_SECONDS)

    def attach(self, node: Node) -> None:
        self._for_all(_LOSING, lambda cluster: cluster.attach(node, time.monotonic()))
        self.nodes_changed()

    def expel(self, machine: str) -> None:
        self._for_all(_LOSING, lambda cluster: cluster.expel(machine, time.monotonic()))
        self.nodes_changed()
        self.settle()

    def nodes_changed(self) -> None:
        """Left to the next tick, so that a thousand nodes arriving cost one reconciliation."""
        self._nodes_changed = True

    def find(self, reference: str) -> Lifecycle:
        """A change to the run takes effect at the next `settle`."""
        if reference in self.cluster.runs:
            return self.cluster.runs[reference]
        run = self.database.runs.find(reference)
        return self.cluster.runs.get(run.id) or Lifecycle(run)

    def adopt(self, life: Lifecycle) -> None:
        """A run that is new, or was resumed, goes to the back of the queue."""
        self.cluster.runs.setdefault(life.run.id, life)
        if life.run.state in ACTIVE:
            self._read_spec(life)
        self.settle()

    def look_for_secrets(self, life: Lifecycle) -> None:
        run, names = life.run, life.run.spec.secrets or []
        known = self.secrets.of(run.secrets_holder) if names else {}
        if (missing := [name for name in names if name not in known]) != run.missing_secrets:
            run.missing_secrets, life.dirty = missing, True
            if missing:
                life.tell("notice", f"no new worker can start without {ask_for_secrets(run)}")

    def fail(self, life: Lifecycle, doing: str, error: Exception) -> None:
        """For an error in handling one run, which must harm no other. The caller settles."""
        is_foreseen = isinstance(error, RainbandError | OSError)
        trace = None if is_foreseen else error
        log.error(f"cannot {doing}", run=life.run.name, why=cause_of(error), exc_info=trace)
        if life.run.state in ACTIVE:
            life.fail(Failure(message=f"cannot {doing}: {cause_of(error)}"))

    @contextmanager
    def failing(self, life: Lifecycle, doing: str) -> Iterator[None]:
        """Any error in the block fails the run, and goes no further."""
        try:
            yield
        except Exception as error:
            self.fail(life, doing, error)

    def commit(self, write: Callable[[], T]) -> T:
        """A transaction that may use the reserve, for decisions and for what makes room."""
        try:
            with self.database.transaction():
                result = write()
        except sqlite3.OperationalError:
            with self.folder.reserve.released():
                self.database.empty_log()
                with self.database.transaction():
                    return write()
        self.folder.reserve.fill()
        return result

    def blueprint(self, run: Run) -> run_pb2.Blueprint | None:
        if run.origin is None:
            return None
        digest, cached = run.digests.get("blueprint"), self._blueprints.get(run.id)
        if cached and cached[0] == digest:
            return cached[1]
        blueprint = self.folder.files(run).blueprint()
        if run.id in self.cluster.runs:
            self._blueprints[run.id] = digest, blueprint
        return blueprint

    def record(
        self,
        run: Run,
        points: Iterable[Point] = (),
        events: Iterable[Event] = (),
        after: int | None = None,
    ) -> None:
        """Stores measurements and output. They are dropped if the disk will not take them.

        With `after`, the run has gone back to that step, and the points since then are void.
        """
        life = self.cluster.runs.get(run.id) or Lifecycle(run)
        points, events = self.room.admitted(life, points, events)
        try:
            with self.database.transaction(is_synced=False):
                if after is not None:
                    self.database.history.drop_points_after(run.id, after)
                fresh = self.database.history.add_points(run.id, points)
                evaluations = (
                    Event(run.id, "eval", step=p.step, values=p.values)
                    for p in fresh
                    if p.kind == "eval"
                )
                self.database.history.add_events([*evaluations, *events])
            self.on_points(run, fresh)
        except sqlite3.DatabaseError as error:
            self._cannot_store(error)
        self.progressed.fire()

    def settle(self) -> None:
        lives = list(self.cluster.runs.values())
        reasons = [life.run.reason for life in lives]
        self._for_all("schedule the run", lambda cluster: cluster.reconcile(time.monotonic()))
        is_news = self._nodes_changed or any(life.dirty for life in lives)
        planned = self._plan() if is_news else self.assignments
        changed = [life for life in lives if life.dirty]
        is_stored = all(map(self._store, changed))
        for life in changed:
            if life.needs_checkpoint and life.run.id not in self._verifying:
                self._verifying[life.run.id] = asyncio.create_task(self._find_checkpoint(life))
        if not is_stored:  # after a restart, the nodes would be ahead of the database
            self._nodes_changed = True
            for life in self.cluster.active if self.storage_fault else ():
                life.run.reason = self.storage_fault
        elif is_news:
            self._nodes_changed, self.assignments = False, planned
            self.reassigned.fire()
        if changed or reasons != [life.run.reason for life in lives]:
            self.progressed.fire()

    def _read_spec(self, life: Lifecycle) -> None:
        """A stored spec that is not valid fails its own run, and no other."""
        with self.failing(life, "read the run's spec"):
            _ = life.run.spec
            self.look_for_secrets(life)

    def _plan(self) -> defaultdict[str, node_pb2.AttachResponse]:
        machines = self.database.accounts.machines()
        plan = partial(
            assignments, blueprint_of=self.blueprint, token=self.token, machines=machines
        )
        return self._for_all("assign the run to nodes", plan)

    def _for_all(self, doing: str, act: Callable[[Cluster], T]) -> T:
        """If it raises, it is tried on a copy of each run alone, and those to blame fail."""
        try:
            return act(self.cluster)
        except Exception:
            alone = copy.copy(self.cluster)
            for life in self.cluster.active:
                with self.failing(life, doing):
                    alone.nodes = copy.deepcopy(self.cluster.nodes)
                    alone.runs = {life.run.id: copy.deepcopy(life)}
                    act(alone)
        return act(self.cluster)

    def _store(self, life: Lifecycle) -> bool:
        """False if the run stays dirty, to be tried again."""
        try:
            self.commit(lambda: self._write(life))
        except sqlite3.DatabaseError as error:
            self._cannot_store(error)
            return False
        except Exception as error:  # it holds something that cannot be stored
            events, life.events = life.events, []
            if life.run.state in ACTIVE or not events:  # one that has ended first tries without
                life.run = self.database.runs.find(life.run.id)
            self.fail(life, "store the run", error)
            return False
        run = life.run
        for event in life.events:
            log.info(event.kind, run=run.name, text=event.text, node=event.node, step=event.step)
        life.events, life.dirty, self.storage_fault = [], False, ""
        if run.state not in ACTIVE:
            del self.cluster.runs[run.id]
            self._blueprints.pop(run.id, None)
            self.room.forget(run)
        return True

    def _write(self, life: Lifecycle) -> None:
        run = life.run
        self.database.runs.save(run)
        self.database.sweeps.note(run)
        self.database.history.add_events(life.events)
        is_inherited = run.heritage and not run.origin  # so its progress is not that of its points
        if run.state in ACTIVE and not (run.shards or run.spec.mode.workers_step or is_inherited):
            self.database.history.drop_points_after(run.id, run.progress.steps)

    def _cannot_store(self, error: Exception) -> None:
        fault = f"the coordinator cannot write to its database: {error}"
        if fault != self.storage_fault:
            self.storage_fault = fault
            log.error(
                "cannot write to the database", path=str(self.folder.database), why=str(error)
            )

    async def _find_checkpoint(self, life: Lifecycle) -> None:
        """Sets the run going from its newest checkpoint that is whole."""
        try:
            self.blueprint(life.run)  # raises if it is damaged
            checkpoint = await newest_whole(life, self.folder)
            if life.needs_checkpoint:
                generations.restore_from(life, checkpoint)
        except Exception as error:
            if life.needs_checkpoint:
                self.fail(life, "restore the run", error)
        finally:
            del self._verifying[life.run.id]
        if current := self.cluster.runs.get(life.run.id):
            current.dirty = True  # it may have been paused and resumed meanwhile
        self.settle()


def cause_of(error: Exception) -> str:
    """In words that can be stored and sent, whatever the error's own hold."""
    text = str(error) if isinstance(error, RainbandError) else f"{type(error).__name__}: {error}"
    return text[:_MAX_CAUSE].encode(errors="backslashreplace").decode()
