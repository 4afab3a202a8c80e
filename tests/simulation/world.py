"""One run on a simulated cluster, under a seeded schedule of faults and delays."""

import random
from collections import Counter
from functools import cache

from rainband.job.plan import Plan
from rainband.spec import RunSpec
from rainband.v1.run_pb2 import Blueprint
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.records import (
    Checkpoint,
    Intent,
    Node,
    Origin,
    Progress,
    Run,
    State,
)
from rainband_coordinator.operate.assignments import assignments
from rainband_ps.decide.pacing import Pacing
from rainband_ps.decide.tally import RunPosition
from tests.simulation.nodes import Server, Worker

PACINGS = {
    "synchronous": Pacing(round_steps=1, lease=1, all_or_nothing=True),
    "clipped": Pacing(round_steps=1, lease=1, all_or_nothing=True, measures_norm=True),
    "downpour": Pacing(round_steps=None, lease=1),
    "bounded": Pacing(round_steps=None, lease=2, max_staleness=1),
    "elastic": Pacing(round_steps=None, lease=3),
    "averaging": Pacing(round_steps=2, lease=None),
}
FAULTS = ["kill", "kill", "freeze", "hang_up", "join", "coordinator", "pause"]
EVAL_BATCHES = 6
TICK_SECONDS = 0.45


@cache
def make_spec(workers, shards):
    keys = {"batch_size": 2, "epochs": 2, "checkpoint": {"interval": 2}, "eval": {"interval": 3}}
    spec = RunSpec(model="model.py", workers=workers, shards=shards, **keys)
    return spec, spec.to_json()


class World:
    def __init__(self, seed, mode):
        self.random = random.Random(seed)
        self.now = 0.0
        self.pacing = PACINGS[mode]
        self.spec, spec_json = make_spec(self.random.randint(1, 4), self.random.randint(1, 3))
        self.plan = Plan(self.spec, self.random.randint(9, 25), 2 * EVAL_BATCHES)
        self.poisoned = {self.random.randrange(6 * self.plan.total_batches)}
        self.fired = Counter()
        self.checkpoints = {"origin": ((), RunPosition())}
        self.parts = {}
        self.run = Run(id="run", name="run", spec_json=spec_json, submitted_at=0)
        self.coordinator_down_until = 0.0
        self.nodes, self.attached = {}, {}
        self.rollbacks = []
        """For each, the history in the newest checkpoint and the one restored."""
        self.silent_waits = 0
        self._start_coordinator()
        for kind in [Worker] * self.spec.workers + [Server] * self.spec.shards:
            self._add(kind)

    def play(self, faults):
        """Returns the final checkpoint's history and position."""
        fault_ticks = Counter(self.random.randrange(120) for _ in range(faults))
        for tick in range(3_000):
            self.now += TICK_SECONDS
            for _ in range(fault_ticks[tick]):
                self._inject(self.random.choice(FAULTS))
            awake = [node for node in self.nodes.values() if node.frozen_until <= self.now]
            if self.coordinator_is_up:
                self._coordinate(awake)
            if self.run.state == State.COMPLETED:
                return self.checkpoints[self.run.saved.files[0]]
            assert self.run.state != State.FAILED, self.run.failure
            for node in self.random.choices(awake, k=2 * len(awake)) if awake else ():
                next(node.life)
        raise AssertionError(f"the run hangs: {self.run.reason!r}")

    def happens(self, fault, chance):
        fires = self.random.random() < chance
        self.fired[fault] += fires
        return fires

    def shard_at(self, placement, index):
        server = self.nodes.get(placement.addresses[index])
        if server and server.frozen_until <= self.now and server.shard:
            return server.shard if server.shard.generation == placement.generation else None
        return None

    @property
    def coordinator_is_up(self):
        return self.coordinator_down_until <= self.now

    def found(self):
        if self.coordinator_is_up and self.cluster and self.run.origin is None:
            origin = Origin(model_bytes=1, sha256="")
            self.life.found(origin, self.plan.total_steps, self.run.spec_json)

    def upload(self, shard, commit, history, cut):
        """False if it has to be tried again."""
        if not (self.coordinator_is_up and self.cluster):
            return False
        if self.life.is_current(shard.generation):
            name = f"{shard.generation}-{commit}"
            parts = self.parts.setdefault(name, {})
            parts[shard.assignment.shard] = history, cut
            if len(parts) == len(self.run.shards):
                assert len({history for history, _ in parts.values()}) == 1, "the shards disagree"
                cut = parts[0][1]
                self.checkpoints[name] = history, cut.position
                steps = self.plan.step_of(cut.position.frontier + len(cut.position.settled))
                saved = Checkpoint(name=name, files=[name], progress=Progress(steps=steps))
                self.life.checkpointed(saved, commit, cut.last, cut.complete)
        return True

    def _add(self, kind):
        self.fired["nodes"] += 1
        name = f"{kind.__name__}-{self.fired['nodes']}"
        self.nodes[name] = kind(self, name)

    def _start_coordinator(self):
        """From what the last one had stored."""
        self.run = Run.model_validate_json(self.run.model_dump_json())
        self.run.__dict__["spec"] = self.spec  # spares parsing it thousands of times
        self.cluster = Cluster([self.run], self.now)
        self.life = self.cluster.runs["run"]
        self.attached, self.orders = {}, None

    def _coordinate(self, awake):
        if self.cluster is None:
            self._start_coordinator()
        cluster, life = self.cluster, self.life
        for node in awake:
            record = self.attached.get(node.name)
            if record is None or not cluster.is_attached(record):
                record = Node(node.name, node.name, node.is_worker, node.name, memory=10**9)
                self.attached[node.name] = record
                cluster.attach(record, self.now)
            cluster.heard(record, self.now)
        cluster.expire(self.now)
        if self.run.state == State.PAUSED:
            life.resume()
        if life.needs_checkpoint:
            life.restore_from(self.run.saved)
            newest = list(self.checkpoints.values())[-1][0]
            self.rollbacks.append((newest, self.checkpoints[self.run.restore.files[0]][0]))
        cluster.reconcile(self.now)
        self.silent_waits += not self.run.shards and not self.run.reason and not life.dirty
        if life.dirty:
            life.dirty, life.events = False, []
            self.orders = assignments(
                cluster, lambda run: run.origin and Blueprint(train_samples=1)
            )
        for node in awake:
            if self.random.random() < 0.7:  # so nodes hear of a change at different times
                node.obey(self.orders[node.name])

    def _inject(self, fault):
        node = self.random.choice(list(self.nodes.values()))
        if fault == "kill":
            fault = f"kill_{type(node).__name__.lower()}"
            del self.nodes[node.name]
            if node.is_worker:
                node.hang_up()
            if self.cluster and node.name in self.attached:
                self.cluster.detach(self.attached[node.name], self.now)
            self._add(type(node))
        elif fault == "freeze":
            node.frozen_until = self.now + self.random.uniform(1, 15)
        elif fault == "hang_up" and node.is_worker:
            node.hang_up()
        elif fault == "join":
            self._add(self.random.choice([Worker, Server]))
        elif fault == "coordinator":
            self.cluster, self.coordinator_down_until = None, self.now + self.random.uniform(0, 12)
        elif fault == "pause" and self.cluster and self.run.state == State.RUNNING:
            self.life.halt(Intent.PAUSE)
        else:
            return
        self.fired[fault] += 1
