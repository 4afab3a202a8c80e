"""The workload as a model file whose workers keep a journal."""

import journal
from torch import Tensor, nn
from workload import build_model, compute_loss, train_data

import rainband

__all__ = ["build_hooks", "build_model", "compute_loss", "train_data"]


class Journal(rainband.Hook):
    def before_batch(self, batch: list[Tensor], model: nn.Module) -> None:
        journal.note(self.run.params["scratch"], "batch", self.run.step_index)

    def after_step(self, model: nn.Module) -> None:
        journal.note(self.run.params["scratch"], "step", self.run.step_index)


def build_hooks() -> list[rainband.Hook]:
    return [Journal()]
