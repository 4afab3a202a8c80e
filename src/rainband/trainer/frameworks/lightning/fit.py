"""The hooks that Lightning's `fit` calls between two batches, in its order."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rainband.errors import ModelError
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.tracebacks import headline
from rainband.trainer.data.batches import Batches
from rainband.trainer.frameworks.course import TOGETHER, Course
from rainband.trainer.frameworks.lightning import hooks as names
from rainband.trainer.frameworks.lightning.hooks import Hooks
from rainband.trainer.frameworks.lightning.log_book import Entry, LogBook
from rainband.trainer.frameworks.lightning.logged import Logged
from rainband.trainer.frameworks.lightning.trainer_stub import Standing
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.packing import pack


class Fit(Course):
    stop_name = "trainer.should_stop"

    def __init__(
        self, recipe: Recipe, batches: Batches, skips: Skips, hooks: Hooks, log_book: LogBook
    ) -> None:
        super().__init__(recipe, batches, skips)
        self._hooks, self._log_book, self._logged = hooks, log_book, Logged(self.note_own)
        self.standing = Standing(batches.plan, batches.in_hand)
        self.standing.read_metrics = self._read_metrics
        self.validate_whole: Callable[[Any], dict[str, float]] | None = None
        self._validated: dict[str, float] | None = None
        """What that gave for the weights of the latest step."""
        self._may_validate = self._had_batch = False
        self._latest: tuple[dict[str, Any], Any] = {}, None
        """The outputs and the batch of this worker's last `training_step`."""
        self._saved: dict[str, Any] | None = None
        """What `on_save_checkpoint` last added, until this worker has taken a step."""

    @property
    def should_stop(self) -> bool:
        return self.standing.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.standing.should_stop = value

    def note_batch(self, outputs: dict[str, Any], batch: Any, entries: Mapping[str, Entry]) -> None:
        self._latest, self._had_batch = (outputs, batch), True
        if entries:
            self.run.log(**{name: entry.of_batch() for name, entry in entries.items()})
            if self._attributes:
                self._logged.add_batch(entries, self._batches.in_hand.micro_batches[0][1])

    def begin_epoch(self) -> None:
        self.standing.go_to(self.run.step_index)
        self._logged.weights.clear()
        self._call("on_train_epoch_start")

    def before_optimizer_step(self, optimizer: Any, *_: object) -> None:
        """The gradients are those of the whole step, and the weights are still the old ones."""
        self.standing.go_to(self.run.step_index)
        self._batches.in_hand.eval_batch = None
        self._call("on_before_zero_grad", optimizer)
        self._call("on_after_backward")
        self._call("on_before_optimizer_step", optimizer)
        self._call("configure_gradient_clipping", optimizer, None, None)

    def end_step(self) -> None:
        standing, step = self.standing, self.run.step_index
        standing.go_to(step)
        standing.global_step += 1
        self._validated, self._may_validate = None, False
        if self._hooks.among(["on_train_batch_end"]):
            self._end_batch()
        if self._hooks.among(["optimizer_zero_grad"]):
            self._zero_gradients()
        interval, self._had_batch, self._saved = self.plan.spec.eval.interval, False, None
        self._may_validate = self.should_stop or bool(interval and (step + 1) % interval == 0)
        if around := self._hooks.among(names.AROUND_VALIDATION):
            self._validate_if_due(around)

    def end_epoch(self) -> None:
        self._call("on_train_epoch_end")

    def end_training(self) -> None:
        self.standing.current_epoch += 1
        self._call("on_train_end")
        self._call("on_fit_end")
        self.standing.current_epoch -= 1

    def evaluated(self, metrics: Mapping[str, float], step: int) -> None:
        self._may_validate = False
        if self._validated is None:
            self._logged.shared |= metrics

    def whole_validation(self, model: Any) -> dict[str, float]:
        """For the run's evaluation. Workers that step together have made it after the step."""
        assert self.validate_whole is not None
        if model is self._model and self._validated is not None:
            return self._validated
        if model is self._model and not self.is_together:
            around = self._hooks.among(names.AROUND_VALIDATION)
            with self._calling_all(around):
                values = self.validate_whole(model)
            if self.should_stop:
                raise self.stop_refusal(f"in a validation that one worker makes (use {TOGETHER})")
            return values
        with self.keeping_rates():
            return self.validate_whole(model)

    @contextmanager
    def showing(self, values: Mapping[str, Any]) -> Iterator[None]:
        """A validation's last hooks find its values in `callback_metrics`."""
        shared = self._logged.shared
        self._logged.shared = shared | dict(values)
        try:
            yield
        finally:
            self._logged.shared = shared

    def state_dict(self) -> dict[str, Any]:
        logged = self._logged
        own = (logged.own, logged.weights) if self.is_alone else ({}, {})
        state = {
            "saved": self._save(),
            "validated": self._validated,
            "logged": (logged.shared, *own),
        }
        return super().state_dict() | state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The attributes come last, so that all workers agree whatever the module's hook does."""
        self._saved, self._validated = state["saved"], state["validated"]
        self._logged.shared, self._logged.own, self._logged.weights = state["logged"]
        if self._saved is not None:
            self.standing.go_to(self._saved["global_step"])
            with self._explaining("on_load_checkpoint"):
                self._hooks.call(
                    self._model, "on_load_checkpoint", self._checkpoint() | self._saved
                )
        super().load_state_dict(state)

    def _call(self, name: str, *arguments: object, logs: bool = True, inside: Any = None) -> None:
        if self._hooks.among([name]):
            is_frequent = name not in names.OF_EPOCHS
            with self.calling(name, is_frequent), self._log_book.collecting() as entries:
                with inside or nullcontext():
                    self._hooks.call(self._model, name, *arguments)
                values = {key: entry.now() for key, entry in entries.items()}
            if values and logs:
                self.run.log(**values)
                self._logged.own |= {k: torch.as_tensor(v).detach() for k, v in values.items()}

    def _end_batch(self) -> None:
        """The loss is the step's, as it would be in one process. The rest is this worker's own."""
        outputs, batch = self._latest
        outputs = outputs | {"loss": torch.as_tensor(self.step_loss).to(self._model.device)}
        own = [*tree_leaves(batch), *(value for key, value in outputs.items() if key != "loss")]
        is_shared = self.is_together and not self.is_alone
        noting = _NotingUse(own, self.note_own) if is_shared else None
        try:
            arguments = outputs, batch, self.standing.batch_idx
            self._call("on_train_batch_end", *arguments, logs=self._had_batch, inside=noting)
        except (TypeError, AttributeError, KeyError) as error:
            if batch is not None:
                raise
            raise self._skips.refusal(
                ["on_train_batch_end"],
                f"on_train_batch_end raised {headline(error)} on a worker that has had no batch "
                "yet, where batch is None (let it allow for that, or use training_step)",
            ) from None

    def _zero_gradients(self) -> None:
        standing = self.standing
        for optimizer in standing.optimizers:
            self._call("optimizer_zero_grad", standing.current_epoch, standing.batch_idx, optimizer)
            trained = (p for group in optimizer.param_groups for p in group["params"])
            if any(p.grad is not None and p.grad.any() for p in trained):
                fault = "optimizer_zero_grad leaves gradients, and a run begins each step with none"
                raise self._skips.refusal(["optimizer_zero_grad"], fault)

    def _validate_if_due(self, around: list[str]) -> None:
        if self._may_validate and self.validate_whole and self.is_together:
            self._may_validate = False
            with self._calling_all(around):
                self._validated = self.validate_whole(self._model)
            self._logged.shared |= self._validated

    def _calling_all(self, around: list[str]) -> Any:
        """A validation counts as one hook, and `skip` is to name all that are part of it."""
        return self.calling(", ".join(around)) if around else nullcontext()

    def _read_metrics(self) -> Logged:
        """A hook at an epoch's end comes before the run's evaluation, and after Lightning's."""
        if self._is_calling:
            self._validate_if_due([])
        return self._logged

    def _save(self) -> dict[str, Any] | None:
        """Without a hook that loads them, the additions would only be for Lightning's file."""
        has_stepped = self._saved is None and self.standing.global_step
        if not (has_stepped and self._hooks.among(["on_load_checkpoint"])):
            return self._saved
        checkpoint = self._checkpoint()
        usual = checkpoint.keys() - {"global_step", "epoch"}
        with self._explaining("on_save_checkpoint"):
            self._hooks.call(self._model, "on_save_checkpoint", checkpoint)
        added = {key: value for key, value in checkpoint.items() if key not in usual}
        try:
            pack(added, "what on_save_checkpoint adds", {})
        except ModelError as error:
            raise self._skips.refusal(self._hooks.among(names.OF_CHECKPOINTS), str(error)) from None
        return added

    def _checkpoint(self) -> dict[str, Any]:
        standing = self.standing
        return {
            "epoch": standing.current_epoch,
            "global_step": standing.global_step,
            "state_dict": self._model.state_dict(),
            "hyper_parameters": dict(self._model.hparams),
            "optimizer_states": [each.state_dict() for each in standing.optimizers],
            "lr_schedulers": [
                each.scheduler.state_dict() for each in standing.lr_scheduler_configs
            ],
        }


class _NotingUse(TorchFunctionMode):
    def __init__(self, values: list[object], note: Callable[[], None]) -> None:
        super().__init__()
        self._ids, self._note = {id(each) for each in values if isinstance(each, Tensor)}, note

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self._ids.isdisjoint(map(id, tree_leaves((args, kwargs)))):
            self._note()
        return func(*args, **kwargs or {})


def clip_gradients(
    optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
) -> None:
    """In the place of the module's, which needs Lightning's trainer."""
    if gradient_clip_val:
        by_value = gradient_clip_algorithm == "value"
        clip = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_
        clip([p for group in optimizer.param_groups for p in group["params"]], gradient_clip_val)
