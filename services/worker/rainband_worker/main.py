"""The `rainband-worker` command."""

from pathlib import Path
from typing import Annotated

from rainband.node import service
from rainband.node.confining import ConfinementFlags
from rainband.node.flags import CallerFlags, NoInstall, flag
from rainband.node.gpus import choose_device
from rainband.node.head import Head
from rainband.node.monitoring import MonitoringFlags
from rainband.rpc.address import DEFAULT_COORDINATOR, Address


def serve(
    *,
    coordinator: service.CoordinatorFlag = DEFAULT_COORDINATOR,
    device: Annotated[
        str,
        flag(
            "device",
            "Where to compute. auto is the first GPU, or the CPU if there is none.",
            "auto|cpu|cuda:N",
        ),
    ] = "auto",
    name: service.NameFlag = None,
    work_dir: Annotated[
        Path | None,
        flag(
            "work-dir",
            "Where model files are unpacked. Default: the system's temporary folder.",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    no_install: NoInstall = False,
    head_file: service.HeadFileFlag = None,
    confinement: ConfinementFlags,
    monitoring: MonitoringFlags,
    credentials: CallerFlags,
    tethered: service.TetheredFlag = False,
) -> None:
    """Run a worker, which computes on batches for whichever run the coordinator gives it."""
    # Here, so that on Windows the command gets as far as saying what it needs.
    from rainband_worker.agent.agent import Agent

    security = credentials.security()
    if tethered:
        service.exit_with_launcher()
    head, device = Head(Address.parse(coordinator), head_file), choose_device(device)
    agent = Agent(head, security, name, device, work_dir, confinement, not no_install)
    service.on_shutdown(agent.leave)
    monitoring.serve(agent.metrics, lambda: agent.is_attached)
    agent.run()


def main() -> None:
    service.run_service("rainband-worker", serve)
