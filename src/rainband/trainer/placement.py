"""What in a model file needs the optimizer on the workers, and what other modes must refuse."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.spec import Mode
from rainband.tensors.optimizers import ELEMENT_WISE
from rainband.trainer.optim.solver import Solver

# The choice is made before any loop has run, so it must go by the text. A false match costs only
# the choice, and a call that is missed is refused when it is made.
_CALLS = re.compile(rb"\.steps\(\s*\)|\brun\.(?:keep|optimizer|scheduler)\b")
_RATES = re.compile(rb"""\[["']lr["']\]\s*[-+*/]?=(?!=)|\bReduceLROnPlateau\(""")


def what_needs_workers(solver: Solver, hooks: Sequence[Hook], folder: Path, has_loop: bool) -> str:
    """To follow "the model file"; empty if nothing does."""
    if name := _foreign_optimizer(solver):
        return f"has the optimizer {name}"
    if solver.has_step_hooks:
        return "has hooks on its optimizer"
    if solver.follows_evaluations:
        return "has a scheduler that follows the evaluations"
    if _has_after_step(hooks):
        return "has a hook with after_step"
    for path in sorted(folder.rglob("*.py")) if has_loop or hooks else ():
        if call := _CALLS.search(text := path.read_bytes()):
            return f"uses run.{call[0].decode().partition('.')[2]}"
        if solver.own_optimizer and not solver.tables and _RATES.search(text):
            return "sets the rate itself"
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


def _has_after_step(hooks: Sequence[Hook]) -> bool:
    return any(type(hook).after_step is not Hook.after_step for hook in hooks)
