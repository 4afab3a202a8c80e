"""Starts torchft on the hosts of a layout, from the environment that the Makefile builds for it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import journal
import peers
from layouts import Places

from rainband.node.machine import ask_for_huge_pages

_HERE = Path(__file__).resolve().parent
_SCRIPTS = Path(os.environ.get("TORCHFT_VENV", _HERE.parent / ".venv-torchft")) / "bin"
_MOST_SECONDS = 900
MISSING = "left out torchft: it has no environment, which `make bench-torchft-env` builds"

# With the defaults, 60 s and 5 s, a loss would cost what those are and say nothing of the design.
_HASTY_FLAGS = ["--join_timeout_ms=500", "--heartbeat_timeout_ms=500"]


def available() -> bool:
    return (_SCRIPTS / "torchft_lighthouse").exists()


def run(job: peers.Job, places: Places) -> float:
    """Samples a second after the warm-up."""
    with training(job, places, min_workers=job.workers) as workers:
        wait(workers)
    entries = journal.read(job.params["scratch"])
    return job.speeds(entry.moment for entry in entries if entry.kind == "step")[0]


def wait(workers: list[subprocess.Popen]) -> None:
    if any(worker.wait(_MOST_SECONDS) for worker in workers):
        raise RuntimeError("the peer torchft failed")


@contextmanager
def training(job: peers.Job, places: Places, min_workers: int) -> Iterator[list[subprocess.Popen]]:
    """Gives the workers. The lighthouse takes the place of Rainband's coordinator."""
    ask_for_huge_pages()
    address, log = f"{places.coordinator.address}:29510", Path(job.params["scratch"], "torchft.log")
    with ExitStack() as stack:
        output = stack.enter_context(log.open("a"))

        def start(*command: object) -> subprocess.Popen:
            process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        flags = [f"--bind={address}", f"--min_replicas={min_workers}", "--quorum_tick_ms=10"]
        if job.peer == "torchft":  # DiLoCo's links are too slow for these, and it loses no worker
            flags += _HASTY_FLAGS
        start(*places.coordinator.prefix, _SCRIPTS / "torchft_lighthouse", *flags)
        script = _SCRIPTS / "python", _HERE / "torchft_worker.py"
        shared = job.peer, json.dumps(job.params), job.steps, job.workers, min_workers, address
        try:
            yield [
                start(*host.prefix, *script, *shared, rank, host.address)
                for rank, host in enumerate(places.workers)
            ]
        except Exception:
            print(*log.read_text().splitlines()[-80:], sep="\n", file=sys.stderr)
            raise
