"""A batch's loss and metrics, with their weights: the recipe's, or else the default ones."""

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.text import encodable
from rainband.trainer.code.default_loss import DefaultLoss
from rainband.trainer.code.in_hand import InHand
from rainband.trainer.code.recipe import BatchFunction, Recipe
from rainband.trainer.code.refusal import refusal
from rainband.trainer.code.scoring import Scorer
from rainband.trainer.code.stand_ins import with_stand_ins
from rainband.trainer.code.sums import SUM, grows_with_batch, is_mean, is_sum
from rainband.trainer.code.tracebacks import headline
from rainband.trainer.code.whole_set import WholeSet
from rainband.trainer.device.device import Device, Number
from rainband.trainer.randomness.seeds import seeded_apart


class Objective:
    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        precision: str,
        repeat: Callable[[int], Any],
        in_hand: InHand,
    ) -> None:
        """`repeat(copies)` gives a batch with so many copies of the same few training samples."""

        def precise(function: BatchFunction) -> BatchFunction:
            if precision != "bf16":
                return function
            return cast(BatchFunction, torch.autocast(device.type, torch.bfloat16)(function))

        self._recipe, self._repeat, self._in_hand = recipe, repeat, in_hand
        self._default = default = DefaultLoss(recipe)
        loss, metrics = recipe.compute_loss, recipe.compute_metrics
        self._is_own = self._is_in_doubt = loss is not None
        self._loss = precise(loss or default.loss)
        self._score_loss = Scorer(precise(loss or default.scores), device)
        self._score_metrics = Scorer(precise(metrics), device) if metrics else None
        predict, score = recipe.predict, recipe.score
        self.whole_set = None
        if predict and score:
            self.whole_set = WholeSet(recipe, Scorer(precise(predict), device), score)
        elif predict or score:
            one, other = (
                ("predict", "score(outputs)") if predict else ("score", "predict(model, batch)")
            )
            recipe.remarks.append(f"the run does not call {one} without {other}")

    def loss(
        self, model: nn.Module, batch: Any, share: Callable[[], float], on_host: Any = None
    ) -> tuple[Tensor, Any]:
        """The mean loss and its weight; None stands for the batch's sample count.

        `share` gives this batch's part of the samples that make one update. A sum is divided by
        it, so that the update's mean by samples is the sum of its batches' sums. The batch
        `on_host` spares the wait for a GPU to count its labels.
        """
        self._default.on_host = on_host
        loss, weight = self._checked(self._loss(model, batch))
        if not loss.requires_grad:
            if _says_empty(weight):
                return loss, 0
            raise ModelError(
                f"{self._recipe.name}: {'compute_loss' if self._is_own else 'the model'} returned "
                "a loss that has no gradient; do not detach it or rebuild it from .item(), and "
                "return (0, 0) from compute_loss for a batch with nothing in it"
            )
        if _says_sum(weight) or (weight is None and is_sum(loss)):
            return loss / share(), None
        if not self._is_own and isinstance(weight, Tensor) and not weight.is_cpu:
            count = DefaultLoss.count(on_host)
            return loss, weight if count is None else count
        if self._is_in_doubt and share() < 1:  # or else a sum and a mean give the same update
            self._is_in_doubt = False
            if doubt := self._doubt(model, loss, weight):
                source = self._recipe.source_of("compute_loss")
                raise refusal(
                    f"{self._recipe.name}: the loss from {source} {doubt}, and several batches "
                    f'make one update; let compute_loss return (loss, "{SUM}") if it is a sum over '
                    "the batch, or (loss, count) if it is a mean over so many samples or tokens"
                )
        return loss, weight

    def score(self, model: nn.Module, batch: Any, samples: int) -> dict[str, tuple[float, float]]:
        """The loss and each metric, as (mean, weight)."""
        try:
            values = self._score_loss(model, batch)
        except ModelError as error:
            if self._recipe.is_script and not self._is_own:
                advice = (
                    "an evaluation cannot use the loop's loss, so pass that to rainband.prepare"
                )
                raise ModelError(f"{error}; {advice}") from None
            raise
        if self._is_own:
            values = {"loss": self._checked(values)}
        if self._score_metrics:
            metrics = self._score_metrics(model, batch)
            if not isinstance(metrics, Mapping):
                raise self._recipe.wrong("compute_metrics", metrics, "a dict of names and means")
            values.pop("accuracy", None)
            values.update(metrics)
        scores = {}
        for name, value in values.items():
            mean, weight = split_weight(value)
            if name == "loss" and _says_sum(weight):
                weight = None
            try:
                number = float(mean.detach() if isinstance(mean, Tensor) else mean)
                scores[encodable(str(name))] = number, float(weight_of(weight, samples))
            except (TypeError, ValueError, RuntimeError):
                wanted = f"a number or (mean, weight) for {name!r}"
                raise self._recipe.wrong("compute_metrics", mean, wanted) from None
        return scores

    def _doubt(self, model: nn.Module, loss: Tensor, weight: Any) -> str:
        """Why the loss cannot be taken for a mean. Empty if it can."""
        if weight is not None:
            return 'has reduction="sum" but comes with a count' if is_sum(loss) else ""

        def loss_of(copies: int, seed: int) -> float:
            with seeded_apart(seed), with_stand_ins(model), torch.no_grad():
                result = self._score_loss(model, self._repeat(copies))
                return float(self._checked(result)[0].detach())

        if is_mean(loss):
            return ""
        self._in_hand.is_trial = True
        try:
            with torch.compiler.set_stance("force_eager"):  # the sizes are new, and used only once
                return "grows with the batch's size" if grows_with_batch(loss_of) else ""
        except Exception as error:
            return f"may be a sum (trying it on a batch of another size raised {headline(error)})"
        finally:
            self._in_hand.is_trial = False

    def _checked(self, result: Any) -> tuple[Tensor, Any]:
        loss, weight = split_weight(result)
        wanted = f'the mean loss, or (loss, weight), or (loss, "{SUM}"), or (0, 0) for no samples'
        if isinstance(weight, str | Mapping | list | tuple) and not _says_sum(weight):
            raise self._recipe.wrong("compute_loss, as a weight,", weight, wanted)
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return loss, weight
        if _says_empty(weight):
            return torch.zeros(()), 0
        raise self._recipe.wrong("compute_loss" if self._is_own else "the model", loss, wanted)


def weight_of(weight: Any, samples: int, device: Device | None = None) -> Number:
    """A tensor that the device holds stays there, unchecked, so that the host need not wait."""
    if isinstance(weight, Tensor):
        if weight.numel() != 1:
            shape = tuple(weight.shape)
            raise ModelError(f"a batch's weight has shape {shape}; it must be a count")
        weight = weight.detach() if weight.requires_grad else weight
        if device and device.holds(weight):
            return cast(Tensor, weight)
    return check_weight(float(samples if weight is None else weight))


def check_weight(weight: float) -> float:
    if not (math.isfinite(weight) and weight >= 0):
        raise ModelError(f"a batch's weight is {weight}; it must be a count, such as of tokens")
    return weight


def is_zero(weight: Tensor | float) -> bool:
    return not isinstance(weight, Tensor) and weight == 0


def split_weight(result: Any) -> tuple[Any, Any]:
    """A loss or a metric, and its weight if it came with one."""
    if isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    return result, None


def _says_sum(weight: Any) -> bool:
    return isinstance(weight, str) and weight == SUM


def _says_empty(weight: Any) -> bool:
    """It waits for a GPU, so it is asked only about a loss that could not be trained on."""
    return weight is not None and not _says_sum(weight) and not weight_of(weight, 0)
