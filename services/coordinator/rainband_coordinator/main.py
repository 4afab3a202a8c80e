"""The `rainband-coordinator` command."""

import asyncio
from concurrent.futures import wait
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import grpc
import structlog

from rainband import stores
from rainband.hosting import restoring
from rainband.node import service
from rainband.node.flags import ListenerFlags, MirrorUrl, RestoreUrl, flag
from rainband.node.health import announce_async
from rainband.node.machine import require_extra
from rainband.node.monitoring import MonitoringFlags
from rainband.rpc.address import CONSOLE_PORT, DEFAULT_COORDINATOR, Address
from rainband.rpc.certificates import hosts_in
from rainband.rpc.channels import SERVER_OPTIONS, bind
from rainband.security import Security
from rainband.v1.access_pb2_grpc import add_AccessServiceServicer_to_server
from rainband.v1.control_pb2_grpc import add_ControlServiceServicer_to_server
from rainband.v1.node_pb2_grpc import add_NodeServiceServicer_to_server
from rainband.v1.sweep_pb2_grpc import add_SweepServiceServicer_to_server
from rainband_coordinator.accounts.admission import Admission
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.mirroring import Mirroring, take_over
from rainband_coordinator.serve.access_service import AccessService
from rainband_coordinator.serve.control_service import ControlService
from rainband_coordinator.serve.gate import Gate
from rainband_coordinator.serve.node_service import NodeService
from rainband_coordinator.serve.sweep_service import SweepService
from rainband_coordinator.store.state_folder import StateFolder
from rainband_coordinator.store.weights_folder import WeightsFolder
from rainband_coordinator.sweeps.conductor import conduct

log = structlog.get_logger()

_MIRRORING_SECONDS = 20.0


def serve(
    *,
    state: Annotated[Path, flag("state", "Where runs and checkpoints are kept.", "DIR")] = Path(
        "rainband-state"
    ),
    listen: service.ListenFlag = DEFAULT_COORDINATOR,
    http: Annotated[str | None, flag("http", "Serve the web console.", "HOST:PORT")] = None,
    weights_dir: Annotated[
        Path | None,
        flag(
            "weights-dir",
            "A folder whose files runs may start from, as weights: coordinator:PATH.",
            "DIR",
        ),
    ] = None,
    tensorboard: Annotated[
        Path | None, flag("tensorboard", "Write TensorBoard event files there.", "DIR")
    ] = None,
    mirror: MirrorUrl = None,
    restore: RestoreUrl = None,
    monitoring: MonitoringFlags,
    credentials: ListenerFlags,
    tls_ca_key: Annotated[
        Path | None,
        flag("tls-ca-key", "The key of --tls-ca, so that machines can be invited to join.", "PEM"),
    ] = None,
    tethered: service.TetheredFlag = False,
) -> None:
    """Run the coordinator, which decides who works on what and keeps runs and checkpoints."""
    security = replace(credentials.security(), tls_ca_key=tls_ca_key).with_token()
    address = Address.parse(listen)
    console = Address.parse(http, CONSOLE_PORT) if http else None
    if tethered:
        service.exit_with_launcher()
    if mirror:
        stores.locate(mirror := stores.as_url(mirror))  # raises if the store is unknown
    if restore:
        restoring.restore(restore, state, security.token or "")
    folder = StateFolder(state)
    if (known := take_over(folder)) and restore and known == stores.as_url(restore):
        mirror = mirror or known
    coordinator = Coordinator(folder, WeightsFolder(weights_dir), security.token or "")
    if tensorboard:
        require_extra("tensorboard", "--tensorboard")
        from rainband_coordinator.store.tensorboard_log import TensorBoardLog

        coordinator.on_points = TensorBoardLog(tensorboard).add
    asyncio.run(_serve(coordinator, address, console, mirror, security, monitoring))


async def _serve(
    coordinator: Coordinator,
    listen: Address,
    http: Address | None,
    mirror: str | None,
    security: Security,
    monitoring: MonitoringFlags,
) -> None:
    server = grpc.aio.server(interceptors=[Gate(coordinator)], options=SERVER_OPTIONS)
    add_ControlServiceServicer_to_server(ControlService(coordinator), server)
    add_NodeServiceServicer_to_server(NodeService(coordinator), server)
    add_SweepServiceServicer_to_server(SweepService(coordinator), server)
    admission = Admission(coordinator, security)
    add_AccessServiceServicer_to_server(AccessService(coordinator, admission), server)
    services = "Access", "Control", "Node", "Sweep"
    await announce_async(server, *(f"rainband.v1.{name}Service" for name in services))
    address = bind(server, listen, security)
    admission.port = address.port
    ending = AsyncExitStack()
    if http:
        from rainband_coordinator.console.app import serving_console

        await ending.enter_async_context(serving_console(coordinator, http, security))
    await server.start()
    log.info("listening", address=str(address), state=str(coordinator.folder.root))
    _monitor(coordinator, monitoring)
    host = next(iter(hosts_in(security.tls_cert)), None) if security.tls_cert else None
    public = str(Address(host or address.host, address.port))
    mirroring = mirror and Mirroring(coordinator, mirror, public, bool(security.tls_cert))
    chores = [mirroring.keep_current()] if mirroring else []
    clock = asyncio.gather(coordinator.keep_time(), conduct(coordinator), *chores)
    loop = asyncio.get_running_loop()

    async def shut_down() -> None:
        await coordinator.see_nodes_off()
        if mirroring:
            await mirroring.catch_up(_MIRRORING_SECONDS)
        clock.cancel()

    service.on_shutdown(lambda: asyncio.run_coroutine_threadsafe(shut_down(), loop))
    try:
        await clock
    except asyncio.CancelledError:
        log.info("stopping; runs go on without us")
    finally:
        await ending.aclose()
        await server.stop(None)
        # gRPC prints a traceback for each call that is still winding up when the loop closes.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(calls, timeout=1)


def _monitor(coordinator: Coordinator, monitoring: MonitoringFlags) -> None:
    """Scrapes and probes come in threads, and are answered on the loop, which owns all state."""
    loop = asyncio.get_running_loop()

    async def collect() -> list[Any]:
        from rainband_coordinator.serve import metrics

        return list(metrics.collect(coordinator))

    def is_responsive() -> bool:
        return bool(wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)], 3).done)

    monitoring.serve(
        lambda: asyncio.run_coroutine_threadsafe(collect(), loop).result(), is_responsive
    )


def main() -> None:
    service.run_service("rainband-coordinator", serve)
