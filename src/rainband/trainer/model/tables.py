"""Sparse embedding tables in the gradient modes: only the rows that a batch touches travel.

The worker's own table is a cache. Just before a module looks rows up, they are pulled into it.
"""

from collections import defaultdict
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
from rainband.tensors.flat import tensor_of
from rainband.tensors.rows import encode_rows, split_ids
from rainband.trainer.model.signs import data_of

_ROWS_AT_ONCE = 1 << 20
_BY_ROW_OR_SHAPE = {F.embedding, F.embedding_bag, Tensor.size, Tensor.dim, Tensor.__len__}

LookUp = Callable[[int, TensorSpec, Tensor, int | None], bytearray | None]
"""As `pulls.pull_rows`, or None while there are no servers to ask."""


class Tables:
    def __init__(
        self, model: nn.Module, tables: Sequence[nn.Parameter], specs: Sequence[TensorSpec]
    ) -> None:
        self.parameters, self._specs = list(tables), specs
        self.look_up: LookUp = lambda *_: None
        self.before_pull: Callable[[], None] = lambda: None
        self._snapshot: int | None = None
        self._gradients: dict[int, Tensor] = {}
        self._looked_up: defaultdict[int, list[Tensor]] = defaultdict(list)
        numbers = {id(table): number for number, table in enumerate(tables)}
        self._users = {
            path: numbers[id(module.weight)]
            for path, module in model.named_modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and id(module.weight) in numbers
        }
        self.share_with(model)

    def share_with(self, model: nn.Module) -> None:
        """Its modules get these tables, and pull the rows that they look up."""
        for path, number in self._users.items():
            module = model.get_submodule(path)
            module.weight = self.parameters[number]
            hook = torch.compiler.disable(partial(self._before_forward, number))
            module.register_forward_pre_hook(hook, with_kwargs=True)

    def clear(self) -> None:
        self._gradients = {}

    def collect(self) -> None:
        """Adds a batch's gradients to those of the push."""
        looked_up, self._looked_up = self._looked_up, defaultdict(list)
        for number, table in enumerate(self.parameters):
            if (grad := table.grad) is not None:
                if not grad.is_sparse:
                    raise ModelError(
                        f"{self._specs[number].name} has sparse=True, but is also used as a whole, "
                        "which gives it a dense gradient; set sparse=False"
                    )
                grad = grad.coalesce()
                self._check_pulled(number, grad.indices()[0].cpu(), looked_up[number])
                earlier, table.grad = self._gradients.get(number), None
                self._gradients[number] = (grad if earlier is None else earlier + grad).coalesce()

    def values(self) -> list[Tensor]:
        return [gradient.values().reshape(-1) for gradient in self._gradients.values()]

    def encode(self, shards: int) -> list[bytes]:
        """By shard. Each is told of every table that has a gradient, since Adam counts the step."""
        shares: list[dict[int, tuple[Tensor, Tensor]]] = [{} for _ in range(shards)]
        for number, gradient in self._gradients.items():
            ids, values = gradient.indices()[0].cpu(), gradient.values().cpu()
            sizes = split_ids(self._specs[number], ids, shards)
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

    def pull_whole(self, number: int) -> bool:
        ids = torch.arange(self._specs[number].shape[0])
        return all(self._pull(number, some) for some in ids.split(_ROWS_AT_ONCE))

    def _check_pulled(self, number: int, used: Tensor, looked_up: list[Tensor]) -> None:
        if not torch.isin(used, torch.cat([used[:0], *looked_up])).all():
            raise ModelError(
                f"a batch used rows of {self._specs[number].name} other than those that its module "
                "was called with, so they were out of date; call the module with the ids "
                "themselves, or set mode.optimizer_on to workers"
            )

    def _before_forward(
        self, number: int, _: nn.Module, args: Any, kwargs: Mapping[str, Any]
    ) -> None:
        ids = args[0] if args else kwargs["input"]
        ids = (ids.values() if ids.is_nested else ids).unique().long().cpu()
        if self._snapshot is None:
            self._looked_up[number].append(ids)
        # The module itself reports an id that is out of range.
        self._pull(number, ids[(ids >= 0) & (ids < self._specs[number].shape[0])])

    def _pull(self, number: int, ids: Tensor) -> bool:
        if (data := self.look_up(number, self._specs[number], ids, self._snapshot)) is None:
            return False
        with torch._C.DisableTorchFunction():
            self.before_pull()
            table = data_of(self.parameters[number])
            rows = tensor_of(data, table.dtype).view(-1, table.shape[1])
            if len(rows) == len(ids):  # or else others have finished the evaluation
                table.index_copy_(0, ids.to(table.device), rows.to(table.device))
        return True


class _FirstUse(TorchFunctionMode):
    """Calls back before a table is first used other than by row, as in ranking all items."""

    def __init__(self, tables: Sequence[Tensor], callback: Callable[[int], object]) -> None:
        self._unused = {id(table): number for number, table in enumerate(tables)}
        self._callback = callback

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if func not in _BY_ROW_OR_SHAPE and attribute not in ("shape", "dtype", "device"):
            for leaf in tree_leaves((args, kwargs)):
                if id(leaf) in self._unused:
                    self._callback(self._unused.pop(id(leaf)))
        return func(*args, **(kwargs or {}))
