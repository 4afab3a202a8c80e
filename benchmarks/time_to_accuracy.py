"""How soon L reaches 0.86 on Fashion-MNIST when every process is behind a 1 Gbit/s link.

Each side trains with a cosine schedule, over more and more steps, until a run ends at the target.
That run's time counts. DDP's arithmetic does not depend on the link, so its steps are found on
loopback and multiplied by the time that a step takes on the links. Needs root.

    python benchmarks/time_to_accuracy.py [--steps 375 470 ...]
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import contestant
import layouts
import links
import peers
import workload
from safetensors.torch import load_model

ACCURACY = 0.86
TARGET_RATIO = 4.0
SPEC = {
    "mode": {"type": "averaging", "sync_freq": 32},
    "compression": "int8",
    "solver": workload.SGD.solver | {"lr_policy": "cosine"},
}


def first_to_reach(
    name: str, ladder: list[int], data: str, attempt: Callable[[dict, int], tuple[float, float]]
) -> float:
    """Prints the row of the shortest run that gets there, and gives its seconds."""
    for steps in ladder:
        with tempfile.TemporaryDirectory() as scratch:
            accuracy, seconds = attempt({"model": "L", "data": data, "scratch": scratch}, steps)
        print(f"{name}: {accuracy:.4f} after {steps} steps, {seconds:.0f} s", file=sys.stderr)
        if accuracy >= ACCURACY:
            print(f"| {name} | {steps} | {accuracy:.3f} | {seconds:.0f} |", flush=True)
            return seconds
    sys.exit(f"{name} did not reach {ACCURACY} within {ladder[-1]} steps")


def ddp(step_seconds: float, params: dict, steps: int) -> tuple[float, float]:
    return peers.run(peers.Job("ddp", params, steps, 0, to_accuracy=True)), steps * step_seconds


def ours(cluster: contestant.Cluster, params: dict, steps: int) -> tuple[float, float]:
    out, model = cluster.train(params, steps, SPEC), workload.build_model(params)
    load_model(model, out / "model.safetensors")
    seconds = json.loads((out / "summary.json").read_text())["seconds"]
    return workload.accuracy(model, params), seconds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, nargs="+", default=[300, 375, 470, 590, 740])
    ladder = parser.parse_args().steps
    if not links.available():
        sys.exit("This needs root, ip and tc.")
    with tempfile.TemporaryDirectory() as folder, layouts.TWO_ON_GIGABIT.build() as places:
        data = contestant.prepare_data(Path(folder))
        params = {"model": "L", "data": data, "scratch": folder}
        speed = peers.run(peers.Job("ddp", params, 16, 4, places.workers))
        print("| contestant | steps | accuracy | seconds |\n" + "| --- " * 4 + "|")
        step_seconds = len(places.workers) * workload.SGD.batch_size / speed
        theirs = first_to_reach("DDP", ladder, data, partial(ddp, step_seconds))
        with contestant.on_hosts(places) as cluster:
            own = first_to_reach("averaging every 32, int8", ladder, data, partial(ours, cluster))
    print(f"\n{theirs / own:.2f} times sooner; the target is {TARGET_RATIO}")
    return 0 if theirs / own >= TARGET_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
