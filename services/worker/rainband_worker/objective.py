"""A batch's loss and metrics: the model file's, or else those of a classifier."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband_worker.model_file import ModelFile


class Objective:
    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._loss = file.optional("compute_loss", "model", "batch")
        self._metrics = file.optional("compute_metrics", "model", "batch")

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        """The mean loss and its weight; None stands for the batch's sample count."""
        if self._loss is None:
            return F.cross_entropy(*self._classify(model, batch)), None
        result = self._loss(model, batch)
        loss, weight = _split(result)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise self._file.wrong("compute_loss", loss, "the mean loss, or (loss, weight)")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise ModelError(
                f"{self._file.name}: compute_loss returned a loss that has no gradient; "
                "do not detach it or rebuild it from .item()"
            )
        return loss, weight

    def score(self, model: nn.Module, batch: Any, samples: int) -> dict[str, tuple[float, float]]:
        """The loss and each metric, as (mean, weight)."""
        values: dict[str, Any] = {}
        if self._loss is None and self._metrics is None:
            logits, labels = self._classify(model, batch)
            values["loss"] = F.cross_entropy(logits, labels)
            classes = labels.argmax(1) if labels.is_floating_point() else labels
            values["accuracy"] = (logits.argmax(1) == classes).double().mean()
        else:
            values["loss"] = self.loss(model, batch)
            metrics = self._metrics(model, batch) if self._metrics else {}
            if not isinstance(metrics, Mapping):
                raise self._file.wrong("compute_metrics", metrics, "a dict of names and means")
            values.update(metrics)
        scores = {}
        for name, value in values.items():
            mean, weight = _split(value)
            try:
                scores[str(name)] = float(mean), weight_of(weight, samples)
            except (TypeError, ValueError, RuntimeError):
                wanted = f"a number or (mean, weight) for {name!r}"
                raise self._file.wrong("compute_metrics", mean, wanted) from None
        return scores

    def _classify(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        advice = "define compute_loss(model, batch) for anything else"
        if not (isinstance(batch, list | tuple) and len(batch) == 2):
            raise ModelError(f"{self._file.name}: a batch must be (inputs, labels); {advice}")
        logits = model(batch[0])
        if not isinstance(logits, Tensor):
            raise self._file.wrong("the model", logits, f"a tensor of logits; {advice}")
        return logits, batch[1]


def weight_of(weight: Any, samples: int) -> float:
    if isinstance(weight, Tensor):
        if weight.numel() != 1:
            raise ModelError(
                f"a batch's weight has shape {tuple(weight.shape)}; it must be a count"
            )
        weight = weight.detach()
    value = float(samples if weight is None else weight)
    if not (math.isfinite(value) and value >= 0):
        raise ModelError(f"a batch's weight is {value}; it must be a count, such as of tokens")
    return value


def _split(result: Any) -> tuple[Any, Any]:
    if isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    return result, None
