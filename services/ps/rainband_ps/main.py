"""The `rainband-ps` command."""

import os
from typing import Annotated

from rainband.node import service
from rainband.node.flags import ListenerFlags, flag
from rainband.node.head import Head
from rainband.node.machine import ask_for_huge_pages, import_for_good
from rainband.node.monitoring import MonitoringFlags
from rainband.rpc.address import DEFAULT_COORDINATOR, Address


def serve(
    *,
    coordinator: service.CoordinatorFlag = DEFAULT_COORDINATOR,
    listen: service.ListenFlag = "127.0.0.1:0",
    advertise: Annotated[
        str | None,
        flag(
            "advertise",
            "Where workers reach this server. Default: its address towards the coordinator.",
            "HOST[:PORT]",
        ),
    ] = None,
    name: service.NameFlag = None,
    head_file: service.HeadFileFlag = None,
    monitoring: MonitoringFlags,
    credentials: ListenerFlags,
    tethered: service.TetheredFlag = False,
) -> None:
    """Run a parameter server, which holds shards of the weights and applies the updates."""
    security = credentials.security()
    addresses = Head(Address.parse(coordinator), head_file), Address.parse(listen, default_port=0)
    if tethered:
        service.exit_with_launcher()
    # Idle OpenMP threads would otherwise spin on CPUs that workers on this host need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    ask_for_huge_pages()
    import_for_good("rainband_ps.serve.server")  # imports torch, which `--help` need not wait for
    from rainband_ps.serve.server import Server

    server = Server(*addresses, advertise, name, security)
    service.on_shutdown(server.leave)
    server.run(monitoring)
    os._exit(0)  # tearing torch down is slow, and some of what it imports prints meanwhile


def main() -> None:
    service.run_service("rainband-ps", serve)
