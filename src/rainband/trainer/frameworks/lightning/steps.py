"""Calls a LightningModule's steps, with the hooks that Lightning calls around them."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.trainer.code.in_hand import InHand
from rainband.trainer.code.objective import split_weight
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.tracebacks import headline
from rainband.trainer.frameworks.lightning.log_book import LogBook
from rainband.trainer.frameworks.lightning.whole_set import metrics_of


class ModuleSteps(Hook):
    """It is a hook so that it has `run.log`."""

    def __init__(self, recipe: Recipe, model: Any, log_book: LogBook, in_hand: InHand) -> None:
        self._recipe, self._model, self._log_book = recipe, model, log_book
        self._in_hand, self._files_loss = in_hand, recipe.compute_loss
        self.scores_held_out = True
        """False where `validation_step` does."""
        self.unread: Iterable[str] = ()
        """The module's lists that only a hook would have read and emptied."""
        self.last: tuple[Any, Any] | None = None
        """The outputs and the batch of a `training_step` that no step has followed yet."""

    def compute_loss(self, model: Any, batch: Any) -> Any:
        is_training = self._in_hand.eval_batch is None
        if not (is_training or self.scores_held_out):
            return 0, 0
        with self.at(self._in_hand.step) as trainer:
            batch = _transferred(model, batch)
            if is_training and model.on_train_batch_start(batch, trainer.batch_idx) == -1:
                raise ModelError(
                    f"{self._recipe.name}: on_train_batch_start returned -1, but a run cannot end "
                    "an epoch early; return None from training_step to leave a batch out"
                )
            loss, weight, outputs = self._training_step(model, batch, trainer.batch_idx)
            if is_training and isinstance(loss, Tensor):
                model.on_before_backward(loss)
                outputs["loss"] = loss.detach()
        for metric in metrics_of(model).values():
            metric.reset()
        self._empty_lists(model)
        if is_training:
            self.last = outputs, batch
        return loss, weight

    def _training_step(self, model: Any, batch: Any, index: int) -> tuple[Any, Any, dict[str, Any]]:
        """The loss, its weight and any other outputs. A model file's `compute_loss` goes first."""
        if self._files_loss:
            return *split_weight(self._files_loss(model, batch)), {}
        outputs = _call(model.training_step, batch, index)
        if outputs is None:
            return 0, 0, {}
        named = dict(outputs) if isinstance(outputs, Mapping) else {"loss": outputs}
        if not (isinstance(loss := named.get("loss"), Tensor) and loss.numel() == 1):
            wanted = 'the loss, a dict with it as "loss", or None to leave the batch out'
            raise self._recipe.wrong("training_step", outputs, wanted)
        return loss, None, named

    def validate(self, model: Any, batch: Any) -> Any:
        batch, index = _transferred(model, batch), self._in_hand.eval_batch
        _call(model.on_validation_batch_start, batch, index, 0)
        outputs = _call(model.validation_step, batch, index)
        _call(model.on_validation_batch_end, outputs, batch, index, 0)
        self._empty_lists(model)
        return outputs

    def before_optimizer_step(self, optimizer: Any, *_: object) -> None:
        """The gradients are those of the whole step, and the weights are still the old ones."""
        model = self._model
        with self.at(self.run.step_index, is_training=True):
            model.on_before_zero_grad(optimizer)
            model.on_after_backward()
            model.on_before_optimizer_step(optimizer)
            _call(model.configure_gradient_clipping, optimizer, None, None)

    @contextmanager
    def at(self, step: int, is_training: bool = False, logs: bool = True) -> Iterator[Any]:
        """What the module logs meanwhile goes to the run, unless this is an evaluation."""
        trainer = self._model.trainer
        trainer.go_to(step)
        with self._log_book.collecting() as entries:
            yield trainer
        if logs and entries and (is_training or self._in_hand.eval_batch is None):
            self.run.log(**{name: entry.now() for name, entry in entries.items()})

    def _empty_lists(self, model: Any) -> None:
        for name in self.unread:
            if isinstance(gathered := getattr(model, name, None), list):
                gathered.clear()


class BatchEnd(Hook):
    """`on_train_batch_end`, which is where a module keeps an average of its weights."""

    def __init__(self, steps: ModuleSteps) -> None:
        self._steps = steps
        self._latest: tuple[Any, Any] = {"loss": torch.tensor(math.nan)}, None

    def after_step(self, model: Any) -> None:
        """A worker goes through the steps in which it had no batch too, and then logs nothing."""
        last, self._steps.last = self._steps.last, None
        self._latest, step = last or self._latest, self.run.step_index
        with self._steps.at(step, is_training=True, logs=bool(last)) as trainer:
            trainer.global_step += 1
            try:
                model.on_train_batch_end(*self._latest, trainer.batch_idx)
            except (TypeError, AttributeError, KeyError) as error:
                if self._latest[1] is not None:
                    raise
                raise ModelError(
                    f"on_train_batch_end raised {headline(error)} on a worker that has had no "
                    "batch yet, where batch is None; let it allow for that, or use training_step"
                ) from None


def clip_gradients(
    optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
) -> None:
    """In the place of the module's, which needs Lightning's trainer."""
    if gradient_clip_val:
        by_value = gradient_clip_algorithm == "value"
        clip = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_
        clip([p for group in optimizer.param_groups for p in group["params"]], gradient_clip_val)


def _transferred(model: Any, batch: Any) -> Any:
    batch = model.on_before_batch_transfer(batch, 0)
    batch = model.transfer_batch_to_device(batch, model.device, 0)
    return model.on_after_batch_transfer(batch, 0)


def _call(method: Any, *arguments: object) -> Any:
    """Lightning lets a method leave out the last of them."""
    return method(*arguments[: _most_arguments(method.__func__) - 1])


@cache
def _most_arguments(function: Callable[..., Any]) -> int:
    kinds = [each.kind for each in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return sys.maxsize
    return sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
