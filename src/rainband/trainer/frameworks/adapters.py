"""Other frameworks' ways to describe a training, as recipes.

An adapter works on the objects that it is given, so a framework is imported only by its user.
"""

from pathlib import Path

from torch import nn

from rainband.errors import ModelError
from rainband.spec import RunSpec
from rainband.trainer.code.model_file import ModelFile
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.data.batches import Batches
from rainband.trainer.frameworks.hugging_face.adapter import TrainerAdapter
from rainband.trainer.frameworks.lightning.adapter import LightningAdapter
from rainband.trainer.frameworks.lightning.hooks import lightning_of
from rainband.trainer.frameworks.skipping import Skips


def read_recipe(path: Path, spec: RunSpec) -> Recipe:
    """A model file's own, or that of the Trainer which it builds."""
    file = ModelFile(path, spec.params)
    return TrainerAdapter(file, spec).recipe if file.defines("build_trainer") else file.recipe()


def complete_recipe(recipe: Recipe, model: nn.Module, batches: Batches) -> None:
    """Adds what a framework can give only once the data is open and the model is built."""
    skips = Skips(recipe, batches.plan.spec)
    if recipe.on_data:
        recipe.on_data(batches)
    elif lightning_of(model) and not recipe.has_own_loop:
        LightningAdapter(recipe, model, batches, skips).fill_recipe()
    else:
        if hasattr(model, "training_step") and not recipe.has_own_loop:
            _check_not_passed_over(recipe, model, batches.plan.spec)
        skips.settle()


def _check_not_passed_over(recipe: Recipe, model: nn.Module, spec: RunSpec) -> None:
    """Of a model that has a LightningModule's methods, and is none."""
    fault = f"{recipe.name}: {type(model).__name__} is no LightningModule, so its"
    if not recipe.compute_loss:
        raise ModelError(
            f"{fault} training_step is never called; define compute_loss(model, batch) to call it, "
            "and build_optimizer(model)"
        )
    has_optimizer = recipe.build_optimizer or spec.solver.chosen_keys()
    if hasattr(model, "configure_optimizers") and not has_optimizer:
        raise ModelError(
            f"{fault} configure_optimizers is never called; define build_optimizer(model) to call "
            "it, or set solver.type in the spec"
        )
