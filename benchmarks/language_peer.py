"""DistributedDataParallel on `language_model.py`, tuned like the other peers."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from itertools import chain, islice, repeat
from typing import NamedTuple

import language_model
import torch
import torch.distributed as dist
from links import Host, enter
from torch.nn.parallel import DistributedDataParallel

from rainband.node.machine import keep_freed_memory

WARMUP_STEPS = 5
_MOST_SECONDS = 900


class Outcome(NamedTuple):
    held_out_loss: float
    step_seconds: float
    """After the warm-up."""


def train(steps: int, seed: int, hosts: Sequence[Host | None]) -> Outcome:
    """One worker on each host. None is this one."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, context.Pool(len(hosts)) as pool:
        ranks = [(rank, hosts, steps, seed, scratch) for rank in range(len(hosts))]
        return pool.starmap_async(_work, ranks, chunksize=1).get(_MOST_SECONDS)[0]


def _work(rank: int, hosts: Sequence[Host | None], steps: int, seed: int, scratch: str) -> Outcome:
    if host := hosts[rank]:
        enter(host)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if host else "lo"
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=len(hosts))
    model = language_model.build_model({})
    network = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = language_model.build_optimizer(model, {})
    scheduler = language_model.build_scheduler(optimizer, steps)
    text, finished = language_model.passages(held_out=False), []
    epochs = (
        order.split(language_model.BATCH_SIZE) for order in map(torch.randperm, repeat(len(text)))
    )
    for rows in islice(chain.from_iterable(epochs), rank, steps * len(hosts), len(hosts)):
        language_model.compute_loss(network, [text[rows]]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        finished.append(time.monotonic())
    timed = finished[WARMUP_STEPS - 1 :]
    with torch.no_grad():
        loss = language_model.compute_loss(model, [language_model.passages(held_out=True)])
    return Outcome(loss.item(), (timed[-1] - timed[0]) / (len(timed) - 1))
