"""A `LightningModule` as a recipe. The model file's own functions go before the module's."""

import inspect
import re
from typing import Any

from torch import nn

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.job.plan import Plan
from rainband.spec.messages import listing
from rainband.trainer.code.in_hand import InHand
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.frameworks.lightning import idle_hooks, optimizers, whole_set
from rainband.trainer.frameworks.lightning.log_book import LogBook
from rainband.trainer.frameworks.lightning.steps import BatchEnd, ModuleSteps, clip_gradients
from rainband.trainer.frameworks.lightning.trainer_stub import TrainerStub
from rainband.trainer.frameworks.lightning.validation import Validation
from rainband.trainer.frameworks.supplying import follow_plateau, overridden, rewinding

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
    def __init__(self, recipe: Recipe, model: Any, plan: Plan, in_hand: InHand) -> None:
        self._recipe, self._model, self._plan, self._in_hand = recipe, model, plan, in_hand
        self._kind, self._remarks = type(model).__name__, recipe.remarks
        self._trainer, self._log_book = TrainerStub(plan, in_hand), LogBook()
        self._methods = overridden(model, idle_hooks.PACKAGES)
        self._idle = {name for name in self._methods if _HOOK.fullmatch(name)} - {*_AT_THE_START}
        """The module's hooks that nothing calls, so far."""
        self._steps = ModuleSteps(recipe, model, self._log_book, in_hand)
        self._build_model = recipe.build_model

    def fill_recipe(self) -> None:
        self._set_up(self._model)
        self._recipe.build_model, self._recipe.framework_hooks = self._build_another, self._start
        is_validated = self._supply_validation()
        self._supply_optimizer()
        self._supply_loss(is_validated)
        if is_validated:
            self._evaluate_every(self._plan.steps_per_epoch)
        self._name_the_rest()

    def _set_up(self, model: Any) -> None:
        model._trainer = self._trainer
        model.prepare_data()
        model.setup("fit")
        model.configure_model()
        for module in filter(is_lightning, model.modules()):
            module._trainer = self._trainer
            self._log_book.attach(module)
        whole_set.keep_apart(model)

    def _start(self) -> list[Hook]:
        """The model is on its device, and has its optimizer."""
        self._model.on_fit_start()
        self._model.on_train_start()
        in_use = self._methods.keys() - self._idle
        if in_use & set(_BEFORE_THE_STEP):
            for optimizer in self._trainer.optimizers:
                optimizer.register_step_pre_hook(self._steps.before_optimizer_step)
        ends = [BatchEnd(self._steps)] if "on_train_batch_end" in in_use else []
        return [self._steps, *ends]

    def _build_another(self) -> Any:
        model: Any = self._build_model()
        step = self._trainer.global_step
        self._trainer.go_to(0)
        self._set_up(model)
        model.on_fit_start()
        self._trainer.go_to(step)
        return model

    def _supply_loss(self, is_validated: bool) -> None:
        recipe, model = self._recipe, self._model
        if recipe.compute_loss is None:
            if "training_step" not in self._methods:
                return
            if not model.automatic_optimization:
                raise ModelError(
                    f"{recipe.name}: {self._kind} uses manual optimization, and the run makes the "
                    "backward pass and the optimizer's step itself; write it as train_loop(run) on "
                    "run.steps()"
                )
            if "dataloader_iter" in inspect.signature(model.training_step).parameters:
                raise ModelError(
                    f"{recipe.name}: training_step must take a batch, and not dataloader_iter"
                )
            recipe.sources["compute_loss"] = f"{self._kind}.training_step"
            self._steps.scores_held_out = not is_validated
        recipe.compute_loss = self._steps.compute_loss
        self._idle -= {*_OF_THE_BATCH, *_OF_TRAINING}

    def _supply_validation(self) -> bool:
        """Whether `validation_step` is the run's evaluation."""
        recipe, model, plan = self._recipe, self._model, self._plan
        if recipe.compute_metrics:
            self._idle.discard("validation_step")
        if "validation_step" not in self._idle or not plan.eval_samples:
            return False
        step = self._steps.validate
        validation = Validation(recipe, model, plan, self._in_hand, self._log_book, step)
        recipe.compute_metrics = validation.compute_metrics
        self._idle -= {*_OF_VALIDATION, *_OF_THE_BATCH}
        if validation.is_scored:
            recipe.predict, recipe.score, recipe.padding = validation.predict, validation.score, 0
            hook = "on_validation_epoch_end"
            if hook in self._idle and idle_hooks.only_reports_metrics(model, hook):
                validation.ends_epochs = True
                self._idle.remove(hook)
        return True

    def _supply_optimizer(self) -> None:
        recipe, solver = self._recipe, self._plan.spec.solver
        if recipe.build_optimizer:
            self._idle -= {"configure_optimizers", "lr_scheduler_step"}
        if "configure_optimizers" not in self._idle or solver.type:
            return
        if keys := [key for key in _OF_THE_SPECS_OPTIMIZER if getattr(solver, key) is not None]:
            raise ModelError(
                f"solver.{keys[0]} would have no effect, because {self._kind} has "
                "configure_optimizers; remove it, pass it to the module through params, or set "
                "solver.type to use the spec's optimizer"
            )
        optimizer, configs = optimizers.read(recipe, self._model.configure_optimizers())
        self._idle -= {"configure_optimizers", "lr_scheduler_step"}
        self._trainer.optimizers[:] = [optimizer]
        source = recipe.sources["build_optimizer"] = f"{self._kind}.configure_optimizers"
        recipe.build_optimizer = lambda model: optimizers.moved(optimizer)
        if configs and recipe.build_scheduler:
            for group in optimizer.param_groups:
                group["lr"] = group.pop("initial_lr", group["lr"])
            self._remarks.append(f"build_scheduler takes the place of {source}'s schedulers")
        elif configs:
            self._trainer.lr_scheduler_configs[:] = configs
            recipe.build_scheduler = rewinding(self._scheduler(configs))
            recipe.sources["build_scheduler"] = source
            recipe.schedule = listing(map(str, configs), "and")
        if early := sorted(self._idle & set(_BEFORE_THE_STEP)):
            self._idle -= set(early)
            self._model.clip_gradients = clip_gradients
            if solver.clip_norm or solver.clip_value:
                self._remarks.append(f"the spec's clipping comes before {listing(early, 'and')}")

    def _scheduler(self, configs: list[optimizers.Config]) -> Any:
        plateaus = [config for config in configs if config.is_plateau]
        others = [config for config in configs if not config.is_plateau]
        if not plateaus:
            return optimizers.Paced(self._model, configs[0].scheduler.optimizer, others)
        plateau, name = plateaus[0], self._recipe.name
        if len(plateaus) > 1 or not self._plan.eval_samples:
            raise ModelError(
                f"{name}: a run can have one ReduceLROnPlateau, which follows its evaluations; "
                "it needs eval_data(), and a monitor that validation_step logs"
            )
        follow_plateau(self._recipe, plateau.scheduler, str(plateau.monitor))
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
        self._recipe.keys |= keys | self._recipe.keys

    def _name_the_rest(self) -> None:
        model, idle = self._model, sorted(self._idle)
        in_use = ["forward", *(self._methods.keys() & {*_OF_TRAINING, *_BEFORE_THE_STEP})]
        in_use = [name for name in in_use if name not in idle]
        for hook in filter(_IN_A_FIT.fullmatch, idle):
            change = idle_hooks.change_by(type(model), hook, in_use)
            if change or hook in _REFUSED:
                raise ModelError(
                    f"{self._recipe.name}: the run cannot call {self._kind}.{hook}, and the "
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
