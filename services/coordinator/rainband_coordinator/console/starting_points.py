"""What the New Training form starts from: a model, an earlier run, or a checkpoint of one."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rainband.errors import RainbandError
from rainband.spec import RunSpec
from rainband.spec.run import FROM_RUN, split_step
from rainband_coordinator.console.rendering import whole_number
from rainband_coordinator.decide.records import Model, Run
from rainband_coordinator.operate import bases
from rainband_coordinator.operate.checkpoints import check_has_checkpoints, checkpoint_at
from rainband_coordinator.operate.coordinator import Coordinator


@dataclass(frozen=True)
class StartingPoint:
    base: bases.Base
    earlier: Run | None = None
    """The run whose settings the form opens with."""
    step: int | None = None
    """Of its checkpoint to go on from."""
    newer: Literal["", "taken", "declined", "unfit"] = ""
    """What became of the code of its registered model, if that has been replaced since."""
    lost_checkpoint: str = ""
    """The one that it began with, if only that one's weights are left."""


def starting_point(coordinator: Coordinator, query: Mapping[str, str]) -> StartingPoint:
    """For `?model=NAME`, `?run=RUN` or `?run=RUN&step=N`. The last may add `&code=own`."""
    if "run" not in query:
        model = coordinator.database.models.find(query.get("model", ""))
        return StartingPoint(bases.of_model(coordinator, model))
    run = coordinator.find(query["run"]).run
    if "step" not in query:
        return _again(coordinator, run)
    step = whole_number(query["step"], "step")
    return _going_on(coordinator, run, step, keeps_code=query.get("code") == "own")


def continued_run(coordinator: Coordinator, run: Run) -> Run | None:
    """The one that it went on from. If that was deleted, a later run may have taken its name."""
    if not run.spec.continue_from:
        return None
    found = coordinator.database.runs.named(split_step(run.spec.continue_from)[0])
    is_same = found and found.submitted_at < run.submitted_at
    return coordinator.find(found.id).run if found and is_same else None


def newer_model(coordinator: Coordinator, run: Run) -> Model | None:
    """The run's registered model, if that has other code by now."""
    model = coordinator.database.models.of_run(run.id)
    return model if model and model.digests.get("bundle") != run.digests.get("bundle") else None


def _again(coordinator: Coordinator, run: Run) -> StartingPoint:
    base = bases.of_run(coordinator, run)
    if run.heritage is None:
        return StartingPoint(base, run)
    step = run.heritage.checkpoint.progress.steps
    # It has its own copy of that checkpoint, until `checkpoint.keep` removes it.
    for holder in filter(None, (continued_run(coordinator, run), run)):
        with suppress(RainbandError):
            if not checkpoint_at(coordinator, holder, step).obstacle:
                spec = base.spec.replace({"continue_from": f"{holder.name}@{step}"})
                return StartingPoint(replace(base, spec=spec), run)
    # Weights that are a base's own come from its folder, whatever they are called.
    lost = base.spec.continue_from or ""
    spec = base.spec.replace({"continue_from": None, "weights": FROM_RUN + lost})
    return StartingPoint(replace(base, spec=spec), run, lost_checkpoint=lost)


def _going_on(coordinator: Coordinator, run: Run, step: int, keeps_code: bool) -> StartingPoint:
    check_has_checkpoints(run)
    own = bases.of_run(coordinator, run)
    keys: dict[str, object] = {"continue_from": f"{run.name}@{step}", "weights": None}
    if own.spec.model or own.spec.epochs or own.spec.max_steps:  # it may have been extended
        keys |= {"epochs": run.spec.epochs, "max_steps": run.spec.max_steps}
    own = replace(own, spec=own.spec.replace(keys))
    if (model := newer_model(coordinator, run)) is None:
        return StartingPoint(own, run, step)
    if model.spec.code_key != own.spec.code_key:
        return StartingPoint(own, run, step, "unfit")
    if keeps_code:
        return StartingPoint(own, run, step, "declined")
    # The run's `env` and `requires` can bring in code too, so both must be trusted.
    is_trusted = model.is_trusted and run.is_trusted
    spec = _with_code_of(model.spec, own.spec)
    base = replace(bases.of_model(coordinator, model), spec=spec, is_trusted=is_trusted)
    return StartingPoint(base, run, step, "taken")


def _with_code_of(newer: RunSpec, own: RunSpec) -> RunSpec:
    """The run's settings stay, and whatever else the newer code needs is added to them."""
    secrets = list(dict.fromkeys([*(own.secrets or ()), *(newer.secrets or ())]))
    variables = (newer.env or {}) | (own.env or {})
    named = set(map(_package, newer.requires or ()))
    requires = [each for each in own.requires or () if _package(each) not in named]
    keys = {
        newer.code_key: newer.code_file,
        "project": newer.project,
        "params": newer.params | own.params,
        "env": {name: text for name, text in variables.items() if name not in secrets} or None,
        "secrets": secrets or None,
        "requires": [*(newer.requires or ()), *requires] or own.requires,
    }
    # Not `replace`, which would merge the mappings into the old ones.
    return RunSpec.from_dict(json.loads(own.to_submission()) | keys)


def _package(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)
