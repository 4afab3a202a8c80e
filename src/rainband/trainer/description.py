"""What a model file says about how to train: what is used, and what would be passed over."""

import inspect
import re
from collections.abc import Iterable, Iterator

from torch import nn
from torch.optim import Optimizer

from rainband.errors import ModelError
from rainband.spec import RunSpec
from rainband.spec.messages import listing
from rainband.trainer.code.account import account_of
from rainband.trainer.code.model_file import ModelFile
from rainband.trainer.code.near_misses import NearMiss, near_misses
from rainband.trainer.optim.solver import Solver

_LIGHTNING = ("lightning", "pytorch_lightning")
_LIGHTNINGS_HOOKS = re.compile(
    r"on_(train|before|after|fit)_\w+|validation_step|optimizer_step|configure_gradient_clipping"
)
_FOR_THE_STEP = "define compute_loss(model, batch) to return model.training_step(batch, 0)"
_FOR_THE_OPTIMIZER = (
    "define build_optimizer(model) to return the optimizer, "
    "and build_scheduler(optimizer) for any scheduler"
)


def check_recipe(file: ModelFile, model: nn.Module) -> None:
    """Refuses a model file whose recipe would be passed over."""
    faults = [_passed_over(miss) for miss in near_misses(file) if miss.is_sure]
    if faults:
        faults.append("begin a name with an underscore to keep a function that is not for the run")
    if _is_passed_over(file, model, "training_step", "compute_loss"):
        faults.append(f"{type(model).__name__}.training_step is never called; {_FOR_THE_STEP}")
        if _is_passed_over(file, model, "configure_optimizers", "build_optimizer"):
            faults.append(f"nor is configure_optimizers; {_FOR_THE_OPTIMIZER}")
    if faults:
        raise ModelError(f"{file.name}: {'; '.join(faults)}")


def describe_recipe(file: ModelFile, model: nn.Module, solver: Solver, spec: RunSpec) -> list[str]:
    """For the run's first lines. Refuses a default optimizer in the place of the model's own."""
    remarks = [*account_of(file).remarks]
    if spec.script:
        loss, (optimizer, schedule) = "the script's own", _scripts(file, solver, spec)
    else:
        loss, optimizer = _loss(file, model), _optimizer(file, solver, spec)
        schedule = _schedule(file, solver, spec)
        remarks += [*map(_passed_over, near_misses(file)), *_idle_methods(file, model, spec)]
    recipe = f"loss: {loss}; optimizer: {optimizer}; schedule: {schedule}"
    return [recipe, *(f"{file.name}: {remark}" for remark in remarks)]


def sets_optimizer(spec: RunSpec) -> bool:
    return bool(spec.solver.type or spec.solver.lr is not None or spec.solver.chosen_keys())


def _source(file: ModelFile, name: str) -> str:
    return f"from {account_of(file).sources.get(name, name)}"


def _loss(file: ModelFile, model: nn.Module) -> str:
    for name in ("train_loop", "compute_loss"):
        if name in file.names:
            return _source(file, name)
    try:
        inspect.signature(model.forward).bind_partial(labels=None)
    except (TypeError, ValueError):
        return "cross-entropy, by default"
    return "the model's own if a batch is a dict with labels, or else cross-entropy"


def _optimizer(file: ModelFile, solver: Solver, spec: RunSpec) -> str:
    kinds = _kinds(solver.optimizers)
    if "build_optimizer" in file.names:
        return f"{kinds}, {_source(file, 'build_optimizer')}"
    source = "from the spec" if sets_optimizer(spec) else "by default"
    caveat = ", unless the loop has its own" if "train_loop" in file.names else ""
    return f"{kinds} at rate {spec.solver.optimizer()[1]['lr']:g}, {source}{caveat}"


def _schedule(file: ModelFile, solver: Solver, spec: RunSpec) -> str:
    policy, steps = spec.solver.lr_policy or "fixed", spec.solver.warmup_steps
    warmup = f", after the spec's warm-up to step {steps:,}" if steps else ""
    if "build_scheduler" in file.names:
        kinds = account_of(file).schedule or _kinds(solver.schedulers)
        return f"{kinds}, {_source(file, 'build_scheduler')}{warmup}"
    return ("none" if policy == "fixed" else f"{policy}, from the spec") + warmup


def _scripts(file: ModelFile, solver: Solver, spec: RunSpec) -> tuple[str, str]:
    """Its optimizers and its schedule."""
    kept = file.kept
    optimizers = [each for each in kept if isinstance(each, Optimizer)]
    if not optimizers:
        return _optimizer(file, solver, spec), _schedule(file, solver, spec)
    schedulers = [each for each in kept if getattr(each, "optimizer", None) in optimizers]
    schedule = f"{_kinds(schedulers)}, which it keeps" if schedulers else "as the script sets it"
    return f"{_kinds(optimizers)}, which the script keeps", schedule


def _kinds(objects: Iterable[object]) -> str:
    return listing(dict.fromkeys(type(each).__name__ for each in objects), "and")


def _passed_over(miss: NearMiss) -> str:
    if miss.is_sure:
        return f"{miss.name} is never called, so rename it {miss.usage}"
    return f"the run does not call {miss.name}; if it should, define {miss.usage}"


def _idle_methods(file: ModelFile, model: nn.Module, spec: RunSpec) -> Iterator[str]:
    if account_of(file).adapter:
        return
    kind, methods = type(model).__name__, _methods(model)
    is_lightning = "training_step" in methods
    if _is_passed_over(file, model, "configure_optimizers", "build_optimizer"):
        text = f"{kind}.configure_optimizers is never called; {_FOR_THE_OPTIMIZER}"
        if is_lightning and not sets_optimizer(spec):
            raise ModelError(f"{file.name}: {text}, or set solver.type in the spec")
        yield text
    hooks = [name for name in methods if is_lightning and _LIGHTNINGS_HOOKS.fullmatch(name)]
    if "compute_metrics" in file.names and "validation_step" in hooks:
        hooks.remove("validation_step")
    if hooks:
        yield (
            f"the run itself does not call {kind}'s {listing(hooks, 'or')}; "
            "build_hooks and compute_metrics are the places for such code"
        )


def _is_passed_over(file: ModelFile, model: nn.Module, method: str, ours: str) -> bool:
    return method in _methods(model) and file.names.keys().isdisjoint((ours, "train_loop"))


def _methods(model: nn.Module) -> list[str]:
    """Less the stubs that Lightning's own classes have."""
    own = (kind for kind in type(model).__mro__ if kind.__module__.split(".")[0] not in _LIGHTNING)
    return sorted({name for kind in own for name, value in vars(kind).items() if callable(value)})
