"""`predict` and `score`: metrics such as F1 and AUC, which are no mean of their batches'."""

import io
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from rainband.errors import ModelError
from rainband.tensors.wire import MAX_OUTPUT_BYTES
from rainband.text import encodable
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.packing import decode_state, encode_state

_LENGTH = struct.Struct("<Q")
_ROOM = MAX_OUTPUT_BYTES // 2
"""The rest is for the batches' headers."""
_ROWS = "tensors with a row for each sample, alone or in a tuple, list or dict"


class WholeSet:
    """Outputs are bytes, so that those of all workers can be put back to back."""

    def __init__(
        self,
        recipe: Recipe,
        predict: Callable[[nn.Module, Any], Any],
        score: Callable[[Any], Any],
    ) -> None:
        self._recipe, self._predict, self._score = recipe, predict, score

    def outputs(self, model: nn.Module, batch: Any, samples: int, of_samples: int) -> bytes:
        """Of a batch with `samples`, in a set `of_samples`."""

        def rows(value: Any) -> Tensor:
            if not isinstance(value, Tensor | np.ndarray) or value.shape[:1] != (samples,):
                raise self._recipe.wrong(f"predict, for {samples} samples,", value, _ROWS)
            tensor = torch.as_tensor(value).detach().cpu()
            # NumPy, and so scikit-learn, has no bfloat16.
            return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

        outputs = self._predict(model, batch)
        outputs = tree_map(rows, dict(outputs) if isinstance(outputs, Mapping) else outputs)
        data = encode_state(
            tuple(outputs) if isinstance(outputs, tuple) else outputs, "predict's result"
        )
        if (size := sum(t.nbytes for t in tree_leaves(outputs)) * of_samples // samples) > _ROOM:
            raise ModelError(
                f"{self._recipe.name}: predict would give {size / 1e9:,.1f} GB for the held-out "
                f"set, and the limit is {_ROOM / 1e9:g} GB; return less, such as the best class "
                "in place of all logits"
            )
        return _LENGTH.pack(len(data)) + data

    def scores(self, outputs: bytes) -> dict[str, float]:
        try:
            joined = tree_map(self._join, *_batches(outputs))
        except (RuntimeError, ValueError) as error:
            raise ModelError(
                f"{self._recipe.name}: what predict gave for two batches cannot be joined "
                f"({error}); give the same tensors each time, padded to one width"
            ) from None
        scores = self._score(joined)
        if not isinstance(scores, Mapping):
            raise self._recipe.wrong("score", scores, "a dict of names and numbers")
        return {encodable(str(name)): self._number(name, value) for name, value in scores.items()}

    def _join(self, *parts: Tensor) -> Tensor:
        padding = self._recipe.padding
        if padding is None or parts[0].dim() < 2:
            return torch.cat(parts)
        width, later = max(part.shape[1] for part in parts), [0, 0] * (parts[0].dim() - 2)
        return torch.cat(
            [F.pad(part, [*later, 0, width - part.shape[1]], value=padding) for part in parts]
        )

    def _number(self, name: object, value: Any) -> float:
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise self._recipe.wrong("score", value, f"a number for {name!r}") from None


def _batches(outputs: bytes) -> Iterator[Any]:
    stream = io.BytesIO(outputs)
    while length := stream.read(_LENGTH.size):
        yield decode_state(stream.read(*_LENGTH.unpack(length)), torch.device("cpu"))
