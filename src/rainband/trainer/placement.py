"""What in a recipe puts the optimizer on the workers, and what the servers must refuse."""

from collections.abc import Sequence

import torch

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.spec import Mode
from rainband.tensors.optimizers import ELEMENT_WISE
from rainband.trainer.code.framework_hook import FrameworkHook
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.model.kept import Kept
from rainband.trainer.optim.solver import Solver


def what_needs_workers(
    recipe: Recipe, solver: Solver, hooks: Sequence[Hook], has_users_hooks: bool
) -> str:
    """To follow "the model file". Empty if the coordinator may choose by the cluster.

    The choice comes before any loop or hook has run. So it goes by what the user's code could do,
    such as call `run.steps()` or set a rate, and not by what that code does.
    """
    if recipe.is_script:
        return "is a script"
    if name := _foreign_optimizer(solver):
        return f"has the optimizer {name}"
    if solver.has_step_hooks:
        return "has hooks on its optimizer"
    if solver.follows_evaluations:
        return "has a scheduler that follows the evaluations"
    if _has_after_step(hooks):
        is_users = _has_after_step([each for each in hooks if not isinstance(each, FrameworkHook)])
        return "has a hook with after_step" if is_users else "has hooks that run between steps"
    if not _can_be_saved(solver):
        return ""  # the workers would refuse it, and the servers need none of that state
    if recipe.train_loop:
        return "has a train_loop"
    if has_users_hooks:
        return "has hooks"
    if solver.own_optimizer and not solver.tables:  # only servers let a table travel by rows
        return "has an optimizer of its own"
    return ""


def check_trainable(mode: Mode, solver: Solver, hooks: Sequence[Hook]) -> None:
    """For a run whose optimizer is not on the workers."""
    way_out = "use mode synchronous with optimizer_on workers"
    if mode.sends_gradients and (name := _foreign_optimizer(solver)):
        raise ModelError(
            f"the optimizer {name} cannot run on parameter servers, which hold slices of each "
            f"parameter and run none of your code; {way_out}, use mode diloco, elastic or "
            f"averaging, or one of torch.optim's {', '.join(sorted(ELEMENT_WISE))}"
        )
    if mode.sends_gradients:
        check_no_step_hooks(solver)
    if mode.sends_gradients and _has_after_step(hooks):
        raise ModelError(
            f"a hook has after_step, but the servers take this run's steps; {way_out}, "
            "or mode diloco, elastic or averaging"
        )


def check_no_step_hooks(solver: Solver) -> None:
    if solver.has_step_hooks:
        raise ModelError(
            "the optimizer has step hooks, which the servers cannot call; use mode synchronous "
            "with optimizer_on workers, or mode diloco, elastic or averaging"
        )


def _foreign_optimizer(solver: Solver) -> str | None:
    for kind in map(type, solver.optimizers):
        if kind.__name__ not in ELEMENT_WISE or kind is not getattr(torch.optim, kind.__name__):
            return kind.__name__
    return None


def _can_be_saved(solver: Solver) -> bool:
    """Whether a worker's checkpoint can hold the state of the optimizers and the schedulers."""
    try:
        for each in (*solver.optimizers, *solver.schedulers):
            Kept(torch.device("cpu")).add("state", each)
    except ModelError:
        return False
    return True


def _has_after_step(hooks: Sequence[Hook]) -> bool:
    return any(
        hook.needs_after_step
        if isinstance(hook, FrameworkHook)
        else type(hook).after_step is not Hook.after_step
        for hook in hooks
    )
