"""A `LightningModule` as a recipe. The model file's own functions go before the module's."""

import inspect
from types import SimpleNamespace
from typing import Any

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.spec.messages import listing
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import refusal
from rainband.trainer.data.batches import Batches
from rainband.trainer.frameworks.course import TOGETHER
from rainband.trainer.frameworks.lightning import hooks as names
from rainband.trainer.frameworks.lightning import optimizers, whole_set
from rainband.trainer.frameworks.lightning.fit import Fit, clip_gradients
from rainband.trainer.frameworks.lightning.hooks import Hooks, check_data_modules, lightning_of
from rainband.trainer.frameworks.lightning.log_book import LogBook
from rainband.trainer.frameworks.lightning.steps import ModuleSteps
from rainband.trainer.frameworks.lightning.trainer_stub import TrainerStub
from rainband.trainer.frameworks.lightning.validation import Validation
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.frameworks.supplying import follow_plateau, rewinding, servers_must_step

_OF_THE_SPECS_OPTIMIZER = ("lr", "weight_decay", "betas", "eps")


class LightningAdapter:
    def __init__(self, recipe: Recipe, model: Any, batches: Batches, skips: Skips) -> None:
        self._recipe, self._model, self._batches, self._skips = recipe, model, batches, skips
        self._plan, self._kind, self._remarks = batches.plan, type(model).__name__, recipe.remarks
        self._hooks, self._log_book = Hooks(model, skips), LogBook()
        self._fit = Fit(recipe, batches, skips, self._hooks, self._log_book)
        self._standing, self._extras = self._fit.standing, SimpleNamespace()
        self._trainer = TrainerStub(self._standing, skips, lightning_of(model), self._extras)
        self._steps = ModuleSteps(recipe, self._hooks, self._fit, self._log_book, batches.in_hand)
        self._build_model = recipe.build_model

    def fill_recipe(self) -> None:
        model, hooks = self._model, self._hooks
        self._standing.model = model
        self._set_up(model)
        hooks.read_callbacks(model)
        for callback, own in hooks.callbacks:
            if "setup" in own:
                callback.setup(self._trainer, model, "fit")
        check_data_modules(model, self._recipe.path.parent, self._skips)
        self._recipe.build_model, self._recipe.framework_hooks = self._build_another, self._start
        is_validated = self._supply_validation()
        self._supply_optimizer()
        self._supply_loss(is_validated)
        if is_validated:
            self._evaluate_every(self._plan.steps_per_epoch)
        self._supply_early_stopping(is_validated)
        if servers_must_step(self._plan.spec):
            why = f"where the servers take the steps (use {TOGETHER})"
            hooks.require(
                [*names.BEFORE_THE_STEP, *names.AFTER_THE_STEP, "on_load_checkpoint"], why
            )
        else:
            self._fit.needs_after_step = bool(hooks.among(names.ON_EVERY_WORKER))
        self._skips.settle()

    def _set_up(self, model: Any) -> None:
        self._hooks.leave_out_skipped(model)
        model._trainer = self._trainer
        model.prepare_data()
        model.setup("fit")
        model.configure_model()
        for module in filter(lightning_of, model.modules()):
            module._trainer = self._trainer
            self._log_book.attach(module)
        whole_set.keep_apart(model)

    def _start(self) -> list[Hook]:
        """The model is on its device, and has its optimizer."""
        model, hooks, standing = self._model, self._hooks, self._standing
        hooks.call(model, "on_fit_start")
        hooks.call(model, "on_train_start")
        if hooks.among(names.BEFORE_THE_STEP):
            model.clip_gradients = clip_gradients
            standing.optimizers[0].register_step_pre_hook(self._fit.before_optimizer_step)
        schedulers = [config.scheduler for config in standing.lr_scheduler_configs]
        self._fit.start(
            model,
            standing.optimizers,
            bool(hooks.among(names.ON_EVERY_WORKER)),
            [*(callback for callback, _ in hooks.callbacks), self._extras],
            opaque=[self._trainer, *schedulers],
        )
        return [self._fit]

    def _build_another(self) -> Any:
        model: Any = self._build_model()
        standing = self._standing
        now = standing.global_step, standing.current_epoch
        standing.global_step = standing.current_epoch = 0
        self._set_up(model)
        model.on_fit_start()
        standing.global_step, standing.current_epoch = now
        self._fit.copy_attributes_to(model)
        return model

    def _supply_loss(self, is_validated: bool) -> None:
        recipe, model = self._recipe, self._model
        if recipe.compute_loss is None:
            if "training_step" not in self._hooks.of_module:
                around = names.OF_THE_BATCH + names.OF_TRAINING
                self._hooks.require(around, f"as {self._kind} has no training_step")
                return
            if not model.automatic_optimization:
                raise refusal(
                    f"{recipe.name}: {self._kind} uses manual optimization, and the run makes the "
                    "backward pass and the optimizer's step itself; write it as train_loop(run) on "
                    "run.steps()"
                )
            if "dataloader_iter" in inspect.signature(model.training_step).parameters:
                raise refusal(
                    f"{recipe.name}: training_step must take a batch, and not dataloader_iter"
                )
            recipe.sources["compute_loss"] = f"{self._kind}.training_step"
            self._steps.scores_held_out = not is_validated
        recipe.compute_loss = self._steps.compute_loss

    def _supply_validation(self) -> bool:
        """Whether `validation_step` is the run's evaluation."""
        recipe, hooks, fit = self._recipe, self._hooks, self._fit
        if "validation_step" not in hooks.of_module or not self._plan.eval_samples:
            return False  # Lightning would call none of its hooks either
        if recipe.compute_metrics:
            why = "as compute_metrics takes the place of validation_step"
            hooks.require(names.OF_VALIDATION + names.AROUND_VALIDATION, why)
            return False
        validation = Validation(
            recipe, self._model, self._batches, hooks, fit, self._log_book, self._steps.validate
        )
        recipe.compute_metrics, fit.validate_whole = validation.compute_metrics, validation.whole
        if validation.is_scored:
            recipe.predict, recipe.score, recipe.padding = validation.predict, validation.score, 0
        return True

    def _supply_early_stopping(self, is_validated: bool) -> None:
        for callback in self._hooks.early_stopping:
            limits = callback.stopping_threshold, callback.divergence_threshold
            is_plain = not callback.min_delta and limits == (None, None)
            if not (is_plain and is_validated and len(self._hooks.early_stopping) == 1):
                self._skips.require(
                    "EarlyStopping",
                    "the run can follow one EarlyStopping, on a value of validation_step, with no "
                    "min_delta or threshold",
                )
                continue
            keys = {"metric": callback.monitor, "direction": callback.mode, "keep": "last"}
            keys["patience"] = max(callback.patience, 1)
            self._recipe.keys |= {f"early_stopping.{key}": value for key, value in keys.items()}

    def _supply_optimizer(self) -> None:
        recipe, solver, hooks = self._recipe, self._plan.spec.solver, self._hooks
        if build := recipe.build_optimizer:
            recipe.build_optimizer = lambda model: self._noted(build(model))
        elif "configure_optimizers" in hooks.of_module and not solver.type:
            self._read_optimizer()
        else:
            why = (
                "on the spec's optimizer (remove solver.type)"
                if solver.type
                else "with no optimizer"
            )
            hooks.require([*names.BEFORE_THE_STEP, "optimizer_zero_grad"], why)
            if "configure_optimizers" in hooks.of_module:
                self._remarks.append(
                    f"solver.type takes the place of {self._kind}.configure_optimizers"
                )
        if (early := hooks.among(names.BEFORE_THE_STEP)) and (
            solver.clip_norm or solver.clip_value
        ):
            self._remarks.append(f"the spec's clipping comes before {listing(early, 'and')}")

    def _noted(self, built: Any) -> Any:
        self._standing.optimizers[:] = built if isinstance(built, list | tuple) else [built]
        return built

    def _read_optimizer(self) -> None:
        recipe, solver = self._recipe, self._plan.spec.solver
        if keys := [key for key in _OF_THE_SPECS_OPTIMIZER if getattr(solver, key) is not None]:
            raise ModelError(
                f"solver.{keys[0]} would have no effect, because {self._kind} has "
                "configure_optimizers; remove it, pass it to the module through params, or set "
                "solver.type to use the spec's optimizer"
            )
        optimizer, configs = optimizers.read(recipe, self._model.configure_optimizers())
        self._noted(optimizer)
        source = recipe.sources["build_optimizer"] = f"{self._kind}.configure_optimizers"
        recipe.build_optimizer = lambda model: optimizers.moved(optimizer)
        if configs and recipe.build_scheduler:
            for group in optimizer.param_groups:
                group["lr"] = group.pop("initial_lr", group["lr"])
            self._remarks.append(f"build_scheduler takes the place of {source}'s schedulers")
        elif configs:
            self._standing.lr_scheduler_configs[:] = configs
            recipe.build_scheduler = rewinding(self._scheduler(configs))
            recipe.sources["build_scheduler"] = source
            recipe.schedule = listing(map(str, configs), "and")

    def _scheduler(self, configs: list[optimizers.Config]) -> Any:
        plateaus = [config for config in configs if config.is_plateau]
        others = [config for config in configs if not config.is_plateau]
        if not plateaus:
            return optimizers.Paced(self._model, self._standing, others)
        plateau, name = plateaus[0], self._recipe.name
        if len(plateaus) > 1 or not self._plan.eval_samples:
            raise refusal(
                f"{name}: a run can have one ReduceLROnPlateau, which follows its evaluations; "
                "it needs eval_data(), and a monitor that validation_step logs"
            )
        follow_plateau(self._recipe, plateau.scheduler, str(plateau.monitor))
        unit = self._plan.steps_per_epoch if plateau.interval == "epoch" else 1
        self._evaluate_every(unit * plateau.frequency)
        if not others:
            return plateau.scheduler
        if any(plateau.scheduler.min_lrs):
            raise refusal(f"{name}: beside other schedulers, ReduceLROnPlateau has no min_lr")
        return optimizers.Paced(self._model, self._standing, others)

    def _evaluate_every(self, steps: int) -> None:
        """On the whole set, as Lightning does."""
        keys = {"eval.interval": steps, "eval.batches": self._plan.eval_batches}
        self._recipe.keys |= keys | self._recipe.keys
