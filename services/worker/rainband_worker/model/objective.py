"""A batch's loss and metrics: the model file's, or else those of a classifier."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband_worker.model.model_file import ModelFile

_IGNORED = -100


class Objective:
    def __init__(self, file: ModelFile, device: torch.device, precision: str) -> None:
        self._file = file
        self._precision: Callable[[], AbstractContextManager[object]] = nullcontext
        if precision == "bf16":
            self._precision = partial(torch.autocast, device.type, torch.bfloat16)
        self._loss = file.optional("compute_loss", "model", "batch")
        self._metrics = file.optional("compute_metrics", "model", "batch")

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        """The mean loss and its weight; None stands for the batch's sample count."""
        with self._precision():
            if self._loss is None:
                return self._default(model, batch)[:2]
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
            with self._precision():
                loss, weight, logits, labels = self._default(model, batch)
            values["loss"] = loss, weight
            if logits is not None and (logits.dim() == 2 or not isinstance(batch, Mapping)):
                values |= _accuracy(logits, labels)
        else:
            values["loss"] = self.loss(model, batch)
            with self._precision():
                metrics = self._metrics(model, batch) if self._metrics else {}
            if not isinstance(metrics, Mapping):
                raise self._file.wrong("compute_metrics", metrics, "a dict of names and means")
            values.update(metrics)
        scores = {}
        for name, value in values.items():
            mean, weight = _split(value)
            try:
                scores[str(name)] = float(mean), float(weight_of(weight, samples))
            except (TypeError, ValueError, RuntimeError):
                wanted = f"a number or (mean, weight) for {name!r}"
                raise self._file.wrong("compute_metrics", mean, wanted) from None
        return scores

    def _default(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any, Tensor | None, Tensor]:
        """The loss and its weight, and the logits and labels."""
        advice = "define compute_loss(model, batch) for anything else"
        if isinstance(batch, Mapping) and "labels" in batch:  # as transformers has it
            output, labels = model(**batch), batch["labels"]
            if not isinstance(loss := getattr(output, "loss", None), Tensor):
                raise self._file.wrong("the model", output, f"an output with a loss; {advice}")
            return loss, _labelled(model, labels), getattr(output, "logits", None), labels
        if not (isinstance(batch, list | tuple) and len(batch) == 2):
            forms = '(inputs, labels), or a dict of arguments with "labels"'
            raise ModelError(f"{self._file.name}: a batch must be {forms}; {advice}")
        output = model(batch[0])
        if not isinstance(logits := getattr(output, "logits", output), Tensor):
            raise self._file.wrong("the model", logits, f"a tensor of logits; {advice}")
        return F.cross_entropy(logits, batch[1]), None, logits, batch[1]


def _labelled(model: nn.Module, labels: Tensor) -> Tensor | None:
    """The tokens that a transformer's loss is the mean over; None if it is over samples."""
    if labels.dim() < 2 or labels.is_floating_point():
        return None
    # A model that generates without an encoder predicts each token from those before it.
    generates = getattr(model, "can_generate", bool)()
    shifts = generates and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return (labels[:, int(shifts) :] != _IGNORED).sum()


def _accuracy(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    if labels.is_floating_point() and (labels.shape != logits.shape or logits.shape[1] == 1):
        return {}  # a regression
    classes = labels.argmax(1) if labels.is_floating_point() else labels
    return {"accuracy": (logits.argmax(1) == classes).double().mean()}


def weight_of(weight: Any, samples: int) -> Tensor | float:
    """A tensor on a GPU stays there, unchecked, since reading it would make the host wait."""
    if isinstance(weight, Tensor):
        if weight.numel() != 1:
            shape = tuple(weight.shape)
            raise ModelError(f"a batch's weight has shape {shape}; it must be a count")
        weight = weight.detach()
        if not weight.is_cpu:
            return cast(Tensor, weight)
    return check_weight(float(samples if weight is None else weight))


def check_weight(weight: float) -> float:
    if not (math.isfinite(weight) and weight >= 0):
        raise ModelError(f"a batch's weight is {weight}; it must be a count, such as of tokens")
    return weight


def is_zero(weight: Tensor | float) -> bool:
    return not isinstance(weight, Tensor) and weight == 0


def _split(result: Any) -> tuple[Any, Any]:
    if isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    return result, None
