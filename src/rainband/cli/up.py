"""`rainband up`."""

import contextlib
import signal
from pathlib import Path
from typing import Annotated

import typer

import rainband
from rainband.cli import flags, output
from rainband.launch.interrupts import interruptible
from rainband.rpc.address import CONSOLE_PORT, COORDINATOR_PORT
from rainband.text import counted


def up(
    workers: Annotated[int, typer.Option(min=0, metavar="N", help="How many workers.")] = 2,
    servers: Annotated[int, typer.Option(min=0, metavar="N", help="Parameter servers.")] = 1,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="On loopback. 0 is any free one.")
    ] = COORDINATOR_PORT,
    http_port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            metavar="N",
            help=f"The console's. Default: {CONSOLE_PORT}, or any free one if --port is changed.",
        ),
    ] = None,
    state: Annotated[
        Path, typer.Option(metavar="DIR", help="Where runs and checkpoints are kept.")
    ] = Path("rainband-state"),
    weights_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Files that runs may start from.")
    ] = None,
    tensorboard: flags.TensorBoard = None,
) -> None:
    """Run a cluster on this machine, in the foreground.

    Ctrl-C saves the runs that are training, and the next `up` continues them.
    """
    from rainband.node.machine import require_linux
    from rainband.security import Security

    require_linux("a cluster on this machine")  # before a token is made for it
    token = Security.from_environment().with_token().token
    if http_port is None:
        http_port = CONSOLE_PORT if port == COORDINATOR_PORT else 0
    with (
        interruptible(),
        rainband.LocalCluster(
            workers,
            servers,
            state,
            port=port,
            http_port=http_port,
            token=token,
            weights_dir=weights_dir,
            tensorboard=tensorboard,
            on_notice=output.remark,
        ) as cluster,
    ):
        try:
            size = f"{counted(workers, 'worker')} and {counted(servers, 'server')}"
            output.say(f"a cluster of {size} is up at {cluster.address}")
            output.say(f"console: {cluster.console_link()}")
            flag = "" if port == COORDINATOR_PORT else f" --address {cluster.address}"
            output.remark(f"in another terminal, try: rainband submit MODEL.py{flag}")
            while True:
                signal.pause()
        except KeyboardInterrupt:
            _save_runs(cluster)


def _save_runs(cluster: "rainband.LocalCluster") -> None:
    with cluster.client() as client:
        servers = [node for node in client.nodes() if node.role == "server"]
        if any(server.runs for server in servers):
            with contextlib.suppress(OSError):  # the same Ctrl-C may have ended our reader
                output.remark("saving the runs; press Ctrl-C again to skip it")
        for wait in (False, True):  # all are told first, or runs would move from one to the next
            for server in servers:
                client.drain(server.id, wait=wait)
