"""How Rainband's costs grow: start-up beside torchrun, a model ten times as large, many workers.

    python benchmarks/scaling.py [--repeats 5] [startup | size | clients ...]

The exit status is 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import MutableSequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import contestant
import psutil
import structlog
import torch
import workload
from light_worker import LightWorker, submit

import rainband

WORKERS_PER_PROCESS = 16
"""With many more, the light workers spend their time waiting for the GIL."""
Row = tuple[str, str, str, float, float]
"""What was measured, its two figures, their ratio, and the most that the ratio may be."""


def startup(data: str, repeats: int) -> list[Row]:
    """From the command to the moment when both workers have computed a batch."""

    def seconds(make_command) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            stamp = Path(scratch) / "stamp"
            params = {"model": "S", "data": data, "scratch": scratch, "stamp": str(stamp)}
            command, started = make_command(params), time.time()
            subprocess.run(command, check=True, capture_output=True)
            return sorted(map(float, stamp.read_text().split()))[1] - started

    def torchrun(params: dict) -> list:
        place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
        script = Path(__file__).with_name("ddp_script.py")
        return [contestant.SCRIPTS / "torchrun", *place, script, json.dumps(params), "2"]

    def ours(params: dict) -> list:
        return contestant.Cluster(None).command(params, 2, {})

    pairs = [(seconds(ours), seconds(torchrun)) for _ in range(repeats)]
    own, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(a / b for a, b in pairs)
    return [("command to first step", f"{own:.1f} s", f"torchrun: {theirs:.1f} s", ratio, 1.5)]


def size(data: str, repeats: int) -> list[Row]:
    """Memory is the peak of all services together, less the same figure for the tiny model S."""
    costs = {}
    for model, steps in (("S", 200), ("L", 16), ("XL", 7)):
        with torch.device("meta"):
            count = sum(p.numel() for p in workload.build_model({"model": model}).parameters())
        speeds, peaks = [], []
        with contestant.one_host() as cluster:
            for _ in range(repeats):
                with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
                    params = {"model": model, "data": data, "scratch": scratch}
                    speed = pool.submit(cluster.speed, params, steps, 3, {})
                    while not speed.done():
                        peaks.append(_memory_of_children())
                        time.sleep(0.5)
                    speeds.append(speed.result())
        step = 2 * workload.SGD.batch_size / statistics.median(speeds)
        costs[model] = count, step, max(peaks)
    base, (small, large) = costs["S"][2], (costs["L"], costs["XL"])
    times = [step / count * 1e9 for count, step, _ in (large, small)]
    memories = [(peak - base) / count for count, _, peak in (large, small)]
    return [
        (what, f"XL: {xl:.1f} {unit}", f"L: {one:.1f} {unit}", xl / one, 1.3)
        for what, unit, (xl, one) in (
            ("time of a step, per parameter", "ns", times),
            ("memory per parameter", "bytes", memories),
        )
    ]


def clients(data: str, repeats: int) -> list[Row]:
    rows = []
    for mode in ("downpour", "synchronous"):
        (few, _), (many, share) = (_serve(count, mode, repeats) for count in (8, 256))
        figures = f"256 workers: {many * 1e6:.0f} µs", f"8: {few * 1e6:.0f} µs"
        rows.append((f"server CPU per push, {mode}", *figures, many / few, 2.0))
        rows.append((f"coordinator CPU, {mode}", f"256 workers: {share:.1%}", "a core", share, 0.1))
    return rows


def _serve(count: int, mode: str, repeats: int) -> tuple[float, float]:
    """The server's CPU seconds for a push, and the coordinator's share of a core."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["light_worker"])
    pushes = context.RawArray("q", count)
    with ExitStack() as stack:
        cluster = stack.enter_context(rainband.LocalCluster(workers=0))
        client = stack.enter_context(cluster.client())
        for first in range(0, count, WORKERS_PER_PROCESS):
            numbers = range(first, min(first + WORKERS_PER_PROCESS, count))
            arguments = cluster.address, cluster.token, numbers, pushes
            crew = context.Process(target=_crew, args=arguments)
            crew.start()
            stack.callback(crew.kill)
        submit(client, mode=mode, workers=count, min_workers=count, transport="grpc")
        deadline = time.monotonic() + 120
        while min(pushes) < 2:
            if time.monotonic() > deadline:
                raise RuntimeError(f"only {sum(n > 1 for n in pushes)} of {count} workers joined")
            time.sleep(0.1)
        services = [psutil.Process(cluster.pids[name]) for name in ("server-0", "coordinator")]
        readings = []
        for _ in range(repeats + 1):
            readings.append(
                (time.monotonic(), sum(pushes), *(sum(s.cpu_times()[:2]) for s in services))
            )
            time.sleep(2)
    spans = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(readings)]
    return (
        statistics.median(server / pushed for _, pushed, server, _ in spans),
        statistics.median(coordinator / seconds for seconds, _, _, coordinator in spans),
    )


def _crew(address: str, token: str, numbers: range, pushes: MutableSequence[int]) -> None:
    """Light workers that count their pushes, until the process is killed."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))

    def work(number: int) -> None:
        worker = LightWorker(address, token, f"light-{number}", 1024)
        worker.join()
        while True:
            worker.step()
            pushes[number] += 1

    with ThreadPoolExecutor(len(numbers)) as pool:
        list(pool.map(work, numbers))


def _memory_of_children() -> int:
    """Shared pages count once."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total


def main() -> int:
    parts = {part.__name__: part for part in (startup, size, clients)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        data = contestant.prepare_data(Path(folder))
        rows = [row for name in args.parts or parts for row in parts[name](data, args.repeats)]
    print("| cost | measured | against | ratio | at most |\n" + "| --- " * 5 + "|")
    for what, measured, against, ratio, most in rows:
        verdict = "" if ratio <= most else ", **missed**"
        print(f"| {what} | {measured} | {against} | {ratio:.2f} | {most}{verdict} |")
    return 0 if all(ratio <= most for *_, ratio, most in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
