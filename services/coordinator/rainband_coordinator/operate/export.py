"""A run's weights as they are now: its result, or its checkpoint's byte ranges in one file."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from io import BufferedReader
from pathlib import Path

from rainband.errors import StateError
from rainband.rpc.channels import CHUNK_BYTES
from rainband.tensors import wire
from rainband.tensors.tensorfile import Index, encode_header, read_index, shortfall
from rainband.tensors.weights_file import plain_name
from rainband.v1.run_pb2 import Blueprint, TensorSpec
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Event, Run, State
from rainband_coordinator.operate.checkpoints import check_has_checkpoints, checkpoint_at
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.store.checkpoints import Opened
from rainband_coordinator.store.integrity import DamagedError
from rainband_coordinator.store.run_files import RunFiles

Range = tuple[int, int, int]
"""A file descriptor, an offset and a size."""

_SAVE_SECONDS = 90.0


@asynccontextmanager
async def exporting(
    coordinator: Coordinator, reference: str, step: int | None = None
) -> AsyncIterator[tuple[Run, AsyncIterator[bytes]]]:
    """Gives `model.safetensors` in chunks, and the run with the progress that it belongs to.

    Its `reason` is empty unless a damaged checkpoint has given way to an older one, which the one
    at a given `step` never does.
    """
    life = coordinator.find(reference)
    check_has_checkpoints(life.run)
    if step is None:
        await bring_up_to_date(coordinator, life)
    run, files = life.run, coordinator.folder.files(life.run)
    names = files.restorable() if step is None else [checkpoint_at(coordinator, run, step).name]
    if run.result and run.state not in ACTIVE and step is None:
        async with files.open("result") as result:
            yield run, read_whole(result)
        return
    if not names or (blueprint := coordinator.blueprint(run)) is None:
        raise StateError(f"{run.name} has no trained weights yet")
    async with AsyncExitStack() as stack:
        opened, sources, damage = await _newest_whole(stack, files, names, blueprint)
        try:
            origin = (await stack.enter_async_context(files.open("origin"))).fileno()
            frozen = {origin: _index(origin)}
        except DamagedError:
            if blueprint.frozen_checksum or blueprint.frozen_bytes:
                raise
            frozen = {}  # it held nothing that the checkpoint does not
        progress = opened.checkpoint.progress
        if not progress.total_steps:  # it was inherited
            progress = opened.checkpoint.at_length(run.progress.total_steps).progress
        is_earlier = run.state == State.COMPLETED and progress.steps < run.progress.steps
        state = State.STOPPED if is_earlier else run.state
        run = run.model_copy(update={"progress": progress, "reason": "", "state": state})
        if damage:
            run.reason = f"{damage}; these are the older weights of step {progress.steps:,}"
            run.state = State.STOPPED if run.state == State.COMPLETED else run.state
            notice = Event(run.id, "notice", f"export: {run.reason}", step=life.run.progress.steps)
            coordinator.record(life.run, events=[notice])
        yield run, off_the_loop(_join(blueprint, sources, frozen))


def has_weights(run: Run) -> bool:
    """Whether `exporting` would find trained ones, or could have the shards save them."""
    if run.saved is None:
        return False
    return bool(run.saved.progress.steps or (run.shards and run.progress.steps))


async def _newest_whole(
    stack: AsyncExitStack, files: RunFiles, names: Sequence[str], blueprint: Blueprint
) -> tuple[Opened, dict[int, Index], DamagedError | None]:
    """Also gives its files' indexes by descriptor, and what is wrong with the newest, if it is."""
    damage = []
    shapes = {f"{plane}/{spec.name}": spec.shape for plane, spec in _trained(blueprint)}
    for name in names:
        try:
            opened = await stack.enter_async_context(files.open_checkpoint(name))
            sources = {file.fileno(): _index(file.fileno()) for file in opened.files}
            if fault := shortfall(list(sources.values()), shapes):
                raise DamagedError(files.owner, Path(opened.files[0].name).parent, fault)
        except DamagedError as error:
            damage.append(error)
        else:
            return opened, sources, next(iter(damage), None)
    raise damage[0]


async def bring_up_to_date(coordinator: Coordinator, life: Lifecycle) -> None:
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


def _trained(blueprint: Blueprint) -> list[tuple[str, TensorSpec]]:
    """What every checkpoint has, each with its plane."""
    weights = [(wire.WEIGHTS, spec) for spec in (*blueprint.parameters, *blueprint.tables)]
    return weights + [(wire.BUFFERS, spec) for spec in blueprint.buffers]


def _join(
    blueprint: Blueprint, shards: dict[int, Index], origin: dict[int, Index]
) -> Iterator[bytes]:
    tensors: list[tuple[str, str, Sequence[int]]] = []
    ranges: dict[str, list[Range]] = {}
    for plane, spec in _trained(blueprint):
        tensors.append((spec.name, spec.dtype, spec.shape))
        ranges[spec.name] = [
            (fd, entry.offset, entry.size)
            for fd, index in shards.items()
            if (entry := index.entries.get(f"{plane}/{spec.name}"))
        ]
    # A checkpoint has those frozen tensors that have changed, such as an average.
    for fd, index in (shards | origin).items():
        for key, entry in index.entries.items():
            plane, _, name = key.partition("/")
            if plane in (wire.FROZEN, wire.AMENDMENTS) and not (
                name in ranges or name == wire.KEPT
            ):
                tensors.append((name, entry.dtype, entry.shape))
                ranges[name] = [(fd, entry.offset, entry.size)]
    # safetensors notes tied tensors the same way: each alias with the name that is stored.
    aliases = {plain_name(alias): plain_name(name) for alias, name in blueprint.aliases.items()}
    exported = [(plain_name(name), dtype, shape) for name, dtype, shape in tensors]
    header, order = encode_header(exported, aliases | {"format": "pt"})
    ranges = {plain_name(name): each for name, each in ranges.items()}
    yield header
    yield from read_ranges(each for name in order for each in ranges[name])


def _index(fd: int) -> Index:
    return read_index(lambda offset, size: os.pread(fd, size, offset))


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


def read_whole(file: BufferedReader) -> AsyncIterator[bytes]:
    return off_the_loop(read_ranges([(file.fileno(), 0, os.fstat(file.fileno()).st_size)]))


async def off_the_loop(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Takes each chunk in a thread, since it comes from the disk."""
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk
