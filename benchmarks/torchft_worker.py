"""One worker of torchft's fault-tolerant all-reduce or streaming DiLoCo, tuned like the others.

`torchft_peer.py` runs it, with the Python of torchft's own environment.
"""

import json
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from pathlib import Path

import journal
import peers
import torch
import torch.distributed as dist
import torchft
import workload
from torchft.checkpointing.pg_transport import PGTransport
from torchft.local_sgd import DiLoCo

# As short as an all-reduce of about a second allows, in case a survivor has to wait it out.
_COLLECTIVE_TIMEOUT = timedelta(seconds=2)
_DILOCO_TIMEOUT = timedelta(seconds=60)


def train(job: peers.Job, min_workers: int, lighthouse: str, rank: int, address: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    is_diloco = job.peer == "torchft-diloco"
    model, optimizer = peers.prepare(job.params)

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(_DILOCO_TIMEOUT if is_diloco else _COLLECTIVE_TIMEOUT)
    manager = torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=min_workers,
        rank=0,  # each worker is a replica group of its own
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"worker-{rank}",
        hostname=address,
        # The default one dials the machine's name, which leads nowhere from a namespace.
        checkpoint_transport=PGTransport(group, timedelta(seconds=60), torch.device("cpu")),
        init_sync=False,  # the seed has made the weights alike
        use_async_quorum=not is_diloco,
    )
    batches = peers.batches(job, rank)
    _await_others(job, rank)
    if is_diloco:
        _diloco(job, manager, model, optimizer, batches)
    else:
        _all_reduce(job, manager, group, model, optimizer, batches)


def _diloco(
    job: peers.Job,
    manager: torchft.Manager,
    model: torch.nn.Sequential,
    optimizer: torch.optim.Optimizer,
    batches: Iterator[list[torch.Tensor]],
) -> None:
    """Two fragments of about one size, each with the longest delay that torchft allows.

    They travel as float32, since its quantization needs a GPU.
    """
    period, fragments = job.params["sync_freq"], [model[:2], model[2:]]
    outer = [torch.optim.SGD(each.parameters(), 0.7, 0.9, nesterov=True) for each in fragments]
    settings = {"fragment_sync_delay": period // 2 - 1, "fragment_update_alpha": 0.5}
    clip_norm = workload.recipe(job.params).clip_norm
    with DiLoCo(manager, fragments, optimizer, outer, period, use_bucketization=True, **settings):
        for batch in islice(batches, job.steps):
            optimizer.zero_grad()
            workload.compute_loss(model, batch, job.params).backward()
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm, foreach=True)
            optimizer.step()
    if manager.current_step() != job.steps // (period // 2):
        raise RuntimeError(f"only {manager.current_step()} exchanges were committed")


def _all_reduce(
    job: peers.Job,
    manager: torchft.Manager,
    group: torchft.ProcessGroupGloo,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterator[list[torch.Tensor]],
) -> None:
    scratch, clip_norm = job.params["scratch"], workload.recipe(job.params).clip_norm
    gradient = _flat_gradient(model)
    while (step := manager.current_step()) < job.steps:
        manager.start_quorum()
        gradient.zero_()
        journal.note(scratch, "batch", step)
        workload.compute_loss(model, next(batches), job.params).backward()
        # Not torchft's DDP wrapper: in 0.2.0 that fails an assertion when gloo loses a peer.
        manager.allreduce(gradient).wait()
        if manager.errored():
            group.abort()  # closes the ring, so that the next worker need not time out
        if manager.should_commit():
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm, foreach=True)
            optimizer.step()
            journal.note(scratch, "step", manager.current_step() - 1)


def _flat_gradient(model: torch.nn.Module) -> torch.Tensor:
    """Makes each `grad` a view of it, as DDP's bucket views are."""
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat


def _await_others(job: peers.Job, rank: int) -> None:
    """Otherwise the first to be ready would form a quorum without the last."""
    store = dist.FileStore(str(Path(job.params["scratch"], "rendezvous")))
    store.set(str(rank), "")
    store.wait([str(other) for other in range(job.workers)])


if __name__ == "__main__":
    peer, params, steps, workers, least, lighthouse, rank, address = sys.argv[1:]
    job = peers.Job(peer, json.loads(params), int(steps), 0, local_workers=int(workers))
    train(job, int(least), lighthouse, int(rank), address)
    os._exit(0)  # gloo's own shutdown sometimes hangs
