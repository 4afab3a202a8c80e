"""Refuses code that is sound PyTorch, but that a run would not train as it is written."""

from rainband.errors import ModelError

OR_TORCHRUN = "A script that is written for torchrun needs no change: run it with --torchrun"


def refusal(text: str) -> ModelError:
    """`text` has the fault and its own way out. This adds the one that always exists."""
    return ModelError(f"{text}. {OR_TORCHRUN}")
