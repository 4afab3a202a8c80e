"""Whole runs on a GPU: one worker beside a plain loop, and two workers beside DDP on gloo.

The models have the shapes of ResNet-50 and GPT-2 small, and train on random data under bf16
autocast. Two workers share a GPU if there is only one. The contestants take turns, and the exit
status is 1 if a target is missed, or if there is no GPU.

    python benchmarks/gpu_training.py [--repeats 3] [--steps 40] [--cpu] [MODEL ...]

With --cpu it trains tiny models on the CPU, which checks the script and no more.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import contestant
import peers
import plots
import torch
from shapes import SHAPES

WARMUP = 10
CONTESTS = [(1, "limit", "a plain loop", 0.9), (2, "ddp", "DDP on gloo", None)]
"""Workers, the peer and its label, and the target ratio."""
# What `auto` chooses on a GPU, spelled out so that --cpu takes the same path.
SPEC = {"mode": {"type": "synchronous", "optimizer_on": "workers"}}


def ours(cluster: contestant.Cluster, steps: int, params: dict) -> float:
    on_gpu = {"gpus_per_worker": 1, "precision": "bf16"}
    spec = SPEC | (on_gpu if params["gpu"] else {"gpus_per_worker": 0})
    return cluster.speed(params, steps, WARMUP, spec)


def theirs(peer: str, workers: int, steps: int, params: dict) -> float:
    return peers.run(peers.Job(peer, params, steps, WARMUP, local_workers=workers))


def take_turns(
    contestants: list[Callable[[dict], float]], params: dict, repeats: int
) -> list[list[float]]:
    """Each one's samples a second, by repeat."""
    speeds: list[list[float]] = [[] for _ in contestants]
    for repeat in range(repeats):
        for measure, own in list(zip(contestants, speeds, strict=True))[:: -1 if repeat % 2 else 1]:
            with tempfile.TemporaryDirectory() as scratch:
                own.append(measure(params | {"scratch": scratch}))
    return speeds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40, help="how many to time after the warm-up")
    parser.add_argument("--workers", type=int, choices=[1, 2], help="only that contest")
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.models) - set(SHAPES):
        parser.error(f"there is no model {unknown.pop()!r}")
    if not (args.cpu or torch.cuda.is_available()):
        sys.exit("There is no GPU that PyTorch can use, so nothing was measured.")

    steps, all_met = WARMUP + args.steps, True
    print("Tiny models on the CPU" if args.cpu else torch.cuda.get_device_name(), end="\n\n")
    print(plots.HEADER, flush=True)
    for workers, peer, label, target in CONTESTS:
        if args.workers not in (None, workers):
            continue
        with contestant.one_host(workers, gpus_per_worker=int(not args.cpu)) as cluster:
            pair = [partial(ours, cluster, steps), partial(theirs, peer, workers, steps)]
            for model in args.models or SHAPES:
                params = {"model": model, "small": args.cpu, "gpu": not args.cpu}
                speeds = take_turns(pair, params, args.repeats)
                name = "1 worker" if workers == 1 else f"{workers} workers"
                ratios = [own / other for own, other in zip(*speeds, strict=True)]
                figures = tuple(f"{statistics.median(each):,.0f} samples/s" for each in speeds)
                goal = None if args.cpu else target
                bar = plots.Bar(name, label, ratios, figures, goal, is_peer=False, is_cost=False)
                print(bar.row(model), flush=True)
                all_met &= bar.is_met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
