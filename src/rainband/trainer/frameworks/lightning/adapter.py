"""A `LightningModule` as a model file. The file's own functions go before the module's."""

import inspect
import re
from typing import Any

from torch import nn

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.job.plan import Plan
from rainband.spec.messages import listing
from rainband.trainer.code.account import account_of
from rainband.trainer.code.model_file import ModelFile
from rainband.trainer.description import sets_optimizer
from rainband.trainer.frameworks.lightning import idle_hooks, optimizers, whole_set
from rainband.trainer.frameworks.lightning.log_book import LogBook
from rainband.trainer.frameworks.lightning.steps import BatchEnd, Steps, clip_gradients
from rainband.trainer.frameworks.lightning.trainer_stub import StandIn
from rainband.trainer.frameworks.lightning.validation import Validation
from rainband.trainer.frameworks.supplying import (
    add_hooks,
    follow_plateau,
    overridden,
    rewinding,
    supply,
)

_AT_THE_START = ("prepare_data", "setup", "configure_model", "on_fit_start", "on_train_start")
_OF_VALIDATION = ("validation_step", "on_validation_batch_start", "on_validation_batch_end")
_OF_THE_BATCH = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_OF_TRAINING = ("training_step", "on_train_batch_start", "on_before_backward", "on_train_batch_end")
_BEFORE_THE_STEP = (
    *("on_before_zero_grad", "on_after_backward", "on_before_optimizer_step"),
    "configure_gradient_clipping",
)
_REFUSED = ("backward", "optimizer_step")
_HOOK = re.compile(
    r"on_\w+|configure_\w+|\w+_(step|dataloader|epoch_end)|setup|teardown|prepare_data|backward"
    r"|optimizer_zero_grad|transfer_batch_to_device"
)
_IN_A_FIT = re.compile(
    r"on_(train|validation|fit|before|after)_(?!model)\w+|(training|validation)_epoch_end"
    r"|backward|optimizer_\w+|configure_gradient_clipping"
)
_OF_THE_SPECS_OPTIMIZER = ("lr", "weight_decay", "betas", "eps")


def is_lightning(model: nn.Module) -> bool:
    return any(
        kind.__name__ == "LightningModule"
        and kind.__module__.partition(".")[0] in idle_hooks.PACKAGES
        for kind in type(model).__mro__
    )


class LightningAdapter:
    def __init__(self, file: ModelFile, model: Any, plan: Plan) -> None:
        self._file, self._model, self._plan = file, model, plan
        self._kind, self._remarks = type(model).__name__, account_of(file).remarks
        self._trainer, self._log_book = StandIn(plan), LogBook()
        self._methods = overridden(model, idle_hooks.PACKAGES)
        self._idle = {name for name in self._methods if _HOOK.fullmatch(name)}
        self._leads = "training_step" in self._methods and "compute_loss" not in file.names
        """False if the file drives the module, which then has no say in the loop."""
        self._steps = Steps(file, model, self._log_book)
        self._set_up(model)
        self._build_model = file.required("build_model")
        file.supplied["build_model"] = self._build_another
        validation = self._supply_validation()
        self._supply_optimizer()
        if self._leads:
            self._supply_training(validation)
        elif "compute_loss" in file.names:
            self._idle.discard("training_step")  # which is for that function to call
            own = file.optional("compute_loss", "model", "batch")
            file.supplied["compute_loss"] = self._steps.around(own)
        add_hooks(file, self._start)
        self._name_the_rest()

    def _set_up(self, model: Any) -> None:
        model._trainer = self._trainer
        if self._leads:
            model.prepare_data()
            model.setup("fit")
            model.configure_model()
        for module in filter(is_lightning, model.modules()):
            module._trainer = self._trainer
            self._log_book.attach(module)
        whole_set.keep_apart(model)

    def _start(self) -> list[Hook]:
        """The model is on its device, and has its optimizer."""
        if not self._leads:
            return [self._steps]
        self._model.on_fit_start()
        self._model.on_train_start()
        if self._methods.keys() & set(_BEFORE_THE_STEP):
            for optimizer in self._trainer.optimizers:
                optimizer.register_step_pre_hook(self._steps.before_optimizer_step)
        ends = [BatchEnd(self._steps)] if "on_train_batch_end" in self._methods else []
        return [self._steps, *ends]

    def _build_another(self) -> Any:
        model, step = self._build_model(), self._trainer.global_step
        self._trainer.go_to(0)
        self._set_up(model)
        if self._leads:
            model.on_fit_start()
        self._trainer.go_to(step)
        return model

    def _supply_training(self, validation: Validation | None) -> None:
        model, name = self._model, self._file.name
        if not model.automatic_optimization:
            raise ModelError(
                f"{name}: {self._kind} uses manual optimization, and the run makes the backward "
                "pass and the optimizer's step itself; write it as train_loop(run) on run.steps()"
            )
        if "dataloader_iter" in inspect.signature(model.training_step).parameters:
            raise ModelError(f"{name}: training_step must take a batch, and not dataloader_iter")
        self._steps.scores_held_out = validation is None
        supply(self._file, f"{self._kind}.training_step", compute_loss=self._steps.compute_loss)
        self._idle -= {*_AT_THE_START, *_OF_THE_BATCH, *_OF_TRAINING}
        if self._trainer.optimizers and (early := sorted(self._idle & set(_BEFORE_THE_STEP))):
            self._idle -= set(early)
            model.clip_gradients = clip_gradients
            if self._plan.spec.solver.clip_norm or self._plan.spec.solver.clip_value:
                self._remarks.append(f"the spec's clipping comes before {listing(early, 'and')}")
        if validation:
            self._evaluate_every(self._plan.steps_per_epoch)

    def _supply_validation(self) -> Validation | None:
        file = self._file
        if "compute_metrics" in file.names:
            self._idle.discard("validation_step")
        if "validation_step" not in self._idle or not self._plan.eval_samples:
            return None
        validation = Validation(file, self._model, self._plan, self._log_book, self._steps.validate)
        source = f"{self._kind}.validation_step"
        supply(file, source, compute_metrics=validation.compute_metrics)
        self._idle -= {*_OF_VALIDATION, *_OF_THE_BATCH}
        if validation.is_scored:
            account_of(file).padding = 0
            supply(file, source, predict=validation.predict, score=validation.score)
            hook = "on_validation_epoch_end"
            if hook in self._idle and idle_hooks.only_reports_metrics(self._model, hook):
                validation.ends_epochs = True
                self._idle.remove(hook)
        return validation

    def _supply_optimizer(self) -> None:
        file, spec = self._file, self._plan.spec
        if "build_optimizer" in file.names:
            self._idle -= {"configure_optimizers", "lr_scheduler_step"}
        if "configure_optimizers" not in self._idle:
            return
        if spec.solver.type or (sets_optimizer(spec) and not self._leads):
            return
        if keys := [k for k in _OF_THE_SPECS_OPTIMIZER if getattr(spec.solver, k) is not None]:
            raise ModelError(
                f"solver.{keys[0]} would have no effect, because {self._kind} has "
                "configure_optimizers; remove it, pass it to the module through params, or set "
                "solver.type to use the spec's optimizer"
            )
        optimizer, configs = optimizers.read(file, self._model.configure_optimizers())
        self._idle -= {"configure_optimizers", "lr_scheduler_step"}
        self._trainer.optimizers[:] = [optimizer]
        source = f"{self._kind}.configure_optimizers"
        supply(file, source, build_optimizer=lambda model: optimizers.moved(optimizer))
        if configs and "build_scheduler" in file.names:
            for group in optimizer.param_groups:
                group["lr"] = group.pop("initial_lr", group["lr"])
            self._remarks.append(f"build_scheduler takes the place of {source}'s schedulers")
        elif configs:
            self._trainer.lr_scheduler_configs[:] = configs
            account_of(file).schedule = listing(map(str, configs), "and")
            supply(file, source, build_scheduler=rewinding(self._scheduler(configs)))

    def _scheduler(self, configs: list[optimizers.Config]) -> Any:
        plateaus = [config for config in configs if config.is_plateau]
        others = [config for config in configs if not config.is_plateau]
        if not plateaus:
            return optimizers.Paced(self._model, configs[0].scheduler.optimizer, others)
        plateau, name = plateaus[0], self._file.name
        if len(plateaus) > 1 or not self._plan.eval_samples:
            raise ModelError(
                f"{name}: a run can have one ReduceLROnPlateau, which follows its evaluations; "
                "it needs eval_data(), and a monitor that validation_step logs"
            )
        follow_plateau(self._file, plateau.scheduler, str(plateau.monitor))
        unit = self._plan.steps_per_epoch if plateau.interval == "epoch" else 1
        self._evaluate_every(unit * plateau.frequency)
        if not others:
            return plateau.scheduler
        if any(plateau.scheduler.min_lrs):
            raise ModelError(f"{name}: beside other schedulers, ReduceLROnPlateau has no min_lr")
        return optimizers.Paced(self._model, configs[0].scheduler.optimizer, others)

    def _evaluate_every(self, steps: int) -> None:
        """On the whole set, as Lightning does."""
        keys = {"eval.interval": steps, "eval.batches": self._plan.eval_batches}
        self._file.keys |= keys | self._file.keys

    def _name_the_rest(self) -> None:
        model, idle = self._model, sorted(self._idle)
        if self._leads:
            in_use = ["forward", *(self._methods.keys() & {*_OF_TRAINING, *_BEFORE_THE_STEP})]
            in_use = [name for name in in_use if name not in idle]
            for hook in filter(_IN_A_FIT.fullmatch, idle):
                change = idle_hooks.change_by(type(model), hook, in_use)
                if change or hook in _REFUSED:
                    raise ModelError(
                        f"{self._file.name}: the run cannot call {self._kind}.{hook}, and the "
                        f"result depends on it: it {change or 'replaces a part of the step'}; work "
                        "the value out from self.current_epoch or self.global_step where it is "
                        "used, or move the code to on_train_batch_end or build_hooks"
                    )
            used = ["forward", *(self._methods.keys() - self._idle)]
            self._steps.unread = idle_hooks.only_appended_to(type(model), used)
            if "configure_callbacks" in idle:
                idle.remove("configure_callbacks")
                callbacks = model.configure_callbacks() or []
                callbacks = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
                idle += [f"callback {type(callback).__name__}" for callback in callbacks]
        if idle:
            self._remarks.append(f"the run does not call {self._kind}'s {listing(idle, 'or')}")
