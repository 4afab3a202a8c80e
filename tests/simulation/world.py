"""One run on a simulated cluster, under a seeded schedule of faults and delays."""

import random
from collections import Counter
from functools import cache
from itertools import product

from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.spec import RunSpec
from rainband.tensors.layout import Layout
from rainband.v1 import run_pb2
from rainband_coordinator.decide import first_worker, generations, steering
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.records import (
    Checkpoint,
    DataView,
    Intent,
    Node,
    Origin,
    Progress,
    Run,
    State,
)
from rainband_coordinator.operate.assignments import assignments
from rainband_coordinator.serve.messages import decode_concerns
from rainband_ps.centre.rules.registry import make_rule
from rainband_ps.centre.weights import Centre
from tests.simulation.nodes import Server, Shard, Worker

MODES = {
    "synchronous": {"mode": "synchronous"},
    "clipped": {"mode": "synchronous", "solver": {"clip_norm": 1.0}},
    "downpour": {"mode": "downpour"},
    "bounded": {"mode": {"type": "downpour", "n_push": 2, "max_staleness": 1}},
    "elastic": {"mode": {"type": "elastic", "sync_freq": 2, "alpha": 0.5}},
    "averaging": {"mode": {"type": "averaging", "sync_freq": 3}},
}
FAULTS = ["kill", "kill", "freeze", "hang_up", "join", "coordinator", "pause"]
CUTS = ["cut_head", "cut_node", "cut_pair", "cut_pair", "cut_all"]
HEAD = "coordinator"
PROBE_SECONDS, DEAD_LINK_SECONDS = 6.0, 15.0
EVAL_BATCHES = 6


@cache
def make_spec(mode, workers, shards, stops_early):
    keys = {"batch_size": 2, "epochs": 2, "checkpoint": {"interval": 2}, "eval": {"interval": 3}}
    if stops_early:
        keys |= {"epochs": 5, "eval": {"interval": 2}, "early_stopping": {"patience": 2}}
    keys |= {"mode": {"deterministic": True}} if mode == "deterministic" else MODES[mode]
    spec = RunSpec(model="model.py", workers=workers, shards=shards, **keys)
    return spec, spec.to_json()


def real_pacing(plan):
    nothing = Layout([]).whole
    blueprint = Blueprint(train_samples=plan.train_samples)
    return make_rule(plan, blueprint, Centre(nothing, nothing)).pacing


class Hang(Exception):
    pass


class World:
    """`ending` is None for a run that goes to its last step, or "stop" or "early_stopping"."""

    worker_kind, server_kind, shard_kind = Worker, Server, Shard
    faults, fault_ticks, stop_ticks = FAULTS, 120, (5, 50)
    seconds_a_batch, tick_seconds, most_ticks = 0.0, 0.45, 3_000

    def __init__(self, seed, mode, ending=None):
        self.random = random.Random(seed)
        self.now = self._reported_at = 0.0
        self.ending = ending
        size = self.random.randint(1, 4), self.random.randint(1, 3)
        self.spec, spec_json = self._make_spec(mode, *size)
        self.plan = Plan(self.spec, self.random.randint(9, 25), 2 * EVAL_BATCHES)
        self.pacing = real_pacing(self.plan)
        self.poisoned = {self.random.randrange(6 * self.plan.total_batches)}
        self.best_updates = self.random.randint(1, 5)
        """The loss is lowest on weights that have had this many updates."""
        self.fired = Counter()
        self.checkpoints = {"origin": ((), None, RunPosition())}
        """The weights, the best weights so far, and the position."""
        self.parts, self.notices = {}, []
        self.run = Run(id="run", name="run", spec_json=spec_json, submitted_at=0)
        self.coordinator_down_until = 0.0
        self.nodes, self.attached = {}, {}
        self.cuts = {}
        """By pair of names: when the link was cut, and when its traffic flows again."""
        self.probes = {}
        self.leaders = []
        """Shard 0 of each generation."""
        self.rollbacks = []
        """For each, the history in the newest checkpoint and the one restored."""
        self.silent_waits = self.most_exchanges = 0
        self._start_coordinator()
        for kind in self._first_nodes():
            self._add(kind)

    def play(self, faults):
        """Returns the final checkpoint's history and position."""
        fault_ticks = Counter(self.random.randrange(self.fault_ticks) for _ in range(faults))
        stop_from = self.random.randrange(*self.stop_ticks) if self.ending == "stop" else None
        for tick in range(self.most_ticks):
            self.now += self.tick_seconds
            for _ in range(fault_ticks[tick]):
                self._inject(self.random.choice(self.faults))
            if stop_from and tick >= stop_from and self._stop():
                stop_from = None
            awake = [node for node in self.nodes.values() if node.frozen_until <= self.now]
            self._use_links(awake)
            if self.coordinator_is_up:
                self._coordinate([node for node in awake if self.is_linked(node.name, HEAD)])
            if self.run.state in (State.COMPLETED, State.STOPPED):
                history, *_, position = self.checkpoints[self.run.saved.files[0]]
                return history, position
            assert self.run.state != State.FAILED, self.run.failure
            for node in self.random.choices(awake, k=2 * len(awake)) if awake else ():
                next(node.life)
        raise Hang(self.run.reason)

    def score(self, weights, batch):
        """Each batch scores its own number, so the mean shows any miscount."""
        values = {"id": batch}
        if self.ending:
            values |= {"updates": len(weights), "loss": abs(len(weights) - self.best_updates)}
        return {name: (value, 1) for name, value in values.items()}

    def count_exchanges(self, first):
        members = first.leader.run.roster.members
        workers = [node for node in self.nodes.values() if node.is_worker and node.first is first]
        under_way = sum(worker.is_exchanging and worker.session in members for worker in workers)
        self.most_exchanges = max(self.most_exchanges, under_way)

    def happens(self, fault, chance):
        fires = self.random.random() < chance
        self.fired[fault] += fires
        return fires

    def remove(self, node):
        del self.nodes[node.name]
        if node.is_worker:
            node.hang_up()
        if self.cluster and node.name in self.attached and self.is_linked(node.name, HEAD):
            self.cluster.detach(self.attached[node.name], self.now)

    def is_linked(self, one, other):
        return self.cuts.get(frozenset((one, other)), (0, 0))[1] <= self.now

    def hears(self, name):
        """Whether a message of that node's gets to a coordinator."""
        record = self.attached.get(name)
        is_up = self.coordinator_is_up and self.cluster and self.is_linked(name, HEAD)
        return bool(is_up and record and self.cluster.is_attached(record))

    def shard_at(self, placement, index, caller):
        server = self.nodes.get(placement.addresses[index])
        is_up = server and server.frozen_until <= self.now and self.is_linked(caller, server.name)
        if is_up and server.shard:
            return server.shard if server.shard.generation == placement.generation else None
        return None

    @property
    def coordinator_is_up(self):
        return self.coordinator_down_until <= self.now

    def report_data(self, name, seat):
        if self.hears(name):
            self.life.dirty |= self.life.data_vote.hear(seat, DataView(samples=(1, 1)))

    def report_concerns(self, first):
        run = first.leader.run
        assert not first.leader.phases.failure
        if self.now > self._reported_at + 1 and self.hears(first.name):
            first.flush()
            self._reported_at, told = self.now, first.leader.report(self.now).concerns
            if self.life.is_current(first.generation):
                self.life.concerns = decode_concerns(told)
                frontier = run.position().frontier
                self.run.progress = Progress(steps=run.tally.steps, frontier=frontier)

    def found(self, name):
        if self.hears(name) and self.run.origin is None:
            origin = Origin(model_bytes=1, sha256="")
            first_worker.accept(self.life, origin, self.plan.total_steps, self.run.spec_json)

    def upload(self, shard, commit, state, point):
        """False if it has to be tried again."""
        if not self.hears(shard.name):
            return False
        if self.life.is_current(shard.generation):
            name = f"{shard.generation}-{commit}"
            parts = self.parts.setdefault(name, {})
            parts[shard.assignment.shard] = state, point
            if len(parts) == len(self.run.shards):
                assert len({state for state, _ in parts.values()}) == 1, "the shards disagree"
                point, position = parts[0][1]
                self.checkpoints[name] = *state, position
                progress = Progress(steps=point.progress.steps, frontier=position.frontier)
                saved = Checkpoint(name=name, files=[name], progress=progress)
                generations.checkpointed(
                    self.life, saved, commit, point.last, point.complete, point.stopped
                )
        return True

    def _make_spec(self, mode, workers, shards):
        return make_spec(mode, workers, shards, self.ending == "early_stopping")

    def _first_nodes(self):
        return [self.worker_kind] * self.spec.workers + [self.server_kind] * self.spec.shards

    def _stop(self):
        """By a person, or by a training loop that leaves early. False if it is too soon."""
        if not (self.cluster and self.run.state == State.RUNNING):
            return False
        if self.happens("loop_left", 0.5):
            for node in self.nodes.values():
                node.leaves_its_loop = True
        else:
            steering.stop(self.life)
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
        self.attached, self.assignments = {}, None

    def _coordinate(self, awake):
        if self.cluster is None:
            self._start_coordinator()
        cluster, life = self.cluster, self.life
        for node in awake:
            record = self.attached.get(node.name)
            if record is None or not cluster.is_attached(record):
                record = Node(node.name, node.name, node.is_worker, node.name, memory=10**9)
                record.is_remote = any(fault in CUTS for fault in self.faults)
                self.attached[node.name] = record
                cluster.attach(record, self.now)
            cluster.heard(record, self.now)
            links = {
                each: self._fault_of(node.name, each) for each in self.probes.get(node.name, ())
            }
            life.dirty |= links != record.links
            record.links = links
        cluster.expire(self.now)
        if self.run.state == State.PAUSED:
            steering.resume(life)
        if life.needs_checkpoint:
            generations.restore_from(life, self.run.saved)
            newest = list(self.checkpoints.values())[-1][0]
            self.rollbacks.append((newest, self.checkpoints[self.run.restore.files[0]][0]))
        cluster.reconcile(self.now)
        self.silent_waits += not self.run.shards and not self.run.reason and not life.dirty
        if life.dirty:
            self.notices += [event.text for event in life.events if event.kind == "notice"]
            life.dirty, life.events = False, []
            self.assignments = assignments(
                cluster, lambda run: run.origin and run_pb2.Blueprint(train_samples=1), "token"
            )
        for node in awake:
            if self.random.random() < 0.7:  # so nodes hear of a change at different times
                node.obey(self.assignments[node.name])
                self.probes[node.name] = self.assignments[node.name].probes

    def _fault_of(self, name, server):
        """What a node's probe has found by now."""
        since, until = self.cuts.get(frozenset((name, server)), (0, 0))
        is_down = server not in self.nodes or since + PROBE_SECONDS < self.now < until
        return f"cannot reach {server}" * is_down

    def _use_links(self, awake):
        """Trainers send their heartbeats, and TCP ends their sessions over a dead link."""
        for node in awake:
            if work := node.is_worker and node.work:
                addresses = work.placement.addresses
                first = addresses and self.shard_at(work.placement, 0, node.name)
                if first and first.leader:
                    first.leader.run.roster.attendance.hear(work.seat, False, self.now)
                for server in addresses if self.cuts else ():
                    since, until = self.cuts.get(frozenset((node.name, server)), (0, 0))
                    if since + DEAD_LINK_SECONDS < self.now < until:
                        node.hang_up()

    def _cut(self, fault, node):
        """For 2 to 60 s. Each connection then takes its own time to notice that it is over."""
        names, seconds = [*self.nodes, HEAD], 2 * 30 ** self.random.random()
        ones = {"cut_head": [HEAD], "cut_all": names}.get(fault, [node.name])
        others = [self.random.choice(names)] if fault == "cut_pair" else names
        for one, other in product(ones, others):
            if one != other:
                late = self.random.uniform(0, min(seconds, 8))
                self.cuts[frozenset((one, other))] = self.now, self.now + seconds + late

    def _inject(self, fault, node=None):
        node = node or self.random.choice(list(self.nodes.values()))
        if fault == "kill":
            fault = "kill_worker" if node.is_worker else "kill_server"
            self.remove(node)
            self._add(type(node))
        elif fault == "freeze":
            node.frozen_until = self.now + self.random.uniform(1, 15)
        elif fault in CUTS and all(until + 20 < self.now for _, until in self.cuts.values()):
            self._cut(fault, node)
        elif fault == "hang_up" and node.is_worker:
            node.hang_up()
        elif fault == "join":
            self._add(self.random.choice([self.worker_kind, self.server_kind]))
        elif fault == "coordinator":
            self.cluster, self.coordinator_down_until = None, self.now + self.random.uniform(0, 12)
        elif fault == "pause" and self.cluster and self.run.state == State.RUNNING:
            self.life.halt(Intent.PAUSE)
        else:
            return
        self.fired[fault] += 1
