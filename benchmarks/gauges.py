"""One contestant's turn in a scene, and the figures that it gives: one for each stretch."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import bare_peer
import journal
import links
import peers
import server_clock
import sleeping_model
import timing
import torchft_peer
import workload
from scene import Contestant, Gauge, Ours, Scene
from stage import Stage

_DDP_WARMUP = 2
"""It rebuilds its buckets in the second step."""


@dataclass(frozen=True)
class Turn:
    scene: Scene
    contestant: Contestant
    stage: Stage
    params: dict

    @property
    def job(self) -> peers.Job:
        scene, name, places = self.scene, self.contestant.name, self.stage.places
        warmup, steps = scene.warmup, scene.steps
        if scene.ddp_steps and name.startswith("ddp"):
            warmup, steps = _DDP_WARMUP, scene.ddp_steps
        hosts, workers = places.workers if places else (), self.stage.layout.workers
        return peers.Job(
            name, self.params, warmup + steps, warmup, hosts, workers, stretches=scene.stretches
        )

    def train(self, steps: int, **defaults: object) -> list[timing.Point]:
        """Rainband's run."""
        assert isinstance(self.contestant, Ours)
        spec, settings = {**defaults, **self.contestant.spec}, self.stage.options.settings
        return self.stage.cluster.progress(self.params, steps, spec, settings)

    def with_params(self, **params: object) -> "Turn":
        return replace(self, params=self.params | params)


def speed(turn: Turn) -> list[float]:
    """Samples a second."""
    job = turn.job
    if isinstance(turn.contestant, Ours) and turn.contestant.runs_ddp_script:
        return job.speeds(_ddp_script(turn))
    if isinstance(turn.contestant, Ours):
        return timing.speeds(turn.train(job.steps), job.warmup, job.stretches)
    if job.peer == "torchft":
        return [torchft_peer.run(job, turn.stage.places)]
    return peers.measure(job)


def _ddp_script(turn: Turn) -> list[float]:
    """The moments at which its ranks finished their steps."""
    job, cluster = turn.job, turn.stage.cluster
    params = turn.params | {"marks": timing.marks(job.warmup, job.steps, job.stretches)}
    script = {"model": None, "torchrun": str(Path(__file__).resolve().with_name("ddp_script.py"))}
    script |= {"args": [json.dumps(params), job.steps], "max_steps": None, "max_restarts": 0}
    scratch = {"scratch": params["scratch"]}
    cluster.train(scratch, job.steps, script | turn.contestant.spec, turn.stage.options.settings)
    files = Path(params["scratch"]).glob("finished-*.json")
    return [moment for file in files for moment in json.loads(file.read_text())]


def computing(turn: Turn) -> list[float]:
    """Samples a second as workers begin them. A replica mode reports its steps only in bursts."""
    turn = turn.with_params(journal=True)
    if isinstance(turn.contestant, Ours):
        turn.train(turn.job.steps)
    else:
        peers.measure(turn.job)
    begun = [entry.moment for entry in journal.read(turn.params["scratch"])]
    if len(begun) != turn.job.steps * turn.job.workers:
        raise RuntimeError(f"{turn.contestant.label} did not compute each batch once")
    return turn.job.speeds(begun)


def server_cpu(turn: Turn) -> list[float]:
    """Seconds a step."""
    # A step's last reading is taken as the next one begins.
    job = replace(turn.job, steps=turn.job.steps + 1)
    if isinstance(turn.contestant, Ours):
        pid = turn.stage.cluster.services["ps-0"].process.pid
        turn.with_params(server_pid=pid).train(job.steps)
    else:
        bare_peer.run(job, turn.stage.places.servers[0])
    return [server_clock.seconds_a_step(turn.params["scratch"], job.workers, job.warmup)]


def hidden(turn: Turn) -> list[float]:
    """The share of the transfer that a backward pass hides, if it sleeps for as long in all."""
    warmup, steps, layout = turn.scene.warmup, turn.scene.steps, turn.stage.layout
    sleep = sleeping_model.BYTES / links.payload_rate(layout.link, layout.mtu)

    def step_seconds(seconds_asleep: float) -> float:
        """In a run of its own, since a change of pace would move batches between workers."""
        with tempfile.TemporaryDirectory() as scratch:
            own = replace(turn, params={"scratch": scratch, "sleep": seconds_asleep})
            points = own.train(warmup + steps, **sleeping_model.SPEC, solver=workload.ADAMW.solver)
        return (points[-1].seconds - points[warmup - 1].seconds) / steps

    awake, asleep = step_seconds(0), step_seconds(sleep)
    print(f"  a step: {awake:.3f} s, or {asleep:.3f} s with {sleep:.3f} s asleep", file=sys.stderr)
    return [(awake + sleep - asleep) / min(awake, sleep)]


@dataclass(frozen=True)
class Method:
    measure: Callable[[Turn], list[float]]
    show: Callable[[float], str]


METHODS = {
    Gauge.SPEED: Method(speed, "{:,.1f} samples/s".format),
    Gauge.COMPUTING: Method(computing, "{:,.1f} samples/s".format),
    Gauge.SERVER_CPU: Method(server_cpu, "{:.3f} CPU s a step".format),
    Gauge.HIDDEN: Method(hidden, "{:.0%} hidden".format),
}
