"""The function that writes the trained model's own files, such as an adapter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from rainband.trainer.code.model_file import ModelFile

Export = Callable[[nn.Module, Path], object]


def find_export(file: ModelFile, model: nn.Module) -> Export | None:
    """The model file's, or else the model's own, as those of transformers and peft have."""
    if export := file.if_meant("export", "model", "folder"):
        return export
    return _save_pretrained if callable(getattr(model, "save_pretrained", None)) else None


def _save_pretrained(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
