"""A `transformers.Trainer` as a recipe. It computes each batch, and the run is the loop."""

import copy
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from numbers import Real
from pathlib import Path
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from packaging.version import Version
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import BatchSampler, RandomSampler

from rainband.errors import ModelError
from rainband.spec import RunSpec
from rainband.trainer.code.functions import ARGUMENTS
from rainband.trainer.code.model_file import ModelFile
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import refusal
from rainband.trainer.data.batches import Batches
from rainband.trainer.frameworks.hugging_face import settings
from rainband.trainer.frameworks.hugging_face.callbacks import Callbacks
from rainband.trainer.frameworks.hugging_face.metrics import Predictions
from rainband.trainer.frameworks.hugging_face.sorting import Sorting, fault
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.frameworks.supplying import follow_plateau, overridden, rewinding

OLDEST = Version("4.57")
"""Earlier ones divide a loss among the micro-batches in other ways, and in several places."""
_FROM_THE_FILE = ("build_trainer", "build_hooks", "averaged_buffers", "export")
"""The Trainer takes the place of a model file's other functions."""
_DESCRIBED = ("compute_loss", "build_optimizer", "build_scheduler")


class TrainerAdapter:
    def __init__(self, file: ModelFile, spec: RunSpec) -> None:
        functions, self._remarks = file.read(_FROM_THE_FILE)
        self._build = functions.pop("build_trainer")
        self.recipe = recipe = Recipe(
            file.path,
            build_model=self._build_model,
            train_data=lambda: self._train_loader,
            compute_loss=self._compute_loss,
            build_optimizer=self._build_optimizer,
            build_scheduler=lambda optimizer, steps: self._rewind(optimizer, steps),
            on_data=self._follow,
            sources=dict.fromkeys(_DESCRIBED, "the Trainer"),
            remarks=self._remarks,
            **functions,
        )
        self._skips = skips = Skips(recipe, spec)
        self._course: Callbacks | None = None
        self._trainers: dict[int, Any] = {}
        """By model. There is a second for the final evaluation."""
        self._trainer = trainer = self._new_trainer()
        self._unclaimed = [trainer]
        self._remarks += [
            f"{name} is never called, as build_trainer takes its place"
            for name in ARGUMENTS
            if name not in _FROM_THE_FILE and file.defines(name) and file.source.is_unused(name)
        ]
        self._sorting = sorting = Sorting(trainer, spec, skips)
        self._remarks += sorting.remarks
        self._supply_data()
        recipe.keys |= settings.keys(trainer.args, sorting.early_stopping, sorting.loads_best)
        if spec.epochs or spec.max_steps:
            recipe.keys.pop("epochs", None)
        if _tokenizer(trainer) is not None:
            recipe.export = recipe.export or self._export
        if hasattr(self._train_loader.dataset, "set_epoch") and not skips.has("set_epoch"):
            recipe.tell_epoch = settings.telling_epochs(recipe.name, trainer.args.seed)
        skips.has(Callbacks.stop_name)
        skips.settle()

    def _follow(self, batches: Batches) -> None:
        """Supplies what depends on the number of steps, or on the batch in hand."""
        recipe, plan, in_hand = self.recipe, batches.plan, batches.in_hand
        self._in_hand = in_hand
        plan.spec.solver.check_overrides(True, True, function="build_trainer")
        keys = settings.keys_in_steps(self._trainer.args, plan, "epochs" in recipe.keys)
        recipe.keys |= keys
        self._steps_per_epoch = plan.steps_per_epoch
        self._total_steps = keys.get("max_steps", plan.total_steps)
        self._predictions = Predictions(self._trainer, in_hand)
        if self._predictions.are_scored:
            recipe.predict, recipe.score = self._predict, self._predictions.score
            recipe.padding = -100
        self._trainer.callback_handler.train_dataloader = self._train_loader
        self._course = course = Callbacks(
            recipe, batches, self._skips, self._trainer, self._sorting
        )
        recipe.framework_hooks = lambda: [course.begin_training(self._total_steps)]

    def _new_trainer(self) -> Any:
        trainer, name = self._build(), self.recipe.name
        library = sys.modules.get("transformers")
        if library is None or not isinstance(trainer, library.Trainer):
            raise self.recipe.wrong("build_trainer", trainer, "a transformers.Trainer")
        if Version(library.__version__) < OLDEST:
            raise ModelError(
                f"{name}: build_trainer needs transformers {OLDEST} or newer, and this worker has "
                f"{library.__version__}"
            )
        if why := fault(trainer.args):
            raise refusal(f"{name}: {why}")
        own = overridden(trainer, ["transformers"])
        theirs = next(k for k in type(trainer).__mro__ if k.__module__.startswith("transformers."))
        for method in filter(self._skips.has, own):
            setattr(trainer, method, MethodType(getattr(theirs, method), trainer))
        settings.prepare_model(trainer, self._skips)
        if "_prepare_input" not in own:
            # Batches come on the run's device. The copy is because a Trainer pops their labels.
            trainer._prepare_input = copy.copy
        trainer.log = self._log
        self._trainers[id(trainer.model)] = trainer
        return trainer

    def _build_model(self) -> Any:
        model = (self._unclaimed.pop() if self._unclaimed else self._new_trainer()).model
        if self._course:
            self._course.copy_attributes_to(model)
        return model

    def _supply_data(self) -> None:
        trainer, recipe, args = self._trainer, self.recipe, self._trainer.args
        # Left alone, accelerate would wrap each loader in one of its own.
        with patch.object(trainer.accelerator, "prepare", lambda loader: loader):
            train = self._train_loader = trainer.get_train_dataloader()
            held_out = settings.held_out_loader(trainer)
        if held_out is not None:
            recipe.eval_data = lambda: held_out
        batches, parts = train.batch_sampler, args.gradient_accumulation_steps
        if type(batches) is not BatchSampler:
            if parts > 1 and batches is not None:
                raise refusal(
                    f"{recipe.name}: a {type(batches).__name__} cannot be used with "
                    "gradient_accumulation_steps; make its batches larger, and set micro_batch_size"
                )
            return
        recipe.keys["batch_size"] = batches.batch_size * parts
        if parts > 1:
            recipe.keys["micro_batch_size"] = batches.batch_size
        # The Trainer drops only a short micro-batch, and the spec's key all of a short batch.
        drops_less = batches.drop_last and len(batches) % parts
        if drops_less:
            recipe.keys["drop_last"] = False
        if settings.is_plain_shuffle(batches.sampler, train.dataset):
            seed = args.seed if args.data_seed is None else args.data_seed
            count = len(batches) * batches.batch_size if drops_less else None
            recipe.build_sampler = partial(_shuffled, seed, count)
            recipe.sources["build_sampler"] = "the Trainer's shuffle"
        elif drops_less and len(train.sampler) % batches.batch_size:
            why = "dataloader_drop_last cannot drop a part of an accumulation from this sampler"
            self._skips.require("dataloader_drop_last", why)

    def _build_optimizer(self, model: nn.Module) -> Any:
        trainer = self._trainer
        if trainer.lr_scheduler is None:
            self.recipe.schedule = settings.schedule(trainer, self._total_steps)
        trainer.create_optimizer_and_scheduler(num_training_steps=self._total_steps)
        is_switched = hasattr(trainer.optimizer, "eval") and trainer.args.eval_strategy != "no"
        if is_switched and not self._skips.has("optimizer.eval"):
            why = "the run cannot call the optimizer's eval(), which changes the weights"
            raise self._skips.refusal(["optimizer.eval"], why)
        if isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            follow_plateau(self.recipe, trainer.lr_scheduler, settings.best_metric(trainer.args))
        self._rewind = rewinding(trainer.lr_scheduler)
        return trainer.optimizer

    def _trainer_of(self, model: nn.Module) -> Any:
        trainer, step = self._trainers.get(id(model), self._trainer), self._in_hand.step
        trainer.state.global_step, trainer.state.max_steps = step, self._total_steps
        trainer.state.epoch = step / self._steps_per_epoch
        trainer.state.num_train_epochs = math.ceil(self._total_steps / self._steps_per_epoch)
        return trainer

    def _compute_loss(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        trainer, in_hand = self._trainer_of(model), self._in_hand
        if in_hand.eval_batch is not None:
            loss = self._predictions.loss(trainer, model, batch)
            return (0, 0) if loss is None else (loss, None)
        parts = [part for part, _ in in_hand.micro_batches]
        tokens = trainer.get_batch_samples(iter(parts), len(parts), torch.device("cpu"))[1]
        trainer.current_gradient_accumulation_steps = len(parts)
        losses: list[Tensor] = []
        with ExitStack() as stack:

            def backward(loss: Tensor, **_: object) -> None:
                losses.append(loss)
                stack.enter_context(_BeforeGradients(self._refuse_training_step))

            assert self._course is not None
            stack.enter_context(self._course.computing())
            stack.enter_context(patch.object(trainer.accelerator, "backward", backward))
            trainer.training_step(model, batch, tokens)
        if len(losses) != 1:
            self._refuse_training_step(f"calls accelerator.backward {len(losses)} times")
        # A Trainer adds its micro-batches' losses up, where the run takes their weighted mean.
        weight = sum(size for _, size in in_hand.micro_batches) if tokens is None else float(tokens)
        return losses[0] * len(parts), weight / len(parts)

    def _refuse_training_step(self, what: str) -> None:
        raise self._skips.refusal(
            ["training_step"],
            f"training_step {what}, but the run makes the one backward pass after it (override "
            "compute_loss, or use a callback's on_pre_optimizer_step)",
        )

    def _predict(self, model: nn.Module, batch: Any) -> Any:
        return self._predictions.predict(self._trainer_of(model), model, batch)

    def _log(self, logs: Mapping[str, Any], *_: object, **__: object) -> None:
        if self._course and hasattr(self._course, "run") and self._in_hand.eval_batch is None:
            numbers = {name: v for name, v in logs.items() if isinstance(v, Real | Tensor)}
            self._course.run.log(**numbers)

    def _export(self, model: Any, folder: Path) -> None:
        for part in (model, _tokenizer(self._trainer)):
            if hasattr(part, "save_pretrained"):
                part.save_pretrained(str(folder))


class _BeforeGradients(TorchFunctionMode):
    """Notices code that takes the backward pass for done."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__self__", None) is Tensor.grad:
            self._refuse("uses gradients")
        return func(*args, **kwargs or {})


def _shuffled(seed: int, count: int | None, dataset: Any, epoch: int) -> list[int]:
    """The very order that the Trainer would have, or the first `count` of it."""
    generator = torch.Generator().manual_seed(seed + epoch)
    return list(RandomSampler(dataset, generator=generator))[:count]


def _tokenizer(trainer: Any) -> Any:
    own = trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None) if own is None else own
