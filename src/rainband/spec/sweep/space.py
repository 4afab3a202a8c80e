"""The space of a sweep: which keys vary, and over which values."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from rainband.spec import messages
from rainband.spec.modes import MODES
from rainband.spec.overrides import join
from rainband.spec.run import CODE_KEYS, SECTIONS, RunSpec
from rainband.spec.scalars import flag, number, read_unquoted
from rainband.spec.section import given_twice, respell
from rainband.spec.solver import Solver

Point = dict[str, float]
"""By key: a number from a range, or the position of a choice."""

_PREFIX = "sweep.space"
_RANGE_KEYS = ("low", "high", "log")
_FIXED = (*CODE_KEYS, "project", "weights", "name")
_REAL = {
    messages.dotted(section.prefix, name)
    for section in (RunSpec, Solver, *MODES.values())
    for name, field in section.model_fields.items()
    if "float" in str(get_args(field.annotation) or field.annotation)
}


@dataclass(frozen=True)
class Choice:
    values: tuple[Any, ...]

    @property
    def corners(self) -> range:
        return range(len(self.values))

    def draw(self, chance: random.Random) -> float:
        return chance.choice(self.corners)

    def at(self, position: float) -> Any:
        return self.values[int(position)]

    def written(self) -> object:
        return list(self.values)


@dataclass(frozen=True)
class Range:
    """Of whole numbers if its ends are. Both ends belong to it."""

    low: float
    high: float
    log: bool = False

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    @property
    def corners(self) -> tuple[float, float]:
        return self.low, self.high

    def draw(self, chance: random.Random) -> float:
        margin = 0.5 if self.is_whole else 0  # or rounding would halve the chances of the ends
        low, high = self.low - margin, self.high + margin
        if self.log:
            return self.at(math.exp(chance.uniform(math.log(low), math.log(high))))
        return self.at(chance.uniform(low, high))

    def at(self, position: float) -> float:
        """With few enough digits to be read in a table, and typed again."""
        digits = 4 + max(int(math.log10(max(map(abs, self.corners)) / (self.high - self.low))), 0)
        rounded = round(position) if self.is_whole else float(f"{position:.{digits}g}")
        return min(max(rounded, self.low), self.high)

    def written(self) -> object:
        return {"low": self.low, "high": self.high, "log": self.log}


Space = dict[str, Choice | Range]


def grid(space: Space) -> Iterator[Point]:
    """The last key varies fastest. A range gives its two ends."""
    for positions in itertools.product(*(axis.corners for axis in space.values())):
        yield dict(zip(space, positions, strict=True))


def grid_size(space: Space) -> int:
    return math.prod(len(axis.corners) for axis in space.values())


def draws(space: Space, seed: int) -> Iterator[Point]:
    chance = random.Random(seed)
    while True:
        yield {key: axis.draw(chance) for key, axis in space.items()}


def read_space(data: object) -> Space:
    if not isinstance(data, Mapping) or not data:
        raise ValueError("it must be a mapping, such as {solver.lr: [0.01, 0.1]}")
    space: Space = {}
    spellings: dict[str, str] = {}
    for written, value in _flattened(data, ""):
        key = _proper_key(written, value)
        if key in space:
            raise given_twice(f"{_PREFIX}.{key}", spellings[key], written)
        try:
            space[key], spellings[key] = _axis(key, value), written
        except ValueError as error:
            problem = messages.bad_value(f"{_PREFIX}.{key}", value, str(error))
            raise messages.refuse([problem]) from None
    return space


def _flattened(data: Mapping[Any, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in data.items():
        full = messages.dotted(prefix, str(key))
        if isinstance(value, Mapping) and value and not _is_range(value):
            yield from _flattened(value, full)
        else:
            yield full, value


def _is_range(data: Mapping[Any, object]) -> bool:
    """Unless its values are themselves lists or ranges, as with `params: {low: [1, 2]}`."""
    return not any(isinstance(value, Mapping | list | tuple) for value in data.values())


def _proper_key(written: str, value: object) -> str:
    [path] = SECTIONS.settings({written: 0})
    names = isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
    return join((*path, "type") if path in (("mode",), ("solver",)) and names else path)


def _axis(key: str, value: object) -> Choice | Range:
    if (shared := key.partition(".")[0]) in _FIXED:
        raise ValueError(f"all trials share {shared}; vary something in params instead")
    if isinstance(value, list | tuple) and value:
        return Choice(tuple(value))
    given = respell(value, _RANGE_KEYS, f"{_PREFIX}.{key}") if isinstance(value, Mapping) else {}
    if not {"low", "high"} <= given.keys() <= set(_RANGE_KEYS):
        raise ValueError("it must be a list of values, or {low: 0.001, high: 0.1, log: true}")
    low, high = number(given["low"]), number(given["high"])
    written = [read_unquoted(str(given[end]).strip()) for end in ("low", "high")]
    log = flag(given.get("log", False))
    if not low < high:
        raise ValueError("low must be below high")
    if math.isinf(high - low):
        raise ValueError("low and high must be less than 1e308 apart")
    if log and low <= 0:
        raise ValueError("with log, low must be above 0")
    if key not in _REAL:
        match written:
            case [int(first), int(last)]:  # a float would round 2**63 - 1 out of a key's range
                return Range(first, last, log)
        if (low, high) == (int(low), int(high)) and not key.startswith("params."):
            return Range(int(low), int(high), log)
    return Range(low, high, log)
