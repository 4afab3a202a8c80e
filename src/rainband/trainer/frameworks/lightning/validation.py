"""`validation_step`, as a recipe's `compute_metrics`, `predict` and `score`."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from rainband.job.plan import Plan
from rainband.trainer.code.in_hand import InHand
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.frameworks.lightning import whole_set
from rainband.trainer.frameworks.lightning.log_book import LogBook
from rainband.trainer.frameworks.supplying import once_for_a_batch

_LOSS = re.compile(r"(val|valid|validation|eval)[-_/. ]?loss|loss[-_/. ]?(val|valid|validation)")


class _Pass(NamedTuple):
    means: dict[str, Any]
    rows: dict[str, Any]


class Validation:
    def __init__(
        self,
        recipe: Recipe,
        model: Any,
        plan: Plan,
        in_hand: InHand,
        log_book: LogBook,
        step: Callable[[Any, Any], Any],
    ) -> None:
        self._recipe, self._model, self._log_book, self._step = recipe, model, log_book, step
        self._samples, self._in_hand = plan.eval_samples, in_hand
        self._pass = once_for_a_batch(self._validate, in_hand)
        self.gives_loss = recipe.compute_loss is None
        self.is_scored = bool(whole_set.metrics_of(model)) and recipe.score is None
        self.ends_epochs = False
        """Whether `score` calls `on_validation_epoch_end`."""

    def compute_metrics(self, model: Any, batch: Any) -> Any:
        return self._pass(model, batch).means

    def predict(self, model: Any, batch: Any) -> Any:
        return self._pass(model, batch).rows

    def score(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        metrics = whole_set.metrics_of(self._model)
        for metric in metrics.values():
            metric.reset()
        values = {name: each.compute() for name, each in whole_set.replay(metrics, outputs).items()}
        with whole_set.recording(metrics) as updates, self._log_book.collecting() as entries:
            if self.ends_epochs and whole_set.is_complete(outputs):
                self._model.on_validation_epoch_end()
            if updates or (self.ends_epochs and not whole_set.is_complete(outputs)):
                why = "it updates a metric" if updates else "it may read a metric that is left out"
                self._leave_out("what on_validation_epoch_end logs", why)
            else:
                values |= {name: entry.now() for name, entry in entries.items()}
        for name in [name for name, value in values.items() if not _is_number(value)]:
            self._leave_out(name, "it is not one number")
            del values[name]
        return values

    def _validate(self, model: Any, batch: Any) -> _Pass:
        metrics, samples = whole_set.metrics_of(model), _count_samples(batch, self._in_hand)
        with whole_set.recording(metrics) as updates, self._log_book.collecting() as entries:
            result = self._step(model, batch)
        paths = {id(metric): path for path, metric in metrics.items()}
        batches = self._samples / samples
        unfit = {each.path: why for each in updates if (why := whole_set.obstacle(each, batches))}
        updates = [each for each in updates if each.path not in unfit]
        for path, why in unfit.items():
            self._leave_out(f"the metric {path}", why)
        means, logged = {}, {}
        for name, entry in entries.items():
            if not entry.is_metric and entry.is_mean:
                means[name] = entry.value, entry.batch_size
            elif not entry.is_metric:
                self._leave_out(name, "its reduce_fx is not the mean")
            elif self.is_scored and paths.get(id(entry.value)) in {each.path for each in updates}:
                logged[name] = paths[id(entry.value)]
            elif paths.get(id(entry.value)) not in unfit:
                self._leave_out(name, "it is a metric of the whole set that the run cannot follow")
        if self.gives_loss and "loss" not in means:
            means |= _loss_among(means, result)
        rows = whole_set.as_rows(updates, logged, samples, not unfit) if self.is_scored else {}
        return _Pass(means, rows)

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
    is_other = any(value is loss and "loss" not in name for name, (value, _) in means.items())
    is_scalar = isinstance(loss, Tensor) and loss.dim() == 0
    return {"loss": loss} if is_scalar and not is_other else {}


def _count_samples(batch: Any, in_hand: InHand) -> int:
    """The last of a batch's micro-batches may be short."""
    sizes = [size for _, size in in_hand.micro_batches]
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    lengths = (len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim())
    return next((length for length in lengths if length in sizes), sizes[0])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
