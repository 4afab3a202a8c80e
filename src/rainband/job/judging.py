"""What a periodic evaluation decides: which weights are the best, and whether the rate falls."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace

from rainband.errors import SpecError
from rainband.job.blueprint import Blueprint
from rainband.job.position import RunPosition
from rainband.spec import EarlyStopping, RunSpec
from rainband.spec.aims import Aim, Plateau
from rainband.text import counted


def judge(spec: RunSpec, position: RunPosition, step: int, values: Mapping[str, float]) -> bool:
    """Changes the position. True if early stopping is to keep that step's weights."""
    if plateau := spec.solver.plateau:
        _follow_plateau(plateau, position, value_of(plateau, values))
    stopping = spec.early_stopping
    return stopping is not None and _is_best(stopping, position, step, value_of(stopping, values))


def taken_on(spec: RunSpec, blueprint: Blueprint, position: RunPosition) -> RunPosition:
    """A run that continues from another's has its whole patience, and a new rate is not lowered."""
    groups = [group for optimizer in blueprint.optimizers for group in optimizer.groups]
    rates = [json.loads(each.values_json).get("lr") for each in groups if spec.solver.plateau]
    own = replace(position, source=spec.continue_from, first_rates=rates or None)
    if position.source != own.source:
        own.since_best = 0
        if position.first_rates not in (None, rates):
            own.rate_drops = own.on_plateau = own.cooldown = 0
    return own


def is_out_of_patience(spec: RunSpec, position: RunPosition) -> bool:
    return spec.early_stopping is not None and position.since_best >= spec.early_stopping.patience


def early_stopping_remarks(spec: RunSpec, best_step: int | None, ended_early: bool) -> list[str]:
    """For the log of a run that is over."""
    remarks = []
    if stopping := spec.early_stopping:
        if ended_early:
            remarks.append(
                f"early stopping ended the run: {stopping.metric} has not improved in "
                f"{counted(stopping.patience, 'evaluation')}"
            )
        if best_step is not None:
            remarks.append(
                f"the result is the weights of step {best_step:,}, which had the best "
                f"{stopping.metric}"
            )
    return remarks


def value_of(aim: Aim, values: Mapping[str, float]) -> float:
    if aim.metric not in values:
        known = ", ".join(sorted(values))
        raise SpecError(f"{aim.prefix}.metric is {aim.metric!r}; the metrics are {known}")
    return values[aim.metric]


def _is_best(stopping: EarlyStopping, position: RunPosition, step: int, value: float) -> bool:
    sign = 1 if stopping.maximizes else -1
    if math.isnan(value) or (position.best is not None and sign * value <= sign * position.best):
        position.since_best += 1
        return False
    position.best, position.since_best = value, 0
    if stopping.keep == "last":  # with no best step, the run has nothing to go back to
        return False
    position.best_step = step
    return True


def _follow_plateau(plateau: Plateau, position: RunPosition, value: float) -> None:
    """PyTorch's ReduceLROnPlateau, with a relative threshold."""
    sign = 1 if plateau.maximizes else -1
    best = position.plateau_best
    bar = -math.inf if best is None else sign * best * (1 + sign * plateau.threshold)
    if sign * value > bar:
        position.plateau_best, position.on_plateau = value, 0
    else:
        position.on_plateau += 1
    if position.cooldown:
        position.cooldown, position.on_plateau = position.cooldown - 1, 0
    if position.on_plateau > plateau.patience:
        position.rate_drops += 1
        position.cooldown, position.on_plateau = plateau.cooldown, 0
