"""Receives the first worker's model, the shards' checkpoint files, and the lead's result."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from functools import partial

from rainband.errors import RainbandError, SpecError, StateError
from rainband.rpc import decode
from rainband.v1 import node_pb2 as pb
from rainband_coordinator.decide import generations
from rainband_coordinator.decide.callers import Caller
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Failure, Result
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.description import accept_description
from rainband_coordinator.serve import messages
from rainband_coordinator.serve.serving import storage_error
from rainband_coordinator.serve.stats import note_stats
from rainband_coordinator.store.checkpoints import Receipt
from rainband_coordinator.store.durable import Draft, write_small


async def receive(
    coordinator: Coordinator, caller: Caller, requests: AsyncIterator[pb.UploadRequest]
) -> None:
    header = (await anext(requests, pb.UploadRequest())).header
    if not header.WhichOneof("file"):
        raise SpecError("an upload must open with its header")
    caller.check_serves(header.run_id)
    life = coordinator.find(header.run_id)
    _check_wanted(life, header)
    room = coordinator.room
    try:
        with coordinator.folder.draft(lambda size, _: room.check_checkpoint(life, size)) as draft:
            await _fill(coordinator, life, draft, requests)
            _check_wanted(life, header)  # again, since the run may have moved on meanwhile
            if header.HasField("description"):
                await _describe(coordinator, life, header, draft)
            elif header.HasField("conclusion"):
                await _conclude(coordinator, life, header, draft)
            else:
                await _add_part(coordinator, life, header.part, draft)
    except OSError as error:
        if life.run.state in ACTIVE:
            kept = life.run.saved.progress.steps if life.run.saved else 0
            message = f"{storage_error(error)}; the checkpoint at step {kept:,} is kept"
            life.fail(Failure(message=f"cannot save a checkpoint: {message}"))
        raise
    except RainbandError:
        raise
    except Exception as error:
        coordinator.fail(life, "take in an upload", error)
        raise StateError(f"{life.run.name} has failed") from None
    finally:
        coordinator.settle()


async def _fill(
    coordinator: Coordinator,
    life: Lifecycle,
    draft: Draft,
    requests: AsyncIterator[pb.UploadRequest],
) -> None:
    room, whole, arrived = coordinator.room, False, 0
    try:
        async for request in requests:
            if room.is_tight(life, size := len(request.data)):
                await _give_up_older(coordinator, life)
            await draft.write(request.data)
            room.note_arrived(life.run, size)
            arrived, whole = arrived + size, request.WhichOneof("piece") == "end"
    finally:
        if not whole:
            room.note_arrived(life.run, -arrived)
    if not whole:
        raise StateError("the upload broke off")
    await draft.sync()


async def _give_up_older(coordinator: Coordinator, life: Lifecycle) -> None:
    """Makes room for a checkpoint, at the cost of those that the run could only fall back on."""
    run, checkpoints = life.run, coordinator.folder.files(life.run).checkpoints
    if life.dirty:  # the database may still point at an older one
        coordinator.settle()
    needed = min((each.name for each in (run.saved, run.sound) if each), default="")
    if not life.dirty and (older := [name for name in checkpoints.names() if name < needed]):
        life.tell("notice", "the coordinator's disk is nearly full, so older checkpoints make way")
        for name in older:
            await coordinator.folder.in_order(checkpoints.remove, name)
        coordinator.room.recount(run)


def _check_wanted(life: Lifecycle, header: pb.UploadHeader) -> None:
    run, part = life.run, header.part
    generation = part.generation or header.conclusion.generation
    if header.HasField("description"):
        if header.description.seat != life.describing_seat:
            raise StateError(
                f"seat {header.description.seat} is not the one to describe {run.name}"
            )
    elif not life.is_current(generation) or part.shard >= len(run.shards):
        raise StateError(f"generation {generation} of {run.name} has ended")


async def _describe(
    coordinator: Coordinator, life: Lifecycle, header: pb.UploadHeader, draft: Draft
) -> None:
    files = coordinator.folder.files(life.run)
    if heritage := life.run.heritage:
        header.description.blueprint.computes_order = heritage.computes_order
    blueprint = header.description.blueprint.SerializeToString()

    def keep() -> None:
        write_small(files.path("blueprint"), blueprint)
        draft.keep(files.path("origin"))

    await coordinator.folder.in_order(keep)
    _check_wanted(life, header)  # another first worker's files will have replaced these
    life.run.digests["blueprint"] = hashlib.sha256(blueprint).hexdigest()
    accept_description(coordinator.cluster, life, header.description, draft.sha256)


async def _conclude(
    coordinator: Coordinator, life: Lifecycle, header: pb.UploadHeader, draft: Draft
) -> None:
    run, conclusion = life.run, header.conclusion
    path, run.result = coordinator.folder.files(run).path("result"), None
    if conclusion.HasField("failure"):
        life.give_up(messages.decode_failure(conclusion.failure, conclusion.failure.node))
    elif draft.size:
        await coordinator.folder.in_order(draft.keep, path)
        _check_wanted(life, header)
        run.result = Result(sha256=draft.sha256, eval=dict(sorted(conclusion.eval.items())))
    else:
        await coordinator.folder.in_order(partial(path.unlink, missing_ok=True))
    life.dirty = True


async def _add_part(
    coordinator: Coordinator, life: Lifecycle, part: pb.CheckpointPart, draft: Draft
) -> None:
    run = life.run
    receipt = Receipt(
        size=draft.size,
        sha256=draft.sha256,
        last=part.last,
        complete=part.complete,
        stopped=part.stopped,
    )
    if part.HasField("stats"):
        note_stats(run, part.shard, part.stats)
    if part.shard == 0:
        receipt.progress = messages.decode_progress(part.progress)
        coordinator.record(run, map(decode.point, part.points))
    checkpoints = coordinator.folder.files(run).checkpoints
    place = (
        part.generation,
        part.commit,
        part.shard,
        1 if run.spec.mode.workers_step else len(run.shards),
    )
    whole = await coordinator.folder.in_order(checkpoints.add_part, *place, draft, receipt)
    if whole and life.is_current(part.generation):
        checkpoint, first = whole
        generations.checkpointed(
            life, checkpoint, part.commit, first.last, first.complete, first.stopped
        )
        coordinator.room.recount(run, is_whole=True)
        coordinator.settle()
        if not life.dirty:  # or else the database still points at an older one
            keep = run.spec.checkpoint.keep + bool(run.sound)
            # After its last checkpoint a shard is dismissed, and may hang up before this begins.
            await asyncio.shield(coordinator.folder.in_order(checkpoints.prune, keep))
            coordinator.room.recount(run)
