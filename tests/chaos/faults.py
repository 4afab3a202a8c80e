"""The faults of the chaos script: signals, sick workers and damaged checkpoints."""

import random
import signal
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import NamedTuple

import psutil

from tests.chaos.rig import SERVERS, WORKERS, frozen, is_gone
from tests.support.damage import cut_short, editing, flip_a_bit
from tests.support.waiting import wait_for

RECOVERED = 30
"""Batches by the others, which is more than they can have had in hand in any mode."""
LONG_FREEZE = 7.0
"""A long freeze lasts until its victim has been taken for dead."""
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}
IN_TRAINING = "gives nan", "is wild", "raises", "hangs"
ON_JOINING = "lacks a package", "sees half", "sees other contents"


def drop_a_shard(manifest):
    with editing(manifest) as fields:
        fields["shards"].pop()


DAMAGE = {
    "flip a bit in": (flip_a_bit, "shard-0.safetensors"),
    "cut short": (cut_short, "shard-0.safetensors"),
    "drop a shard from": (drop_a_shard, "manifest.json"),
}
KINDS = [
    *(
        (action, role)
        for action in SIGNALS
        for role in ("worker", "trainer", "server", "coordinator")
    ),
    *((ailment, "patient") for ailment in (*IN_TRAINING, *ON_JOINING)),
    *((damage, "checkpoint") for damage in DAMAGE),
]


class Fault(NamedTuple):
    action: str
    role: str
    pick: int
    """Chooses among the possible victims."""
    long: bool
    """A freeze lasts, and a sick worker is cured without being started again."""

    @property
    def kind(self):
        return f"worker {self.action}" if self.role == "patient" else f"{self.action} {self.role}"


def draw_faults(count, seed):
    """From shuffled decks, each of which has every kind once."""
    generator, faults = random.Random(seed), []
    while len(faults) < count:
        deck = generator.sample(KINDS, len(KINDS))
        faults += [Fault(*kind, generator.randrange(6), generator.random() < 0.25) for kind in deck]
    return faults[:count]


def victims(trial, role):
    """The services that can be hit now. None while an earlier fault has left no one to go on."""
    rig, info = trial.rig, trial.run.info()
    assert info.is_active, f"the run is {info.state}: {info.failure}"
    attached = rig.attached()
    busy = {visit.pid for visit in trial.visits()[-RECOVERED:]}
    trainers = {name: rig.trainer(name) for name in WORKERS if name in attached}
    training = [name for name, t in trainers.items() if t and t.pid in busy and not is_gone(t)]
    if not (training and info.servers and attached >= set(info.servers)):
        return []
    if role == "coordinator":
        return [role]
    if role == "checkpoint":  # the one whose death makes someone read it
        role = "trainer" if trial.spec.mode.workers_step else "server"
        return victims(trial, role) if _checkpoints(trial) else []
    if role == "server":
        return info.servers if len(attached & set(SERVERS)) > len(info.servers) else []
    if role == "patient":  # it takes two to outvote it
        return training if len(training) == len(WORKERS) and not info.benched else []
    return training if len(training) > 1 else []


def inflict(trial, fault, name):
    """Gives the pause, once the others are training again."""
    trainer = trial.rig.trainer(name) if name in WORKERS else None
    first, began = len(trial.visits()), time.monotonic()

    def others(since):
        return [v.time for v in trial.visits()[since:] if not trainer or v.pid != trainer.pid]

    def await_training():
        since = len(trial.visits())
        wait_for(lambda: len(others(since)) >= RECOVERED or not trial.run.last_seen.is_active)

    if fault.role == "patient":
        with _sick(trial, fault, name, trainer):
            await_training()
    elif fault.role == "checkpoint":
        _damage(trial, fault, trainer or trial.rig.process(name))
    elif fault.action == "freeze":
        with frozen([trainer] if fault.role == "trainer" else trial.rig.family(name)):
            await_training()
            if fault.long:
                time.sleep(max(began + LONG_FREEZE - time.monotonic(), 0))
    else:
        _end(trainer if fault.role == "trainer" else trial.rig.process(name), SIGNALS[fault.action])
        if fault.role == "coordinator":
            trial.rig.attached()  # returns once its successor answers
    await_training()
    moments = [began, *sorted(moment for moment in others(first) if moment > began)]
    return max((later - earlier for earlier, later in pairwise(moments)), default=0.0)


def _end(process, number=signal.SIGKILL):
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)
    wait_for(lambda: is_gone(process))


@contextmanager
def _sick(trial, fault, name, trainer):
    """The block begins once the worker hangs or has been benched. No other may be benched."""
    trial.sicken(name, fault.action)
    if fault.action in ON_JOINING:
        _end(trainer)
    if fault.action == "hangs":
        wait_for((trial.folder / f"{trainer.pid}.hung").exists)
    else:
        assert wait_for(trial.benched).keys() == {name}
    yield
    trial.sicken(name, None)
    if not fault.long:
        trial.rig.end(name)
    elif fault.action == "hangs":
        _end(trainer)


def _checkpoints(trial):
    """Oldest first."""
    folders = (trial.rig.state / "runs" / trial.run.id / "checkpoints").glob("*[0-9]")
    return sorted(folders, key=lambda folder: [int(part) for part in folder.name.split("-")])


def _damage(trial, fault, victim):
    """Training is held meanwhile, or a newer checkpoint would soon make the damage harmless."""
    harm, file = DAMAGE[fault.action]
    trial.move_gate(0)
    wait_for(trial.held)
    harm(_checkpoints(trial)[-1] / file)
    _end(victim)
    trial.open_gate()
