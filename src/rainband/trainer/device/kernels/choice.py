"""Arithmetic over flat buffers, in PyTorch and in Triton, behind one interface."""

import importlib.util
import os
import warnings

import torch

from rainband.trainer.device.kernels.plain import Change, Kernels, Momentum

__all__ = ["Change", "Kernels", "Momentum", "is_interpreted", "kernels_for"]


def is_interpreted() -> bool:
    """Triton's interpreter runs the real kernels on CPU tensors, slowly, for tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def kernels_for(device: torch.device) -> Kernels:
    # Triton needs compute capability 8.0 or later.
    able = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if (able or is_interpreted()) and importlib.util.find_spec("triton"):
        from rainband.trainer.device.kernels.fused import FusedKernels

        fused = FusedKernels()
        try:
            fused.squared_norm(torch.ones(1, device=device))
            return fused
        except Exception as error:  # its first launch needs a C compiler and Python's headers
            warnings.warn(
                f"Triton does not work here, so PyTorch's kernels are used: {error}", stacklevel=1
            )
    return Kernels()
