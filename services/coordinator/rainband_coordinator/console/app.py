"""The web console: pages that the coordinator makes, from the same operations as gRPC.

Every page is whole HTML, and every action a form. `static/console.js` only keeps a page current.
"""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import structlog
from aiohttp import web

from rainband.errors import RainbandError
from rainband.rpc.address import Address
from rainband.rpc.channels import bind_fault
from rainband.security import Security
from rainband_coordinator.console import rendering
from rainband_coordinator.console.access import Access
from rainband_coordinator.console.models import ModelPages
from rainband_coordinator.console.nodes import NodePages
from rainband_coordinator.console.runs import RunPages
from rainband_coordinator.console.sweeps import SweepPages
from rainband_coordinator.operate.coordinator import Coordinator

log = structlog.get_logger()


def make_app(coordinator: Coordinator) -> web.Application:
    access = Access(coordinator)
    app = web.Application(middlewares=[access.guard, rendering.explain_errors])
    app.on_response_prepare.append(rendering.add_headers)
    app.add_routes([*access.routes(), web.static("/static", Path(__file__).with_name("static"))])
    app.add_routes([web.get("/frame", _frame)])
    for pages in (RunPages, NodePages, SweepPages, ModelPages):
        app.add_routes(pages(coordinator).routes())
    return app


async def _frame(request: web.Request) -> web.Response:
    """A page with nothing in it, from which an open one learns who is signed in."""
    return await rendering.page("frame")


@asynccontextmanager
async def serving_console(
    coordinator: Coordinator, listen: Address, security: Security
) -> AsyncIterator[None]:
    security.check_exposure(listen)
    # No access log, since a link's key would be in it.
    runner = web.AppRunner(make_app(coordinator), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        tls = _tls(security)
        try:
            await web.TCPSite(runner, listen.host, listen.port, ssl_context=tls).start()
        except OSError as error:
            reason = bind_fault(error).lower()
            raise RainbandError(f"cannot serve the console on {listen}: {reason}") from None
        bound = Address(listen.host, runner.addresses[0][1])
        log.info("serving the console", link=f"{'https' if tls else 'http'}://{bound}/")
        yield
    finally:
        await runner.cleanup()


def _tls(security: Security) -> ssl.SSLContext | None:
    if security.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(security.tls_cert, security.tls_key)
    if security.require_client_cert:
        context.load_verify_locations(security.tls_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
