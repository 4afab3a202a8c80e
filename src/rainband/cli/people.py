"""`rainband users`, `login` and `logout`."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import rainband
from rainband.cli import flags, output

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The user's.")]


def listing(context: typer.Context, *, as_json: flags.Json = False, cluster: flags.Cluster) -> None:
    """List the users; or add or remove one."""
    if flags.is_passed_on(context, cluster, as_json):
        return
    with cluster.client() as client:
        found, own = client.users(), client.whoami()
    if as_json:
        output.print_json([asdict(user) for user in found])
        return
    rows = [
        [
            user.name + " (you)" * (user == own),
            "admin" if user.is_admin else "user",
            output.moment(user.added_at) if user.added_at else "with the cluster's token",
        ]
        for user in found
    ]
    output.print_table(["name", "role", "added"], rows, "")


def add(
    name: _Name,
    *,
    admin: Annotated[
        bool, typer.Option("--admin", help="They may change everything, and manage users.")
    ] = False,
    cluster: flags.Cluster,
) -> None:
    """Add a user, and print their token. It cannot be shown again."""
    with cluster.client() as client:
        print(client.add_user(name, admin=admin))


def remove(name: _Name, *, cluster: flags.Cluster) -> None:
    """End a user's tokens and console sessions. Their runs go on, and admins can change those."""
    with cluster.client() as client:
        client.remove_user(name)
    output.say(f"{name} removed")


def login(
    invitation: Annotated[
        str, typer.Argument(metavar="INVITATION", help="From `invite --user NAME`.")
    ],
) -> None:
    """Store a cluster's address and CA with a token of your own, for the other commands."""
    from rainband.calls import login as stored
    from rainband.calls.admission import redeem
    from rainband.rpc.invitation import Invitation
    from rainband.security import Security

    parsed = Invitation.parse(invitation, "login")
    authority = parsed.fetch_authority()
    # An earlier login stays until this one is sure.
    with tempfile.TemporaryDirectory() as folder:
        (tls_ca := Path(folder, "ca.pem")).write_text(authority)
        stored.save(parsed.address, authority, redeem(parsed, tls_ca))
    with rainband.Client(str(parsed.address), security=Security()) as client:
        output.say(f"logged in to the cluster at {parsed.address} as {client.whoami().name}")
    output.remark(f"your token, for the console too, is in {stored.login_folder() / 'token'}")
    output.remark("for your browser to trust the console, import what rainband browser-ca prints")
    output.remark("try: rainband submit MODEL.py")


def logout() -> None:
    """Forget what `login` stored on this machine."""
    from rainband.calls import login as stored

    was_there = stored.login_folder().exists()
    stored.forget()
    output.say("logged out" if was_there else "there was no login")
