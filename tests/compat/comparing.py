"""Whether today's code gives what a release gave."""

import torch
from safetensors.torch import load_file

# Advice for people, whose wording is free to change.
_PROSE = {"bottleneck", "reason"}


def assert_keeps(released, today, where):
    """Today's JSON data may have more keys, and must otherwise be the same."""
    if isinstance(released, dict):
        assert released.keys() <= today.keys(), where
        for key in released.keys() - _PROSE:
            assert_keeps(released[key], today[key], f"{where}.{key}")
    elif isinstance(released, list):
        assert len(today) == len(released), where
        for index, pair in enumerate(zip(released, today, strict=True)):
            assert_keeps(*pair, f"{where}[{index}]")
    else:
        assert today == released, where


def assert_same_bits(released_file, weights, but=None):
    assert _bits(weights) | {but: 0} == _bits(load_file(released_file)) | {but: 0}, (
        released_file.name
    )


def assert_close(released_file, weights):
    """For Adam and the like, whose last bits differ from one CPU to another."""
    torch.testing.assert_close(weights, load_file(released_file), rtol=1e-5, atol=1e-5)


def _bits(weights):
    return {name: (t.dtype, t.shape, t.numpy().tobytes()) for name, t in weights.items()}
