"""Receives a spec with its code and weights, and checks them. Runs and models start here."""

import asyncio
import shutil
import zipfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from rainband.errors import LimitError, NotFoundError, SpecError, StateError
from rainband.job import bundle, sources
from rainband.job.code_checks import Overrides
from rainband.job.secrets import check_values
from rainband.spec import RunSpec, limits
from rainband.spec.code import names_a_file, place_in_bundle
from rainband.spec.files import check_same_code
from rainband.spec.json_text import parse_json
from rainband.spec.messages import Problem, refuse
from rainband.spec.run import FROM_COORDINATOR, FROM_RUN
from rainband.tensors.weights_file import UNREADABLE, is_unreadable
from rainband_coordinator.decide.records import ACTIVE
from rainband_coordinator.operate.bases import Base, of_model
from rainband_coordinator.operate.checkpoints import run_and_step
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.export import exporting
from rainband_coordinator.operate.inheriting import Bequest, inheriting
from rainband_coordinator.store.durable import Draft, link, make_folder
from rainband_coordinator.store.run_files import FILES

Chunk = tuple[bytes, bytes]
"""More of the bundle, and more of the weights."""

_MOST_PARSED_BYTES = 200_000
"""Of a model file. Parsing holds up everything else."""


@dataclass(frozen=True)
class Submission:
    """What comes before the files."""

    spec_json: str
    """For a registered model or another `Base`, only the keys that differ from its own."""
    weights_size: int | None = 0
    """None where the transport itself notices a file that was cut short."""
    model_name: str = ""
    idempotency_key: str = ""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)

    def secrets_of(self, spec: RunSpec) -> dict[str, str]:
        check_values(names := spec.secrets or [], self.secrets)
        return {name: self.secrets[name] for name in names}


@dataclass(frozen=True)
class Package:
    """A spec, with the files that a run of it needs."""

    spec: RunSpec
    files: dict[str, Path]
    """The bundle, and the weights if there are any."""
    digests: dict[str, str]
    model_name: str = ""
    has_users_code: bool = False
    """It is that of a `Base` which is not trusted."""
    bequest: Bequest | None = None

    @classmethod
    def stored_in(cls, folder: Path, spec: RunSpec, digests: dict[str, str]) -> "Package":
        names = ["bundle", "weights"] if spec.weights else ["bundle"]
        return cls(spec, {name: folder / FILES[name] for name in names}, digests)

    def check_shareable(self, what: str) -> None:
        """Among the runs of a model or a sweep."""
        if self.bequest:
            advice = f"for {what}, use --weights run:{self.spec.continue_from}"
            raise refuse([("continue_from", f"continue_from is for one run; {advice}")])

    @contextmanager
    def storing_in(self, folder: Path) -> Iterator[None]:
        """The folder stays only if the block, which is to tell the database of it, succeeds."""
        make_folder(folder.parent)
        make_folder(folder)
        try:
            for name, path in self.files.items():
                link(path, folder / FILES[name])
            if self.bequest:
                self.bequest.move_to(folder)
            yield
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise


@asynccontextmanager
async def receive(
    coordinator: Coordinator,
    submission: Submission,
    chunks: AsyncIterator[Chunk],
    base: Base | None = None,
) -> AsyncIterator[Package]:
    """The files last as long as the block. `base` takes the place of the submission's model."""
    if base is None and submission.model_name:
        base = of_model(coordinator, coordinator.database.models.find(submission.model_name))
    spec = _read_spec(submission, base)
    limits.check_numbers(spec.to_dict())
    if spec.project:
        place_in_bundle(spec.code_file, spec.project)  # raises now what every worker would
    for name in filter(names_a_file, spec.requires or ()):
        raise refuse([("requires", f"only a command can read {name}; list its packages instead")])
    folder, check = coordinator.folder, coordinator.room.check
    async with AsyncExitStack() as stack:
        code, weights = (stack.enter_context(folder.draft(check)) for _ in range(2))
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
        as_in_base = base and not weights.size and spec.weights == base.spec.weights
        bequest = None
        if spec.continue_from:
            bequest = await stack.enter_async_context(inheriting(coordinator, spec, weights))
            spec, as_in_base = bequest.applied_to(spec), False
        elif not as_in_base:
            await _copy_from_the_cluster(coordinator, spec.weights or "", weights)
        await weights.sync()
        drafts = {"bundle": code} | ({"weights": weights} if weights.size else {})
        files = {name: draft.path for name, draft in drafts.items()}
        digests = {name: draft.sha256 for name, draft in drafts.items()}
        if base is None:
            await asyncio.to_thread(lambda: bundle.check(code.path.read_bytes()))
            await code.sync()
            await _check_contents(spec, files)
        else:
            names = ["bundle", "weights"] if as_in_base and spec.weights else ["bundle"]
            del digests["bundle"]
            digests |= {name: base.digests[name] for name in names if name in base.digests}
            try:
                files |= {name: await _verified(coordinator, base, name) for name in names}
                await _check_contents(spec, files)
            finally:  # which would also explain a file that is missing
                base.check_still_there()
        has_users_code = base is not None and not base.is_trusted
        model_name = base.model_name if base else ""
        yield Package(spec, files, digests, model_name, has_users_code, bequest)


async def check_weights(
    coordinator: Coordinator, base: Base, weights: str, chunks: AsyncIterator[Chunk]
) -> None:
    """Refuses what `receive` would, for a submission that has other mistakes. It copies nothing."""
    with coordinator.folder.draft(coordinator.room.check) as draft:
        async for _, more in chunks:
            await draft.write(more)
        path = draft.path if draft.size else None
        with _finding(weights):
            if path is None and weights == base.spec.weights:
                path = await _verified(coordinator, base, "weights")
            elif weights.startswith(FROM_COORDINATOR):
                path = coordinator.weights_folder.find(weights.removeprefix(FROM_COORDINATOR))
            elif weights.startswith(FROM_RUN):
                run, step = run_and_step(coordinator, weights.removeprefix(FROM_RUN))
                if run.state not in ACTIVE:  # one that is training would save them first
                    async with exporting(coordinator, run.id, step):
                        pass
                return
        if problems := await _weights_problems(weights, path):
            raise refuse(problems)


async def overrides_in(bundle_file: Path, spec: RunSpec) -> Overrides:
    """Code that cannot be read here is left to the workers, whose Python may be newer."""
    name = place_in_bundle(spec.code_file, spec.project)

    def read() -> bytes:
        with zipfile.ZipFile(bundle_file) as archive, archive.open(str(name)) as file:
            return file.read(_MOST_PARSED_BYTES + 1)

    with suppress(Exception):  # zips and the parser have many kinds of their own
        if len(source := await asyncio.to_thread(read)) <= _MOST_PARSED_BYTES:
            return Overrides.of(sources.parse(name, source), not spec.model)
    return Overrides()


async def _check_contents(spec: RunSpec, files: dict[str, Path]) -> None:
    problems = (await overrides_in(files["bundle"], spec)).problems(dict(spec.solver))
    if spec.weights:
        problems += await _weights_problems(spec.weights, files.get("weights"))
    if problems:
        raise refuse(problems)


async def _weights_problems(weights: str, path: Path | None) -> list[Problem]:
    if path is None:
        return [_bad_weights(weights, "the file is empty, or was not sent")]
    if await asyncio.to_thread(is_unreadable, path):
        return [("weights", f"{PurePosixPath(weights).name} {UNREADABLE}")]
    return []


async def _verified(coordinator: Coordinator, base: Base, name: str) -> Path:
    owner, path = f"{base.kind} {base.name}", base.folder / FILES[name]
    await coordinator.folder.verifier.check(owner, path, base.digests.get(name))
    return path


def _read_spec(submission: Submission, base: Base | None) -> RunSpec:
    limits.check_spec_size(submission.spec_json)
    if base is None:
        if not submission.spec_json:
            raise SpecError("a submission must open with its header")
        return RunSpec.from_json(submission.spec_json)
    changes = parse_json(submission.spec_json or "{}")
    if not isinstance(changes, dict):
        raise SpecError('the changes to a model\'s spec must be an object, such as {"epochs": 3}')
    spec = base.spec.replace(changes)
    check_same_code(base.name, base.spec, spec)
    return spec


async def _copy_from_the_cluster(coordinator: Coordinator, weights: str, draft: Draft) -> None:
    with _finding(weights):
        if weights.startswith(FROM_RUN):
            run, step = run_and_step(coordinator, weights.removeprefix(FROM_RUN))
            async with exporting(coordinator, run.id, step) as (run, chunks):
                if run.reason:
                    raise StateError(f"{run.reason}. To start from those, export them first")
                async for chunk in chunks:
                    await draft.write(chunk)
        elif weights.startswith(FROM_COORDINATOR):
            await draft.copy(
                coordinator.weights_folder.find(weights.removeprefix(FROM_COORDINATOR))
            )


@contextmanager
def _finding(weights: str) -> Iterator[None]:
    try:
        yield
    except (NotFoundError, StateError) as error:
        raise refuse([_bad_weights(weights, str(error))]) from None


def _bad_weights(weights: str, fault: str) -> Problem:
    return "weights", f"weights is {weights}; {fault}"
