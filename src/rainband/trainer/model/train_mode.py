"""Which of a model's modules are in train mode. A module may do things when that changes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

_LISTED = 4


def start_training(model: nn.Module) -> list[str]:
    """Calls `train`, except on layers that were put in eval mode on purpose. Gives remarks."""
    kept: dict[str, nn.Module] = {}
    switched: list[str] = []
    for name, module in model.named_modules():
        if not (module.training or any(_is_within(name, top) for top in (*kept, *switched))):
            # `from_pretrained` gives a model in eval mode, whatever it is wanted for.
            is_loaded = hasattr(module, "from_pretrained") and not isinstance(
                module, nn.Embedding | nn.EmbeddingBag
            )
            if module is model or (is_loaded and any(p.requires_grad for p in module.parameters())):
                switched.append(name)
            else:
                kept[name] = module
    modes = {each: each.training for module in kept.values() for each in module.modules()}
    model.train()
    restore_modes(modes)
    remarks = []
    if switched:
        remarks.append(
            f"{_listed(switched)} came from build_model in eval mode, and will train in train mode"
        )
    if kept:
        remarks.append(f"{_listed([*kept])} came from build_model in eval mode, and will stay so")
    return remarks


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        restore_modes(modes)


def restore_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Parents come first, since they set their children's too."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


def _is_within(name: str, top: str) -> bool:
    return not top or name.startswith(f"{top}.")


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    layers = "the layer" if len(names) == 1 else "the layers"
    return f"{layers} {', '.join(names[:_LISTED])}{rest}" if names[0] else "the model"
