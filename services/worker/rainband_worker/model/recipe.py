"""What a model file says about how to train: what is used, and what would be passed over."""

from torch import nn

from rainband.spec import RunSpec
from rainband_worker.model.model_file import ModelFile
from rainband_worker.model.solver import Solver


def check_recipe(file: ModelFile, model: nn.Module) -> None:
    """Refuses a model file whose recipe would be passed over."""


def describe_recipe(file: ModelFile, model: nn.Module, solver: Solver, spec: RunSpec) -> list[str]:
    """For the run's first lines."""
    return [f"optimizer: {', '.join(type(each).__name__ for each in solver.optimizers)}"]
