"""Sparse embedding tables in the gradient modes: only the rows that a batch touches travel.

The worker's own table is a cache. Just before a module looks rows up, they are pulled into it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rainband.errors import ModelError
from rainband.job.blueprint import TensorSpec
from rainband.tensors.flat import bytes_of, tensor_of
from rainband.tensors.layout import rows_of
from rainband.tensors.rows import encode_rows
from rainband.v1 import shard_pb2 as pb
from rainband_worker.link.session import Session
from rainband_worker.link.stream import SessionLost

_ROWS_AT_ONCE = 1 << 20
_BY_ROW_OR_SHAPE = {F.embedding, F.embedding_bag, Tensor.size, Tensor.dim, Tensor.__len__}


class Tables:
    def __init__(
        self, model: nn.Module, tables: Sequence[nn.Parameter], specs: Sequence[TensorSpec]
    ) -> None:
        self.parameters, self._specs = list(tables), specs
        self.session: Session | None = None
        self._snapshot: int | None = None
        self._gradients: dict[int, Tensor] = {}
        numbers = {id(table): number for number, table in enumerate(tables)}
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and id(module.weight) in numbers:
                hook = torch.compiler.disable(partial(self._look_up, numbers[id(module.weight)]))
                module.register_forward_pre_hook(hook, with_kwargs=True)

    def clear(self) -> None:
        self._gradients = {}

    def collect(self) -> None:
        """Adds a batch's gradients to those of the push."""
        for number, table in enumerate(self.parameters):
            if (grad := table.grad) is not None:
                if not grad.is_sparse:
                    raise ModelError(
                        f"{self._specs[number].name} has sparse=True, but is also used as a whole, "
                        "which gives it a dense gradient; set sparse=False"
                    )
                earlier, table.grad = self._gradients.get(number), None
                self._gradients[number] = (grad if earlier is None else earlier + grad).coalesce()

    def values(self) -> list[Tensor]:
        return [gradient.values().reshape(-1) for gradient in self._gradients.values()]

    def encode(self, shards: int) -> list[bytes]:
        """By shard. Each is told of every table that has a gradient, since Adam counts the step."""
        shares: list[dict[int, tuple[Tensor, Tensor]]] = [{} for _ in range(shards)]
        for number, gradient in self._gradients.items():
            ids, values = gradient.indices()[0].cpu(), gradient.values().cpu()
            sizes = self._split(number, ids, shards)
            for share, *own in zip(shares, ids.split(sizes), values.split(sizes), strict=True):
                share[number] = own[0], own[1]
        return [encode_rows(share) for share in shares]

    @contextmanager
    def at(self, snapshot: int) -> Iterator[None]:
        """Lookups read the snapshot, and so does code that uses a table as a whole."""
        watch: AbstractContextManager[object] = nullcontext()
        if self.parameters:
            watch = _FirstUse(self.parameters, self.pull_whole)
        self._snapshot = snapshot
        try:
            with watch:
                yield
        finally:
            self._snapshot = None

    def pull_whole(self, number: int) -> None:
        for ids in torch.arange(self._specs[number].shape[0]).split(_ROWS_AT_ONCE):
            self._pull(number, ids)

    def _look_up(self, number: int, _: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        ids = args[0] if args else kwargs["input"]
        ids = (ids.values() if ids.is_nested else ids).unique().long().cpu()
        # The module itself reports an id that is out of range.
        self._pull(number, ids[(ids >= 0) & (ids < self._specs[number].shape[0])])

    def _pull(self, number: int, ids: Tensor) -> None:
        if (session := self.session) is None:
            return
        shares = ids.split(self._split(number, ids, session.shards))
        lookups = [
            pb.Lookup(table=number, ids=bytes(bytes_of(share)), snapshot=self._snapshot)
            for share in shares
        ]
        try:
            data = session.look_up(lookups)
        except SessionLost:  # not through the user's code; the next turn finds it closed
            session.close()
            self.session = None
            return
        with torch._C.DisableTorchFunction():
            table = self.parameters[number].data
            rows = tensor_of(data, table.dtype).view(-1, table.shape[1])
            if len(rows) == len(ids):  # or else others have finished the evaluation
                table.index_copy_(0, ids.to(table.device), rows.to(table.device))

    def _split(self, number: int, ids: Tensor, shards: int) -> list[int]:
        """How many of the sorted ids each shard holds."""
        if shards == 1:
            return [len(ids)]
        ends = torch.tensor(
            [0, *(rows_of(self._specs[number], k, shards).stop for k in range(shards))]
        )
        return torch.searchsorted(ids, ends).diff().tolist()


class _FirstUse(TorchFunctionMode):
    """Calls back before a table is first used other than by row, as in ranking all items."""

    def __init__(self, tables: Sequence[Tensor], callback: Callable[[int], None]) -> None:
        self._unused = {id(table): number for number, table in enumerate(tables)}
        self._callback = callback

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if func not in _BY_ROW_OR_SHAPE and attribute not in ("shape", "dtype", "device"):
            for leaf in tree_leaves((args, kwargs)):
                if id(leaf) in self._unused:
                    self._callback(self._unused.pop(id(leaf)))
        return func(*args, **(kwargs or {}))
