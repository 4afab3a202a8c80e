"""The pages of registered models, and starting a run of one."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import AsyncIterator, Mapping
from pathlib import PurePath

from aiohttp import BodyPartReader, web

from rainband.errors import LimitError, RainbandError, SpecError
from rainband.job.unset import describe
from rainband.rpc.channels import CHUNK_BYTES
from rainband.spec import limits
from rainband.spec.messages import refuse
from rainband.spec.modes import MODES
from rainband.spec.run import FROM_COORDINATOR, FROM_RUN
from rainband_coordinator.console.form import Form
from rainband_coordinator.console.rendering import fields_of, page, see_other, status_of, viewer
from rainband_coordinator.console.runs import listing
from rainband_coordinator.decide.records import Model
from rainband_coordinator.operate import operations
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.intake import Chunk, Submission
from rainband_coordinator.store.database.runs import Selection

_OFFERED_WEIGHTS = 100


class ModelPages:
    """A model is named in the query, since a path could not hold a name such as `..`."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._models = coordinator.database.models

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/models", self._list),
            web.get("/model", self._show),
            web.get("/new", self._new),
            web.post("/new", self._start),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        return await page("models", models=self._models.all())

    async def _show(self, request: web.Request) -> web.Response:
        model = self._models.find(request.query.get("name", ""))
        runs = listing(self._coordinator, Selection(model=model.name), request)
        return await page("model", 200, model=model, spec=describe(model.spec), **runs)

    async def _new(self, request: web.Request) -> web.Response:
        return await self._form(self._models.find(request.query.get("model", "")), {})

    async def _start(self, request: web.Request) -> web.Response:
        model = self._models.find(request.query.get("model", ""))
        given, upload = await _read_up_to_the_file(request)
        name = given.get("name", "").strip()
        is_taken = bool(self._coordinator.database.runs.named(name))
        uploaded = {"weights": f"uploaded/{PurePath(upload.filename or '').name}"} if upload else {}
        try:
            changes = json.dumps(Form(model.spec).changes(given | uploaded))
            # A double click makes one run, but going back and changing something makes another.
            nonce = given.get("nonce") or secrets.token_hex()
            key = hashlib.sha256(json.dumps([nonce, changes]).encode()).hexdigest()
            submission = Submission(changes, None, model.name, key)
            run = await operations.submit(self._coordinator, viewer(), submission, _chunks(upload))
        except RainbandError as error:
            await request.release()  # a browser reads no answer until it has sent everything
            problems = getattr(error, "problems", [("name" if is_taken else "", str(error))])
            return await self._form(model, given, problems, status_of(error))
        return see_other(f"/runs/{run.id}")

    async def _form(
        self,
        model: Model,
        given: Mapping[str, str],
        problems: list[tuple[str, str]] | None = None,
        status: int = 200,
    ) -> web.Response:
        form, which = Form(model.spec), Selection(model=model.name)
        runs, _ = operations.list_runs(self._coordinator, which, "", _OFFERED_WEIGHTS)
        files = await asyncio.to_thread(self._coordinator.weights_folder.names, _OFFERED_WEIGHTS)
        offers = {
            "Runs of this model": {FROM_RUN + r.id: r.name for r in runs if r.progress.steps},
            "Files on the coordinator": {FROM_COORDINATOR + name: name for name in files},
        }
        chosen = given.get("weights") or model.spec.weights
        if chosen != model.spec.weights and not any(chosen in own for own in offers.values()):
            offers["Chosen before"] = {str(chosen): str(chosen)}
        return await page(
            "new",
            status,
            model=model,
            form=form,
            summaries={name: kind.__doc__ for name, kind in MODES.items()},
            offers=offers,
            given=given,
            errors=form.place(problems or [], given),
            nonce=given.get("nonce") or secrets.token_hex(),
        )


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
