"""Samples a second, from the moments at which a run's steps ended."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple


class Point(NamedTuple):
    """The end of a step."""

    seconds: float
    samples: float
    """Of all steps so far."""


def of_batches(moments: Iterable[float], workers: int, batch_size: int) -> list[Point]:
    """A step is as many batches as there are workers, whoever computed them."""
    ends = sorted(moments)[workers - 1 :: workers]
    return [Point(end, step * workers * batch_size) for step, end in enumerate(ends, start=1)]


def marks(warmup: int, steps: int, stretches: int) -> list[int]:
    """The counts of steps that cut those after the warm-up into equal stretches."""
    return [warmup + (steps - warmup) * part // stretches for part in range(stretches + 1)]


def speeds(points: Sequence[Point], warmup: int, stretches: int = 1) -> list[float]:
    """One for each stretch."""
    ends = [points[mark - 1] for mark in marks(warmup, len(points), stretches)]
    return [(b.samples - a.samples) / (b.seconds - a.seconds) for a, b in pairwise(ends)]
