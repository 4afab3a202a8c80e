"""Receives a spec with its code and weights, and checks them. Runs and models start here."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from rainband.errors import LimitError, NotFoundError, SpecError, StateError
from rainband.job import bundle
from rainband.spec import RunSpec, limits
from rainband.spec.documents.json_text import parse_json
from rainband.spec.messages import refuse
from rainband.spec.run import FROM_COORDINATOR, FROM_RUN
from rainband_coordinator.decide.records import Model
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.export import exporting
from rainband_coordinator.store.durable import Draft, link

Chunk = tuple[bytes, bytes]
"""More of the bundle, and more of the weights."""


@dataclass(frozen=True)
class Submission:
    """What comes before the files."""

    spec_json: str
    """For a registered model, only the keys that differ from its own."""
    weights_size: int | None = 0
    """None where the transport itself notices a file that was cut short."""
    model_name: str = ""
    idempotency_key: str = ""


@dataclass(frozen=True)
class Package:
    """A spec, with the files that a run of it needs."""

    spec: RunSpec
    bundle: Path
    weights: Path | None
    model_name: str = ""

    @classmethod
    def stored_in(cls, folder: Path, spec: RunSpec) -> "Package":
        return cls(spec, folder / "bundle.zip", folder / "weights" if spec.weights else None)

    def store_in(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        target = self.stored_in(folder, self.spec)
        link(self.bundle, target.bundle)
        if self.weights and target.weights:
            link(self.weights, target.weights)


@asynccontextmanager
async def receive(
    coordinator: Coordinator, submission: Submission, chunks: AsyncIterator[Chunk]
) -> AsyncIterator[Package]:
    """The files last as long as the block."""
    model = (
        coordinator.database.models.find(submission.model_name) if submission.model_name else None
    )
    spec = _read_spec(submission, model)
    limits.check_numbers(spec.to_dict())
    with coordinator.folder.draft() as code, coordinator.folder.draft() as weights:
        async for more_code, more_weights in chunks:
            await code.write(more_code)
            await weights.write(more_weights)
            if code.size > limits.MAX_BUNDLE_BYTES:
                raise LimitError(
                    f"the bundle is over the limit of {limits.MAX_BUNDLE_BYTES:,} bytes"
                )
        is_whole = submission.weights_size in (None, weights.size)
        if not is_whole or (weights.size and not spec.weights_file):
            raise SpecError("the file that `weights` names did not arrive whole")
        as_registered = model and not weights.size and spec.weights == model.spec.weights
        if not as_registered:
            await _copy_from_the_cluster(coordinator, spec.weights or "", weights)
        await weights.sync()
        bundle_path, weights_path = code.path, weights.path if weights.size else None
        if model is None:
            await asyncio.to_thread(lambda: bundle.check(code.path.read_bytes()))
            await code.sync()
        else:
            if coordinator.database.models.find(model.name).id != model.id:
                raise StateError(f"the model {model.name!r} was replaced meanwhile; try again")
            own = Package.stored_in(coordinator.folder.model(model.id), model.spec)
            bundle_path = own.bundle
            if as_registered:
                weights_path = own.weights
        if spec.weights and weights_path is None:
            raise _bad_weights(spec.weights, "the file is empty, or was not sent")
        yield Package(spec, bundle_path, weights_path, submission.model_name)


def _read_spec(submission: Submission, model: Model | None) -> RunSpec:
    limits.check_spec_size(submission.spec_json)
    if model is None:
        if not submission.spec_json:
            raise SpecError("a submission must open with its header")
        return RunSpec.from_json(submission.spec_json)
    changes = parse_json(submission.spec_json or "{}")
    if not isinstance(changes, dict):
        raise SpecError('the changes to a model\'s spec must be an object, such as {"epochs": 3}')
    spec = model.spec.replace(changes)
    if spec.model != model.spec.model:
        raise SpecError(f"a run of {model.name} has that model's code, so it cannot set model")
    return spec


async def _copy_from_the_cluster(coordinator: Coordinator, weights: str, draft: Draft) -> None:
    try:
        if weights.startswith(FROM_RUN):
            async with exporting(coordinator, weights.removeprefix(FROM_RUN)) as (_, chunks):
                async for chunk in chunks:
                    await draft.write(chunk)
        elif weights.startswith(FROM_COORDINATOR):
            await draft.copy(
                coordinator.weights_folder.find(weights.removeprefix(FROM_COORDINATOR))
            )
    except (NotFoundError, StateError) as error:
        raise _bad_weights(weights, str(error)) from None


def _bad_weights(weights: str, fault: str) -> SpecError:
    return refuse([("weights", f"weights is {weights}; {fault}")])
