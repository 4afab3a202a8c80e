"""What `diloco` costs a language model in loss, and saves it in bytes and time, on 4 workers.

`loss` trains `synchronous` and `diloco` on the same tokens, on loopback, once for each seed. The
fine-tunes need `transformers` and `peft`.

`race` trains the small transformer with every process behind a 20 Mbit/s link. The goal is DDP's
held-out loss at the end of its cosine schedule. Each mode trains with longer and longer schedules
until one ends at the goal, and that run's time counts. DDP's arithmetic does not depend on the
link, so its loss is found on loopback, and its time is that of a stretch of steps on the links,
multiplied.

Needs Debian's `fortunes`, and for `race` root and `iproute2`. The exit status is 1 if a target is
missed.

    python benchmarks/language.py [loss] [race] [--task TASK] [--only MODE] [--seeds N ...]
"""

import argparse
import json
import sys
import tempfile
from statistics import mean
from typing import NamedTuple

import contestant
import language_peer
import layouts
import links
from tasks import TASKS

WORKERS = layouts.FOUR_ON_TWENTY_MEGABIT.workers
SPECS = {
    "synchronous": {},
    "diloco": {"mode": {"type": "diloco", "sync_freq": 30}, "compression": "int8"},
    "elastic": {"mode": {"type": "elastic", "sync_freq": 30}, "compression": "int8"},
}
ALONE = {"workers": 1, "min_workers": 1, "batches_per_step": WORKERS}
MOST_EXTRA_LOSS = {"text": 0.015, "large-text": 0.015, "fine-tune": 0.01, "lora": 0.01}
LEAST_BYTES_RATIO, LEAST_TIME_RATIO = 100, 10
_STRETCH_STEPS = 30


class Result(NamedTuple):
    loss: float
    seconds: float
    traffic: float
    """Bytes into and out of the servers, the first pulls and the final evaluation's included."""


def train(
    cluster: contestant.Cluster, name: str, steps: int, seed: int, args: argparse.Namespace
) -> Result:
    task, settings = TASKS[args.task], args.set if name == "diloco" else ()
    spec = {
        "model": task.model_file.__file__,
        "seed": seed,
        "transport": "grpc",  # shared memory would count for no bytes
        "collect_stats": True,
        "eval": {"interval": 0},
        "checkpoint": {"resumable": False},
        **SPECS[name],
        **(ALONE if args.alone and name == "synchronous" else {}),
    }
    with tempfile.TemporaryDirectory() as scratch:
        params = task.params | {"scratch": scratch} | ({"lr": args.lr} if args.lr else {})
        out = cluster.train(params, steps, spec, settings)
        summary = json.loads((out / "summary.json").read_text())
    traffic = sum(each["bytes_in"] + each["bytes_out"] for each in summary["stats"]["servers"])
    result = Result(summary["eval"]["loss"], summary["seconds"], traffic)
    figures = f"loss {result.loss:.4f}, {result.seconds:.0f} s, {traffic / 1e6:,.1f} MB"
    print(f"{name}, {steps} steps, seed {seed}: {figures}", file=sys.stderr)
    return result


def compare_losses(args: argparse.Namespace) -> bool:
    names = [name for name in ("synchronous", "diloco") if name in (args.only or SPECS)]
    means = {}
    print("| mode | held-out loss | by seed | MB on the wire |\n" + "| --- " * 4 + "|")
    with contestant.one_host(WORKERS) as cluster:
        for name in names:
            results = [train(cluster, name, args.steps, seed, args) for seed in args.seeds]
            own = means[name] = Result(*map(mean, zip(*results, strict=True)))
            by_seed = ", ".join(f"{result.loss:.4f}" for result in results)
            print(f"| {name} | {own.loss:.4f} | {by_seed} | {own.traffic / 1e6:,.1f} |", flush=True)
    if len(means) < 2:
        return True
    extra = means["diloco"].loss / means["synchronous"].loss - 1
    most = MOST_EXTRA_LOSS[args.task]
    print(f"\ndiloco's loss differs by {extra:+.1%}; the target is at most {most:+.1%}")
    if args.alone:
        return extra <= most
    ratio = means["synchronous"].traffic / means["diloco"].traffic
    print(f"It sends {ratio:.0f} times fewer bytes; the target is {LEAST_BYTES_RATIO}\n")
    return extra <= most and ratio >= LEAST_BYTES_RATIO


def race(args: argparse.Namespace) -> bool:
    seed, names = args.seeds[0], [n for n in ("diloco", "elastic") if n in (args.only or SPECS)]
    goal = args.goal or language_peer.train(args.steps, seed, [None] * WORKERS).held_out_loss
    seconds, reached = {}, set()
    print("| contestant | steps | held-out loss | seconds |\n" + "| --- " * 4 + "|")
    with layouts.FOUR_ON_TWENTY_MEGABIT.build() as places:
        stretch = language_peer.WARMUP_STEPS + _STRETCH_STEPS
        theirs = args.steps * language_peer.train(stretch, seed, places.workers).step_seconds
        how = f"from {_STRETCH_STEPS} timed steps"
        print(f"| DDP | {args.steps} | {goal:.4f} | {theirs:.0f}, {how} |", flush=True)
        with contestant.on_hosts(places) as cluster:
            for name in names:
                for steps in (round(args.steps * factor) for factor in args.ladder):
                    loss, seconds[name], _ = train(cluster, name, steps, seed, args)
                    if loss <= goal:
                        reached.add(name)
                        break
                time = f"{seconds[name]:.0f}{'' if name in reached else ', and not there yet'}"
                print(f"| {name} | {steps} | {loss:.4f} | {time} |", flush=True)
    if "diloco" not in reached:
        return "diloco" not in names
    ratio = theirs / seconds["diloco"]
    print(f"\ndiloco is {ratio:.1f} times sooner than DDP; the target is {LEAST_TIME_RATIO}")
    if "elastic" not in names:
        return ratio >= LEAST_TIME_RATIO
    lead, bound = seconds["elastic"] / seconds["diloco"], "" if "elastic" in reached else "over "
    print(f"It is {bound}{lead:.2f} times sooner than elastic; the target is over 1")
    return ratio >= LEAST_TIME_RATIO and lead > 1


def main() -> int:
    parts = {"loss": compare_losses, "race": race}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="loss or race; default: both")
    parser.add_argument("--only", action="append", default=[], choices=SPECS)
    parser.add_argument("--task", choices=MOST_EXTRA_LOSS, default="text", help="for loss")
    parser.add_argument("--steps", type=int, help="default: the task's")
    parser.add_argument("--lr", type=float, help="for loss: the workers' rate; default: the task's")
    parser.add_argument(
        "--alone", action="store_true", help="train synchronous's steps on one worker, to save time"
    )
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0, 1, 2], help="the race takes the first"
    )
    parser.add_argument(
        "--ladder",
        type=float,
        nargs="+",
        default=[1, 1.1, 1.25, 1.6, 2, 2.5],
        help="the race's schedules, as multiples of DDP's",
    )
    parser.add_argument("--goal", type=float, help="DDP's loss, if an earlier race has found it")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="passed to diloco's runs"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    args.steps = args.steps or TASKS[args.task].batches // WORKERS
    if "race" in (args.parts or parts) and (args.task != "text" or args.lr):
        parser.error("--task and --lr are for the part loss only")
    if "race" in (args.parts or parts) and not links.available():
        sys.exit("The race needs root, ip and tc.")
    met = [parts[name](args) for name in args.parts or parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
