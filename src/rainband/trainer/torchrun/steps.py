"""Counts a script's steps by its optimizers, and notices which stored files it has resumed from."""

import os
import sys
from collections.abc import Callable, Mapping

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook


def count_steps(on_step: Callable[[], None]) -> None:
    """Several optimizers may take part in one step. The next begins when one of them goes again."""
    stepped: set[int] = set()

    def hook(optimizer: Optimizer, *_: object) -> None:
        if id(optimizer) in stepped or not stepped:
            stepped.clear()
            on_step()
        stepped.add(id(optimizer))

    register_optimizer_step_post_hook(torch.compiler.disable(hook))


class Resumption:
    """A script that reads a stored file before its first step is taken to go on from there."""

    def __init__(self, steps: Mapping[str, int]) -> None:
        """`steps` has the step at which each file was written, by its real path."""
        self._steps, self._step = dict(steps), 0
        if any(steps.values()):
            sys.addaudithook(self._hear)

    def conclude(self) -> int:
        """At the first step."""
        self._steps = {}
        return self._step

    def _hear(self, event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and self._steps:
            path, _, flags = arguments
            is_read = isinstance(flags, int) and not flags & (
                os.O_WRONLY | os.O_APPEND | os.O_TRUNC
            )
            if is_read and isinstance(path, str | bytes | os.PathLike):
                self._step = max(
                    self._step, self._steps.get(os.path.realpath(os.fsdecode(path)), 0)
                )
