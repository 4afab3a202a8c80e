"""Reads an exported model back into tensors."""

from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

if TYPE_CHECKING:
    import torch


def read_state_dict(path: Path) -> "dict[str, torch.Tensor]":
    """Tied tensors, which the file stores once, come back under each of their names."""
    with safe_open(path, framework="pt") as file:  # this is what imports torch
        # Copied, since the tensors would otherwise map a file that may be about to go.
        state = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    aliases = {alias: key for alias, key in metadata.items() if alias != "format" and key in state}
    return {alias: state[key] for alias, key in aliases.items()} | state
