"""Joins a checkpoint's files into one `model.safetensors`, by copying byte ranges."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from rainband import wire
from rainband.net import CHUNK_BYTES
from rainband.tensorfile import encode_header, read_index
from rainband.v1.run_pb2 import Blueprint

Range = tuple[int, int, int]
"""A file descriptor, an offset and a size."""


def join_model(blueprint: Blueprint, origin: Path, files: Sequence[Path]) -> Iterator[bytes]:
    with ExitStack() as stack:
        sources = {}
        for path in {origin, *files}:
            fd = stack.enter_context(path.open("rb")).fileno()
            index = read_index(lambda offset, size, fd=fd: os.pread(fd, size, offset))  # type: ignore[misc]
            sources[path] = fd, index.entries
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
                    for fd, entries in (sources[path] for path in files)
                    if (entry := entries.get(f"{plane}/{spec.name}"))
                ]
        fd, entries = sources[origin]
        for key, entry in entries.items():
            plane, _, name = key.partition("/")
            if plane == wire.FROZEN:
                tensors.append((name, entry.dtype, entry.shape))
                ranges[name] = [(fd, entry.offset, entry.size)]
        # safetensors notes tied tensors the same way: each alias with the name that is stored.
        header, order = encode_header(tensors, {**blueprint.aliases, "format": "pt"})
        yield header
        yield from read_ranges(each for name in order for each in ranges[name])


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
