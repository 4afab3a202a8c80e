"""The `rainband-coordinator` command."""

import asyncio
from pathlib import Path
from typing import Annotated

import grpc
import structlog
import typer

from rainband import service
from rainband.address import Address
from rainband.credentials import ListenerFlags
from rainband.discovery import announce_async
from rainband.net import SERVER_OPTIONS, bind
from rainband.security import Security
from rainband.v1.control_pb2_grpc import add_ControlServiceServicer_to_server
from rainband.v1.node_pb2_grpc import add_NodeServiceServicer_to_server
from rainband.v1.sweep_pb2_grpc import add_SweepServiceServicer_to_server
from rainband_coordinator.control_service import ControlService
from rainband_coordinator.coordinator import Coordinator
from rainband_coordinator.node_service import NodeService
from rainband_coordinator.serving import RequireToken
from rainband_coordinator.shelf import Shelf
from rainband_coordinator.state_folder import StateFolder
from rainband_coordinator.sweeps.conductor import conduct
from rainband_coordinator.sweeps.service import SweepService

log = structlog.get_logger()


def serve(
    *,
    state: Annotated[
        Path,
        typer.Option(
            envvar="RAINBAND_STATE", metavar="DIR", help="Where runs and checkpoints are kept."
        ),
    ] = Path("rainband-state"),
    listen: service.ListenFlag = "127.0.0.1:7470",
    weights_dir: Annotated[
        Path | None,
        typer.Option(
            envvar="RAINBAND_WEIGHTS_DIR",
            metavar="DIR",
            help="A folder whose files runs may start from, as weights: coordinator:PATH.",
        ),
    ] = None,
    credentials: ListenerFlags,
    tethered: service.TetheredFlag = False,
) -> None:
    """Run the coordinator, which decides who works on what and keeps runs and checkpoints."""
    security, shelf = credentials.security(), Shelf(weights_dir)
    if tethered:
        service.exit_with_launcher()
    asyncio.run(_serve(Address.parse(listen), state, shelf, security.with_token()))


async def _serve(listen: Address, state: Path, shelf: Shelf, security: Security) -> None:
    coordinator = Coordinator(StateFolder(state), shelf)
    server = grpc.aio.server(interceptors=[RequireToken(security)], options=SERVER_OPTIONS)
    add_ControlServiceServicer_to_server(ControlService(coordinator), server)
    add_NodeServiceServicer_to_server(NodeService(coordinator), server)
    add_SweepServiceServicer_to_server(SweepService(coordinator), server)
    await announce_async(server, *(f"rainband.v1.{s}Service" for s in ("Control", "Node", "Sweep")))
    address = bind(server, listen, security)
    await server.start()
    log.info("listening", address=str(address), state=str(state))
    clock = asyncio.gather(coordinator.keep_time(), conduct(coordinator))
    loop = asyncio.get_running_loop()
    service.on_shutdown(lambda: loop.call_soon_threadsafe(clock.cancel))
    try:
        await clock
    except asyncio.CancelledError:
        log.info("stopping; runs go on without us")
    finally:
        await server.stop(None)
        # gRPC prints a traceback for each call that is still winding up when the loop closes.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(calls, timeout=1)


def main() -> None:
    service.run_service("rainband-coordinator", serve)
