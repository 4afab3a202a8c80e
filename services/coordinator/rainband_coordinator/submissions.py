"""Receives a run from a client, checks it, and queues it."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from pathlib import PurePath

from rainband import bundle, limits
from rainband.errors import LimitError, SpecError, StateError
from rainband.spec import RunSpec
from rainband.v1 import control_pb2 as pb
from rainband_coordinator.coordinator import Coordinator
from rainband_coordinator.lifecycle import Lifecycle
from rainband_coordinator.records import Run


async def receive(coordinator: Coordinator, requests: AsyncIterator[pb.SubmitRunRequest]) -> Run:
    header = (await anext(requests, pb.SubmitRunRequest())).header
    if not header.spec_json:
        raise SpecError("a submission must open with its header")
    if len(header.spec_json.encode()) > limits.MAX_SPEC_BYTES:
        raise LimitError(f"the spec is over the limit of {limits.MAX_SPEC_BYTES:,} bytes")
    spec = RunSpec.from_json(header.spec_json)
    folder, database = coordinator.folder, coordinator.database
    with folder.draft() as code, folder.draft() as weights:
        async for request in requests:
            await code.write(request.bundle)
            await weights.write(request.weights)
            if code.size > limits.MAX_BUNDLE_BYTES:
                raise LimitError(
                    f"the bundle is over the limit of {limits.MAX_BUNDLE_BYTES:,} bytes"
                )
        if weights.size != header.weights_size or bool(spec.weights) != bool(weights.size):
            raise SpecError("the file that `weights` names is empty, or did not arrive whole")
        await asyncio.to_thread(lambda: bundle.check(code.path.read_bytes()))
        await code.sync()
        await weights.sync()
        # Nothing is awaited from here on, so two tries of one submission cannot both pass.
        if earlier := database.submitted_with(header.idempotency_key):
            return coordinator.find(earlier.id).run
        run_id = secrets.token_hex(6)
        name = spec.name or f"{PurePath(spec.model).stem}-{run_id[:6]}"
        if database.named(name):
            raise StateError(f"there is already a run named {name!r}; choose another --name")
        run = Run(id=run_id, name=name, spec_json=spec.to_json(), submitted_at=time.time())
        folder.run(run_id).mkdir(parents=True)
        code.keep(folder.file(run_id, "bundle"))
        if weights.size:
            weights.keep(folder.file(run_id, "weights"))
        with database.transaction():
            database.add_run(run, header.idempotency_key)
    coordinator.adopt(Lifecycle(run))
    return run
