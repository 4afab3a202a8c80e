"""`rainband invite`, `join` and `machines`."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rainband.cli import flags, output
from rainband.errors import SpecError
from rainband.launch.interrupts import interruptible
from rainband.node.confining import ConfinementFlags
from rainband.node.flags import NoInstall
from rainband.rpc.address import SERVER_PORT

INVITATION_HOURS = 24


def invite(
    *,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Invite a person, who is added if new.")
    ] = None,
    admin: Annotated[bool, typer.Option("--admin", help="Make that person an admin.")] = False,
    hours: Annotated[
        float, typer.Option(metavar="N", help="How long it lasts.")
    ] = INVITATION_HOURS,
    uses: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, metavar="N", help="How many machines. Default: any number."),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Another address of the coordinator, to lead to."),
    ] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="End every invitation instead.")] = False,
    cluster: flags.Cluster,
) -> None:
    """Print a line that lets machines join, or with --user one that logs a person in."""
    from rainband.rpc.invitation import Invitation

    if cancel and user:
        raise SpecError("--cancel ends every invitation, so it takes no --user")
    with cluster.client() as client:
        if cancel:
            client.cancel_invitations()
            output.say("every invitation is cancelled")
            return
        text = client.invite(user, admin=admin, hours=hours, uses=uses, advertise=advertise)
    output.say(Invitation.parse(text).line)


def join(
    invitation: Annotated[
        str,
        typer.Argument(
            metavar="INVITATION", envvar="RAINBAND_INVITATION", help="From `up` or `invite`."
        ),
    ],
    *,
    name: Annotated[
        str | None, typer.Option(help="At the first join: its name. Default: the host's.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Default: one for each GPU, or one for the CPUs."),
    ] = None,
    server: Annotated[
        bool, typer.Option(help="Run a parameter server too, if the coordinator can reach it.")
    ] = True,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="N", help=f"The server's. Default: {SERVER_PORT} if free."
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Where the others reach the server."),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="For its credential and logs. Default: in ~/.local/state/rainband."
        ),
    ] = None,
    work_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", exists=True, file_okay=False, help="Where model files are unpacked."
        ),
    ] = None,
    no_install: NoInstall = False,
    confinement: ConfinementFlags,
) -> None:
    """Lend this machine to a cluster, in the foreground.

    Ctrl-C or SIGTERM hands its work over. The same command brings it back, even once the
    invitation has expired.
    """
    _hide_from_ps(invitation)
    from rainband.hosting.joining import JoinedMachine, Offer
    from rainband.hosting.membership import Membership, default_folder, host_name
    from rainband.node.machine import require_linux
    from rainband.rpc.invitation import Invitation

    parsed = Invitation.parse(invitation, "join")
    require_linux("joining a cluster")
    membership = Membership(parsed, state or default_folder(parsed))
    with interruptible(), membership.claim():
        given = membership.establish(name or host_name(), output.remark)

        def announce(size: str) -> None:
            output.say(f"{given} has joined the cluster at {membership.head.address}, with {size}")
            output.remark(f"their logs are in {membership.folder / 'logs'}")

        machine = JoinedMachine(membership, given, parsed.address, output.remark)
        offer = Offer(workers, server, port, advertise, work_dir, confinement, not no_install)
        machine.serve(offer, announce)


def _hide_from_ps(invitation: str) -> None:
    """Every account can read a command line, so this starts afresh with it in a variable."""
    if sys.platform == "linux" and invitation in sys.argv:
        words = [word for word in sys.orig_argv[1:] if word != invitation]
        variables = os.environ | {"RAINBAND_INVITATION": invitation}
        os.execve(sys.executable, [sys.executable, *words], variables)


def listing(context: typer.Context, *, as_json: flags.Json = False, cluster: flags.Cluster) -> None:
    """List the machines that have joined; or revoke one."""
    if flags.is_passed_on(context, cluster, as_json):
        return
    with cluster.client() as client:
        found = client.machines()
    if as_json:
        output.print_json([asdict(machine) for machine in found])
        return
    rows = [[m.name, output.moment(m.joined_at), ", ".join(m.nodes) or "away"] for m in found]
    advice = "no machine has joined; get a line for one with: rainband invite"
    output.print_table(["name", "joined", "nodes"], rows, advice)


def revoke(
    name: Annotated[str, typer.Argument(metavar="MACHINE", help="As `machines` lists it.")],
    *,
    cluster: flags.Cluster,
) -> None:
    """End a machine's credential and the invitation that it used, and drop its nodes at once."""
    with cluster.client() as client:
        client.revoke_machine(name)
    output.say(f"{name} revoked")
