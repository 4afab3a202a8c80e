"""The process group, which puts each collective as what a rank gives to a buffer and wants of it.

The methods' names are PyTorch's. Its C++ code, such as DDP's reducer, calls them too.
"""

# PyTorch's stubs give most of them several signatures, of which it calls one.
# mypy: disable-error-code="override, assignment"

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.futures import Future

from rainband.errors import ModelError
from rainband.trainer.torchrun.calls import Calls, Part, copy_locally, name_of, size_of

Tensors = Sequence[Tensor]
BACKEND = "rainband"


class Group(dist.ProcessGroup):
    def __init__(self, name: str, rank: int, size: int, calls: Calls) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name, self._rank, self._size, self.calls = name, rank, size, calls
        self.room_numbers = itertools.count()
        """They name the errors that the servers carry over, alike on every rank."""

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    # All ranks give all of the buffer.

    def allreduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        return work_of([self._all_reduce(each, _reduction(opts)) for each in tensors], tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        reduction, root = _reduction(opts), opts.rootRank
        signature = f"reduce ({reduction}) of {_values(tensors)} to rank {root}"
        wants = Part(tensors if self._rank == root else ())
        done = self.calls.start(signature, size_of(tensors), Part(tensors), wants, reduction)
        return work_of([done], tensors)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> dist.Work:
        reduction, futures = _reduction(opts), []
        for output, parts in zip(outputs, inputs, strict=True):
            signature = f"reduce_scatter ({reduction}) of {_values(parts)}"
            wants = self._own_place(signature, output, parts)
            futures.append(
                self.calls.start(signature, size_of(parts), Part(parts), wants, reduction)
            )
        return work_of(futures, outputs)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        parts = [whole.reshape(-1).tensor_split(self._size) for whole in inputs]
        return self.reduce_scatter(outputs, parts, opts)

    # Each byte has one giver.

    def broadcast(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        root = opts.rootRank if opts else 0
        parts = (Part(tensors), Part()) if self._rank == root else (Part(), Part(tensors))
        signature = f"broadcast of {_values(tensors)} from rank {root}"
        return work_of([self.calls.start(signature, size_of(tensors), *parts)], tensors)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        futures = [self._all_gather(*pair) for pair in zip(outputs, inputs, strict=True)]
        return work_of(futures, [tensor for parts in outputs for tensor in parts])

    def allgather_coalesced(
        self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return self.allgather(list(zip(*by_rank, strict=True)), inputs)

    def all_gather_single(self, whole: Tensor, own: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([whole], [own])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        parts = [whole.view(-1).tensor_split(self._size) for whole in outputs]
        return work_of(
            [self._all_gather(*pair) for pair in zip(parts, inputs, strict=True)], outputs
        )

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> dist.Work:
        (own,), parts = inputs, outputs[0] if outputs else ()
        signature = f"gather of {_values(parts or [own] * self._size)} to rank {opts.rootRank}"
        gives = self._own_place(signature, own, parts or [own] * self._size)
        done = self.calls.start(signature, own.nbytes * self._size, gives, Part(parts))
        return work_of([done], parts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> dist.Work:
        (own,), parts = outputs, inputs[0] if inputs else ()
        signature = f"scatter of {_values(parts or [own] * self._size)} from rank {opts.rootRank}"
        wants = self._own_place(signature, own, parts or [own] * self._size)
        done = self.calls.start(signature, own.nbytes * self._size, Part(parts), wants)
        return work_of([done], outputs)

    def barrier(self, opts: Any = None) -> dist.Work:
        return work_of([self.calls.start("barrier", 0, Part(), Part())], [])

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self.calls.within(timeout).start("barrier", 0, Part(), Part()).wait()

    # Between two ranks.

    def send(self, tensors: Tensors, target: int, tag: int = 0) -> dist.Work:
        return work_of([self._pass(f"tag {tag}", self._rank, target, tensors)], tensors)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> dist.Work:
        return work_of([self._pass(f"tag {tag}", source, self._rank, tensors)], tensors)

    def recv_anysource(self, *_: object) -> NoReturn:
        raise ModelError("Rainband's process group has no recv from any source; give recv its src")

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return work_of(self._all_to_all(outputs, inputs), outputs)

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, wanted: list[int], given: list[int], opts: Any = None
    ) -> dist.Work:
        outputs = output.split(wanted) if wanted else output.tensor_split(self._size)
        inputs = whole.split(given) if given else whole.tensor_split(self._size)
        return work_of(self._all_to_all(outputs, inputs), [output])

    # The same under the names that PyTorch has, or had, for some callers.

    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _all_reduce(self, tensor: Tensor, reduction: str) -> Future[None]:
        if tensor.is_sparse and reduction == "SUM":
            return self._sum_sparse(tensor)
        signature, whole = f"all_reduce ({reduction}) of {_values([tensor])}", Part([tensor])
        size = 0 if tensor.is_sparse else tensor.nbytes
        return self.calls.start(signature, size, whole, whole, reduction)

    def _sum_sparse(self, tensor: Tensor) -> Future[None]:
        """It waits, since what each rank gives depends on how many entries the others have."""
        own = tensor.detach().coalesce()
        indices, values = own.indices().T, own.values()
        counts = indices.new_zeros(self._size)
        self._all_gather(counts.split(1), indices.new_tensor([len(values)])).wait()
        sizes = counts.tolist()
        wholes = [part.new_empty(sum(sizes), *part.shape[1:]) for part in (indices, values)]
        for whole, part in zip(wholes, (indices, values), strict=True):
            self._all_gather(whole.split(sizes), part).wait()
        total = torch.sparse_coo_tensor(wholes[0].T, wholes[1], own.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return copy_locally((), ())

    def _all_gather(self, parts: Tensors, own: Tensor) -> Future[None]:
        signature = f"all_gather of {_values(parts)}"
        gives = self._own_place(signature, own, parts)
        return self.calls.start(signature, size_of(parts), gives, Part(parts))

    def _all_to_all(self, outputs: Tensors, inputs: Tensors) -> list[Future[None]]:
        """No rank knows what the others send each other, so each pair has a message of its own."""
        own = self._rank
        futures = [self.calls.start("all_to_all", 0, Part(), Part())]
        for other in (rank for rank in range(self._size) if rank != own):
            futures.append(self._pass("all_to_all", own, other, [inputs[other]]))
            futures.append(self._pass("all_to_all", other, own, [outputs[other]]))
        return [*futures, copy_locally([inputs[own]], [outputs[own]])]

    def _pass(self, name: str, source: int, target: int, tensors: Tensors) -> Future[None]:
        if source == target:
            raise ModelError("Rainband's process group has no send from a rank to itself")
        parts = (Part(tensors), Part()) if self._rank == source else (Part(), Part(tensors))
        signature = f"a message of {size_of(tensors):,} bytes"
        return self.calls.between(name, (source, target)).start(signature, size_of(tensors), *parts)

    def _own_place(self, signature: str, own: Tensor, parts: Tensors) -> Part:
        """Among `parts`, which has one for each rank."""
        fits = len(parts) == self._size and _values([parts[self._rank]]) == _values([own])
        if not fits:
            raise ValueError(f"{signature} has no place for rank {self._rank}'s {_values([own])}")
        return Part([own], size_of(parts[: self._rank]))


def future_of(futures: Sequence[Future[None]], result: Any, tensors: Tensors) -> Future[Any]:
    """One that has the `result` once they are all done. That holds the `tensors`."""
    joined: Future[Any] = Future(devices=list({t.device for t in tensors if t.is_cuda}))
    every = futures[0] if len(futures) == 1 else torch.futures.collect_all(list(futures))
    every.add_done_callback(lambda _: joined.set_result(result))
    return joined


def work_of(futures: Sequence[Future[None]], tensors: Tensors) -> dist.Work:
    work: dist.Work = _create_work_from_future(future_of(futures, list(tensors), tensors))
    return work


def _reduction(opts: Any) -> str:
    return str(opts.reduceOp.op.name) if opts else "SUM"


def _values(tensors: Tensors) -> str:
    """Such as `3 × 1,000 float32`."""
    each = [f"{tensor.numel():,} {name_of(tensor.dtype)}" for tensor in tensors]
    return f"{len(each)} × {each[0]}" if each[1:] and len(set(each)) == 1 else " + ".join(each)
