"""Keeps the collectives of a script's own communication hook in one order on all ranks.

A hook such as PowerSGD's calls further collectives from the callbacks of its first. Under NCCL
those run at once. Ours run when the result has come, so they would race with the next bucket's.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

Hook = Callable[..., Future[Tensor]]
_WITH_ONE_COLLECTIVE = (
    default_hooks.allreduce_hook,
    default_hooks.fp16_compress_hook,
    default_hooks.bf16_compress_hook,
)
register_as_it_is = DistributedDataParallel.register_comm_hook


def keep_hooks_in_order() -> None:
    @functools.wraps(register_as_it_is)
    def register(model: DistributedDataParallel, state: object, hook: Hook) -> None:
        is_safe = hook in _WITH_ONE_COLLECTIVE or not callable(hook)  # DDP refuses the latter
        register_as_it_is(model, state, hook if is_safe else _one_bucket_at_a_time(hook))

    DistributedDataParallel.register_comm_hook = register  # type: ignore[method-assign,assignment]


def _one_bucket_at_a_time(hook: Hook) -> Hook:
    @functools.wraps(hook)
    def waiting(*args: Any) -> Future[Tensor]:
        (future := hook(*args)).wait()
        return future

    return waiting
