"""Calls every collective, and checks each against what it works out alone."""

import functools
import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

dist.init_process_group("nccl")  # which this machine may not have
rank, size = dist.get_rank(), dist.get_world_size()
RANKS = range(size)
assert (rank, size) == (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
assert dist.get_backend() == "nccl"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LARGE = 300_001  # so that it is spread over the shards, in several chunks


def values(of, count=7, dtype=torch.float32):
    generator = torch.Generator().manual_seed(of)
    return torch.randint(-4, 5, (count,), generator=generator).to(dtype).to(DEVICE)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def empty(count=7):
    return torch.empty(count, device=DEVICE)


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
ARITHMETIC = {ReduceOp.SUM: torch.add, ReduceOp.PRODUCT: torch.mul}
ARITHMETIC |= {ReduceOp.MIN: torch.minimum, ReduceOp.MAX: torch.maximum}
BITWISE = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or}
BITWISE |= {ReduceOp.BXOR: torch.bitwise_xor}

started = []
for dtype in FLOATS + INTEGERS:
    for op, combine in (ARITHMETIC | (BITWISE if dtype in INTEGERS else {})).items():
        own = values(rank, dtype=dtype)
        expected = functools.reduce(combine, (values(r, dtype=dtype) for r in RANKS))
        started.append((dist.all_reduce(own, op, async_op=True), own, expected))
for work, own, expected in reversed(started):
    work.wait()
    same(own, expected)

for dtype in (torch.complex64, torch.float8_e4m3fn):
    dist.all_reduce(own := values(rank, dtype=dtype))
    same(own, sum(values(r) for r in RANKS).to(dtype))
for dtype, rounding in ((torch.float32, None), (torch.int64, "trunc")):
    dist.all_reduce(own := values(rank, dtype=dtype), ReduceOp.AVG)
    same(own, sum(values(r, dtype=dtype) for r in RANKS).div(size, rounding_mode=rounding))

for count in (0, 1, LARGE):
    every = [values(r, count) for r in RANKS]
    dist.all_reduce(own := every[rank].clone())
    same(own, sum(every))
    dist.reduce(own := every[rank].clone(), dst=size - 1)
    same(own, sum(every) if rank == size - 1 else every[rank])
    dist.broadcast(own := every[rank].clone(), src=size - 1)
    same(own, every[-1])
    dist.all_gather(parts := [empty(count) for _ in RANKS], every[rank])
    same(parts, every)
    dist.all_gather_into_tensor(whole := empty(count * size), every[rank])
    same(whole, torch.cat(every))
    dist.gather(every[rank], parts := [empty(count) for _ in RANKS] if rank == 0 else None)
    same(parts, every if rank == 0 else None)
    dist.scatter(own := empty(count), every if rank == 0 else None)
    same(own, every[rank])
    dist.reduce_scatter(own := empty(count), [each * (rank + 1) for each in every])
    same(own, every[rank] * sum(r + 1 for r in RANKS))
    dist.reduce_scatter_tensor(own := empty(count), torch.cat(every))
    same(own, every[rank] * size)
    dist.all_to_all(parts := [empty(count) for _ in RANKS], [each + rank for each in every])
    same(parts, [every[rank] + r for r in RANKS])

# Uneven parts, views, scalars and tensors that autograd knows.
dist.all_gather(parts := [empty(r + 1) for r in RANKS], values(rank, rank + 1))
same(parts, [values(r, r + 1) for r in RANKS])
given, wanted = [r + 1 for r in RANKS], [rank + 1] * size
dist.all_to_all_single(whole := empty(sum(wanted)), values(rank, sum(given)), wanted, given)
same(whole, torch.cat([values(r, sum(given)).split(given)[rank] for r in RANKS]))
matrix = values(rank, 12).view(3, 4)
dist.all_reduce(matrix[:, 1])
same(matrix[:, 1], sum(values(r, 12).view(3, 4)[:, 1] for r in RANKS))
same(matrix[:, 0], values(rank, 12).view(3, 4)[:, 0])
dist.all_reduce(scalar := torch.tensor(rank + 1.0, device=DEVICE))
assert scalar.item() == sum(r + 1 for r in RANKS)
dist.broadcast(parameter := values(rank).requires_grad_(), src=0)
same(parameter.detach(), values(0))
with torch.inference_mode():
    dist.all_reduce(own := values(rank))
    same(own, sum(values(r) for r in RANKS))
dist.all_reduce(sparse := values(rank, 12).view(6, 2).relu().to_sparse(1))
same(sparse.to_dense(), sum(values(r, 12).view(6, 2).relu() for r in RANKS))
same(functional.all_reduce(values(rank), "sum", dist.group.WORLD) + 0, sum(map(values, RANKS)))

dist.all_gather_object(objects := [None] * size, {"rank": rank, "text": "é" * rank})
assert objects == [{"rank": r, "text": "é" * r} for r in RANKS]
dist.broadcast_object_list(objects := [f"from {rank}"], src=size - 1)
assert objects == [f"from {size - 1}"]

if size > 1:
    after, before = (rank + 1) % size, (rank - 1) % size
    ring = [dist.P2POp(dist.isend, values(rank, LARGE), after)]
    ring.append(dist.P2POp(dist.irecv, received := empty(LARGE), before))
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(received, values(before, LARGE))

    # Two groups that overlap, which their ranks call in different orders.
    pair, everyone = dist.new_group([0, size - 1]), dist.new_group(backend="gloo")
    calls = [(everyone, values(rank), list(RANKS))]
    calls += [(pair, values(rank), [0, size - 1])] if rank in (0, size - 1) else []
    calls = calls[::-1] if rank == 0 else calls
    for work in [dist.all_reduce(own, group=group, async_op=True) for group, own, _ in calls]:
        work.wait()
    for _, own, members in calls:
        same(own, sum(map(values, members)))
    dist.monitored_barrier(everyone)

dist.barrier()
dist.destroy_process_group()
dist.init_process_group()
dist.all_reduce(own := values(rank))
same(own, sum(map(values, RANKS)))
print(f"all is as expected on {DEVICE}")
