"""What Rainband is measured against: PyTorch workers of one thread each, tuned.

They get a fused optimizer, batches by one indexing operation, and the allocator settings of
Rainband's own trainers.
"""

import math
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import timing
import torch
import torch.distributed as dist
import workload
from links import Host, enter
from torch import nn
from torch.distributed import rpc
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

from rainband.node.machine import ask_for_huge_pages, keep_freed_memory

_MOST_SECONDS = 900
_CONNECTIONS = 4
"""Between two ranks of gloo, which cannot fill a fast link with one. Elsewhere four are
no slower."""
Step = Callable[[list[torch.Tensor]], None]

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["peers", "torch._dynamo"])


@dataclass(frozen=True)
class Job:
    peer: str
    """`limit`, `ddp`, `ddp-fp16`, `averager` or `rpc`; `torchft_peer` runs those of torchft."""
    params: dict
    steps: int
    warmup: int
    hosts: tuple[Host, ...] = ()
    """One for each worker. With none, there are `local_workers` on this one."""
    local_workers: int = 2
    to_accuracy: bool = False
    """Follow a cosine schedule, and report the test accuracy in place of the speed."""
    stretches: int = 1
    """The steps after the warm-up are timed in so many parts."""

    @property
    def workers(self) -> int:
        return len(self.hosts) or self.local_workers

    def speeds(self, finished: Iterable[float]) -> list[float]:
        """Samples a second in each stretch, from the moment at which each batch was done."""
        points = timing.of_batches(finished, self.workers, workload.recipe(self.params).batch_size)
        return timing.speeds(points, self.warmup, self.stretches)


def run(job: Job) -> float:
    """Samples a second after the warm-up."""
    return measure(job)[0]


def measure(job: Job) -> list[float]:
    """Samples a second in each stretch."""
    ask_for_huge_pages()
    count = job.workers + (job.peer == "rpc")
    results, taken = CONTEXT.SimpleQueue(), CONTEXT.Value("i", 0)
    start = CONTEXT.Barrier(job.workers)
    processes = [
        CONTEXT.Process(target=_process, args=(job, rank, start, taken, results))
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    await_all(processes, job.peer)
    if job.to_accuracy:
        return [results.get()]
    return job.speeds(moment for _ in range(job.workers) for moment in results.get())


def await_all(processes: list[BaseProcess], peer: str) -> None:
    """One that fails ends the others, which would wait for it."""
    running = {process.sentinel: process for process in processes}
    try:
        while running:
            ended = [running.pop(each) for each in wait(list(running), _MOST_SECONDS)]
            for process in ended:
                process.join()
            if not ended or any(process.exitcode for process in ended):
                raise RuntimeError(f"the peer {peer} failed")
    finally:
        for process in running.values():
            process.kill()
            process.join()


def _process(job: Job, rank: int, start, taken, results) -> None:
    warnings.filterwarnings("ignore", "You are using a Backend")  # from inside torch's RPC
    if job.hosts:
        enter(job.hosts[rank])
    os.environ["TP_SOCKET_IFNAME"] = interface = "eth0" if job.hosts else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = ",".join([interface] * _CONNECTIONS)
    if on_gpu := job.params.get("gpu"):
        torch.cuda.set_device(rank % torch.cuda.device_count())
    model, optimizer = prepare(job.params)
    rendezvous = f"file://{Path(job.params['scratch']) / 'rendezvous'}"
    if job.peer == "rpc":
        _Server.instance = _Server(model, optimizer)
        options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous)
        rpc.init_rpc(
            f"rank{rank}", rank=rank, world_size=job.workers + 1, rpc_backend_options=options
        )
    elif job.peer != "limit":
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=job.workers)
    if rank < job.workers:
        step, finished = make_step(job, model, optimizer), []
        marks = timing.marks(job.warmup, job.steps, job.stretches)
        start.wait()
        for batch in batches(job, rank):
            if job.peer == "rpc":  # no barrier, so a fast worker takes more of the batches
                with taken.get_lock():
                    number, taken.value = taken.value // job.workers, taken.value + 1
            else:
                number = len(finished)
            if number >= job.steps:
                break
            if job.to_accuracy:
                factor = (1 + math.cos(math.pi * number / job.steps)) / 2
                optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
            step(batch)
            if on_gpu and number + 1 in marks:  # in between, it may run ahead
                torch.cuda.synchronize()
            finished.append(time.monotonic())
        results.put(workload.accuracy(model, job.params) if job.to_accuracy else finished)
    if job.peer == "rpc":
        rpc.shutdown()
    else:
        start.wait()
        os._exit(0)  # gloo's own shutdown sometimes hangs


def prepare(params: dict) -> tuple[nn.Module, torch.optim.Optimizer]:
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = workload.build_model(params).to("cuda" if params.get("gpu") else "cpu")
    recipe = workload.recipe(params)
    kind = getattr(torch.optim, recipe.optimizer)
    return model, kind(model.parameters(), **recipe.settings, fused=True)


def batches(job: Job, rank: int) -> Iterator[list[torch.Tensor]]:
    tensors = workload.train_data(job.params).tensors
    generator = torch.Generator().manual_seed(0)
    while True:
        order = torch.randperm(len(tensors[0]), generator=generator)
        for rows in order.split(workload.recipe(job.params).batch_size)[rank :: job.workers]:
            yield [tensor.index_select(0, rows) for tensor in tensors]


def make_step(job: Job, model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    parameters, network = list(model.parameters()), model
    clip_norm = workload.recipe(job.params).clip_norm
    device, is_bf16 = parameters[0].device.type, workload.recipe(job.params).precision == "bf16"
    averager = PeriodicModelAverager(period=8) if job.peer == "averager" else None
    if job.peer.startswith("ddp"):
        # The seed has made the weights alike, and BatchNorm trains without the others' statistics.
        warnings.filterwarnings("ignore", "`broadcast_buffers`")  # older releases lack its new name
        network = DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False, init_sync=False
        )
        if job.peer == "ddp-fp16":
            network.register_comm_hook(None, fp16_compress_hook)

    def step(batch: list[torch.Tensor]) -> None:
        if job.params.get("gpu"):
            batch = [tensor.pin_memory().cuda(non_blocking=True) for tensor in batch]
        with torch.autocast(device, torch.bfloat16, enabled=is_bf16):
            loss = workload.compute_loss(network, batch, job.params)
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(parameters, clip_norm, foreach=True)
        if job.peer == "rpc":
            gradients = [parameter.grad for parameter in parameters]
            fresh = rpc.rpc_sync(f"rank{job.workers}", _push_and_pull, (gradients,))
            for parameter, weights in zip(parameters, fresh, strict=True):
                parameter.data = weights
        else:
            optimizer.step()
        if averager:
            averager.average_parameters(parameters)
        optimizer.zero_grad()

    return step


class _Server:
    instance: "_Server"

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.parameters, self.optimizer = list(model.parameters()), optimizer
        self.lock = threading.Lock()


def _push_and_pull(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """The weights are sent after the lock is let go, which spares a copy and may mix versions."""
    server = _Server.instance
    with server.lock:
        for parameter, gradient in zip(server.parameters, gradients, strict=True):
            parameter.grad = gradient
        server.optimizer.step()
    return [parameter.data for parameter in server.parameters]
