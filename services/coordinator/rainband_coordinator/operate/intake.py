"""Receives a spec with its code and weights, and checks them. Runs and models start here."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rainband.errors import LimitError, NotFoundError, SpecError, StateError
from rainband.job import bundle
from rainband.spec import RunSpec, limits
from rainband.spec.code import place_in_bundle
from rainband.spec.documents.json_text import parse_json
from rainband.spec.files import check_same_code
from rainband.spec.messages import refuse
from rainband.spec.run import FROM_COORDINATOR, FROM_RUN
from rainband_coordinator.decide.records import Model
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.export import exporting
from rainband_coordinator.store.durable import Draft, link
from rainband_coordinator.store.run_files import FILES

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
    files: dict[str, Path]
    """The bundle, and the weights if there are any."""
    digests: dict[str, str]
    model_name: str = ""

    @classmethod
    def stored_in(cls, folder: Path, spec: RunSpec, digests: dict[str, str]) -> "Package":
        names = ["bundle", "weights"] if spec.weights else ["bundle"]
        return cls(spec, {name: folder / FILES[name] for name in names}, digests)

    @contextmanager
    def storing_in(self, folder: Path) -> Iterator[None]:
        """The folder stays only if the block, which is to tell the database of it, succeeds."""
        folder.mkdir(parents=True)
        try:
            for name, path in self.files.items():
                link(path, folder / FILES[name])
            yield
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise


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
    if spec.project:
        place_in_bundle(spec.code_file, spec.project)  # raises now what every worker would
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
        drafts = {"bundle": code} | ({"weights": weights} if weights.size else {})
        files = {name: draft.path for name, draft in drafts.items()}
        digests = {name: draft.sha256 for name, draft in drafts.items()}
        if model is None:
            await asyncio.to_thread(lambda: bundle.check(code.path.read_bytes()))
            await code.sync()
        else:
            names = ["bundle", "weights"] if as_registered and spec.weights else ["bundle"]
            files |= await _verified_files(coordinator, model, names)
            del digests["bundle"]
            digests |= {name: model.digests[name] for name in names if name in model.digests}
        if spec.weights and "weights" not in files:
            raise _bad_weights(spec.weights, "the file is empty, or was not sent")
        yield Package(spec, files, digests, submission.model_name)


async def _verified_files(
    coordinator: Coordinator, model: Model, names: list[str]
) -> dict[str, Path]:
    folder = coordinator.folder
    files = {name: folder.model(model.id) / FILES[name] for name in names}
    try:
        for name, path in files.items():
            await folder.verifier.check(f"model {model.name}", path, model.digests.get(name))
    finally:  # which would also explain a file that is missing
        if coordinator.database.models.find(model.name).id != model.id:
            raise StateError(f"the model {model.name!r} was replaced meanwhile; try again")
    return files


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
    check_same_code(model.name, model.spec, spec)
    return spec


async def _copy_from_the_cluster(coordinator: Coordinator, weights: str, draft: Draft) -> None:
    try:
        if weights.startswith(FROM_RUN):
            async with exporting(coordinator, weights.removeprefix(FROM_RUN)) as (run, chunks):
                if run.reason:
                    raise StateError(f"{run.reason}. To start from those, export them first")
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
