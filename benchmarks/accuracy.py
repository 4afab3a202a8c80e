"""Checks that every mode, and each example, reaches its accuracy target on Fashion-MNIST.

Each case is one `rainband train` command. Progress goes to stderr and a Markdown table to stdout;
the exit status is 1 if any case misses its target or fails.

    python benchmarks/accuracy.py [--list] [--out DIR] [--set KEY=VALUE] [CASE ...]
"""

import argparse
import json
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "fashion_mnist"
# The command installed beside this interpreter, whether or not its environment is activated.
RAINBAND = Path(sysconfig.get_path("scripts")) / "rainband"


@dataclass(frozen=True)
class Case:
    name: str
    target: float
    spec: str
    settings: tuple[str, ...] = ()


def three_epochs(name: str, target: float, *settings: str) -> Case:
    return Case(name, target, "mlp.yaml", ("epochs=3", *settings))


def sixteen_workers(mode: str, allowed: float, *more: str) -> Case:
    """The target is `allowed` under the 0.860 that `synchronous` reaches."""
    settings = f"mode.type={mode}", "workers=16", "min_workers=16", "batch_size=32"
    return three_epochs(f"{mode}-16", 0.860 - allowed, *settings, *more)


# What the first cases below reach; a lossy codec's target is a little under it.
UNCOMPRESSED = {"synchronous": 0.880, "downpour": 0.882, "elastic": 0.875, "averaging": 0.879}

CASES = [
    three_epochs("synchronous", 0.865, "mode.type=synchronous"),
    three_epochs("synchronous-every-2", 0.865, "mode.type=synchronous", "mode.sync_freq=2"),
    three_epochs("downpour", 0.865, "mode.type=downpour"),
    three_epochs("elastic", 0.865, "mode.type=elastic"),
    three_epochs("averaging", 0.865, "mode.type=averaging"),
    three_epochs("downpour-4", 0.85, "mode.type=downpour", "workers=4"),
    three_epochs("downpour-8", 0.85, "mode.type=downpour", "workers=8"),
    sixteen_workers("synchronous", 0.005),
    *(sixteen_workers(mode, 0.02) for mode in ("downpour", "elastic", "averaging")),
    sixteen_workers("diloco", 0.005, "mode.sync_freq=30", "compression=int8"),
    *(
        three_epochs(
            f"{mode}-{codec}", plain - allowed, f"mode.type={mode}", f"compression={codec}"
        )
        for mode, plain in UNCOMPRESSED.items()
        for codec, allowed in (("bf16", 0.005), ("int8", 0.005), ("int4", 0.005), ("topk", 0.01))
    ),
    # These two targets come from the benchmark table published with the data set.
    Case("example-mlp", 0.883, "mlp.yaml"),
    Case("example-convnet", 0.916, "convnet.yaml"),
]


def train(case: Case, extra_settings: list[str], out: Path) -> dict | None:
    """Run one case, and return its summary, or None if the command failed."""
    command = [str(RAINBAND), "train", str(EXAMPLES / case.spec), "--out", str(out)]
    for setting in (*case.settings, *extra_settings):
        command += ["--set", setting]
    print("$", shlex.join(command), file=sys.stderr, flush=True)
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
        return None
    return json.loads((out / "summary.json").read_text())


def measure(case: Case, extra_settings: list[str], out: Path) -> tuple[list[str], bool]:
    """Return the case's row of the table, and whether it met its target."""
    started = time.monotonic()
    summary = train(case, extra_settings, out)
    total_seconds = f"{time.monotonic() - started:.0f}"
    if summary is None:
        return [case.name, "", "", f"{case.target}", "", "**failed**", "", total_seconds], False
    accuracy = summary["eval"]["accuracy"]
    met = accuracy >= case.target
    return [
        case.name,
        f"{summary['spec']['workers']}",
        f"{summary['spec']['epochs']}",
        f"{case.target:.3f}",
        f"{accuracy:.4f}",
        "met" if met else "**missed**",
        f"{summary['seconds']:.0f}",
        total_seconds,
    ], met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="a name or glob; default: all")
    parser.add_argument("--list", action="store_true", help="show the cases and run nothing")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep each run in DIR/CASE")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="passed to every run"
    )
    args = parser.parse_args()

    patterns = args.cases or ["*"]
    for pattern in patterns:
        if not any(fnmatch(case.name, pattern) for case in CASES):
            parser.error(f"no case matches {pattern!r}; --list shows them")
    cases = [case for case in CASES if any(fnmatch(case.name, pattern) for pattern in patterns)]
    if args.list:
        for case in cases:
            print(f"{case.name:<20} {case.target:<6.3f} {case.spec}", *case.settings)
        return 0

    with tempfile.TemporaryDirectory(prefix="rainband-accuracy-") as scratch:
        out = args.out or Path(scratch)
        results = [measure(case, args.set, out / case.name) for case in cases]

    print("| case | workers | epochs | target | accuracy | result | training, s | in all, s |")
    print("| --- " * 8 + "|")
    for row, _ in results:
        print(f"| {' | '.join(row)} |")
    return 0 if all(met for _, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
