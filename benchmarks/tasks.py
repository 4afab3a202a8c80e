"""What the replica modes' results are measured on: training from scratch, and short fine-tunes."""

from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType

import language_model
from torch import nn


@dataclass(frozen=True)
class Task:
    module: str
    batches: int
    """Of all workers together."""
    params: dict = field(default_factory=dict)

    @property
    def model_file(self) -> ModuleType:
        """Imported only now, since it may need packages that the other tasks do not."""
        return import_module(self.module)

    def build_model(self) -> nn.Module:
        return self.model_file.build_model(self.params)


TASKS = {
    "text": Task("language_model", 4000),
    "large-text": Task("language_model", 4000, language_model.LARGE),
    "mlp": Task("fashion_model", 5625),
    "convnet": Task("fashion_model", 5625, {"convolutions": True}),
    "adam-convnet": Task("fashion_model", 5625, {"convolutions": True, "adam": True}),
    "fine-tune": Task("fine_tune_model", 600),
    "lora": Task("fine_tune_model", 600, {"lora": True}),
}
