"""The pages of runs: the list, one run, and several on one chart."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from itertools import chain
from urllib.parse import quote

from aiohttp import web

from rainband.errors import NotFoundError, RainbandError, SpecError, StateError
from rainband.records import LOG_KINDS, Event, RunInfo
from rainband.reports.run_report import (
    check_has_rank,
    is_for_rank,
    link_figures,
    log_line,
    weights_step,
)
from rainband.rpc import decode
from rainband.stats import activities_of, bottleneck
from rainband_coordinator.console import compare, timeline
from rainband_coordinator.console.charts import charts
from rainband_coordinator.console.checkpoint_lists import CheckpointLists
from rainband_coordinator.console.curves import Curves
from rainband_coordinator.console.form_secrets import SECRET, take_secrets
from rainband_coordinator.console.rendering import (
    fields_of,
    page,
    see_other,
    status_of,
    viewer,
    whole_number,
)
from rainband_coordinator.console.starting_points import continued_run, newer_model
from rainband_coordinator.console.troubles import troubles
from rainband_coordinator.decide import steering
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Run, State
from rainband_coordinator.operate import operations, returned
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.export import exporting, has_weights, read_whole
from rainband_coordinator.serve import messages
from rainband_coordinator.serve.descriptions import describe
from rainband_coordinator.store.database.history import Stored
from rainband_coordinator.store.database.runs import Selection
from rainband_coordinator.sweeps.operations import stop_once

MOST_COMPARED = 8
_PAGE = 50
_LOG_LINES = 200
_GOALS = {
    "pause": [State.PAUSED],
    "resume": [*ACTIVE, State.COMPLETED],
    "stop": [State.STOPPED],
    "skip": [State.STOPPED],
}


class RunPages:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._history = coordinator.database.history
        self._curves = Curves(self._history)
        self._bundles = compare.Bundles(coordinator.folder)
        self._checkpoints = CheckpointLists(coordinator)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/runs", self._list),
            web.get("/compare", self._compare),
            web.get("/deleted", self._deleted),
            web.get("/runs/{run}", self._show),
            web.post("/runs/{run}", self._steer),
            web.get("/runs/{run}/log", self._whole_log),
            web.get("/runs/{run}/weights", self._download, allow_head=False),
            web.get("/runs/{run}/checkpoints", self._all_checkpoints),
            web.get("/runs/{run}/files", self._all_files),
            web.get("/runs/{run}/file", self._download_file, allow_head=False),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        state = request.query.get("state", "")
        which = Selection([each for each in State if each == state])
        return await page(
            "runs",
            200,
            **listing(self._coordinator, which, request),
            states=list(State),
            state=state if which.states else "",
        )

    async def _deleted(self, request: web.Request) -> web.Response:
        """Which of these ticked runs are no more."""
        deleted = []
        for run_id in request.query.getall("run", []):
            try:
                self._coordinator.find(run_id)
            except NotFoundError:
                deleted.append(run_id)
        return web.json_response(deleted)

    async def _compare(self, request: web.Request) -> web.Response:
        wanted = list(dict.fromkeys(request.query.getall("run", [])))
        if not 0 < len(wanted) <= MOST_COMPARED:
            raise SpecError(f"tick from 1 to {MOST_COMPARED} runs to compare them")
        found, missing = {}, []
        for reference in wanted:
            try:
                run = self._coordinator.find(reference).run
                found[run.id] = run
            except NotFoundError as error:
                missing.append(error)
        if not (runs := list(found.values())):
            raise missing[0]
        listings = [await self._bundles.listing(run) for run in runs]
        return await page(
            "compare",
            charts=charts([(run.name, await self._curves.of(run.id)) for run in runs]),
            runs=[_info(self._coordinator, run) for run in runs],
            missing=missing,
            keys=compare.spec_differences(runs) | compare.weights_differences(runs),
            code=compare.code_differences(listings),
            unread=[run.name for run, own in zip(runs, listings, strict=True) if own is None],
        )

    async def _show(
        self, request: web.Request, refusal: RainbandError | None = None
    ) -> web.Response:
        run_id = self._coordinator.find(request.match_info["run"]).run.id
        series = await self._curves.of(run_id)
        files, damage = await returned.list_files(self._coordinator, run_id)
        run = self._coordinator.find(run_id).run
        info = _info(self._coordinator, run)
        moves = (each for own in self._history.events(run.id, 0, timeline.KINDS) for each in own)
        rank = _rank_asked_for(request, info)
        return await page(
            "run",
            status_of(refusal) if refusal else 200,
            refusal=refusal,
            run=info,
            intent=run.intent,
            awaits_evaluation=run.awaits_evaluation,
            has_model=bool(self._coordinator.database.models.of_run(run.id)),
            has_newer_code=bool(newer_model(self._coordinator, run)),
            checkpoints=self._checkpoints.of(run),
            continued=continued_run(self._coordinator, run),
            missing_secrets={name: SECRET + name for name in _awaited_secrets(run)},
            has_weights=has_weights(run),
            weights_step=weights_step(info),
            speed=self._curves.recent_speed(run.id, run.progress) if info.is_active else None,
            charts=charts([(run.name, series)]),
            stays=timeline.stays(moves, time.time()),
            activities=activities_of(info.spec),
            bottleneck=info.stats and bottleneck(info.stats, info.spec),
            links={
                worker.name: link_figures(worker)
                for worker in (info.stats.workers if info.stats else ())
                if worker.link_rate is not None
            },
            rank=rank,
            lines=self._newest_lines(run.id, rank),
            spec_json=run.spec_json,
            files=files,
            damage=damage,
        )

    async def _steer(self, request: web.Request) -> web.Response:
        fields = await fields_of(request)
        reference, verb = request.match_info["run"], fields.get("verb", "")
        changes: dict[str, Callable[[Lifecycle], None]] = {
            "pause": steering.pause,
            "resume": steering.resume,
            "stop": stop_once,
            "skip": steering.stop,
            "scale": lambda life: steering.scale(
                life, whole_number(fields.get("workers", ""), "workers")
            ),
        }
        try:
            run = self._coordinator.find(reference).run
        except NotFoundError:
            if verb == "delete" and "seen" in fields:
                return see_other("/runs")
            raise
        try:
            if verb == "delete":
                await operations.delete(self._coordinator, viewer(), run.id)
                return see_other("/runs")
            if verb == "supply":
                self._supply(run, take_secrets(fields))
            elif verb in changes:
                operations.steer(self._coordinator, viewer(), run.id, changes[verb])
            else:
                raise SpecError(f"verb must be one of {', '.join(changes)}, supply and delete")
        except RainbandError as error:
            # It has got there since the page was drawn, as by the first half of a double click.
            is_done = (
                run.state in _GOALS.get(verb, ()) and fields.get("seen", run.state) != run.state
            )
            if not (is_done and isinstance(error, StateError)):
                return await self._show(request, error)
        return see_other(f"/runs/{run.id}")

    def _supply(self, run: Run, values: dict[str, str]) -> None:
        """It must not resume a run that has been paused since the page was drawn."""
        viewer().check_owns(run)
        if run.state not in ACTIVE or run.is_ending:
            raise StateError(f"{run.name} is not training any more; resume it first")
        if not values:
            raise SpecError("no secret was given a value")
        operations.resume(self._coordinator, viewer(), run.id, None, None, values)

    async def _whole_log(self, request: web.Request) -> web.StreamResponse:
        run = self._coordinator.find(request.match_info["run"]).run
        rank = _rank_asked_for(request, _info(self._coordinator, run))
        response = web.StreamResponse(headers={"Content-Type": "text/plain; charset=utf-8"})
        await response.prepare(request)
        with suppress(ConnectionError):
            for own in self._log(run.id, 0, rank):
                await response.write("".join(f"{text}\n" for _, text in map(_line, own)).encode())
                await asyncio.sleep(0)
        return response

    async def _download(self, request: web.Request) -> web.StreamResponse:
        step = whole_number(request.query["step"], "step") if "step" in request.query else None
        async with exporting(self._coordinator, request.match_info["run"], step) as (run, chunks):
            name = f"{run.name}-step-{weights_step(_info(self._coordinator, run))}.safetensors"
            return await _attachment(request, name, chunks)

    async def _download_file(self, request: web.Request) -> web.StreamResponse:
        run, name = request.match_info["run"], request.query.get("name", "")
        async with returned.opening_file(self._coordinator, run, name) as (_, reader):
            return await _attachment(request, name.rpartition("/")[2], read_whole(reader))

    async def _all_checkpoints(self, request: web.Request) -> web.Response:
        run = self._coordinator.find(request.match_info["run"]).run
        return await page(
            "checkpoints",
            run=_info(self._coordinator, run),
            checkpoints=self._checkpoints.of(run),
            has_newer_code=bool(newer_model(self._coordinator, run)),
        )

    async def _all_files(self, request: web.Request) -> web.Response:
        run = self._coordinator.find(request.match_info["run"]).run
        files, damage = await returned.list_files(self._coordinator, run.id)
        return await page("files", run=_info(self._coordinator, run), files=files, damage=damage)

    def _newest_lines(self, run: str, rank: int | None) -> list[tuple[Event, str]]:
        """A quiet rank's may be anywhere in the log."""
        after = self._history.start_of_tail(run, LOG_KINDS, _LOG_LINES) if rank is None else 0
        newest = deque(chain.from_iterable(self._log(run, after, rank)), _LOG_LINES)
        return list(map(_line, newest))

    def _log(self, run: str, after: int, rank: int | None) -> Iterator[list[Stored]]:
        for own in self._history.events(run, after, LOG_KINDS):
            yield [stored for stored in own if is_for_rank(stored.event.text, rank)]


def _awaited_secrets(run: Run) -> list[str]:
    return run.missing_secrets if run.state in ACTIVE and not run.is_ending else []


def _line(stored: Stored) -> tuple[Event, str]:
    event = decode.event(messages.encode_event(stored))
    return event, log_line(event)


def _rank_asked_for(request: web.Request, run: RunInfo) -> int | None:
    if "rank" not in request.query:
        return None
    check_has_rank(run, rank := whole_number(request.query["rank"], "rank"))
    return rank


async def _attachment(
    request: web.Request, name: str, chunks: AsyncIterator[bytes]
) -> web.StreamResponse:
    """Never shown in the browser, where a run's HTML could pass for the console's own."""
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    response = web.StreamResponse(
        headers={"Content-Disposition": disposition, "Content-Type": "application/octet-stream"}
    )
    await response.prepare(request)
    try:
        async for chunk in chunks:
            await response.write(chunk)
    except OSError:
        if request.transport:  # or a file that was cut short would look whole
            request.transport.abort()
    return response


def listing(coordinator: Coordinator, which: Selection, request: web.Request) -> dict[str, object]:
    """What the table of runs needs."""
    runs, token = operations.list_runs(coordinator, which, request.query.get("page", ""), _PAGE)
    older = request.rel_url.update_query(page=token) if token else None
    return {
        "runs": [_info(coordinator, run) for run in runs],
        "older": older,
        "troubles": troubles(coordinator.cluster, (run.id for run in runs)),
    }


def _info(coordinator: Coordinator, run: Run) -> RunInfo:
    """As the SDK would give it."""
    return decode.run_info(describe(coordinator, run))
