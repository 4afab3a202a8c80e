"""The loss and accuracy without `compute_loss`: a classifier's, or a transformer's own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import OR_TORCHRUN
from rainband.trainer.code.sums import SUM

_IGNORED = -100
_ADVICE = "define compute_loss(model, batch) for anything else"
_CHECKED_IN_TRAINING = 8
"""Batches whose labels are read to see if they are probabilities, even if that waits for a GPU."""


class NotAClassifier(ModelError):
    """PyTorch would compute a cross-entropy, but one that means nothing."""


@dataclass(frozen=True, slots=True)
class _Pass:
    loss: Tensor
    weight: Any
    classified: tuple[Tensor, Tensor] | None
    """Logits with the classes in dimension 1, and their labels."""


class DefaultLoss:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._checks_left = _CHECKED_IN_TRAINING
        self._has_one_class_each = True
        self.on_host: Any = None
        """The next training batch as it was loaded, if that is known."""

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        result = self._forward(model, batch)
        if result.classified and not isinstance(batch, Mapping):
            labels = batch[1] if self.on_host is None else self.on_host[1]
            if labels.is_cpu or self._checks_left > 0:
                self._checks_left -= 1
                self._require_probabilities(labels)
        return result.loss, result.weight

    @staticmethod
    def count(batch: Any) -> Tensor | None:
        """The weight of a pair with class numbers, from a copy that is still on the host."""
        match batch:
            case [_, Tensor() as labels] if labels.is_cpu and not labels.is_floating_point():
                return (labels != _IGNORED).sum()
        return None

    def scores(self, model: nn.Module, batch: Any) -> dict[str, tuple[Tensor, Any]]:
        try:
            result = self._forward(model, batch)
            if result.classified and not isinstance(batch, Mapping):
                self._require_probabilities(result.classified[1])
        except NotAClassifier as error:  # only a loop with a loss of its own gets this far
            self._recipe.print_once(f"evaluations have no loss: {error}")
            return {}
        scores = {"loss": (result.loss, result.weight)}
        if result.classified and self._are_probabilities(result.classified[1]):
            scores["accuracy"] = _accuracy(*result.classified)
        return scores

    def _forward(self, model: nn.Module, batch: Any) -> _Pass:
        if isinstance(batch, Mapping) and "labels" in batch:  # as transformers has it
            return self._models_own(model, batch)
        if not (isinstance(batch, list | tuple) and len(batch) == 2):
            forms = '(inputs, labels), or a dict of arguments with "labels"'
            raise ModelError(f"{self._recipe.name}: a batch must be {forms}; {_ADVICE}")
        output = model(batch[0])
        if not isinstance(logits := getattr(output, "logits", output), Tensor):
            raise self._recipe.wrong("the model", logits, f"a tensor of logits; {_ADVICE}")
        logits, labels = self._fitted(logits, batch[1])
        weight = labels[:, 0].numel() if labels.is_floating_point() else (labels != _IGNORED).sum()
        return _Pass(F.cross_entropy(logits, labels), weight, (logits, labels))

    def _fitted(self, logits: Tensor, labels: Any) -> tuple[Tensor, Tensor]:
        """As cross-entropy takes them."""
        if not isinstance(labels, Tensor):
            raise ModelError(
                f"{self._recipe.name}: a batch's labels are a {type(labels).__name__}; make each "
                f"sample's a class number or a tensor, or {_ADVICE}"
            )
        if logits.dim() == labels.numel() == 1 and not labels.is_floating_point():
            logits, labels = logits[None], labels.view(1)  # one sample, squeezed or never stacked
        has_classes = logits.dim() > 1 and logits.shape[1] > 1
        if has_classes and (fitted := _as_classes(logits, labels)) is not None:
            return logits, fitted
        found = (
            f"{self._recipe.name}: the default loss, cross-entropy, does not suit outputs of shape "
            f"{tuple(logits.shape)} with {labels.dtype} labels of shape {tuple(labels.shape)}"
        )
        if not has_classes:
            raise NotAClassifier(
                f"{found}, since it needs a logit for each of two or more classes; define "
                "compute_loss(model, batch), as with mse_loss or binary_cross_entropy_with_logits"
            )
        if labels.is_floating_point():
            way_out = "make class numbers integers"
        elif labels.shape == logits.shape:
            way_out = "use binary_cross_entropy_with_logits if a sample has several labels"
        else:
            way_out = "put the classes in dimension 1, as with logits.transpose(1, 2)"
        raise ModelError(f"{found}; {way_out}, and {_ADVICE}")

    def _models_own(self, model: nn.Module, batch: Mapping[str, Any]) -> _Pass:
        output, labels = model(**batch), batch["labels"]
        if not isinstance(loss := _field(output, "loss"), Tensor):
            raise self._recipe.wrong("the model", output, f"an output with a loss; {_ADVICE}")
        if not isinstance(labels, Tensor):  # a detector's, for one
            return _Pass(loss, None, None)
        logits, config = _field(output, "logits"), getattr(model, "config", None)
        if not (isinstance(logits, Tensor) and logits.dim() == 2):
            return _Pass(loss, _tokens(model, config, labels), None)
        problem = getattr(config, "problem_type", None)
        if logits.shape[1] == 1 or problem in ("regression", "multi_label_classification"):
            return _Pass(loss, None, None)
        if (fitted := _as_classes(logits, labels)) is None:
            return _Pass(loss, _tokens(model, config, labels), None)
        weight = None if fitted.is_floating_point() else (fitted != _IGNORED).sum()
        return _Pass(loss, weight, (logits, fitted))

    def _require_probabilities(self, labels: Tensor) -> None:
        if not self._are_probabilities(labels):
            raise NotAClassifier(
                f"{self._recipe.name}: the labels are floats but not class probabilities, which "
                "the default loss, cross-entropy, would take them for; define compute_loss(model, "
                "batch), with mse_loss for a regression, binary_cross_entropy_with_logits for "
                f"several labels to a sample, or cross_entropy if that is meant. {OR_TORCHRUN}"
            )

    def _are_probabilities(self, labels: Tensor) -> bool:
        """False from the first labels that are not, since one batch of such a set may look it."""
        if self._has_one_class_each and labels.is_floating_point():
            is_whole = (labels.float().sum(1) - 1).abs() < 0.02
            self._has_one_class_each = bool(is_whole.all() and (labels >= 0).all())
        return self._has_one_class_each


def _as_classes(logits: Tensor, labels: Tensor) -> Tensor | None:
    """As probabilities in the logits' shape, or as numbers in that shape less the classes."""
    if labels.is_floating_point():
        return labels if labels.shape == logits.shape else None
    if labels.dim() == logits.dim():
        labels = labels.squeeze(1)
    return labels.long() if labels.shape == (len(logits), *logits.shape[2:]) else None


def _tokens(model: nn.Module, config: Any, labels: Tensor) -> Tensor | str | None:
    """The weight of a transformer's loss; None if it is a mean over samples."""
    if labels.dim() < 2 or labels.is_floating_point():
        return None
    if labels.dim() == 2 and (reduction := getattr(config, "ctc_loss_reduction", None)):
        return SUM if reduction == "sum" else None
    # A model that generates without an encoder predicts each token from those before it.
    generates = getattr(model, "can_generate", bool)()
    shifts = generates and not getattr(config, "is_encoder_decoder", False)
    ignored: int = getattr(config, "semantic_loss_ignore_index", _IGNORED)
    return (labels[:, int(shifts) :] != ignored).sum()


def _accuracy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    classes = labels.argmax(1) if labels.is_floating_point() else labels
    labelled = (classes != _IGNORED).sum()
    return (logits.argmax(1) == classes).sum(dtype=torch.float64) / labelled, labelled


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, dict) else getattr(output, name, None)
