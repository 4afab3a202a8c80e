"""The files that runs send back: the lead worker stores them, and people read them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from io import BufferedReader
from typing import TypeVar

import structlog

from rainband.errors import StateError
from rainband.job.captures import Captured
from rainband.job.returned import PROJECT, History, ReturnedFile
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.store import captures
from rainband_coordinator.store.returned import Returned

log = structlog.get_logger()
T = TypeVar("T")
U = TypeVar("U")


async def list_files(
    coordinator: Coordinator, reference: str
) -> tuple[list[ReturnedFile], list[str]]:
    """Also gives a sentence about each file that can no longer be listed."""
    return await _in_order(
        coordinator,
        reference,
        lambda stored: (_shown(stored), list(map(str, stored.damage.values()))),
    )


async def list_versions(
    coordinator: Coordinator, reference: str
) -> list[tuple[ReturnedFile, History]]:
    return await _in_order(
        coordinator,
        reference,
        lambda stored: [(file, stored.histories[file.name]) for file in _shown(stored)],
    )


async def put_file(
    coordinator: Coordinator,
    reference: str,
    name: str,
    size: int,
    history: History,
    pieces: AsyncIterator[tuple[bytes, str]],
) -> tuple[ReturnedFile, History] | None:
    """Gives what is stored under the name now, which may be a later version, or nothing.

    Each piece is a chunk or, at the end, the SHA-256 of all of them. A failure here is the sender's
    to report, and leaves the run as it is, unless the run has filled the disk.
    """

    def put(stored: Returned) -> tuple[ReturnedFile, History] | None:
        stored.put(name, draft, history)
        return (stored.listing[name], stored.histories[name]) if name in stored.listing else None

    sha256 = ""
    held = await _in_order(coordinator, reference, lambda stored: stored.check_room(name, size))
    life, room = coordinator.find(reference), coordinator.room
    # Nobody asked for a project's files, which may be data that the code has downloaded.
    is_unasked = life.run.spec.project and name.startswith(PROJECT)
    shown = captured.name if (captured := Captured.from_hidden(name)) else f"run.files/{name}"
    take = room.check if is_unasked else partial(room.take, life, shown)
    take(size, held)
    try:
        # Again with each chunk, since others are writing too.
        with coordinator.folder.draft(lambda more, _: take(more, held)) as draft:
            async for data, sha256 in pieces:
                if sha256 or draft.size + len(data) > size:
                    break
                await draft.write(data)
            if (draft.size, draft.sha256) != (size, sha256):
                raise StateError("it did not arrive as it was announced")
            await draft.sync()
            return await _in_order(coordinator, reference, put)
    except OSError as error:
        log.error("cannot store a run's file", run=reference, file=name, why=str(error))
        raise


async def remove_file(
    coordinator: Coordinator, reference: str, name: str, history: History
) -> None:
    await _in_order(coordinator, reference, lambda stored: stored.remove(name, history))


@asynccontextmanager
async def opening_file(
    coordinator: Coordinator, reference: str, name: str
) -> AsyncIterator[tuple[ReturnedFile, BufferedReader]]:
    """Raises DamagedError before it gives a byte of a file that is not what was stored."""
    owner, (file, reader) = await _in_order(
        coordinator, reference, lambda stored: (stored.owner_of(name), stored.open(name))
    )
    with reader:
        await coordinator.folder.verifier.verify(owner, reader, file.sha256)
        yield file, reader


def _shown(stored: Returned) -> list[ReturnedFile]:
    return [file for name, file in stored.listing.items() if not Captured.from_hidden(name)]


async def _in_order(coordinator: Coordinator, reference: str, act: Callable[[Returned], T]) -> T:
    folder, run = coordinator.folder, coordinator.find(reference).run

    def in_order(act: Callable[[Returned], U]) -> Awaitable[U]:
        return folder.in_order(lambda: act(folder.returned(run.id, run.name)))

    if gang := run.gang:
        known = gang.confirmed, gang.starts if gang.start.seats else None

        def sort(stored: Returned) -> None:
            captures.sort_out(stored, *known)
            stored.sorted_out = known

        if await in_order(lambda stored: stored.sorted_out != known):
            if life := coordinator.cluster.runs.get(run.id):
                life.dirty = True  # stored first, so that after a crash the rest follows
                coordinator.settle()
            await in_order(sort)
    return await in_order(act)
