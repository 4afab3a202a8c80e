"""Refuses a loop on `run.steps()` whose optimizers could not stay alike on every worker."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rainband.errors import ModelError

_HOW = "to rainband.prepare's keep, or to run.keep"


@contextmanager
def watching_optimizers(
    trained: Sequence[nn.Parameter], kept: Sequence[object], is_in_batches: Callable[[], bool]
) -> Iterator[None]:
    """`kept` may grow meanwhile. Optimizers of other tensors, such as of inputs, are left alone."""
    own, checked = set(map(id, trained)), set[int]()

    def check(optimizer: Optimizer, *_: object) -> None:
        kind = type(optimizer).__name__
        if is_in_batches():
            if any(each is optimizer for each in kept):
                raise ModelError(
                    f"the {kind} optimizer was stepped inside `for batch in step`, where the "
                    "gradients are not yet the step's; step it after that inner loop"
                )
        elif id(optimizer) not in checked and not own.isdisjoint(_parameters(optimizer)):
            _check_kept(optimizer, kept)
            checked.add(id(optimizer))

    with register_optimizer_step_pre_hook(check):
        yield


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


def _parameters(optimizer: Optimizer) -> Iterable[int]:
    return (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
