"""Other frameworks' ways to describe a training, as the functions of a model file."""

from torch import nn

from rainband.job.plan import Plan
from rainband_worker.model.model_file import ModelFile


def adapt_file(file: ModelFile) -> None:
    """After the file's import, and before any data is opened."""


def adapt_model(file: ModelFile, model: nn.Module, plan: Plan) -> None:
    """After the first `build_model`, and before anything else asks the file for a function."""
