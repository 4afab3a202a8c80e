"""A shuffled order of any number of samples, which takes no memory.

It is a Feistel network on the square that just holds the samples. Whatever lands outside them
goes through again. Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002.

Runs are resumed in this order, so its arithmetic must never change.
"""

import math

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class ComputedOrder:
    def __init__(self, length: int, seed: int) -> None:
        self._length, self._side = np.uint64(length), np.uint64(math.isqrt(length - 1) + 1)
        self._keys = _mix(np.arange(1, _ROUNDS + 1, dtype=np.uint64) * _GOLDEN + np.uint64(seed))

    def __getitem__(self, positions: slice) -> NDArray[np.int64]:
        indices = self._permute(np.arange(positions.start, positions.stop, dtype=np.uint64))
        while (outside := indices >= self._length).any():
            indices[outside] = self._permute(indices[outside])
        return indices.astype(np.int64)

    def _permute(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        side = self._side
        left, right = values // side, values % side
        for key in self._keys:
            left, right = right, (left + _mix(right + key) % side) % side
        return np.asarray(left * side + right, np.uint64)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
