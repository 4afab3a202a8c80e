"""The keys under `sweep`."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field, PlainSerializer, PlainValidator

from rainband.spec import messages
from rainband.spec.aims import Aim
from rainband.spec.limits import MAX_WORKERS
from rainband.spec.messages import Problem
from rainband.spec.scalars import LARGEST_INTEGER, Whole, one_of
from rainband.spec.section import Parent
from rainband.spec.sweep.space import Range, Space, grid_size, read_space

MAX_TRIALS = 10_000
Strategy = Literal["grid", "random", "bayesian"]
Execution = Literal["simultaneous", "sequential"]


class Goal(Aim):
    """What the trials are ranked by."""

    prefix: ClassVar[str] = "sweep.goal"


class Settings(Parent):
    """The keys under `sweep`."""

    prefix: ClassVar[str] = "sweep"

    strategy: Annotated[Strategy, one_of(get_args(Strategy))] = Field(
        default="grid", description="How the trials are chosen."
    )
    trials: Whole | None = Field(
        default=None, ge=1, le=MAX_TRIALS, description="How many, for random and bayesian."
    )
    seed: Whole = Field(default=0, ge=0, description="Seeds the choice of the trials.")
    execution: Annotated[Execution, one_of(get_args(Execution))] = Field(
        default="simultaneous", description="As many trials at a time as fit, or only one."
    )
    pool_size: Whole | None = Field(
        default=None,
        ge=1,
        le=MAX_WORKERS,
        description="The most workers that the whole sweep may hold. A group counts as several.",
    )
    goal: Goal = Field(default_factory=Goal, description="What the trials are ranked by.")
    space: Annotated[
        Space,
        PlainValidator(read_space),
        PlainSerializer(lambda space: {key: axis.written() for key, axis in space.items()}),
    ] = Field(description="It maps dotted keys to lists of values, or to ranges.")

    @classmethod
    def _prepare(cls, data: Mapping[Any, object]) -> dict[Any, Any]:
        keys = super()._prepare(data)
        if isinstance(keys.get("goal"), str):
            keys["goal"] = {"metric": keys["goal"]}
        if isinstance(keys.get("goal"), Mapping):
            keys["goal"] = Goal._prepare(keys["goal"])
        return keys

    def _conflicts(self) -> Iterator[Problem]:
        if self.strategy != "grid":
            if self.trials is None:
                yield "sweep.trials", f"sweep.trials is missing; strategy {self.strategy} needs it"
            return
        if self.trials is not None:
            yield messages.misplaced("sweep.trials", "strategy grid", ["random", "bayesian"])
        for key in (key for key, axis in self.space.items() if isinstance(axis, Range)):
            advice = "a grid needs a list of values; a range is for random or bayesian"
            yield messages.bad_value(f"sweep.space.{key}", self.space[key].written(), advice)
        if (size := grid_size(self.space)) > MAX_TRIALS:
            points = f"{size:,}" if size <= LARGEST_INTEGER else f"over {LARGEST_INTEGER:,}"
            sentence = f"the grid has {points} points, and the limit is {MAX_TRIALS:,} trials"
            yield "sweep.space", f"{sentence}; list fewer values, or use strategy random"


def unsearchable(settings: Settings) -> Iterator[Problem]:
    """The ranges that Optuna would raise on. `Settings` takes them, as a stored sweep may."""
    for key, axis in settings.space.items() if settings.strategy == "bayesian" else ():
        if not isinstance(axis, Range):
            continue
        if axis.is_whole and max(map(abs, axis.corners)) > LARGEST_INTEGER:
            advice = "bayesian needs whole numbers of 64 bits; write the ends as in 1e20"
            yield messages.bad_value(f"sweep.space.{key}", axis.written(), advice)
        elif axis.log and math.log(axis.low) == math.log(axis.high):
            advice = "with log, low and high are too close to tell apart"
            yield messages.bad_value(f"sweep.space.{key}", axis.written(), advice)
