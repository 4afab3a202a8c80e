"""Random faults against runs that count their samples: none may be lost, and no run may hang.

A fault's pause is the longest time in which none of the other workers computed a batch.
"""

import argparse
import math
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from itertools import cycle
from pathlib import Path
from statistics import median

from tests.chaos.faults import draw_faults, inflict, victims
from tests.chaos.rig import MODES, SHARDS, CountingTrial, Rig
from tests.support.waiting import wait_for

BATCHES_PER_FAULT = 240
RESERVE = 900
"""No fault starts with fewer batches left, so that the run outlasts the longest one."""
PACE = 0.03
KEYS = {
    "model": "ailing.py",
    "batch_size": 1,
    "params": {"pace": PACE},
    "checkpoint": {"interval": 25},
}
TARGETS = {"kill worker": 0.5, "freeze worker": 10.0, "kill server": 5.0}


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
        print(f"  {fault.kind:30}{name:13}", end="", flush=True)
        pauses[fault.kind].append(inflict(trial, fault, name))
        print(f"{pauses[fault.kind][-1]:6.2f} s", flush=True)
        done += 1
    (trial.folder / "hurry").touch()
    trial.finish()
    print(f"  it met {len(trial.told('notice', 'damaged'))} damaged checkpoints", flush=True)
    wrong = trial.miscounted()
    assert not wrong, f"{len(wrong)} samples are miscounted, such as {list(wrong.items())[:5]}"
    return done


def is_late(trial):
    return any(visit.batch > trial.batches - RESERVE for visit in trial.visits())


def report(pauses):
    """True if every target is met."""
    print(f"\n{'pause, in seconds':30}{'faults':>7}{'median':>8}{'worst':>8}{'target':>8}")
    met = True
    for kind, seconds in sorted(pauses.items()):
        line = f"{kind:30}{len(seconds):7}{median(seconds):8.2f}{max(seconds):8.2f}"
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
            batches = RESERVE + BATCHES_PER_FAULT * (min(share, len(faults)) + 1)
            trial = CountingTrial(rig, folder / f"run-{number}", mode, batches, **KEYS)
            del faults[: disturb(trial, faults[:share], pauses)]
    print(f"\n{options.faults} faults in {time.monotonic() - began:.0f} s: none lost, none hung")
    if not report(pauses):
        sys.exit("a pause missed its target")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
