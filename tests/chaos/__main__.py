"""Random faults against runs that count their samples: none may be lost, and no run may hang.

Nor may a run go back behind a finished step, unless a process that held it was killed.
A fault's pause is the longest time in which none of the other workers computed a batch.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from statistics import median

from tests.chaos.faults import CUTS, IN_GROUPS, KINDS, draw_faults
from tests.chaos.network import NEEDS, can_cut
from tests.chaos.rig import GROUP_MODES, MODES, SHARDS
from tests.chaos.series import Series, leave_signals_to_parent

LONGEST_SERIES = 25
TARGETS = {"kill worker": 0.5, "freeze worker": 10.0, "kill server": 5.0}


def plan(options, folder):
    """The same for any number of jobs, so that a series can be played again alone."""
    group_modes = [mode for mode in options.modes if mode in GROUP_MODES]
    grouped = round(options.faults * options.groups) if group_modes else 0
    kinds = KINDS + CUTS if options.cuts else KINDS
    single = draw_faults(options.faults - grouped, options.seed, kinds)
    # A group's workers share a network namespace, so these series have no cuts.
    in_groups = draw_faults(grouped, options.seed, KINDS + 3 * IN_GROUPS)
    parts = [(*part, options.cuts, False) for part in deal(single, options.modes)]
    parts += [(*part, False, True) for part in deal(in_groups, group_modes)]
    return [
        Series(number, mode, share, folder / f"series-{number}", on_network, has_groups)
        for number, (mode, share, on_network, has_groups) in enumerate(parts)
        if not options.only or number in options.only
    ]


def deal(faults, modes):
    """A mode and its faults, for each series."""
    if not faults:
        return []
    rounds = math.ceil(len(faults) / len(modes) / LONGEST_SERIES)
    size = math.ceil(len(faults) / len(modes) / rounds)
    return zip(cycle(modes), (faults[at : at + size] for at in range(0, len(faults), size)))


def report(pauses):
    """True if every target is met."""
    print(f"\n{'pause, in seconds':40}{'faults':>7}{'median':>8}{'worst':>8}{'target':>8}")
    met = True
    for kind, seconds in sorted(pauses.items()):
        line = f"{kind:40}{len(seconds):7}{median(seconds):8.2f}{max(seconds):8.2f}"
        if target := TARGETS.get(kind):
            line += f"{target:8.2f}  {'met' if max(seconds) < target else 'MISSED'}"
            met &= max(seconds) < target
        print(line)
    return met


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument(
        "--groups", type=float, default=0.25, help="the share of the faults that hit groups"
    )
    parser.add_argument("--jobs", type=int, default=1, help="rigs that run side by side")
    parser.add_argument("--only", type=int, nargs="+", metavar="SERIES", help="skip the others")
    parser.add_argument(
        "--no-cuts", dest="cuts", action="store_false", help="stay on loopback, which needs no root"
    )
    options = parser.parse_args()
    if min(options.faults, options.jobs) < 1:
        parser.error("--faults and --jobs must be 1 or more")
    if not 0 <= options.groups <= 1:
        parser.error("--groups must be between 0 and 1")
    if options.cuts and not can_cut():
        sys.exit(f"Cuts need {NEEDS}. For the other faults alone, add --no-cuts.")
    return options


def main():
    options = parse_options()
    folder = Path(tempfile.mkdtemp(prefix="rainband-chaos-"))
    if not (planned := plan(options, folder)):
        folder.rmdir()
        sys.exit(f"there is no series {options.only[0]}")
    print(f"seed {options.seed}, {SHARDS} shards and a spare; a failure leaves logs in {folder}")
    began, pauses = time.monotonic(), defaultdict(list)
    with multiprocessing.get_context("spawn").Pool(options.jobs, leave_signals_to_parent) as pool:
        played = pool.map(Series.play, planned, chunksize=1)
        pool.close()  # or they would get SIGTERM as they exit
        pool.join()
    for kind, seconds in (pause for series in played for pause in series.pauses):
        pauses[kind].append(seconds)
    met, failed = report(pauses), [series for series in played if series.failure]
    total = f"{sum(map(len, pauses.values()))} faults in {time.monotonic() - began:.0f} s"
    for series in failed:
        print(f"\nseries {series.number} ({series.title}) failed at {series.latest}")
        print(f"{series.failure}\n  the services' logs: {series.folder}/state/logs")
        print(f"  the runs' events and journals: {series.folder}/run-*")
        print(f"  to play it again, add --only {series.number}")
    if failed:
        sys.exit(
            f"\nseed {options.seed}: {len(failed)} of {len(played)} series failed, after {total}"
        )
    folder.rmdir()
    print(f"\nseed {options.seed}, {total}: none lost, none hung, no finished step taken twice")
    if not met:
        sys.exit("a pause missed its target")


if __name__ == "__main__":
    main()
