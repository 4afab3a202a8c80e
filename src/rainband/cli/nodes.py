"""The commands that look after a cluster: `nodes`, `drain` and `backup`."""

from dataclasses import asdict
from typing import Annotated

import typer

from rainband.cli import flags, output
from rainband.records import Node
from rainband.reports.cluster_report import mirror_text
from rainband.stores import shown, url_in
from rainband.text import node_state


def nodes(*, as_json: flags.Json = False, cluster: flags.Cluster) -> None:
    """List the workers and parameter servers, and what each is doing."""
    with cluster.client() as client:
        found = sorted(client.nodes(), key=lambda node: (node.role, len(node.name), node.name))
        mirror = client.mirror()
        if as_json:
            output.print_json([asdict(node) for node in found])
            if mirror:
                output.remark(f"mirror: {mirror_text(mirror)}")
            return
        is_any_busy = any(node.runs for node in found)
        active = client.runs(states=["queued", "running"]) if is_any_busy else []
    waiting = {run.name for run in active if run.reason}
    any_joined = any(node.machine for node in found)
    any_grouped = any(node.group for node in found)
    rows = [
        [
            node.id[:12],
            node.name,
            node.role,
            _state(node),
            node.version,
            node.python,
            node.torch,
            *[node.machine or "-"] * any_joined,
            node.device or node.address,
            str(node.cpus),
            f"{node.memory / 1e9:,.1f} GB",
            *[node.group or "-"] * any_grouped,
            _runs(node, waiting),
        ]
        for node in found
    ]
    heads = ["id", "name", "role", "state", "version", "python", "torch"]
    heads += [*["machine"] * any_joined, "at", "cpus", "memory", *["group"] * any_grouped, "runs"]
    output.print_table(heads, rows, "no worker or server is attached")
    if mirror:
        output.say(f"\nmirror: {mirror_text(mirror)}")


def backup(
    folder: Annotated[str, typer.Argument(metavar="DIR|URL", help="A new or an empty folder.")],
    *,
    cluster: flags.Cluster,
) -> None:
    """Copy the coordinator's state while it runs. --restore starts from the copy."""
    with cluster.client() as client:
        damage = client.backup(folder)
    for line in damage:
        output.remark(f"warning: {line}")
    output.say(f"backed up to {shown(url) if (url := url_in(folder)) else folder}")


def drain(
    node: flags.Node,
    *,
    undo: Annotated[bool, typer.Option("--undo", help="Let the node take work again.")] = False,
    wait: flags.Wait = True,
    cluster: flags.Cluster,
) -> None:
    """Move all work off a node, losing none, so that it can be shut down."""
    with cluster.client() as client:
        found = client.undrain(node) if undo else client.drain(node, wait=wait)
    output.say(f"{found.name} is {_state(found)}")


def _runs(node: Node, waiting: set[str]) -> str:
    runs = ", ".join(name + " (waiting)" * (name in waiting) for name in node.run_names)
    suspended = ", ".join(node.benched_for)
    parts = runs, suspended and f"suspended for {suspended}"
    return "; ".join(filter(None, parts))


def _state(node: Node) -> str:
    return node_state(bool(node.runs), not node.drained)
