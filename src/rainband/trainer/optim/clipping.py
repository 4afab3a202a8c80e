"""The spec's `clip_norm` and `clip_value`, for a gradient that a worker has whole."""

from collections.abc import Iterable

import torch
from torch import nn

from rainband.spec import Solver


def clips(settings: Solver) -> bool:
    return settings.clip_norm is not None or settings.clip_value is not None


@torch.no_grad()
def clip(settings: Solver, parameters: Iterable[nn.Parameter]) -> None:
    if not clips(settings):
        return
    grads = []
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            if grad.is_sparse:
                parameter.grad = grad.coalesce()
                grad = parameter.grad.values()
            grads.append(grad)
    if grads and settings.clip_norm is not None:  # as clip_grad_norm_, which refuses sparse ones
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads, 2)))
        torch._foreach_mul_(grads, (settings.clip_norm / (norm + 1e-6)).clamp(max=1))
    if (limit := settings.clip_value) is not None:
        for grad in grads:
            most = min(limit, torch.finfo(grad.dtype).max)
            grad.clamp_(-most, most)
