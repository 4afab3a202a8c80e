"""A run's weights as they are now: its checkpoint's byte ranges, joined into one file."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager

from rainband.errors import StateError
from rainband.rpc.channels import CHUNK_BYTES
from rainband.tensors import wire
from rainband.tensors.tensorfile import Entry, encode_header, read_index
from rainband.v1.run_pb2 import Blueprint
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Run
from rainband_coordinator.operate.coordinator import Coordinator

Range = tuple[int, int, int]
"""A file descriptor, an offset and a size."""

_SAVE_SECONDS = 90.0


@asynccontextmanager
async def exporting(
    coordinator: Coordinator, reference: str
) -> AsyncIterator[tuple[Run, AsyncIterator[bytes]]]:
    """Gives `model.safetensors` in chunks, and the run with the progress that it belongs to."""
    life = coordinator.find(reference)
    await _bring_up_to_date(coordinator, life)
    run, folder = life.run, coordinator.folder
    saved, blueprint = run.saved, coordinator.blueprint(run)
    if saved is None or blueprint is None or not saved.name:
        raise StateError(f"{run.name} has no trained weights yet")
    with (
        folder.checkpoints(run.id).open(saved.name) as opened,
        folder.file(run.id, "origin").open("rb") as origin,
    ):
        await asyncio.to_thread(opened.verify)
        chunks = _join(blueprint, origin.fileno(), [file.fileno() for file in opened.files])
        yield run.model_copy(update={"progress": saved.progress}), off_the_loop(chunks)


async def _bring_up_to_date(coordinator: Coordinator, life: Lifecycle) -> None:
    run, step = life.run, life.run.progress.steps

    def is_behind() -> bool:
        return bool(run.shards and run.saved and run.saved.progress.steps < step)

    if not is_behind():
        return
    life.want_checkpoint()
    coordinator.settle()
    try:
        async with asyncio.timeout(_SAVE_SECONDS):
            while is_behind() and life.save_step:
                await coordinator.progressed.next.wait()
    except TimeoutError:
        raise StateError(
            f"{run.name} was not saved within {_SAVE_SECONDS:.0f} s; pause it, and export it then"
        ) from None


def _join(blueprint: Blueprint, origin: int, shards: Sequence[int]) -> Iterator[bytes]:
    sources = {fd: _entries(fd) for fd in shards}
    tensors: list[tuple[str, str, Sequence[int]]] = []
    ranges: dict[str, list[Range]] = {}
    for plane, specs in (
        (wire.WEIGHTS, blueprint.parameters),
        (wire.WEIGHTS, blueprint.tables),
        (wire.BUFFERS, blueprint.buffers),
    ):
        for spec in specs:
            tensors.append((spec.name, spec.dtype, spec.shape))
            ranges[spec.name] = [
                (fd, entry.offset, entry.size)
                for fd, entries in sources.items()
                if (entry := entries.get(f"{plane}/{spec.name}"))
            ]
    # A checkpoint has those frozen tensors that have changed, such as an average.
    for fd, entries in (*sources.items(), (origin, _entries(origin))):
        for key, entry in entries.items():
            plane, _, name = key.partition("/")
            if plane in (wire.FROZEN, wire.AMENDMENTS) and name not in ranges:
                tensors.append((name, entry.dtype, entry.shape))
                ranges[name] = [(fd, entry.offset, entry.size)]
    # safetensors notes tied tensors the same way: each alias with the name that is stored.
    header, order = encode_header(tensors, {**blueprint.aliases, "format": "pt"})
    yield header
    yield from read_ranges(each for name in order for each in ranges[name])


def _entries(fd: int) -> dict[str, Entry]:
    return read_index(lambda offset, size: os.pread(fd, size, offset)).entries


def read_ranges(ranges: Iterable[Range]) -> Iterator[bytes]:
    """Back to back, in chunks. A range stops early at the end of its file."""
    pending = bytearray()
    for fd, offset, size in ranges:
        while data := os.pread(fd, min(size, CHUNK_BYTES - len(pending)), offset):
            pending += data
            offset, size = offset + len(data), size - len(data)
            if len(pending) == CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    if pending:
        yield bytes(pending)


async def off_the_loop(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Takes each chunk in a thread, since it comes from the disk."""
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk
