"""Pages from templates, in which whatever users wrote stays text; and errors as pages."""

import asyncio
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import jinja2
from aiohttp import web
from aiohttp.typedefs import Handler

from rainband import text
from rainband.errors import ForbiddenError, NotFoundError, RainbandError, SpecError
from rainband.reports.run_report import mode_of, scores
from rainband.reports.sweep_report import in_words
from rainband.spec import RunSpec
from rainband_coordinator.console.charts import MOST_CHARTS
from rainband_coordinator.console.form import written
from rainband_coordinator.decide.callers import Caller
from rainband_coordinator.serve.serving import storage_error

_HEADERS = {
    # Even markup that escaped a template could neither run nor load anything.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


_VIEWER: ContextVar[Caller | None] = ContextVar("viewer", default=None)


@contextmanager
def shown_to(caller: Caller | None) -> Iterator[None]:
    """The block handles a request of theirs. Every template has them as `viewer`."""
    before = _VIEWER.set(caller)
    try:
        yield
    finally:
        _VIEWER.reset(before)


def viewer() -> Caller:
    if (caller := _VIEWER.get()) is None:
        raise web.HTTPUnauthorized
    return caller


async def page(template: str, status: int = 200, **values: object) -> web.Response:
    """Made in a thread, so `values` may hold no collection that the coordinator still changes."""
    values["viewer"] = _VIEWER.get()
    html = await asyncio.to_thread(_TEMPLATES.get_template(f"{template}.html").render, values)
    body = html.encode(errors="backslashreplace")  # JSON can carry half a surrogate pair
    return web.Response(body=body, status=status, content_type="text/html", charset="utf-8")


def see_other(path: str) -> web.Response:
    return web.Response(status=303, headers={"Location": path})


async def fields_of(request: web.Request) -> dict[str, str]:
    try:
        posted = await request.post()
    except (ValueError, LookupError):
        raise SpecError("the form did not arrive in a shape that can be read") from None
    return {name: value for name, value in posted.items() if isinstance(value, str)}


def whole_number(value: str, what: str) -> int:
    if not (value.strip().isdecimal() and len(value) < 10):
        raise SpecError(f"{what} must be a whole number, not {text.abridged(value)!r}")
    return int(value)


def status_of(error: RainbandError) -> int:
    known = {NotFoundError: 404, SpecError: 400, ForbiddenError: 403}
    return next((status for kind, status in known.items() if isinstance(error, kind)), 409)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    is_static = request.path.startswith("/static/")
    response.headers["Cache-Control"] = "no-cache" if is_static else "no-store"


@web.middleware
async def explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return await page("error", 404, message="there is no such page")
    except RainbandError as error:
        return await page("error", status_of(error), message=str(error))
    except (OSError, sqlite3.OperationalError) as error:
        return await page("error", 503, message=str(storage_error(error)))


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def _file_size(count: int) -> str:
    if count < 100_000:
        return f"{count / 1e3:.1f} kB" if count >= 1_000 else text.counted(count, "byte")
    return _size(count)


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    for length, unit in ((86_400, "d"), (3_600, "h"), (60, "min")):
        if seconds >= length:
            return f"{seconds // length:,.0f} {unit} ago"
    return "just now"


@lru_cache(maxsize=32)
def _yaml(spec_json: str) -> str:
    return RunSpec.from_json(spec_json).to_yaml()


def _without_controls(value: Any) -> Any:
    """Markup, which is a subclass, has been through here already."""
    return text.printable(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    finalize=_without_controls,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals["most_charts"] = MOST_CHARTS
_TEMPLATES.filters.update(
    ago=_ago,
    counted=text.counted,
    duration=text.duration,
    figure=_figure,
    file_size=_file_size,
    in_words=in_words,
    iso=lambda moment: datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds"),
    measurements=text.measurements,
    mode=mode_of,
    quote=lambda name: quote(name, safe=""),
    scores=scores,
    size=_size,
    written=written,
    yaml=_yaml,
)
