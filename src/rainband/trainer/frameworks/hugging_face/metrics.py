"""A Trainer's evaluation of a batch, and its `compute_metrics` on the whole held-out set."""

import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rainband.trainer.code.in_hand import InHand
from rainband.trainer.frameworks.supplying import once_for_a_batch


class Predictions:
    def __init__(self, trainer: Any, in_hand: InHand) -> None:
        args = trainer.args
        self._compute_metrics = trainer.compute_metrics
        self.are_scored = bool(trainer.compute_metrics) and not (
            args.batch_eval_metrics or args.prediction_loss_only
        )
        self._step = once_for_a_batch(self._prediction_step, in_hand)

    def loss(self, trainer: Any, model: nn.Module, batch: Any) -> Any:
        return self._step(model, batch, trainer)[0]

    def predict(self, trainer: Any, model: nn.Module, batch: Any) -> dict[str, Any]:
        """By the names of `EvalPrediction`'s arguments."""
        loss, logits, labels = self._step(model, batch, trainer)
        if trainer.preprocess_logits_for_metrics:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        outputs = {"predictions": logits, "label_ids": labels}
        if "inputs" in trainer.args.include_for_metrics:
            outputs["inputs"] = batch[getattr(model, "main_input_name", "input_ids")]
        if "loss" in trainer.args.include_for_metrics and loss is not None:
            outputs["losses"] = loss.repeat(sys.modules["accelerate"].utils.find_batch_size(batch))
        return {name: value for name, value in outputs.items() if value is not None}

    def score(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        if "label_ids" not in outputs:
            return {}
        arrays = tree_map_only(Tensor, _as_array, dict(outputs))
        metrics = self._compute_metrics(sys.modules["transformers"].EvalPrediction(**arrays))
        return {
            name.removeprefix("eval_"): value
            for name, value in metrics.items()
            if isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,))
        }

    def _prediction_step(self, model: nn.Module, batch: Any, trainer: Any) -> Any:
        return trainer.prediction_step(model, batch, prediction_loss_only=not self.are_scored)


def _as_array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).cpu().numpy()
