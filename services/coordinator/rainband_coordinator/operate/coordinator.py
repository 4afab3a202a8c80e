"""Connects the cluster's decisions to the world: the clock, the database and the listeners.

Everything runs on one event loop, so there are no locks. Whoever changes a run or a node calls
`settle`, which reconciles, stores the outcome, and only then lets nodes and watchers know.
"""

import asyncio
import itertools
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import structlog

from rainband.errors import RainbandError
from rainband.records import Point
from rainband.v1 import node_pb2, run_pb2
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Checkpoint, Event, Failure, Run
from rainband_coordinator.operate.assignments import assignments
from rainband_coordinator.store.checkpoints import DamagedError
from rainband_coordinator.store.database import Database
from rainband_coordinator.store.durable import sha256_of
from rainband_coordinator.store.state_folder import StateFolder
from rainband_coordinator.store.weights_folder import WeightsFolder

log = structlog.get_logger()

_TICK_SECONDS = 0.1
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
    def __init__(self, folder: StateFolder, weights_folder: WeightsFolder) -> None:
        self.folder, self.weights_folder = folder, weights_folder
        self.database = Database(folder.database)
        self.cluster = Cluster(self.database.runs.active(), time.monotonic())
        self.assignments: defaultdict[str, node_pb2.AttachResponse] = defaultdict(
            node_pb2.AttachResponse
        )
        self.on_points: Callable[[Run, list[Point]], None] = lambda run, points: None
        """Gets each measurement once."""
        self.reassigned = Signal()
        self.progressed = Signal()
        self._blueprints: dict[str, run_pb2.Blueprint] = {}
        self._verifying: dict[str, asyncio.Task[None]] = {}
        self._storage_fault = ""
        self._nodes_changed = False

    async def keep_time(self) -> None:
        for tick in itertools.count():
            self._nodes_changed |= self.cluster.expire(time.monotonic())
            if self._nodes_changed or tick % _QUIET_TICKS == 0:
                self.settle()
            await asyncio.sleep(_TICK_SECONDS)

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
        self.settle()

    def blueprint(self, run: Run) -> run_pb2.Blueprint | None:
        if run.origin is None:
            return None
        blueprint = self._blueprints.get(run.id)
        if blueprint is None:
            blueprint = run_pb2.Blueprint.FromString(self.folder.blueprint(run.id).read_bytes())
            if run.id in self.cluster.runs:
                self._blueprints[run.id] = blueprint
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
        try:
            with self.database.transaction():
                if after is not None:
                    self.database.history.drop_points_after(run.id, after)
                fresh = [p for p in points if self.database.history.add_point(run.id, p)]
                evaluations = (
                    Event(run.id, "eval", step=p.step, values=p.values)
                    for p in fresh
                    if p.kind == "eval"
                )
                self.database.history.add_events([*evaluations, *events])
            self.on_points(run, fresh)
        except sqlite3.OperationalError as error:
            self._cannot_store(error)
        self.progressed.fire()

    def settle(self) -> None:
        lives = list(self.cluster.runs.values())
        reasons = [life.run.reason for life in lives]
        self.cluster.reconcile(time.monotonic())
        changed = [life for life in lives if life.dirty]
        for life in changed:
            self._store(life)
            if life.needs_checkpoint and life.run.id not in self._verifying:
                self._verifying[life.run.id] = asyncio.create_task(self._find_checkpoint(life))
        if changed or self._nodes_changed:
            self._nodes_changed = False
            self.assignments = assignments(self.cluster, self.blueprint)
            self.reassigned.fire()
        if changed or reasons != [life.run.reason for life in lives]:
            self.progressed.fire()

    def _store(self, life: Lifecycle) -> None:
        run = life.run
        try:
            with self.database.transaction():
                self.database.runs.save(run)
                self.database.sweeps.note(run)
                self.database.history.add_events(life.events)
                if not (run.shards or run.spec.mode.workers_step) and run.state in ACTIVE:
                    self.database.history.drop_points_after(run.id, run.progress.steps)
        except sqlite3.OperationalError as error:
            self._cannot_store(error)  # it stays dirty, and is tried again
            return
        for event in life.events:
            log.info(event.kind, run=run.name, text=event.text, node=event.node, step=event.step)
        life.events, life.dirty, self._storage_fault = [], False, ""
        if run.state not in ACTIVE:
            del self.cluster.runs[run.id]
            self._blueprints.pop(run.id, None)

    def _cannot_store(self, error: Exception) -> None:
        if str(error) != self._storage_fault:
            self._storage_fault = str(error)
            log.error(
                "cannot write to the database", path=str(self.folder.database), why=str(error)
            )

    async def _find_checkpoint(self, life: Lifecycle) -> None:
        """Sets the run going from its newest checkpoint that is whole."""
        try:
            checkpoint = await self._newest_whole(life)
            if life.needs_checkpoint:
                life.restore_from(checkpoint)
        except (RainbandError, OSError) as error:
            if life.needs_checkpoint:
                life.fail(Failure(message=f"cannot restore the run: {error}"))
        finally:
            del self._verifying[life.run.id]
        if current := self.cluster.runs.get(life.run.id):
            current.dirty = True  # it may have been paused and resumed meanwhile
        self.settle()

    async def _newest_whole(self, life: Lifecycle) -> Checkpoint:
        run = life.run
        checkpoints = self.folder.checkpoints(run.id)
        # A newer one arrived after its generation had ended, and its points have been dropped.
        for name in (name for name in checkpoints.names() if run.saved and name <= run.saved.name):
            try:
                with checkpoints.open(name) as opened:
                    await asyncio.to_thread(opened.verify)
                return opened.checkpoint
            except DamagedError as error:
                life.tell("notice", f"a checkpoint is damaged, so the one before is used: {error}")
                checkpoints.remove(name)
        origin = self.folder.file(run.id, "origin")
        if run.origin is None or await asyncio.to_thread(sha256_of, origin) != run.origin.sha256:
            raise DamagedError(f"{origin} does not match its checksum")
        return life.origin_checkpoint()
