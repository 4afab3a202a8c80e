"""Descends a parabola, and leaves where it has got to in a file."""

import argparse
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import rainband

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.25)
parser.add_argument("--silent", action="store_true", help="Log nothing.")
parser.add_argument("--gate", type=Path, help="After its steps, it waits for this file.")
parser.add_argument("--fail", action="store_true")
args = parser.parse_args()

signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that its last files count
dist.init_process_group("gloo")
rank, place = dist.get_rank(), Path("place.txt")
x = torch.tensor(float(place.read_text()) if place.exists() else 16.0, requires_grad=True)
optimizer = torch.optim.SGD([x], lr=args.lr)
print(f"rank {rank} begins at {x:g}")
for _ in range(4):
    optimizer.zero_grad()
    (loss := x**2).backward()
    dist.all_reduce(x.grad, dist.ReduceOp.AVG)
    optimizer.step()
    if not args.silent:
        rainband.log(loss=loss, distance=x.abs())
if rank == 0:
    place.write_text(f"{x:g}")
dist.barrier()
print(f"rank {rank} has saved")
while args.gate and not args.gate.exists():
    time.sleep(0.01)
if args.fail and rank == 1:
    raise ValueError("no good")
dist.barrier()
