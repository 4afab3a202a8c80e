"""The memory and open files of every process must stay level over many steps and many runs."""

import argparse
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from itertools import cycle, islice
from statistics import median

import psutil

import rainband
from tests.chaos.rig import EXTRA_SPEC, MODELS, MODES, SHARDS, WORKERS, Rig

MAX_GROWTH_MB = 10
MAX_GROWTH_FILES = 2
STALL_SECONDS = 60


def spec(mode, steps):
    return rainband.RunSpec(
        model=MODELS / "evaluated.py",
        params={"samples": 1200, "eval_samples": 40},
        mode=MODES[mode],
        workers=len(WORKERS),
        shards=SHARDS,
        batch_size=4,
        max_steps=steps,
        eval={"interval": max(steps // 100, 10)},
        checkpoint={"interval": max(steps // 100, 10)},
    ).replace(EXTRA_SPEC)


def measure(rig, readings, parts):
    """Adds (megabytes, open files) for the first processes of each service's family."""
    for name in rig.cluster.pids:
        for part, process in zip(parts, rig.family(name), strict=False):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                readings[name + part].append((process.memory_info().rss / 1e6, process.num_fds()))


def over_steps(rig, steps, mode):
    run, readings = rig.client.submit(spec(mode, steps)), defaultdict(list)
    reached, moved_at = 0, time.monotonic()
    while (info := run.info()).is_active:
        if info.steps > reached:
            reached, moved_at = info.steps, time.monotonic()
            measure(rig, readings, ("", " spawner", " trainer"))
        assert time.monotonic() - moved_at < STALL_SECONDS, f"stuck at {reached}: {info.reason}"
        time.sleep(0.5)
    assert info.state == "completed", info.failure
    return readings


def over_runs(rig, runs):
    readings = defaultdict(list)
    for mode in islice(cycle(MODES), runs):
        result = rig.client.submit(spec(mode, 30)).wait(timeout=STALL_SECONDS)
        assert result.state == "completed", result.failure
        time.sleep(0.5)  # for the services to let go of the run
        measure(rig, readings, ("", " spawner"))
    return readings


def report(title, readings):
    """Compares the last fifth with the second, since the first is warm-up. True if level."""
    print(f"\n{title:20}{'MB early':>10}{'late':>8}{'files early':>13}{'late':>6}")
    level = bool(readings)
    for name, series in readings.items():
        if not (fifth := len(series) // 5):
            sys.exit(f"{title} gave too few readings of {name}; ask for more")
        early_mb, early_files = map(median, zip(*series[fifth : 2 * fifth], strict=True))
        late_mb, late_files = map(median, zip(*series[-fifth:], strict=True))
        grows = late_mb - early_mb > MAX_GROWTH_MB or late_files - early_files > MAX_GROWTH_FILES
        figures = f"{early_mb:10.1f}{late_mb:8.1f}{early_files:13.0f}{late_files:6.0f}"
        print(f"{name:20}{figures}  {'GROWS' if grows else 'level'}", flush=True)
        level &= not grows
    return level


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000, help="of one run; 0 leaves it out")
    parser.add_argument("--mode", choices=MODES, default="synchronous", help="of that run")
    parser.add_argument("--runs", type=int, default=50, help="short ones, of each mode in turn")
    options = parser.parse_args()
    level = True
    with closing(Rig()) as rig:
        if options.steps:
            readings = over_steps(rig, options.steps, options.mode)
            level &= report(f"{options.steps:,} steps", readings)
        if options.runs:
            level &= report(f"{options.runs:,} runs", over_runs(rig, options.runs))
        if rig.notices:
            sys.exit("\n".join(rig.notices))
    if not level:
        sys.exit(f"a process grew by over {MAX_GROWTH_MB} MB or {MAX_GROWTH_FILES} files")


if __name__ == "__main__":
    main()
