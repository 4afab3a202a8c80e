"""`rainband node-token`."""

import os
from pathlib import Path
from typing import Annotated

from rainband.cli import output
from rainband.errors import SpecError
from rainband.node.flags import flag


def node_token(
    token_file: Annotated[
        Path | None, flag("token-file", "The cluster's token, in place of RAINBAND_TOKEN.", "FILE")
    ] = None,
) -> None:
    """Print the token for workers and servers that are started by hand.

    It attaches them, and can do nothing else. It is worked out from the cluster's own token, so
    the coordinator need not be running.
    """
    from rainband.rpc import tokens
    from rainband.security import Security

    given = None if token_file else os.environ.get("RAINBAND_TOKEN") or None
    token = Security(given, token_file).find_token()
    if token is None or tokens.is_of(tokens.USER, token):
        found = "there is none here" if token is None else "this is a user's"
        raise SpecError(
            f"the node token is made from the cluster's own token, and {found}; "
            "give it with --token-file, or let machines join with: rainband invite"
        )
    output.say(token if tokens.only_attaches(token) else tokens.for_nodes(token))
