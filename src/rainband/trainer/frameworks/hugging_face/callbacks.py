"""Calls the user's own `TrainerCallback`s where the Trainer's loop would."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from rainband.trainer.code.recipe import Recipe
from rainband.trainer.data.batches import Batches
from rainband.trainer.frameworks.course import Course
from rainband.trainer.frameworks.hugging_face.sorting import (
    OF_EACH_STEP,
    REPORTING,
    Sorting,
    is_among,
)
from rainband.trainer.frameworks.skipping import Skips

_GIVEN = ("processing_class", "optimizer", "lr_scheduler")


class Callbacks(Course):
    stop_name = "should_training_stop"

    def __init__(
        self, recipe: Recipe, batches: Batches, skips: Skips, trainer: Any, sorting: Sorting
    ) -> None:
        super().__init__(recipe, batches, skips)
        self._trainer, self._callbacks, self._is_steered = (
            trainer,
            sorting.callbacks,
            sorting.is_steered,
        )
        self._events = {name for _, events in self._callbacks for name in events}
        self.needs_after_step = bool(self._events & set(OF_EACH_STEP))
        self._flow = sys.modules["transformers"].DefaultFlowCallback()
        self._losses = 0.0, 0
        """Their sum and count, since the last `on_log`."""
        self._rate = 0.0

    @property
    def should_stop(self) -> bool:
        is_asked: bool = self._trainer.control.should_training_stop
        return is_asked and self.stop_name not in self._skips.names

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._trainer.control.should_training_stop = value

    def begin_training(self, total_steps: int) -> "Callbacks":
        """The model is on its device, and has its optimizer."""
        trainer, state = self._trainer, self._trainer.state
        state.max_steps = total_steps
        state.num_train_epochs = math.ceil(total_steps / self.plan.steps_per_epoch)
        state.compute_steps(trainer.args, total_steps)
        self._go_to(0)
        self._send("on_train_begin", is_watched=False)
        if "on_pre_optimizer_step" in self._events:
            trainer.optimizer.register_step_pre_hook(lambda *_: self._send("on_pre_optimizer_step"))
        if "on_optimizer_step" in self._events:
            trainer.optimizer.register_step_post_hook(lambda *_: self._send("on_optimizer_step"))
        parts = ("state", "control", "args", "accelerator", "callback_handler", "lr_scheduler")
        self.start(
            trainer.model,
            [trainer.optimizer],
            bool(self._events),
            [callback for callback, _ in self._callbacks],
            opaque=[getattr(trainer, name) for name in parts],
        )
        return self

    def begin_epoch(self) -> None:
        self._go_to(self.run.step_index)
        self._send("on_epoch_begin")

    def begin_step(self) -> None:
        self._go_to(self.run.step_index)
        self._send("on_step_begin")
        if "on_log" in self._events:
            self._rate = float(self._trainer.optimizer.param_groups[0]["lr"])

    def end_step(self) -> None:
        self._go_to(self.run.step_index + 1)
        if "on_log" in self._events and math.isfinite(loss := float(self.step_loss)):
            self._losses = self._losses[0] + loss, self._losses[1] + 1
        self._end("on_step_end")

    def end_epoch(self) -> None:
        self._end("on_epoch_end")

    def end_training(self) -> None:
        self._send("on_train_end")

    def evaluated(self, metrics: Mapping[str, float], step: int) -> None:
        if self._callbacks:
            self._go_to(step)
            named = {f"eval_{name}": value for name, value in metrics.items()}
            self._log(named)
            self._send("on_evaluate", metrics=named)
            if self._trainer.args.metric_for_best_model:
                self._trainer._determine_best_metric(named, None)

    def state_dict(self) -> dict[str, Any]:
        state = self._trainer.state
        return super().state_dict() | {"logs": (self._losses, state.log_history, state.best_metric)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self._trainer.state
        self._losses, own.log_history, own.best_metric = state["logs"]
        super().load_state_dict(state)

    def _go_to(self, step: int) -> None:
        state = self._trainer.state
        state.global_step, state.epoch = step, step / self.plan.steps_per_epoch

    def _end(self, event: str) -> None:
        """The Trainer's own flow says whether it would log now."""
        if not self._callbacks:
            return
        trainer, control = self._trainer, self._trainer.control
        usual = getattr(self._flow, event)(trainer.args, trainer.state, type(control)())
        control.should_log, control.should_evaluate = usual.should_log, usual.should_evaluate
        self._send(event)
        if trainer.control.should_log and self._losses[1]:
            (total, count), self._losses = self._losses, (0.0, 0)
            self._log({"loss": total / count, "learning_rate": self._rate})

    def _log(self, logs: dict[str, float]) -> None:
        state = self._trainer.state
        logs["epoch"] = state.epoch
        state.log_history.append(logs | {"step": state.global_step})
        self._send("on_log", logs=logs)

    def _send(self, event: str, is_watched: bool = True, **more: object) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        for callback in (callback for callback, events in self._callbacks if event in events):
            name, args, control = type(callback).__name__, trainer.args, trainer.control
            given = {key: getattr(trainer, key) for key in ("model", *_GIVEN)}
            given |= {key: getattr(handler, key) for key in ("train_dataloader", "eval_dataloader")}
            before = dict(vars(args)), control.should_evaluate, trainer.state.max_steps
            around = (
                self.calling(name, event in OF_EACH_STEP) if is_watched else self._explaining(name)
            )
            with around:
                result = getattr(callback, event)(args, trainer.state, control, **given, **more)
            trainer.control = result or control
            if unheard := self._unheard(*before):
                fault = f"the callback {name} sets {unheard}, which the run does not follow"
                raise self._skips.refusal([name], fault)

    def _unheard(self, settings: Mapping[str, object], should_evaluate: bool, steps: int) -> str:
        """What a callback has just asked of the Trainer's loop, and cannot have."""
        trainer, control = self._trainer, self._trainer.control
        if control.should_epoch_stop:
            return "control.should_epoch_stop"
        if self._is_steered and control.should_evaluate != should_evaluate:
            return "control.should_evaluate"
        if trainer.state.max_steps != steps:
            return "state.max_steps"
        now = vars(trainer.args)
        changed = (key for key, value in settings.items() if now.get(key) is not value)
        return next((f"args.{key}" for key in changed if not is_among(key, REPORTING)), "")
