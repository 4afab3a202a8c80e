"""Calls a LightningModule's steps, with the hooks that Lightning calls around each batch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rainband.trainer.code.in_hand import InHand
from rainband.trainer.code.objective import split_weight
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import refusal
from rainband.trainer.frameworks.lightning.fit import Fit
from rainband.trainer.frameworks.lightning.hooks import Hooks, with_fitting
from rainband.trainer.frameworks.lightning.log_book import LogBook
from rainband.trainer.frameworks.lightning.whole_set import metrics_of


class ModuleSteps:
    def __init__(
        self, recipe: Recipe, hooks: Hooks, fit: Fit, log_book: LogBook, in_hand: InHand
    ) -> None:
        self._recipe, self._hooks, self._fit, self._log_book = recipe, hooks, fit, log_book
        self._in_hand, self._files_loss = in_hand, recipe.compute_loss
        self.scores_held_out = True
        """False where `validation_step` does."""

    def compute_loss(self, model: Any, batch: Any) -> Any:
        is_training, fit, call = self._in_hand.eval_batch is None, self._fit, self._hooks.call
        if not (is_training or self.scores_held_out):
            return 0, 0
        fit.standing.go_to(self._in_hand.step)
        with fit.computing():
            with self._log_book.collecting() as entries:
                batch, index = _transferred(model, batch), fit.standing.batch_idx
                if is_training and call(model, "on_train_batch_start", batch, index) == -1:
                    raise refusal(
                        f"{self._recipe.name}: on_train_batch_start returned -1, but a run cannot "
                        "end an epoch early; return None from training_step to leave a batch out"
                    )
                loss, weight, outputs = self._training_step(model, batch, index)
                if is_training and isinstance(loss, Tensor):
                    call(model, "on_before_backward", loss)
                    outputs["loss"] = loss.detach()
            if is_training and not self._in_hand.is_trial:
                fit.note_batch(outputs, batch, entries)
            if not (is_training and self._hooks.among(["on_train_epoch_end"])):  # it may read them
                for metric in metrics_of(model).values():
                    if metric.update_called:
                        metric.reset()
        return loss, weight

    def validate(self, model: Any, batch: Any) -> Any:
        batch, index = _transferred(model, batch), self._in_hand.eval_batch
        self._hooks.call(model, "on_validation_batch_start", batch, index, 0)
        outputs = with_fitting(model.validation_step, batch, index)
        self._hooks.call(model, "on_validation_batch_end", outputs, batch, index, 0)
        return outputs

    def _training_step(self, model: Any, batch: Any, index: int) -> tuple[Any, Any, dict[str, Any]]:
        """The loss, its weight and any other outputs. A model file's `compute_loss` goes first."""
        if self._files_loss:
            return *split_weight(self._files_loss(model, batch)), {}
        outputs = with_fitting(model.training_step, batch, index)
        if outputs is None:
            return 0, 0, {}
        named = dict(outputs) if isinstance(outputs, Mapping) else {"loss": outputs}
        if not (isinstance(loss := named.get("loss"), Tensor) and loss.numel() == 1):
            wanted = 'the loss, a dict with it as "loss", or None to leave the batch out'
            raise self._recipe.wrong("training_step", outputs, wanted)
        return loss, None, named


def _transferred(model: Any, batch: Any) -> Any:
    batch = model.on_before_batch_transfer(batch, 0)
    batch = model.transfer_batch_to_device(batch, model.device, 0)
    return model.on_after_batch_transfer(batch, 0)
