"""The New Training page, which starts a run from a registered model or from another run."""

import asyncio
import hashlib
import itertools
import json
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from pathlib import PurePath

from aiohttp import BodyPartReader, web

from rainband.errors import LimitError, RainbandError, SpecError
from rainband.rpc.channels import CHUNK_BYTES
from rainband.spec import limits
from rainband.spec.messages import Problem, refuse
from rainband.spec.modes import MODES
from rainband.spec.run import FROM_COORDINATOR, FROM_RUN
from rainband_coordinator.console.form import UPLOAD, Form
from rainband_coordinator.console.form_checkpoint import checkpoint_mistakes
from rainband_coordinator.console.form_secrets import SECRET, secret_mistakes, take_secrets
from rainband_coordinator.console.rendering import fields_of, page, see_other, status_of, viewer
from rainband_coordinator.console.starting_points import StartingPoint, starting_point
from rainband_coordinator.decide.records import Run
from rainband_coordinator.operate import intake, operations
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.intake import Chunk, Submission
from rainband_coordinator.store.database.runs import Selection
from rainband_coordinator.store.run_files import FILES

_OFFERED_WEIGHTS = 100


class NewTraining:
    """The form of one request."""

    def __init__(self, coordinator: Coordinator, point: StartingPoint, form: Form) -> None:
        self._coordinator, self._point, self._form = coordinator, point, form
        self._base, self._earlier = point.base, point.earlier

    @classmethod
    async def asked_for(cls, coordinator: Coordinator, query: Mapping[str, str]) -> "NewTraining":
        point = starting_point(coordinator, query)
        base = point.base
        overrides = await intake.overrides_in(base.folder / FILES["bundle"], base.spec)
        return cls(coordinator, point, Form(base.spec, overrides))

    async def show(self) -> web.Response:
        given = {"name": self._free_name(self._earlier)} if self._earlier else {}
        return await self._page(given, {}, [])

    async def start(self, request: web.Request) -> web.Response:
        given, upload = await _read_up_to_the_file(request)
        values = take_secrets(given)
        if upload:
            given[UPLOAD] = PurePath(upload.filename or "").name
        else:
            given.pop(UPLOAD, None)
        changes, problems = self._form.read(given)
        if not problems:
            problems += checkpoint_mistakes(self._coordinator, self._base.spec.replace(changes))
        problems += secret_mistakes(self._form.secrets(changes), values)
        try:
            if not problems:
                run = await self._submit(changes, given.get("nonce", ""), values, upload)
                return see_other(f"/runs/{run.id}")
            weights = changes.get("weights", self._base.spec.weights)
            if isinstance(weights, str) and "weights" not in dict(problems):
                await intake.check_weights(self._coordinator, self._base, weights, _chunks(upload))
            status = 400
        except RainbandError as error:
            status = 400 if problems else status_of(error)
            problems += getattr(error, "problems", [("", str(error))])
        await request.release()  # a browser reads no answer until it has sent everything
        try:
            operations.check_name_is_free(self._coordinator, str(changes.get("name") or ""))
        except RainbandError as error:
            problems = [("name", str(error)), *(p for p in problems if p[1] != str(error))]
        return await self._page(given, changes, problems, status)

    async def _submit(
        self,
        changes: Mapping[str, object],
        nonce: str,
        values: Mapping[str, str],
        upload: BodyPartReader | None,
    ) -> Run:
        # A double click makes one run, but going back and changing something makes another.
        # The key is stored, so no secret is part of it: one could be guessed from its hash.
        key = hashlib.sha256(json.dumps([nonce or secrets.token_hex(), changes]).encode())
        submission = Submission(
            json.dumps(changes), None, idempotency_key=key.hexdigest(), secrets=values
        )
        return await operations.submit(
            self._coordinator, viewer(), submission, _chunks(upload), self._base
        )

    def _free_name(self, earlier: Run) -> str:
        """Not merely the next number, which a sweep may want for its next trial."""
        ending = "-again" if self._point.step is None else "-continued"
        first = re.sub(rf"{ending}(-\d+)?$", "", earlier.name)[:180] + ending
        names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
        return next(name for name in names if not self._coordinator.database.runs.named(name))

    async def _page(
        self,
        given: Mapping[str, str],
        changes: Mapping[str, object],
        problems: list[Problem],
        status: int = 200,
    ) -> web.Response:
        return await page(
            "new",
            status,
            base=self._base,
            earlier=self._earlier,
            point=self._point,
            secrets={name: SECRET + name for name in self._form.secrets(changes)},
            form=self._form,
            summaries={name: kind.__doc__ for name, kind in MODES.items()},
            offers=await self._offers(given.get("weights", "")),
            given=given,
            errors=self._form.place(problems, given),
            nonce=given.get("nonce") or secrets.token_hex(),
        )

    async def _offers(self, chosen: str) -> dict[str, dict[str, str]]:
        """Starting weights other than the base's own: by heading, each value's label."""
        coordinator, own = self._coordinator, self._base.spec.weights
        runs = [self._earlier] if self._earlier else []
        if model := self._base.model_name:
            which = Selection(model=model)
            runs += operations.list_runs(coordinator, which, "", _OFFERED_WEIGHTS)[0]
        files = await asyncio.to_thread(coordinator.weights_folder.names, _OFFERED_WEIGHTS)
        trained = (run for run in runs if run.progress.steps and not run.gang)
        offers = {
            "Runs of this model": {FROM_RUN + r.id: r.name for r in trained},
            "Files on the coordinator": {FROM_COORDINATOR + name: name for name in files},
        }
        if chosen and not any(chosen in group for group in offers.values()):
            offers["Chosen before"] = {chosen: chosen}
        for group in offers.values():
            group.pop(own or "", None)
        return offers


async def _read_up_to_the_file(
    request: web.Request,
) -> tuple[dict[str, str], BodyPartReader | None]:
    """The file is the form's last field, so that it can go to the disk as it arrives."""
    if request.content_type != "multipart/form-data":
        return await fields_of(request), None
    fields: dict[str, str] = {}
    room = limits.MAX_SPEC_BYTES
    try:
        parts = await request.multipart()
        while isinstance(part := await parts.next(), BodyPartReader):
            if part.filename:
                return fields, part
            value = bytearray()
            while not part.at_eof() and len(value) <= room:
                value += await part.read_chunk()
            if (room := room - len(value) - 100) < 0:  # an empty field takes room too
                raise LimitError(f"the form is over the limit of {limits.MAX_SPEC_BYTES:,} bytes")
            fields[part.name or ""] = value.decode()
    except ValueError:
        raise SpecError("the form did not arrive in a shape that can be read") from None
    return fields, None


async def _chunks(upload: BodyPartReader | None) -> AsyncIterator[Chunk]:
    try:
        while upload and not upload.at_eof():
            yield b"", await upload.read_chunk(CHUNK_BYTES)
    except ValueError:
        raise refuse([("weights", "the file did not arrive whole")]) from None
