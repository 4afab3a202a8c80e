"""Refuses a loop on `run.steps()` that would not train as it does in plain PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rainband.job.plan import Plan
from rainband.trainer.code.refusal import refusal
from rainband.trainer.keeping import Keeping
from rainband.trainer.optim.groups import parameters_of


class OwnSteps:
    """Optimizers of other tensors than the trained ones, such as of inputs, are left alone."""

    def __init__(self, plan: Plan, trained: Sequence[nn.Parameter], keeping: Keeping) -> None:
        self._trained, self._keeping, self._checked = trained, keeping, set[int]()
        self._steps_together = plan.mode.workers_step
        is_shared = self._steps_together and plan.spec.processes > 1
        self._others = {
            name: parameters_of(each)
            for name, each in keeping.found.items()
            if is_shared and isinstance(each, Optimizer) and not keeping.trains(each)
        }
        self._fed_by_batches: set[int] = set()
        """The parameters of those other optimizers to which a batch has given a gradient."""
        self._others_before: list[tuple[int, int]] = []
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
        self._others_before = list(self._other_gradients())
        if unused is not None:
            decoy, unused.grad = unused.grad, None
            if decoy is not None and decoy.any():
                raise refusal(
                    "the loop neither used nor cleared a step's gradients, but they cannot add up "
                    "over steps; step the optimizer every time, and accumulate with "
                    "batches_per_step or micro_batch_size"
                )

    def after_batch(self) -> None:
        """Where `step.backward` has taken the batch's gradients away, to be averaged."""
        if any(parameter.grad is not None for parameter in self._trained):
            raise refusal(
                "there was a backward pass after step.backward, whose gradients would not be "
                "averaged; give it the sum of the losses, or take them in turn by step.index"
            )

    def after_batches(self) -> None:
        self._is_in_batches = False
        self._fed_by_batches |= {
            at for at, _ in {*self._other_gradients()} - {*self._others_before}
        }
        self._graded = next(((p, p._version) for p in self._trained if p.grad is not None), None)

    def after_step(self) -> None:
        if self._graded and not self._has_stepped:
            parameter, version = self._graded
            grad = parameter.grad
            if parameter._version == version and grad is not None and grad.to_dense().any():
                self._unused = parameter

    def _other_gradients(self) -> Iterator[tuple[int, int]]:
        for parameter in chain(*self._others.values()):
            if parameter.grad is not None:
                yield id(parameter), hash((id(parameter.grad), parameter.grad._version))

    def _before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        kind, keeping = type(optimizer).__name__, self._keeping
        if self._is_in_batches:
            is_named = keeping.has(optimizer) and optimizer not in keeping.found.values()
            if is_named or (self._steps_together and keeping.trains(optimizer)):
                raise refusal(
                    f"the {kind} optimizer was stepped inside `for batch in step`, before the "
                    "step's gradients are there; step it after that inner loop"
                )
            return
        self._has_stepped = True
        if self._fed_by_batches and self._fed_by_batches & set(map(id, parameters_of(optimizer))):
            raise refusal(
                f"the {kind} optimizer steps a tensor outside the model on one worker's gradient; "
                "make that tensor a parameter of the model, so that its gradient is averaged"
            )
        if id(optimizer) not in self._checked:
            if keeping.trains(optimizer):
                keeping.check_stepped(optimizer)
            self._checked.add(id(optimizer))
