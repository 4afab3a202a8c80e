"""What the workers of a run did and when, in one file that all of them append to."""

import time
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["batch", "slow-batch", "step"]
"""A worker has begun a batch of the step, a straggler has, or a worker has applied the step."""


class Entry(NamedTuple):
    moment: float
    kind: str
    step: int


def note(scratch: str, kind: Kind, step: int) -> None:
    with Path(scratch, "journal").open("a") as file:
        file.write(f"{time.monotonic()} {kind} {step}\n")


def read(scratch: str) -> list[Entry]:
    path = Path(scratch, "journal")
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    fields = map(str.split, whole_lines)
    return sorted(Entry(float(moment), kind, int(step)) for moment, kind, step in fields)


def finished(entries: list[Entry]) -> dict[int, float]:
    """When each step was first applied, by any worker."""
    moments: dict[int, float] = {}
    for entry in entries:
        if entry.kind == "step":
            moments.setdefault(entry.step, entry.moment)
    return moments
