"""Random state as a function of the run's seed and the batch, whoever computes it."""

import hashlib
import random

import numpy as np
import torch


def derive(seed: int, *purpose: object) -> int:
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_all(seed: int) -> None:
    """As `torch.manual_seed`, which takes a hundred times as long, and Python's and NumPy's."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
