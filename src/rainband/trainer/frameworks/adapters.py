"""Other frameworks' ways to describe a training, as the functions of a model file.

An adapter works on the objects that it is given, so a framework is imported only by its user.
"""

from torch import nn

from rainband.job.plan import Plan
from rainband.spec import RunSpec
from rainband.trainer.code.account import account_of
from rainband.trainer.code.model_file import ModelFile
from rainband.trainer.code.near_misses import is_unused, unless_helper
from rainband.trainer.frameworks.hugging_face.adapter import TrainerAdapter
from rainband.trainer.frameworks.lightning.adapter import LightningAdapter, is_lightning


def adapt_file(file: ModelFile, spec: RunSpec) -> None:
    """After the file's import, and before any data is opened."""
    build = unless_helper(file, "build_trainer")
    can_do_without = {"build_model", "train_data"} <= file.names.keys()
    if build and (not can_do_without or is_unused(file, "build_trainer")):
        account_of(file).adapter = TrainerAdapter(file, build)
        if spec.epochs or spec.max_steps:
            file.keys.pop("epochs", None)


def adapt_model(file: ModelFile, model: nn.Module, plan: Plan) -> None:
    """After the first `build_model`, and before anything else asks the file for a function."""
    account = account_of(file)
    if isinstance(account.adapter, TrainerAdapter):
        account.adapter.follow(plan)
    elif is_lightning(model) and "train_loop" not in file.names:
        account.adapter = LightningAdapter(file, model, plan)
