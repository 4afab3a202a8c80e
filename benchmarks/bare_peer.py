"""The least that a summing server can cost: sealed sockets, with no ledger and no faults.

Like a real one, it takes each push as fast as it comes, and so holds all of them in memory. Only
the server is measured, so its workers overlap nothing with their computing.
"""

import math
import os
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from queue import SimpleQueue

import peers
import torch
import workload
from bare_wire import Codec, Float32, Int8, Sealed
from links import Host, enter
from torch import Tensor

from rainband.node.machine import ask_for_huge_pages, keep_freed_memory

CODECS: dict[str, type[Codec]] = {"bare": Float32, "bare-int8": Int8}


@dataclass(frozen=True)
class _Plan:
    job: peers.Job
    server: Host
    chunks: int
    keys: list[tuple[bytes, bytes]]
    """For each worker's pushes, and for what comes back to it."""

    def codec(self) -> Codec:
        return CODECS[self.job.peer](self.chunks)

    def seal(self, connection: socket.socket, rank: int) -> list[Sealed]:
        size = CODECS[self.job.peer].chunk_bytes
        return [Sealed(connection, key, size) for key in self.keys[rank]]


def run(job: peers.Job, host: Host) -> None:
    """Trains with the server on that host, and leaves the readings of `server_clock`."""
    ask_for_huge_pages()
    with torch.device("meta"):
        values = sum(each.numel() for each in workload.build_model(job.params).parameters())
    keys = [(secrets.token_bytes(16), secrets.token_bytes(16)) for _ in job.hosts]
    plan = _Plan(job, host, math.ceil(values / CODECS[job.peer].values), keys)
    ports = peers.CONTEXT.SimpleQueue()
    server = peers.CONTEXT.Process(target=_serve, args=(plan, ports))
    server.start()
    plan = replace(plan, job=replace(job, params=job.params | {"server_pid": server.pid}))
    workers = [
        peers.CONTEXT.Process(target=_work, args=(plan, rank, ports)) for rank in range(job.workers)
    ]
    for worker in workers:
        worker.start()
    peers.await_all([server, *workers], job.peer)


def _serve(plan: _Plan, ports: SimpleQueue[int]) -> None:
    enter(plan.server)
    keep_freed_memory()
    torch.set_num_threads(1)
    codec, steps = plan.codec(), plan.job.steps
    arrivals: list[SimpleQueue[Tensor]] = []
    replies = []
    with socket.create_server((plan.server.address, 0)) as listener:
        for _ in range(plan.job.workers):
            ports.put(listener.getsockname()[1])
        for _ in range(plan.job.workers):
            connection, _ = listener.accept()
            pushes, reply = plan.seal(connection, rank=connection.recv(1)[0])
            arrivals.append(SimpleQueue())
            replies.append(reply)
            _in_background(_take, pushes, _room(codec) * steps, arrivals[-1])
    for index, total in list(enumerate(_room(codec))) * steps:
        codec.add(index, [arrived.get() for arrived in arrivals], total)
        for reply in replies:
            reply.send(total)


def _take(pushes: Sealed, chunks: list[Tensor], arrived: SimpleQueue[Tensor]) -> None:
    for chunk in chunks:
        pushes.receive(chunk)
        arrived.put(chunk)


def _work(plan: _Plan, rank: int, ports: SimpleQueue[int]) -> None:
    job, codec = plan.job, plan.codec()
    enter(job.hosts[rank])
    model, optimizer = peers.prepare(job.params)
    gradient = torch.zeros(codec.chunks, codec.values)
    unassigned = gradient.view(-1)
    for parameter in model.parameters():
        parameter.grad = unassigned[: parameter.numel()].view_as(parameter)
        unassigned = unassigned[parameter.numel() :]
    connection = socket.create_connection((plan.server.address, ports.get()))
    connection.sendall(bytes([rank]))
    pushes, replies = plan.seal(connection, rank)
    outgoing, incoming = _room(codec), _room(codec)

    def push() -> None:
        for chunk in outgoing:
            pushes.send(chunk)

    for batch in islice(peers.batches(job, rank), job.steps):
        gradient.zero_()
        (workload.compute_loss(model, batch, job.params) / job.workers).backward()
        for index, chunk in enumerate(outgoing):
            codec.encode(index, gradient[index], chunk)
        pushed = _in_background(push)
        for chunk in incoming:
            replies.receive(chunk)
        pushed.result()
        for chunk, values in zip(incoming, gradient, strict=True):
            codec.decode(chunk, values)
        optimizer.step()


def _room(codec: Codec) -> list[Tensor]:
    """For the whole model's chunks."""
    return list(torch.zeros(codec.chunks, codec.chunk_bytes, dtype=torch.uint8))


def _in_background(work: Callable[..., None], *arguments: object) -> Future[None]:
    """A failure ends the process, which would otherwise wait for chunks that never come."""

    def check(done: Future[None]) -> None:
        if error := done.exception():
            print(repr(error), flush=True)
            os._exit(1)

    future = ThreadPoolExecutor(1).submit(work, *arguments)
    future.add_done_callback(check)
    return future
