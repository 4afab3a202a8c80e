"""`validation_step`, as a recipe's `compute_metrics`, `predict` and `score`."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rainband.trainer.code.in_hand import InHand
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.data.batches import Batches
from rainband.trainer.frameworks.lightning import whole_set
from rainband.trainer.frameworks.lightning.fit import Fit
from rainband.trainer.frameworks.lightning.hooks import AROUND_VALIDATION, Hooks
from rainband.trainer.frameworks.lightning.log_book import Entry, LogBook
from rainband.trainer.frameworks.supplying import once_for_a_batch
from rainband.trainer.model.train_mode import restore_modes

_LOSS = re.compile(r"(val|valid|validation|eval)[-_/. ]?loss|loss[-_/. ]?(val|valid|validation)")


class _Pass(NamedTuple):
    means: dict[str, Any]
    rows: dict[str, Any]


class Validation:
    """The workers share its batches, unless the module has hooks around the whole of it."""

    def __init__(
        self,
        recipe: Recipe,
        model: Any,
        batches: Batches,
        hooks: Hooks,
        fit: Fit,
        log_book: LogBook,
        step: Callable[[Any, Any], Any],
    ) -> None:
        self._recipe, self._model, self._log_book, self._step = recipe, model, log_book, step
        self._batches, self._in_hand, self._hooks, self._fit = batches, batches.in_hand, hooks, fit
        self._samples = batches.plan.eval_samples
        self._pass = once_for_a_batch(self._validate, batches.in_hand)
        self.gives_loss = recipe.compute_loss is None
        self._is_whole = bool(hooks.among(AROUND_VALIDATION))
        has_metrics = bool(whole_set.metrics_of(model))
        self.is_scored = has_metrics and recipe.score is None and not self._is_whole
        self._reported: object = None
        """The micro-batches whose first has reported the whole validation."""

    def compute_metrics(self, model: Any, batch: Any) -> Any:
        if not self._is_whole:
            return self._pass(model, batch).means
        if self._in_hand.eval_batch or self._reported is self._in_hand.micro_batches:
            return {}
        self._reported = self._in_hand.micro_batches
        return self._fit.whole_validation(model)

    def predict(self, model: Any, batch: Any) -> Any:
        return self._pass(model, batch).rows

    def score(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        metrics = whole_set.metrics_of(self._model)
        for metric in metrics.values():
            metric.reset()
        values = {name: each.compute() for name, each in whole_set.replay(metrics, outputs).items()}
        for metric in metrics.values():
            metric.reset()
        return self._numbers(values)

    def whole(self, model: Any) -> dict[str, float]:
        """Lightning's own validation, with all of its batches and hooks in this process."""
        in_hand, standing, call = self._in_hand, self._fit.standing, self._hooks.call
        held = in_hand.eval_batch, in_hand.micro_batches, standing.model
        in_hand.eval_batch, standing.model = 0, model
        modes = {module: module.training for module in model.modules()}
        is_bf16 = self._batches.plan.spec.precision == "bf16"
        autocast = torch.autocast(model.device.type, torch.bfloat16, enabled=is_bf16)
        try:
            with torch.no_grad(), autocast, self._log_book.collecting() as entries:
                model.on_validation_model_eval()
                call(model, "on_validation_start")
                call(model, "on_validation_epoch_start")
                values, metrics = self._go_through_batches(model)
                with self._fit.showing(values):
                    call(model, "on_validation_epoch_end")
                metrics |= {name: entry.value for name, entry in entries.items() if entry.is_metric}
                values |= {name: e.value for name, e in entries.items() if not e.is_metric}
                values |= {name: metric.compute() for name, metric in metrics.items()}
                for metric in metrics.values():
                    metric.reset()
                with self._fit.showing(values := self._numbers(values)):
                    call(model, "on_validation_end")
        finally:
            in_hand.eval_batch, in_hand.micro_batches, standing.model = held
            restore_modes(modes)
        if self.gives_loss and "loss" not in values:
            values |= _loss_among(values, None)
        return values

    def _go_through_batches(self, model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The means of what was logged, and the metric objects that were."""
        plan, metrics = self._batches.plan, dict[str, Any]()
        sums: defaultdict[str, list[Any]] = defaultdict(lambda: [0.0, 0])
        most = plan.spec.eval.batches if model is self._model else plan.eval_batches
        for number in range(min(most, plan.eval_batches)):
            for batch, samples in self._batches.take_eval(number):
                with self._log_book.collecting() as entries:
                    result = self._step(model, batch)
                metrics |= {name: entry.value for name, entry in entries.items() if entry.is_metric}
                for name, (mean, weight) in self._means(entries, result).items():
                    sums[name][0] += mean * (weight or samples)
                    sums[name][1] += weight or samples
        return {name: total / weight for name, (total, weight) in sums.items()}, metrics

    def _validate(self, model: Any, batch: Any) -> _Pass:
        metrics, samples = whole_set.metrics_of(model), _count_samples(batch, self._in_hand)
        with (
            self._fit.computing(),
            whole_set.recording(metrics) as updates,
            self._log_book.collecting() as entries,
        ):
            result = self._step(model, batch)
        paths = {id(metric): path for path, metric in metrics.items()}
        batches = self._samples / samples
        unfit = {each.path: why for each in updates if (why := whole_set.obstacle(each, batches))}
        updates = [each for each in updates if each.path not in unfit]
        for path, why in unfit.items():
            self._leave_out(f"the metric {path}", why)
        logged = {}
        for name, entry in ((name, entry) for name, entry in entries.items() if entry.is_metric):
            if self.is_scored and paths.get(id(entry.value)) in {each.path for each in updates}:
                logged[name] = paths[id(entry.value)]
            elif paths.get(id(entry.value)) not in unfit:
                self._leave_out(name, "it is a metric of the whole set that the run cannot follow")
        rows = whole_set.as_rows(updates, logged, samples) if self.is_scored else {}
        return _Pass(self._means(entries, result), rows)

    def _means(self, entries: Mapping[str, Entry], result: Any) -> dict[str, Any]:
        """Of one batch, each with its weight or None."""
        means = {}
        for name, entry in entries.items():
            if not entry.is_metric and entry.is_mean:
                means[name] = entry.value, entry.batch_size
            elif not entry.is_metric:
                self._leave_out(name, "its reduce_fx is not the mean")
        if self.gives_loss and "loss" not in means:
            means |= _loss_among(means, result)
        return means

    def _numbers(self, values: Mapping[str, Any]) -> dict[str, float]:
        for name in (name for name, value in values.items() if not _is_number(value)):
            self._leave_out(name, "it is not one number")
        return {name: float(value) for name, value in values.items() if _is_number(value)}

    def _leave_out(self, what: str, why: str) -> None:
        self._recipe.print_once(
            f"{self._recipe.name}: evaluations leave out {what}, because {why}; "
            "define predict(model, batch) and score(outputs) to compute it"
        )


def _loss_among(means: Mapping[str, Any], result: Any) -> dict[str, Any]:
    """What was logged as the validation loss, or else what was returned."""
    if name := next(filter(_LOSS.fullmatch, means), None):
        return {"loss": means[name]}
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if not (isinstance(loss, Tensor) and loss.dim() == 0):
        return {}
    is_other = any(value is loss and "loss" not in name for name, (value, _) in means.items())
    return {} if is_other else {"loss": (loss, None)}


def _count_samples(batch: Any, in_hand: InHand) -> int:
    """The last of a batch's micro-batches may be short."""
    sizes = [size for _, size in in_hand.micro_batches]
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    lengths = (len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim())
    return next((length for length in lengths if length in sizes), sizes[0])


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
