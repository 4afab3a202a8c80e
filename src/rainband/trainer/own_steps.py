"""Refuses a loop on `run.steps()` that would not train as it does in plain PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rainband.errors import ModelError

_HOW = "to rainband.prepare's keep, or to run.keep"


class OwnSteps:
    """Optimizers of other tensors than the trained ones, such as of inputs, are left alone."""

    def __init__(self, trained: Sequence[nn.Parameter], kept: Sequence[object]) -> None:
        """`kept` may grow."""
        self._trained, self._kept = trained, kept
        self._own, self._checked = set(map(id, trained)), set[int]()
        self._is_in_batches = self._has_stepped = False
        self._graded: tuple[nn.Parameter, int] | None = None
        """One that has the step's gradient, and its version."""
        self._unused: nn.Parameter | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before_optimizer):
            yield

    def before_step(self) -> None:
        """A loop that clears this decoy has skipped a step. One that does not is accumulating."""
        self._has_stepped, self._graded = False, None
        if self._unused is not None:
            self._unused.grad = torch.ones_like(self._unused)

    def before_batches(self) -> None:
        self._is_in_batches, unused, self._unused = True, self._unused, None
        if unused is not None:
            decoy, unused.grad = unused.grad, None
            if decoy is not None and decoy.any():
                raise ModelError(
                    "the loop neither used nor cleared a step's gradients, but they cannot add up "
                    "over steps; step the optimizer every time, and accumulate with "
                    "batches_per_step or micro_batch_size"
                )

    def after_batch(self) -> None:
        """Where `step.backward` has taken the batch's gradients away, to be averaged."""
        if any(parameter.grad is not None for parameter in self._trained):
            raise ModelError(
                "there was a backward pass after step.backward, whose gradients would not be "
                "averaged; give it the sum of the losses, or take them in turn by step.index"
            )

    def after_batches(self) -> None:
        self._is_in_batches = False
        self._graded = next(((p, p._version) for p in self._trained if p.grad is not None), None)

    def after_step(self) -> None:
        if self._graded and not self._has_stepped:
            parameter, version = self._graded
            grad = parameter.grad
            if parameter._version == version and grad is not None and grad.to_dense().any():
                self._unused = parameter

    def _before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_in_batches:
            if any(each is optimizer for each in self._kept):
                raise ModelError(
                    f"the {type(optimizer).__name__} optimizer was stepped inside `for batch in "
                    "step`, before the step's gradients are there; step it after that inner loop"
                )
            return
        self._has_stepped = True
        parameters = (id(p) for group in optimizer.param_groups for p in group["params"])
        if id(optimizer) not in self._checked and not self._own.isdisjoint(parameters):
            _check_kept(optimizer, self._kept)
            self._checked.add(id(optimizer))


def check_no_scaler(name: str, value: object) -> None:
    if isinstance(value, torch.amp.GradScaler) and value.is_enabled():
        raise ModelError(
            f"{name} is a GradScaler, which needs to see the gradients that overflow, and a run "
            "skips those; use autocast with bfloat16, and a scaler with enabled=False"
        )


def _check_kept(optimizer: Optimizer, kept: Sequence[object]) -> None:
    kind = type(optimizer).__name__
    # A scheduler refers to its optimizer without saving it. A wrapper saves the one inside.
    wrappers = [each for each in kept if hasattr(each, "param_groups")]
    inner = [held for each in wrappers for held in getattr(each, "__dict__", {}).values()]
    if not any(each is optimizer for each in (*wrappers, *inner)):
        raise ModelError(
            f"the loop steps a {kind} optimizer that is not kept, so a worker that joins would "
            f"start with another; give it {_HOW}"
        )
    # Every scheduler of PyTorch's but ReduceLROnPlateau leaves this in the groups.
    is_scheduled = "initial_lr" in optimizer.param_groups[0] and "step" in vars(optimizer)
    holders = [*kept, *(held for each in kept for held in getattr(each, "__dict__", {}).values())]
    if is_scheduled and not any(getattr(each, "optimizer", None) is optimizer for each in holders):
        raise ModelError(
            f"the {kind} optimizer has a scheduler that is not kept, so a worker that joins would "
            f"start its schedule again; give it {_HOW}"
        )
