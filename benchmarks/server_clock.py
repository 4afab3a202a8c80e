"""A server's CPU seconds a step. Workers read its clock as each batch begins, when it is idle."""

from pathlib import Path

import psutil


def note(scratch: str, pid: int) -> None:
    """All threads and child processes count, in the kernel too."""
    server = psutil.Process(pid)
    clocks = [process.cpu_times() for process in (server, *server.children(recursive=True))]
    with Path(scratch, "server-clock").open("a") as file:
        file.write(f"{sum(clock.user + clock.system for clock in clocks)}\n")


def seconds_a_step(scratch: str, workers: int, warmup: int) -> float:
    readings = sorted(map(float, Path(scratch, "server-clock").read_text().split()))
    beginnings = readings[workers * warmup :: workers]
    return (beginnings[-1] - beginnings[0]) / (len(beginnings) - 1)
