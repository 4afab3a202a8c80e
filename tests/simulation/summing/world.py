"""The world of a run whose workers step: its faults, and the coordinator's side of its messages."""

from functools import cache

from rainband.job.blueprint import Blueprint, TensorSpec
from rainband.spec import RunSpec
from rainband_coordinator.decide import generations, seating, steering
from rainband_coordinator.decide.records import Checkpoint, Progress, State
from tests.simulation.summing.audit import Audit
from tests.simulation.summing.server import Server
from tests.simulation.summing.state import ORIGIN
from tests.simulation.summing.worker import Worker
from tests.simulation.world import World

ORDERLY = ("join", "leave", "all_leave", "dismiss", "server_leaves", "pause")
SERVER_FAULTS = ("kill_server", "kill_server", "kill_servers", "freeze_server", "hang_up", "join")
WORKER_FAULTS = ("kill_worker", "kill_workers", "kill_saver", "freeze", "stall")
ALL_FAULTS = (*ORDERLY, *SERVER_FAULTS, *WORKER_FAULTS, "coordinator", "fail_upload")
KEPT_CHECKPOINTS = 2
WEIGHT = TensorSpec("weight", "F32", (1,))


@cache
def make_spec(workers, shards, deterministic, interval, epochs, stops_early):
    keys = {"batch_size": 2, "epochs": epochs, "eval": {"interval": 3}}
    if stops_early:
        keys |= {"epochs": 5, "eval": {"interval": 2}, "early_stopping": {"patience": 2}}
    keys["mode"] = {"optimizer_on": "workers", "deterministic": deterministic}
    keys["checkpoint"] = {"interval": interval, "keep": KEPT_CHECKPOINTS}
    spec = RunSpec(model="model.py", workers=workers, shards=shards, **keys)
    return spec, spec.to_json()


class SummingWorld(World):
    worker_kind, server_kind = Worker, Server
    fault_ticks, stop_ticks, epochs = 100, (5, 70), 2

    def __init__(self, seed, faults=ALL_FAULTS, ending=None):
        self.faults = faults
        super().__init__(seed, "synchronous", ending)
        self.checkpoints = {"origin": ORIGIN}
        self.loop_steps = self.random.random() < 0.5
        winds_up = self.loop_steps or self.random.random() < 0.5
        self.blueprint = Blueprint(parameters=(WEIGHT,), winds_up=winds_up)
        self.kept_steps, self.most_kept = self.random.randint(2, 4), 0
        self.audit = Audit(self)
        self._due = []
        """Calls that wait until they return True."""

    @property
    def trainers(self):
        return [node.trainer for node in self.nodes.values() if node.is_worker and node.trainer]

    def batch_seconds(self):
        return 2.0 if self.happens("slow_worker", 0.15) else 0.0

    def lanes(self):
        """The processes of a new worker."""
        return 1

    def transfer(self):
        """The seconds that a checkpoint takes to or from the coordinator."""
        return self.random.uniform(2, 8) if self.happens("slow_transfer", 0.15) else 0.0

    def drift_if_due(self, trainer):
        """It has just applied a step."""

    # What nodes tell the coordinator.

    def report(self, first, report):
        life = self.life
        if self.hears(first.name) and life.is_current(first.generation):
            if life.run.begun != first.generation:
                generations.began(life, report.beginning.step, report.beginning.worker)
            if report.HasField("ending"):
                ending = report.ending
                self.fired["lost"] += ending.lost
                generations.ended(life, ending.complete, ending.stopped, ending.lost)

    def report_exit(self, name, seat):
        if self.hears(name):
            seating.trainer_ended(self.life, seat, None, self.now)

    def store(self, session, order, saved):
        """False if the upload fails."""
        if not (self.hears(session.trainer.name) and self.life.is_current(session.generation)):
            return False
        self.fired["late_save"] += session.is_closed
        name = f"{session.generation}-{order.commit}"
        self.checkpoints[name] = saved
        progress = Progress(steps=len(saved.steps), frontier=saved.position.frontier)
        checkpoint = Checkpoint(name=name, files=[name], progress=progress)
        generations.checkpointed(self.life, checkpoint, order.commit, False, order.complete, False)
        return True

    def download(self, name, file):
        if self.hears(name) and file in list(self.checkpoints)[-KEPT_CHECKPOINTS:]:
            self.fired["load"] += 1
            return self.checkpoints[file]
        return None

    def see_off(self, node):
        """It has left in good order. Another takes its place, but not at once."""
        if self.nodes.get(node.name) is node:
            self.remove(node)
            self._after(self.random.uniform(0, 5), lambda: self._add(type(node)))

    # The schedule.

    def _make_spec(self, mode, workers, shards):
        deterministic, interval = self.random.random() < 0.3, self.random.choice([2, 5, None])
        stops_early = self.ending == "early_stopping"
        return make_spec(workers, shards, deterministic, interval, self.epochs, stops_early)

    def _first_nodes(self):
        """Often too few, so that those that join are of use."""
        workers, servers = (self.random.randint(1, n) for n in (4, self.spec.shards))
        return [Worker] * min(workers, self.spec.workers) + [Server] * servers

    def _stop(self):
        if not (self.cluster and self.run.state == State.RUNNING):
            return False
        if self.happens("loop_left", 0.5):
            for trainer in self.trainers[: self.random.randint(1, 4)]:
                trainer.leaves_its_loop = True
        else:
            steering.stop(self.life)
        return True

    def _coordinate(self, awake):
        self._due[:] = [call for call in list(self._due) if not call()]
        for node in awake:
            if node.is_leaving and node.name in self.attached:
                self.attached[node.name].leaving = True
        self.fired["paused"] += self.run.state == State.PAUSED
        shards = len(self.run.shards)
        super()._coordinate([node for node in awake if node.name in self.nodes])
        self.fired["spread"] += 0 < shards < self.spec.shards and not self.run.shards
        is_halted = self.run.state in (State.PAUSED, State.STOPPED)
        self.fired["halted_without_servers"] += is_halted and not self.cluster.servers

    def _after(self, seconds, call):
        at = self.now + seconds
        self._due.append(lambda: self.now >= at and (call() or True))

    def _inject(self, fault, node=None):
        workers = [node for node in self.nodes.values() if node.is_worker]
        servers = [node for node in self.nodes.values() if not node.is_worker]
        nodes = servers if "server" in fault else workers
        if not nodes:
            return None
        node = self.random.choice(nodes)
        match fault:
            case "kill_server" | "kill_worker":
                return super()._inject("kill", node)
            case "freeze_server":
                super()._inject("freeze", node)
            case "kill_workers":
                for node in workers:
                    self._kill(node)
            case "kill_servers":
                for turn, node in enumerate(servers):
                    self._after(turn * self.random.uniform(0, 5), lambda n=node: self._kill(n))
            case "kill_saver":
                self._add(Worker)
                self._due.append(lambda: self._spoil_save(fault))
                return None
            case "fail_upload":
                self._due.append(lambda: self._spoil_save(fault))
                return None
            case "stall":  # too briefly to be taken for dead
                node.frozen_until = self.now + self.random.uniform(3, 5.5)
            case "leave" | "server_leaves":
                node.is_leaving = True
            case "all_leave":
                for node in workers:
                    node.is_leaving = True
            case "dismiss" if self.cluster and self.run.staying:
                seating.dismiss(self.life, self.random.choice(self.run.staying), self.now)
            case _:
                return super()._inject(fault, node)
        self.fired[fault] += 1
        return None

    def _kill(self, node):
        if node.name in self.nodes:
            self.remove(node)
            self._add(type(node))

    def _spoil_save(self, fault):
        """False until there is one under way."""
        trainer = next((trainer for trainer in self.trainers if trainer.uploads), None)
        if trainer and fault == "kill_saver":
            self._kill(trainer.worker)
        elif trainer:
            trainer.uploads.popleft()[1].close()
        self.fired[fault] += bool(trainer)
        return bool(trainer)
