"""The model as the user's code leaves it, and how that differs from the model that was trained."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from rainband.tensors.flat import DTYPE_NAMES
from rainband.tensors.weights_file import plain_name
from rainband.trainer.model.signs import data_of, digest


@dataclass(frozen=True)
class Result:
    """It takes the place of the last checkpoint's weights."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    """With `tensors`, the contents of `model.safetensors`."""
    scores: dict[str, float]


class Fingerprint:
    """Enough of a model's state dict to see later whether it has changed, without a copy."""

    def __init__(self, model: nn.Module) -> None:
        state = model.state_dict()
        storable = {plain_name(k): value for k, value in state.items() if _is_storable(value)}
        self.shapes: dict[str, torch.Size | None] = dict.fromkeys(map(plain_name, state))
        self.shapes |= {name: tensor.shape for name, tensor in storable.items()}
        self.digests = {name: digest(tensor) for name, tensor in storable.items()}


def copy_for_export(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and metadata. Tied tensors are stored once, as safetensors does it."""
    tensors, metadata, names = {}, {"format": "pt"}, dict[int, str]()
    for key, tensor in model.state_dict(keep_vars=True).items():
        name = plain_name(key)
        if (first := names.setdefault(id(tensor), name)) == name:
            tensors[name] = data_of(tensor).to("cpu", copy=True)
        else:
            metadata[name] = first
    return tensors, metadata


def _is_storable(value: object) -> bool:
    """A wrapper, such as a quantizer's, has no memory of its own."""
    return (
        isinstance(value, Tensor)
        and value.dtype in DTYPE_NAMES
        and value.layout == torch.strided
        and not (value.is_meta or is_traceable_wrapper_subclass(value))
    )
