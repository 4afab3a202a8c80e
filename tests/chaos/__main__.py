"""Random faults against runs that count their samples: none may be lost, and no run may hang.

A fault's pause is the longest time in which none of the other workers computed a batch.
"""

import argparse
import math
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from itertools import cycle, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.chaos.rig import MODES, SERVERS, SHARDS, WORKERS, CountingTrial, Rig, frozen, is_gone
from tests.support.waiting import wait_for

BATCHES_PER_FAULT = 240
RESERVE = 900
"""No fault starts with fewer batches left, so that the run outlasts the longest one."""
PACE = 0.03
RECOVERED = 30
"""Batches by the others, which is more than they can have had in hand in any mode."""
LONG_FREEZE = 7.0
"""One freeze in four lasts until its victim has been taken for dead."""
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}
ROLES = ("worker", "trainer", "server", "coordinator")
TARGETS = {"kill worker": 0.5, "freeze worker": 10.0, "kill server": 5.0}


class Fault(NamedTuple):
    action: str
    role: str
    pick: int
    """Chooses among the possible victims."""
    long: bool

    @property
    def kind(self):
        return f"{self.action} {self.role}"


def draw_faults(count, seed):
    """From shuffled decks, so that any twelve in a deck cover every kind."""
    generator, faults = random.Random(seed), []
    while len(faults) < count:
        deck = [(action, role) for action in SIGNALS for role in ROLES]
        generator.shuffle(deck)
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
    if role == "server":
        return info.servers if len(attached & set(SERVERS)) > len(info.servers) else []
    return training if len(training) > 1 else []


def inflict(trial, fault, name):
    """Gives the pause, once the others are training again."""
    rig = trial.rig
    trainer = rig.trainer(name) if name in WORKERS else None
    process = trainer if fault.role == "trainer" else rig.process(name)
    first = len(trial.visits())
    began = time.monotonic()

    def others(since):
        return [v.time for v in trial.visits()[since:] if not trainer or v.pid != trainer.pid]

    def await_training():
        since = len(trial.visits())
        wait_for(lambda: len(others(since)) >= RECOVERED or not trial.run.last_seen.is_active)

    if fault.action == "freeze":
        with frozen([trainer] if fault.role == "trainer" else rig.family(name)):
            await_training()
            if fault.long:
                time.sleep(max(began + LONG_FREEZE - time.monotonic(), 0))
    else:
        process.send_signal(SIGNALS[fault.action])
        wait_for(lambda: is_gone(process))
        if fault.role == "coordinator":
            rig.attached()  # returns once its successor answers
    await_training()
    moments = [began, *sorted(moment for moment in others(first) if moment > began)]
    return max((later - earlier for earlier, later in pairwise(moments)), default=0.0)


def disturb(trial, faults, pauses):
    """Inflicts as many of the faults as the run has room for, and says how many that was."""
    trial.start().advance(0)
    trial.open_gate()
    done = 0
    for fault in faults:
        names = wait_for(lambda fault=fault: is_late(trial) or victims(trial, fault.role))
        if is_late(trial):
            break
        name = names[fault.pick % len(names)]
        print(f"  {fault.kind:22}{name:13}", end="", flush=True)
        pauses[fault.kind].append(inflict(trial, fault, name))
        print(f"{pauses[fault.kind][-1]:6.2f} s", flush=True)
        done += 1
    (trial.folder / "hurry").touch()
    trial.finish()
    wrong = trial.miscounted()
    assert not wrong, f"{len(wrong)} samples are miscounted, such as {list(wrong.items())[:5]}"
    return done


def is_late(trial):
    return any(visit.batch > trial.batches - RESERVE for visit in trial.visits())


def report(pauses):
    """True if every target is met."""
    print(f"\n{'pause, in seconds':22}{'faults':>7}{'median':>8}{'worst':>8}{'target':>8}")
    met = True
    for kind, seconds in sorted(pauses.items()):
        line = f"{kind:22}{len(seconds):7}{median(seconds):8.2f}{max(seconds):8.2f}"
        if target := TARGETS.get(kind):
            line += f"{target:8.2f}  {'met' if max(seconds) < target else 'MISSED'}"
            met &= max(seconds) < target
        print(line)
    return met


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    faults = draw_faults(options.faults, options.seed)
    share = math.ceil(len(faults) / len(options.modes))
    folder, pauses = Path(tempfile.mkdtemp(prefix="rainband-chaos-")), defaultdict(list)
    print(f"seed {options.seed}, {SHARDS} shards and a spare; a failure leaves logs in {folder}")
    began = time.monotonic()
    with closing(Rig(folder / "state")) as rig:
        for number, mode in enumerate(cycle(options.modes)):
            if not faults:
                break
            print(mode, flush=True)
            keys = {"batch_size": 1, "params": {"pace": PACE}, "checkpoint": {"interval": 25}}
            batches = RESERVE + BATCHES_PER_FAULT * (min(share, len(faults)) + 1)
            trial = CountingTrial(rig, folder / f"run-{number}", mode, batches, **keys)
            del faults[: disturb(trial, faults[:share], pauses)]
    print(f"\n{options.faults} faults in {time.monotonic() - began:.0f} s: none lost, none hung")
    if not report(pauses):
        sys.exit("a pause missed its target")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
