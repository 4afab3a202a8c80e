"""The faults of the chaos script: signals, sick workers, damaged checkpoints and cut links."""

import math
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
"""A long freeze lasts at least until its victim has been taken for dead."""
SHORTEST, LONGEST = 2.0, 60.0
"""Of a cut, in seconds."""
PATIENCE = 180
"""TCP tries ever more rarely during a cut, and a suspended worker is too."""
POLL = 0.1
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
IN_GROUPS = [(action, role) for action in SIGNALS for role in ("follower", "companion")]
"""Of a group's second process, and of the worker that lends it its device."""
CUTS = [
    (action, role)
    for action in ("cut", "half-cut")
    for role in (
        *("coordinator", "worker", "server"),
        *("coordinator-worker", "coordinator-server", "worker-server", "server-server"),
    )
]
"""Of one service from all others, or of a pair. A half-cut drops packets in one direction only."""


class Fault(NamedTuple):
    action: str
    role: str
    pick: int
    """Chooses among the possible victims."""
    long: bool
    """A freeze lasts, and a sick worker is cured without being started again."""
    seconds: float
    """Of a cut, or of a freeze that lasts."""
    inward: bool
    """A half-cut drops what is sent to its first victim, and not what that one sends."""

    @property
    def kind(self):
        return f"worker {self.action}" if self.role == "patient" else f"{self.action} {self.role}"

    @property
    def is_cut(self):
        return (self.action, self.role) in CUTS

    @property
    def held_seconds(self):
        """For which it lasts, whatever the run does."""
        if self.action == "freeze" and self.long:
            return max(self.seconds, LONG_FREEZE)
        return self.seconds if self.is_cut else 0.0

    def describe(self, names):
        if self.is_cut:
            arrow = "<->" if self.action == "cut" else "<-" if self.inward else "->"
            first, second, *_ = *names, "all"
            names = [first, arrow, second]
        return " ".join(names) + (f", {self.held_seconds:.0f} s" if self.held_seconds else "")


def draw_faults(count, seed, kinds):
    """From shuffled decks, each of which has every kind once."""
    generator, faults = random.Random(seed), []

    def draw(kind):
        pick, long, inward = generator.randrange(6), generator.random() < 0.25, generator.random()
        seconds = math.exp(generator.uniform(math.log(SHORTEST), math.log(LONGEST)))
        return Fault(*kind, pick, long, seconds, inward < 0.5)

    while len(faults) < count:
        faults += map(draw, generator.sample(kinds, len(kinds)))
    return faults[:count]


def await_victims(trial, fault):
    """Gives their names, or None if the run has ended. Batches are at their usual pace by then."""
    names = None
    while trial.run.last_seen.is_active and not names:
        with slowed(trial):
            _await(trial, f"a victim for {fault.kind}", lambda: _choose(trial, fault))
        _await_visits(trial, RECOVERED)
        names = _choose(trial, fault)
    return names


def _await_visits(trial, count):
    enough = len(trial.visits()) + count
    _await(trial, "training to go on", lambda: len(trial.visits()) >= enough)


def _choose(trial, fault):
    """The names of its victim or its two victims, or none if it cannot be inflicted yet."""
    names = []
    for role in fault.role.split("-"):
        if not (possible := victims(trial, role)):
            return []
        # A run may be down to one server, and then the second is an idle one.
        possible = [n for n in possible if n not in names] or [n for n in SERVERS if n not in names]
        names.append(possible[fault.pick % len(possible)])
    return names


def victims(trial, role):
    """The services that can be hit now. None while an earlier fault has left no one to go on."""
    rig, info = trial.rig, trial.run.info()
    if not info.is_active:
        return []
    attached = rig.attached()
    training = [name for name in _training(trial, -RECOVERED) if name in attached]
    if not (training and info.servers and attached >= set(info.servers)):
        return []
    if role == "coordinator":
        return [role]
    if role == "checkpoint":  # the one whose death makes someone read it
        role = "trainer" if trial.spec.mode.workers_step else "server"
        return victims(trial, role) if _checkpoints(trial) else []
    if role == "server":
        return info.servers if len(attached & set(SERVERS)) > len(info.servers) else []
    if role == "follower":  # which goes by the name of its group's first worker
        return [name for name in training if rig.followers(name)] if training[1:] else []
    if role == "companion":
        return [name for first, *rest in info.groups if first in training for name in rest]
    if role == "patient":  # it takes two to outvote it
        return training if len(training) == len(WORKERS) and not info.benched else []
    return training if len(training) > 1 else []


def _training(trial, since):
    """The workers whose present trainers have computed a batch since that visit."""
    busy = {visit.pid for visit in trial.visits()[since:]}
    trainers = {name: trial.rig.trainer(name) for name in trial.rig.workers}
    return [name for name, t in trainers.items() if t and t.pid in busy and not is_gone(t)]


def inflict(trial, fault, names):
    """Gives the pause, once the others are training again."""
    rig, name = trial.rig, names[0]
    heads = {each: group[0] for group in trial.run.info().groups for each in group}
    worker = next((heads.get(each, each) for each in names if each in rig.workers), None)
    trainer, followers = (rig.trainer(worker), rig.followers(worker)) if worker else (None, [])
    own = {process.pid for process in (trainer, *followers) if process}
    process = {"trainer": trainer, "follower": next(iter(followers), None)}.get(fault.role)
    servers_hold_state = not trial.spec.mode.workers_step
    first, began = len(trial.visits()), time.monotonic()

    def others(since):
        return [v.time for v in trial.visits()[since:] if v.pid not in own]

    def await_training():
        since = len(trial.visits())
        _await(trial, "training to go on", lambda: len(others(since)) >= RECOVERED)

    if fault.action == "kill" or fault.role in ("patient", "checkpoint"):
        trial.killed |= own
    restores = len(trial.told("notice", "continuing from"))
    if fault.role == "patient":
        with _sick(trial, fault, name, trainer):
            await_training()
    elif fault.role == "checkpoint":
        _damage(trial, fault, trainer or rig.process(name))
    elif fault.is_cut:
        _cut(trial, fault, names)
    elif fault.action == "freeze":
        with (
            slowed(trial, fault.held_seconds),
            frozen([process] if process else rig.family(name)),
        ):
            if fault.role == "server" and servers_hold_state:  # the run waits for what it holds
                time.sleep(fault.held_seconds or LONG_FREEZE)
            else:
                await_training()
                time.sleep(max(began + fault.held_seconds - time.monotonic(), 0))
    else:
        _end(process or rig.process(name), SIGNALS[fault.action])
        if fault.role == "coordinator":
            rig.attached()  # returns once its successor answers
    destroys_steps = servers_hold_state and name in SERVERS and fault.action in ("kill", *DAMAGE)
    if destroys_steps:
        _await(trial, "a rollback", lambda: len(trial.told("notice", "continuing from")) > restores)
    await_training()
    moments = [began, *sorted(moment for moment in others(first) if moment > began)]
    if destroys_steps:
        _await_everyone(trial, _training(trial, first))
        trial.excuse()
    elif fault.is_cut or fault.action == "freeze":
        # What the coordinator makes of a node's return must not be put down to the next fault.
        with slowed(trial):
            rig.await_whole(PATIENCE)
            steps = trial.run.info().steps
            _await(
                trial, "the coordinator to hear of a step", lambda: trial.run.info().steps != steps
            )
    return max((later - earlier for earlier, later in pairwise(moments)), default=0.0)


def _await(trial, what, condition):
    deadline = time.monotonic() + PATIENCE
    while trial.run.last_seen.is_active and not condition():
        assert time.monotonic() < deadline, (
            f"waited {PATIENCE} s for {what}; the run says: {trial.run.info().reason!r}"
        )
        time.sleep(POLL)


def _await_everyone(trial, workers):
    """Until none of them can have a batch in hand from before now."""
    for _ in range(2):
        since = len(trial.visits())
        _await(trial, f"{workers} to train", lambda s=since: {*workers} <= {*_training(trial, s)})


@contextmanager
def slowed(trial, is_wanted=True):
    """Batches take longer meanwhile, since a long wait would use up the run and the CPUs."""
    if is_wanted:
        (trial.folder / "slow").touch()
    yield
    (trial.folder / "slow").unlink(missing_ok=True)


def _cut(trial, fault, names):
    rig, training = trial.rig, _training(trial, -RECOVERED)
    ends = names[:1], names[1:] or list(rig.hosts)
    with slowed(trial):
        with rig.cut(*(reversed(ends) if fault.inward else ends), both_ways=fault.action == "cut"):
            time.sleep(fault.seconds)
        _await_everyone(trial, training)


def _end(process, number=signal.SIGKILL):
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)
    wait_for(lambda: is_gone(process))


@contextmanager
def _sick(trial, fault, name, trainer):
    """The block begins once the worker hangs or has been suspended. No other may be suspended.

    A group falls sick as a whole, since after a failure another of its workers becomes the first.
    """
    patients = next((group for group in trial.run.info().groups if name in group), [name])
    for patient in patients:
        trial.sicken(patient, fault.action)
    if fault.action in ON_JOINING:
        _end(trainer)
    if fault.action == "hangs":
        wait_for((trial.folder / f"{trainer.pid}.hung").exists)
    else:
        assert wait_for(trial.suspended).keys() <= set(patients)
    yield
    for patient in patients:
        trial.sicken(patient, None)
    if not fault.long:
        for patient in patients:
            trial.rig.end(patient)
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
