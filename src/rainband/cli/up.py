"""`rainband up`."""

import contextlib
import math
import os
import shlex
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import rainband
from rainband.cli import flags, output
from rainband.cli.machines import INVITATION_HOURS
from rainband.errors import SpecError, WaitTimeoutError
from rainband.launch.interrupts import interruptible
from rainband.node.confining import NO_LANDLOCK, ConfinementFlags
from rainband.node.flags import MirrorUrl, NoInstall, RestoreUrl
from rainband.records import Node
from rainband.reports.cluster_report import mirror_text
from rainband.rpc.address import CONSOLE_PORT, COORDINATOR_PORT, DEFAULT_COORDINATOR, Address
from rainband.text import counted

_FAREWELL_SECONDS = 5.0
"""For workers to leave runs that have been saved already."""
_POLL_SECONDS = 0.2


def up(
    workers: Annotated[int, typer.Option(min=0, metavar="N", help="How many workers.")] = 2,
    servers: Annotated[int, typer.Option(min=0, metavar="N", help="Parameter servers.")] = 1,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="On loopback. 0 is any free one.")
    ] = COORDINATOR_PORT,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="In place of --port: serve TLS there, for machines to join."
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="What they call this one. Default: its own address."),
    ] = None,
    http_port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            metavar="N",
            help=f"The console's. Default: {CONSOLE_PORT}, or any free one if the port is changed.",
        ),
    ] = None,
    state: Annotated[
        Path, typer.Option(metavar="DIR", help="Where runs and checkpoints are kept.")
    ] = Path("rainband-state"),
    weights_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Files that runs may start from.")
    ] = None,
    tensorboard: flags.TensorBoard = None,
    mirror: MirrorUrl = None,
    restore: RestoreUrl = None,
    no_install: NoInstall = False,
    *,
    confinement: ConfinementFlags,
) -> None:
    """Run a cluster on this machine, in the foreground.

    With --listen, it prints a line by which other machines join. Ctrl-C saves the runs that are
    training, and the next `up` continues them.
    """
    from rainband.node.machine import require_linux
    from rainband.security import Security, default_token_file

    require_linux("a cluster on this machine")  # before a token is made for it
    given = Security.from_environment()
    token = given.with_token().token
    if listen and port != COORDINATOR_PORT:
        raise SpecError("--listen HOST:PORT has the port in it, so leave out --port")
    port = Address.parse(listen).port if listen else port
    if http_port is None:
        http_port = CONSOLE_PORT if port == COORDINATOR_PORT else 0
    with (
        interruptible(),
        rainband.LocalCluster(
            workers,
            servers,
            state,
            port=port,
            listen=listen,
            advertise=advertise,
            http_port=http_port,
            token=token,
            weights_dir=weights_dir,
            tensorboard=tensorboard,
            mirror=mirror,
            restore=restore,
            install=not no_install,
            hide=[*(confinement.hide or ()), *_output_files()],
            allow_unconfined=confinement.allow_unconfined,
            on_notice=output.remark,
        ) as cluster,
        _found_by_default(cluster) as flag,
    ):
        try:
            size = f"{counted(workers, 'worker')} and {counted(servers, 'server')}"
            output.say(f"a cluster of {size} is up at {cluster.address}")
            output.say(f"console: {cluster.console_link()}")
            if workers and confinement.admins_only:
                output.remark(NO_LANDLOCK)
            if listen and mirror and not restore:
                kept = "RAINBAND_TOKEN" if given.token else given.token_file or default_token_file()
                output.remark(f"keep a copy of {kept} off this machine: --restore needs that token")
            if listen:
                _invite(cluster)
            output.remark(f"in another terminal, try: rainband submit MODEL.py{flag}")
            while True:
                signal.pause()
        except KeyboardInterrupt:
            _save_runs(cluster)
            _await_mirror(cluster)


def _output_files() -> list[Path]:
    """Such as `nohup.out`, which is about to hold a sign-in link and an invitation."""
    targets = (Path(f"/proc/self/fd/{number}").resolve() for number in (1, 2))
    return [path for path in targets if os.path.isfile(path)]  # noqa: PTH113, as it may be barred


@contextlib.contextmanager
def _found_by_default(cluster: "rainband.LocalCluster") -> Iterator[str]:
    """Lets this user's other commands find it, or else gives the flags that they need."""
    from rainband.calls import login

    address, known = Address.parse(cluster.address), login.Login.find()
    is_leftover = known and not known.token_file and not _is_listening(known.address, address)
    if is_leftover:  # of an `up` that was killed
        login.forget()
        known = None
    if known or not cluster.tls_ca:
        trust = f" --tls-ca {shlex.quote(str(cluster.tls_ca))}" if cluster.tls_ca else ""
        is_default = not known and cluster.address == DEFAULT_COORDINATOR
        yield "" if is_default else f" --address {cluster.address}{trust}"
        return
    login.save(address, cluster.tls_ca.read_text(), None)
    try:
        yield ""
    finally:
        if (known := login.Login.find()) and not known.token_file:
            login.forget()


def _is_listening(other: Address, own: Address) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((other.host, other.port), 1):
        return other.port != own.port
    return False


def _invite(cluster: "rainband.LocalCluster") -> None:
    from rainband.rpc.invitation import Invitation

    with cluster.client() as client:
        line = Invitation.parse(client.invite(hours=INVITATION_HOURS)).line
    output.say(f"on each other machine, within {INVITATION_HOURS} hours, run:\n{line}")


def _save_runs(cluster: "rainband.LocalCluster") -> None:
    """Takes them off this machine. With nowhere else to go, they are checkpointed."""
    with cluster.client() as client:
        nodes = client.nodes()
        own = [node for node in nodes if node.name in cluster.pids and not node.machine]
        if any(node.runs for node in own):
            with contextlib.suppress(OSError):  # the same Ctrl-C may have ended our reader
                output.remark("saving the runs; press Ctrl-C again to skip it")
        workers = [node for node in own if node.role == "worker"]
        servers = [node for node in own if node.role == "server"]
        if own == nodes:
            _drain(client, servers, math.inf)
            # Or the next `up` would find them seated, and take them for lost.
            with contextlib.suppress(WaitTimeoutError):
                _drain(client, workers, _FAREWELL_SECONDS)
        else:  # a run on other machines' servers may have its state on our workers alone
            _drain(client, workers, math.inf)
            _drain(client, servers, math.inf)


def _await_mirror(cluster: "rainband.LocalCluster") -> None:
    with cluster.client() as client, contextlib.suppress(OSError):
        has_told = False
        while (mirror := client.mirror()) and mirror.is_behind and not mirror.fault:
            if not has_told:
                has_told = True
                output.remark("bringing the mirror up to date; press Ctrl-C again to skip it")
            time.sleep(_POLL_SECONDS)
        if mirror and mirror.is_behind:
            output.remark(f"mirror: {mirror_text(mirror)}")


def _drain(client: "rainband.Client", nodes: list[Node], seconds: float) -> None:
    """All are told before any is awaited, or runs would move between them."""
    told = [client.drain(node.id, wait=False) for node in nodes]
    deadline = time.monotonic() + seconds
    for node in (node for node in told if node.runs):
        client.drain(node.id, timeout=deadline - time.monotonic())
