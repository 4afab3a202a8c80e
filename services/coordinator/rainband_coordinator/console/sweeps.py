"""The pages of sweeps."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from aiohttp import web

from rainband.errors import RainbandError, SpecError
from rainband_coordinator.console.rendering import (
    fields_of,
    page,
    see_other,
    status_of,
    viewer,
    whole_number,
)
from rainband_coordinator.console.runs import MOST_COMPARED
from rainband_coordinator.console.troubles import troubles
from rainband_coordinator.decide.trials import Trial
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.sweeps import operations

_PAGE = 100
Columns = Mapping[str, Callable[[Trial], object]]


class SweepPages:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._sweeps = coordinator.database.sweeps

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/sweeps", self._list),
            web.get("/sweeps/{sweep}", self._show),
            web.post("/sweeps/{sweep}", self._steer),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        shown = _shown(request)
        found = self._sweeps.newest(shown + 1)
        sweeps = []
        for sweep in found[:shown]:
            sweeps.append(operations.standings(self._coordinator, sweep))
            await asyncio.sleep(0)  # each may have thousands of trials to read
        return await page("sweeps", sweeps=sweeps, more=_more(request, len(found)))

    async def _show(
        self, request: web.Request, refusal: RainbandError | None = None
    ) -> web.Response:
        sweep = self._sweeps.find(request.match_info["sweep"])
        standings = operations.standings(self._coordinator, sweep)
        goal = sweep.spec.settings.goal
        keys = sorted({key for trial in standings.trials for key in trial.values})
        columns: dict[str, Callable[[Trial], object]] = {
            "trial": lambda trial: trial.number,
            "state": lambda trial: "waiting" if trial.is_waiting else trial.state,
            "score": lambda trial: trial.score(goal.metric),
            "progress": lambda trial: trial.progress.steps,
            "time": lambda trial: trial.progress.seconds or None,
        }
        for key in keys:
            columns[key] = _reader_of(key)
        order = request.query.get("sort") or ("-score" if goal.maximizes else "score")
        trials = _sorted(standings.trials, columns, order)
        kept = [trial.run_id for trial in standings.trials if trial.run_id and not trial.deleted]
        return await page(
            "sweep",
            status_of(refusal) if refusal else 200,
            refusal=refusal,
            troubles=troubles(self._coordinator.cluster, kept),
            standings=standings,
            goal=goal,
            keys=keys,
            order=order,
            sort_link=partial(_sort_link, request, order),
            may_steer=viewer().may_change(sweep.owner),
            trials=trials[: _shown(request)],
            more=_more(request, len(trials)),
            leaders=kept[:MOST_COMPARED],
        )

    async def _steer(self, request: web.Request) -> web.Response:
        fields = await fields_of(request)
        sweep = self._sweeps.find(request.match_info["sweep"])
        number = whole_number(fields["trial"], "trial") if "trial" in fields else None
        verb = fields.get("verb")
        try:
            if verb == "stop" or (verb == "skip" and number is not None):
                operations.stop(self._coordinator, viewer(), sweep.id, number, verb == "skip")
            elif verb == "restart" and number is not None:
                operations.restart(self._coordinator, viewer(), sweep.id, number)
            else:
                raise SpecError("verb must be stop, or else skip or restart with a trial")
        except RainbandError as error:
            return await self._show(request, error)
        return see_other(f"/sweeps/{sweep.id}?{request.rel_url.raw_query_string}".rstrip("?"))


def _reader_of(key: str) -> Callable[[Trial], object]:
    return lambda trial: trial.values.get(key)


def _sorted(trials: Sequence[Trial], columns: Columns, order: str) -> list[Trial]:
    """`order` is a column, after a minus for descending. Empty cells come last either way."""
    if (read := columns.get(order.removeprefix("-"))) is None:
        raise SpecError(f"the trials cannot be sorted by {order!r}")

    def place(trial: Trial) -> tuple[float, str]:
        value = read(trial)
        return (value, "") if isinstance(value, int | float) else (math.inf, str(value))

    filled = [trial for trial in trials if read(trial) is not None]
    filled.sort(key=place, reverse=order.startswith("-"))
    return filled + [trial for trial in trials if read(trial) is None]


def _sort_link(request: web.Request, order: str, column: str) -> object:
    return request.rel_url.update_query(sort=f"-{column}" if order == column else column)


def _shown(request: web.Request) -> int:
    return whole_number(request.query.get("rows", str(_PAGE)), "rows") or _PAGE


def _more(request: web.Request, count: int) -> object:
    """The link to a longer table, if there are more rows."""
    shown = _shown(request)
    return request.rel_url.update_query(rows=5 * shown) if count > shown else None
