"""Takes a framework's hooks through the steps and epochs of a run, as its own loop would.

Where the workers step together, each calls every hook, on the same model. A worker that joins gets
what the earlier hooks have left, and calls none of them again. In the other modes no worker sees
every step, so a hook at an epoch's start or end may only report.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from rainband.errors import ModelError
from rainband.job.judging import is_out_of_patience, judge
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.spec import Synchronous
from rainband.trainer.code.framework_hook import FrameworkHook
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.data.batches import Batches
from rainband.trainer.frameworks.attributes import Attributes
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.model.signs import digest
from rainband.trainer.optim.groups import groups_of, read_values
from rainband.trainer.randomness.seeds import derive, seed_all
from rainband.trainer.variables.of_hooks import HookVariables

TOGETHER = "mode synchronous with optimizer_on: workers"
_STOP = "rainband_should_stop"
"""A buffer that lasts for one step. What a batch changes in the model reaches every worker."""


class Course(FrameworkHook):
    """A framework's subclass says which hooks each occasion has, and calls them in `calling`."""

    stop_name: str
    """What the user's code sets to end the training."""
    should_stop: Any
    _model: Any

    def __init__(self, recipe: Recipe, batches: Batches, skips: Skips) -> None:
        self._recipe, self._batches, self._skips = recipe, batches, skips
        self.kept = {"framework's hooks": self}
        self._attributes: Attributes | None = None
        self._epoch, self._is_in_epoch = -1, False
        """The latest that has begun."""
        self._evaluations = RunPosition()
        """To see the end of the patience, as shard 0 does."""
        self._has_ended = self._has_called = self._is_calling = self._is_idle = False
        self._only_reports = ""
        """Why the hooks that are called now may change nothing, if that is so."""

    @property
    def plan(self) -> Plan:
        return self._batches.plan

    @property
    def is_together(self) -> bool:
        return self.plan.mode.workers_step

    @property
    def is_alone(self) -> bool:
        """One worker has all the batches."""
        return self.plan.spec.processes == len(self.plan.batches_of(0)) == 1

    def start(
        self,
        model: nn.Module,
        optimizers: list[Any],
        has_hooks: bool,
        holders: Iterable[object],
        opaque: Iterable[object],
    ) -> None:
        """Once the model is on its device, and the hooks for the start have been called.

        It `has_hooks` if any of the user's are yet to be called. `FrameworkHook` explains the rest.
        """
        self._model, self._optimizers, self.has_hooks = model, optimizers, has_hooks
        self.holders, self.opaque = list(holders), list(opaque)

    def follow(self, variables: HookVariables) -> None:
        if self.has_hooks:
            self._attributes = Attributes(variables, self._skips, self.is_alone)

    # The occasions.

    def begin_epoch(self) -> None: ...

    def begin_step(self) -> None: ...

    def end_step(self) -> None: ...

    def end_epoch(self) -> None: ...

    def end_training(self) -> None: ...

    def evaluated(self, metrics: Mapping[str, float], step: int) -> None: ...

    # What the driver calls.

    def before_step(self) -> bool:
        self._has_called, self._batches.in_hand.eval_batch = False, None
        if self.run.epoch > self._epoch and not self.should_stop:
            self._close_epoch()  # if this worker did not see its last step
            self._epoch, self._is_in_epoch, self._is_idle = self.run.epoch, True, True
            self.begin_epoch()
        if not self.should_stop:
            self.begin_step()
        self._stop_if_asked()
        return self._has_called

    def after_step(self, model: nn.Module) -> None:
        self._batches.in_hand.eval_batch, done = None, self.run.step_index + 1
        if _STOP in model._buffers:
            delattr(model, _STOP)
            self.should_stop = True
        self.end_step()
        if done % self.plan.steps_per_epoch == 0:
            self._close_epoch()

    def after_users_hooks(self) -> None:
        if self.run.step_index + 1 == self.plan.total_steps:
            self._close_training_for_now()
            self.should_stop = False  # so that the run completes, and can be made longer
        self._stop_if_asked()

    def after_exchange(self, model: nn.Module) -> None:
        if self.plan.mode.sends_gradients and not self.is_together:
            self.after_step(model)
            self.after_users_hooks()

    def after_eval(self, metrics: Mapping[str, float], step: int) -> None:
        position, spec = self._evaluations, self.plan.spec
        if position.eval_step == step:  # the final evaluation, after a periodic one of that step
            return
        position.eval_step, self._batches.in_hand.eval_batch = step, None
        is_periodic = spec.eval.interval and step % spec.eval.interval == 0
        if is_periodic and self._attributes:
            self._attributes.variables.go_back()  # from the hooks for the end, as in a longer run
        with nullcontext() if is_periodic else self.keeping_rates():
            self.evaluated(metrics, step)
        if spec.early_stopping:
            judge(spec, position, step, metrics)
        if self._has_ended or step == self.plan.total_steps:
            return
        if is_out_of_patience(spec, position):
            self._close_epoch()
            if position.best_step is not None:
                self._only_reports = "after early stopping, whose result is the best step's weights"
            self._close_training()
        self._stop_if_asked()

    # What goes around the user's code.

    @contextmanager
    def calling(self, name: str, is_frequent: bool = False) -> Iterator[None]:
        """Around a hook that every worker calls. `name` is what `skip` calls it."""
        if self._is_calling or not self._attributes:
            yield
            return
        why = self._only_reports
        if not (self.is_together or is_frequent):
            why = f"in a mode in which no worker sees every step (use {TOGETHER})"
        weights, rates = self._weights() if why else None, self._rates()
        seed_all(derive(self.plan.spec.seed, "hook", name, self.run.step_index))
        self._has_called = self._is_calling = True
        try:
            with self._attributes.hook(name, is_frequent, why) as call, self._explaining(name):
                yield
        finally:
            self._is_calling = False
        # Weights that come to differ between workers show in their checksums, but a rate does not.
        if why and self._weights() != weights:
            raise self._skips.refusal([name], f"{name} changes the model {why}")
        if call.why_own and self._rates() != rates:
            raise self._skips.refusal([name], f"{name} sets the optimizer's values {call.why_own}")
        if call.has_changed:
            self._batches.prefetch([])  # what was loaded ahead may be out of date
        if self.plan.spec.loader_workers and call.has_changed_data:
            fault = f"{name} changes a dataset, of which the loaders have copies"
            raise self._skips.refusal([name], f"{fault} (set loader_workers: 0)")

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Around a batch of training or of an evaluation, which only this worker has."""
        if self._batches.in_hand.is_trial:
            with self._leaving_no_trace():
                yield
            return
        kind = "training" if self._batches.in_hand.eval_batch is None else "evaluation"
        self._is_idle &= kind != "training"
        was_asked = self.should_stop
        with self._attributes.batch(kind) if self._attributes else nullcontext():
            yield
        if was_asked or not self.should_stop:
            return
        self.should_stop = False  # until the batch has counted
        if kind == "evaluation":
            raise self.stop_refusal("in a batch of an evaluation (use early_stopping)")
        if self.is_together:
            self._model.register_buffer(_STOP, torch.ones(1, dtype=torch.uint8))
        else:
            self.should_stop = True

    @contextmanager
    def keeping_rates(self) -> Iterator[None]:
        """Around hooks that come after the last step. Weights aside, they leave no trace."""
        groups = groups_of(self._optimizers)
        values, should_stop = list(map(dict, groups)), self.should_stop
        try:
            yield
        finally:
            self.should_stop = should_stop
            for group, own in zip(groups, values, strict=True):
                group.update(own)

    def stop_refusal(self, where: str) -> ModelError:
        return self._skips.refusal([self.stop_name], f"{self.stop_name} is set {where}")

    def note_own(self) -> None:
        """The hook that is running has read something that only this worker has."""
        if self._attributes and self._is_calling:
            self._attributes.note_own()

    def copy_attributes_to(self, model: nn.Module) -> None:
        """For the final evaluation's model, which has not been through the hooks."""
        if self._attributes:
            self._attributes.variables.copy_to(model)

    # What is kept.

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": (self._epoch, self._is_in_epoch),
            "should stop": bool(self.should_stop),
            "evaluations": self._evaluations.to_json(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._attributes:  # a dataset may be among the variables, which are loaded next
            self._batches.prefetch([])
        if self.is_together:  # a replica is given another's state, but not its place in the run
            (self._epoch, self._is_in_epoch), self._is_idle = state["epoch"], True
            self._evaluations = RunPosition.from_json(state["evaluations"])
            self.should_stop = self._has_ended = state["should stop"]
            if self.should_stop:
                self.run.stop()

    def _stop_if_asked(self) -> None:
        if self.should_stop and not self._has_ended:
            if isinstance(self.plan.mode, Synchronous) and not self.is_together:
                raise self.stop_refusal(f"where the servers would step on (use {TOGETHER})")
            self._close_training()
            self.run.stop()

    def _close_epoch(self) -> None:
        if self._is_in_epoch:
            self._is_in_epoch = False
            with self._forgiving():
                self.end_epoch()

    def _close_training(self) -> None:
        self._close_epoch()
        self._has_ended = True
        with self._forgiving():
            self.end_training()

    def _close_training_for_now(self) -> None:
        """A run that is made longer goes on as if it had not ended, in the epoch that it was in."""
        if self._attributes and self.is_together:
            self._attributes.variables.hold()
        is_in_epoch = self._is_in_epoch
        with self.keeping_rates():
            self._close_training()
        self._is_in_epoch = is_in_epoch

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """In what the hooks will read, such as a list of outputs."""
        before = self._attributes.variables.survey() if self._attributes else None
        was_asked = self.should_stop
        try:
            yield
        finally:
            self.should_stop = was_asked
            for change in list(before.changes()) if before else ():
                change.undo()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        """A hook that sums an epoch up may fail on a worker that had none of its batches.

        Any other fault of that hook shows on the workers that had them.
        """
        try:
            yield
        except Exception as error:
            if isinstance(error, ModelError) or not self._is_idle:
                raise

    @contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, ModelError):
                error.add_note(f"The run called {name}; {self._skips.way_out([name])}.")
            raise

    def _weights(self) -> object:
        return list(map(digest, self._model.state_dict().values()))

    def _rates(self) -> object:
        return read_values(groups_of(self._optimizers))
