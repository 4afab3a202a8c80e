"""The share of their time in which four workers compute, on 20 Mbit/s links to one server.

The model is M, of 7.4 MB. A batch takes 0.175 s, most of which is a sleep that stands for an
accelerator. Exchanges are `int8`, and come every 30 steps unless they are automatic. Each batch
counts for as long as it takes in a plain loop, and the first quarter of the run is left out.

Needs root, Debian's `iproute2` and `dataset-fashion-mnist`, and for the `distant` cases its
`procps`, `vde-switch` and `vde-wirefilter`. The exit status is 1 if a target is missed.

    python benchmarks/slow_links.py [--list] [--steps N] [--set KEY=VALUE] [CASE ...]
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

import contestant
import journal
import layouts
import links
import peers
import torchft_peer
import workload

BATCH_SECONDS = 0.175
PERIOD = 30
WORKERS = layouts.FOUR_ON_TWENTY_MEGABIT.workers
MODES = {
    "diloco": {"type": "diloco", "sync_freq": PERIOD},
    "diloco-auto": {"type": "diloco"},
    "elastic": {"type": "elastic", "sync_freq": PERIOD},
    "averaging": {"type": "averaging", "sync_freq": PERIOD},
}
CONTESTANTS = [*MODES, "torchft"]
_STEPS = 8 * PERIOD
_FEWER_STEPS = {"averaging": 4 * PERIOD, "torchft": 4 * PERIOD}
"""Their rounds are slow and all alike. A quarter of the run is still a whole number of them."""


@dataclass(frozen=True)
class Scene:
    target: float
    """For `diloco`."""
    round_trip_ms: int = 0
    slowdown: int = 1
    """One worker's batches take so many times as long."""


SCENES = {
    "plain": Scene(0.90),
    "distant": Scene(0.85, round_trip_ms=100),
    "straggler": Scene(0.85, slowdown=3),
}
CASES = [f"{scene}/{name}" for scene in SCENES for name in CONTESTANTS]


def plain_batch_seconds(params: dict) -> float:
    """In as many loops as there are workers, all at once, that exchange nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        job = peers.Job("limit", params | {"scratch": scratch}, 24, 4, local_workers=WORKERS)
        return WORKERS * workload.recipe(params).batch_size / peers.run(job)


def computing(entries: list[journal.Entry], steps: int, seconds: dict[str, float]) -> float:
    """`seconds` are a batch's, by its kind. Batches that were computed twice count once."""
    first, *counted = entries[len(entries) // 4 - 1 :]
    useful = min(steps * WORKERS / len(entries), 1)
    busy = useful * sum(seconds[entry.kind] for entry in counted)
    return busy / WORKERS / (counted[-1].moment - first.moment)


def play(
    scene: Scene, names: list[str], params: dict, batch_seconds: float, args: argparse.Namespace
) -> Iterator[tuple[str, int, float]]:
    """Each contestant's steps, and the share of the time in which its workers computed."""
    seconds = {"batch": batch_seconds, "slow-batch": scene.slowdown * batch_seconds}
    if scene.slowdown > 1:
        params = params | {"delay": seconds["slow-batch"] - batch_seconds}
    layout = replace(layouts.FOUR_ON_TWENTY_MEGABIT, round_trip_ms=scene.round_trip_ms)
    with ExitStack() as stack:
        places = stack.enter_context(layout.build())
        if set(names) & set(MODES):
            cluster = stack.enter_context(contestant.on_hosts(places))
        for name in names:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            steps, own = args.steps or _FEWER_STEPS.get(name, _STEPS), params | {"scratch": scratch}
            if name in MODES:
                spec = {"mode": MODES[name], "compression": "int8"}
                cluster.train(own, steps, spec, args.set)
                print(Path(scratch, "train.log").read_text(), file=sys.stderr)
            else:
                job = peers.Job("torchft-diloco", own, steps, 0, places.workers)
                with torchft_peer.training(job, places, min_workers=WORKERS) as workers:
                    torchft_peer.wait(workers)
            yield name, steps, computing(journal.read(scratch), steps, seconds)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="a name or glob; default: all")
    parser.add_argument("--list", action="store_true", help="show the cases and run nothing")
    parser.add_argument("--steps", type=int, help="in place of each case's own 120 or 240")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="passed to every run"
    )
    args = parser.parse_args()
    patterns = args.cases or ["*"]
    for pattern in patterns:
        if not any(fnmatch(case, pattern) for case in CASES):
            parser.error(f"no case matches {pattern!r}; --list shows them")
    cases = [case for case in CASES if any(fnmatch(case, pattern) for pattern in patterns)]
    if args.list:
        print(*cases, sep="\n")
        return 0
    if not links.available(with_delay=any(case.startswith("distant") for case in cases)):
        sys.exit("This needs root, ip and tc; and for a delay, sysctl, vde_switch and wirefilter.")
    if any(case.endswith("torchft") for case in cases) and not torchft_peer.available():
        print(torchft_peer.MISSING, file=sys.stderr)
        cases = [case for case in cases if not case.endswith("torchft")]

    rows, all_met = [], True
    with tempfile.TemporaryDirectory() as folder:
        data = contestant.prepare_data(Path(folder))
        params = {"model": "M", "data": data, "journal": True, "sync_freq": PERIOD}
        awake = plain_batch_seconds(params | {"sleep": BATCH_SECONDS}) - BATCH_SECONDS
        params["sleep"] = max(BATCH_SECONDS - awake, 0)
        batch_seconds = plain_batch_seconds(params)
        for title, scene in SCENES.items():
            names = [name for name in CONTESTANTS if f"{title}/{name}" in cases]
            results = play(scene, names, params, batch_seconds, args) if names else ()
            for name, steps, share in results:
                target = ""
                if name.startswith("diloco"):
                    all_met &= share >= scene.target
                    target = (
                        f"{scene.target:.0%}, {'met' if share >= scene.target else '**missed**'}"
                    )
                rows.append(f"| {title} | {name} | {steps} | {share:.1%} | {target} |")
                print(rows[-1], file=sys.stderr)
    print(
        f"A plain loop's batch takes {batch_seconds:.3f} s, {params['sleep']:.3f} s of it asleep."
    )
    print("\n| scene | contestant | steps | computing | target |\n" + "| --- " * 5 + "|")
    print(*rows, sep="\n")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
