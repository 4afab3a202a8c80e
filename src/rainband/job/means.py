"""Weighted means that are the same to the bit, in whatever order their terms come."""

import math
from collections.abc import Iterable, Mapping, Sequence

Term = tuple[float, float]
"""A value and its weight."""


def weighted_sum(terms: Iterable[Term]) -> float:
    try:
        return math.fsum([value * weight for value, weight in terms if weight])
    except (OverflowError, ValueError):  # it refuses to add infinities of both signs
        return math.nan


def weighted_means(terms: Mapping[str, Sequence[Term]]) -> dict[str, float]:
    """Of those that have any weight."""
    totals = {name: weighted_sum((1, weight) for _, weight in own) for name, own in terms.items()}
    return {name: weighted_sum(terms[name]) / total for name, total in totals.items() if total > 0}
