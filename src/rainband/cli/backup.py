"""`rainband backup`."""

from pathlib import Path
from typing import Annotated

import typer

from rainband.cli import flags, output


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or an empty folder.")],
    *,
    cluster: flags.Cluster,
) -> None:
    """Copy the coordinator's state while it runs. --state DIR can start from the copy."""
    with cluster.client() as client:
        damage = client.backup(folder)
    for line in damage:
        output.remark(f"warning: {line}")
    output.say(f"backed up to {folder}")
