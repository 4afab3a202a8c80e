"""`rainband runs` and `show` on a coordinator with 10,000 runs and a million points.

They are held against a coordinator with one run. The exit status is 1 if either takes twice as
long there, as a command or as the bare call.

    python benchmarks/listings.py [--repeats 9]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from contestant import SCRIPTS

import rainband
from rainband.records import Point
from rainband_coordinator.decide.records import Run, State
from rainband_coordinator.store.database.connection import Database

MOST = 2.0


def fill(state: Path, runs: int, points: int) -> None:
    """The points all belong to the run that is shown."""
    state.mkdir()
    spec = rainband.RunSpec(model="model.py").with_defaults().to_json()
    with closing(Database(state / "rainband.db")) as database, database.transaction():
        for n in range(runs):
            run = Run(id=f"{n:012x}", name=f"run-{n}", spec_json=spec, submitted_at=time.time())
            run.state = State.COMPLETED
            database.runs.add(run, "")
        for step in range(1, points + 1):
            values = {"loss": 1 / step, "lr": 0.1, "samples": 64.0 * step, "seconds": step / 99}
            database.history.add_point(f"{0:012x}", Point("train", step, values))


def command(cluster: rainband.LocalCluster, *words: str) -> None:
    variables = os.environ | {"RAINBAND_ADDRESS": cluster.address, "RAINBAND_TOKEN": cluster.token}
    subprocess.run([SCRIPTS / "rainband", *words], env=variables, check=True, capture_output=True)


def open_page(cluster: rainband.LocalCluster) -> float:
    """The seconds that the console takes over the page of the run with the points."""
    started = time.perf_counter()
    with closing(HTTPConnection(urlsplit(cluster.console_link()).netloc)) as link:
        link.request("GET", "/runs/run-0", headers={"Authorization": f"Bearer {cluster.token}"})
        if b"<polyline" not in link.getresponse().read():
            sys.exit("The console drew no curve.")
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=9)
    repeats, cases, times = parser.parse_args().repeats, {}, defaultdict(list)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for size, runs, points in (("empty", 1, 0), ("full", 10_000, 1_000_000)):
            fill(folder / size, runs, points)
            cluster = stack.enter_context(rainband.LocalCluster(0, 0, folder / size, http_port=0))
            client = stack.enter_context(cluster.client())
            cases["`rainband runs`", size] = partial(command, cluster, "runs")
            cases["`rainband show`", size] = partial(command, cluster, "show", "run-0")
            cases["`client.runs(limit=1)`", size] = partial(client.runs, limit=1)
            cases["`client.run`", size] = partial(client.run, "run-0")
        looks = [open_page(cluster) for _ in range(repeats + 1)]
        for case in sorted(cases) * repeats:
            started = time.perf_counter()
            cases[case]()
            times[case].append((time.perf_counter() - started) * 1e3)
    print("| | one run, ms | 10,000 runs, ms | ratio |\n" + "| --- " * 4 + "|")
    ratios = []
    for name in dict.fromkeys(name for name, _ in cases):
        empty, full = (statistics.median(times[name, size]) for size in ("empty", "full"))
        ratios.append(full / empty)
        print(f"| {name} | {empty:.1f} | {full:.1f} | {full / empty:.2f} |")
    later = statistics.median(looks[1:]) * 1e3
    print(f"\nthe console's page of that run: {looks[0]:.1f} s at first, then {later:.0f} ms")
    return 0 if max(ratios) < MOST else 1


if __name__ == "__main__":
    sys.exit(main())
