"""A cluster whose processes may be signalled, and runs that can be held at a chosen batch."""

import signal
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import rainband
from tests.support.transport import TRANSPORT
from tests.support.waiting import wait_for

EXTRA_SPEC = {"transport": TRANSPORT}
"""Keys for every run of the fault tests, the chaos script and the soak script."""

MODELS = Path(__file__).parents[1] / "support" / "models"
MODES = {
    "synchronous": {"type": "synchronous", "optimizer_on": "servers"},
    "summing": {"type": "synchronous", "optimizer_on": "workers"},
    "downpour": {"type": "downpour", "damping": "none"},
    "elastic": {"type": "elastic"},
    "averaging": {"type": "averaging"},
    "diloco": {"type": "diloco"},
}
WORKERS = ("worker-0", "worker-1", "worker-2")
GROUP_SIZE = 2
GROUP_MODES = ("summing", "elastic", "averaging", "diloco")
SERVERS = ("server-0", "server-1", "server-2")
SHARDS = len(SERVERS) - 1


class Rig:
    """By default three workers, servers for two shards, and a spare. What dies is started again."""

    cluster_class = rainband.LocalCluster
    extra_spec = EXTRA_SPEC

    def __init__(self, state=None, workers=WORKERS, servers=SERVERS, **options):
        self.notices, self.state, self.workers, self.servers = [], state, workers, servers
        self.cluster = self.cluster_class(
            len(workers), len(servers), state, on_notice=self.notices.append, **options
        )
        self.client = self.cluster.client()

    def close(self):
        self.client.close()
        self.cluster.close()

    def process(self, name):
        return psutil.Process(self.cluster.pids[name])

    def family(self, name):
        """The service and all that it started: for a worker, its spawner and then its trainer."""
        with suppress(psutil.NoSuchProcess):
            process = self.process(name)
            return [process, *process.children(recursive=True)]
        return []

    def trainer(self, worker):
        family = self.family(worker)
        return family[2] if len(family) > 2 else None

    def followers(self, worker):
        """The other processes of the group that this worker heads."""
        return self.family(worker)[3:]

    def attached(self):
        return {node.name for node in self.client.nodes()}

    def await_whole(self, timeout=60):
        wait_for(lambda: self.attached() == {*self.workers, *self.servers}, timeout, 0.1)

    def end(self, name, number=signal.SIGKILL):
        """Signals a service, and gives the process that takes its place."""
        old = self.process(name)
        old.send_signal(number)
        return self.successor(name, old)

    def successor(self, name, old):
        wait_for(lambda: self.cluster.pids[name] != old.pid)
        return self.process(name)

    @contextmanager
    def down(self, name, number=signal.SIGKILL):
        """Ends a service, and stops its successor from starting up until the block is left."""
        with frozen([self.end(name, number)]):
            yield


@contextmanager
def frozen(processes):
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in reversed(processes):  # an agent would kill a trainer that it found stopped
            with suppress(psutil.NoSuchProcess):
                process.resume()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


class Visit(NamedTuple):
    time: float
    pid: int
    batch: int


class Trial:
    """One run of a model file that calls `steering.visit`, held at batch 0 to begin with."""

    def __init__(self, rig, folder, model, batches, *, batch_size=4, params=None, **spec):
        self.rig, self.folder, self.batches = rig, folder, batches
        self.samples = batches * batch_size
        self.events = []
        self.run = None
        self._visits, self._log_offset = [], 0
        folder.mkdir(parents=True)
        (folder / "batches.log").touch()
        self.move_gate(0)
        own = {"folder": str(folder), "samples": self.samples, "batch_size": batch_size}
        usual = {"workers": len(WORKERS), "shards": SHARDS, "checkpoint": {"interval": 5}}
        self.spec = rainband.RunSpec(
            model=MODELS / model,
            params=own | (params or {}),
            batch_size=batch_size,
            shuffle=False,
            **usual | spec,
        ).replace(getattr(rig, "extra_spec", EXTRA_SPEC))

    def start(self, run=None):
        """Submits the run, or follows one that was submitted with `spec`."""
        self.run = run or self.rig.client.submit(self.spec)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        return self

    def _watch(self):
        with suppress(rainband.RainbandError):  # the cluster was closed under a run that hung
            for event in self.run.watch():
                if event.kind != "progress":
                    self.events.append(event)

    def told(self, kind, text="", node=""):
        return [e for e in self.events if e.kind == kind and text in e.text and node in e.node]

    @contextmanager
    def expecting(self, kind, text="", node=""):
        """The block must bring about a new event of this description."""
        before = len(self.told(kind, text, node))
        yield
        wait_for(lambda: len(self.told(kind, text, node)) > before)

    def visits(self):
        """Every batch that has been computed, whether or not it counted."""
        with (self.folder / "batches.log").open("rb") as log:
            log.seek(self._log_offset)
            for line in log.read().split(b"\n")[:-1]:
                self._log_offset += len(line) + 1
                time, pid, batch = line.split()
                self._visits.append(Visit(float(time), int(pid), int(batch)))
        return self._visits

    def sicken(self, worker, ailment):
        """With one of those in `ailing.py`, or with None to cure it."""
        (self.folder / "ailment.new").write_text(ailment or "")
        (self.folder / "ailment.new").replace(self.folder / f"{self.rig.process(worker).pid}.ails")

    def suspended(self):
        return {failure.node: failure for failure in self.run.info().benched}

    def move_gate(self, batch):
        self.gate = batch
        (self.folder / "gate.new").write_text(str(batch))
        (self.folder / "gate.new").replace(self.folder / "gate")

    def open_gate(self):
        self.move_gate(sys.maxsize)

    def held(self):
        """The trainers that wait at the gate with a batch in hand, by their workers' names."""
        pids = {int(path.stem) for path in self.folder.glob(f"*.held-{self.gate}")}
        trainers = {name: self.rig.trainer(name) for name in self.rig.workers if pids}
        return {n: t for n, t in trainers.items() if t and t.pid in pids and not is_gone(t)}

    def advance(self, batch, trainers=1):
        """Trains up to this batch, and gives the trainers once so many are held there."""
        assert batch < self.batches
        self.move_gate(batch)

        def arrived():
            assert self.run.last_seen.is_active, self.run.last_seen
            held = self.held()
            return len(held) >= trainers and held

        return wait_for(arrived)

    def outcome(self, timeout=60):
        """A run hangs if it gets no further for `timeout` seconds."""
        self.open_gate()
        furthest, info = -1, self.run.info()
        while self._watcher.is_alive() and info.steps > furthest:
            furthest = info.steps
            self._watcher.join(timeout)
            info = self.run.info()
        info = self.run.info()
        assert not info.is_active, f"the run hangs at step {info.steps}: {info.reason}"
        return info

    def finish(self):
        info = self.outcome()
        assert info.state == "completed", info.failure
        assert (info.samples, info.skipped) == (self.samples, 0)
        return info


class CountingTrial(Trial):
    """In the gradient modes the rate undoes the mean, so each weight ends as its sample's count."""

    def __init__(self, rig, folder, mode, batches, *, batch_size=4, model="counting.py", **spec):
        self.mode, spec["mode"] = MODES[mode]["type"], MODES[mode]
        processes = spec.get("workers", len(WORKERS)) * spec.get("processes_per_worker", 1)
        in_a_step = processes if self.mode == "synchronous" else 1
        spec["solver"] = {"type": "sgd", "lr": batch_size * in_a_step}
        super().__init__(rig, folder, model, batches, batch_size=batch_size, **spec)

    def miscounted(self):
        """By sample. Replicas are blended, so their counts show only that a sample is not lost."""
        counts = enumerate(self.run.state_dict()["counts"].tolist())
        if self.mode in ("synchronous", "downpour"):
            return {sample: count for sample, count in counts if not abs(count - 1) < 1e-3}
        return {sample: count for sample, count in counts if not count > 0}
