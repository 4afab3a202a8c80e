"""What the nodes are given to prove that they work on a run, and to check that others do."""

from collections.abc import Sequence
from functools import lru_cache

from rainband.rpc import tokens
from rainband_coordinator.decide.records import Node, Run
from rainband_coordinator.store.database.accounts import Machine


class Credentials:
    """`machines` are all that have joined and have not been revoked."""

    def __init__(self, cluster_token: str, machines: Sequence[Machine]) -> None:
        self._token = cluster_token
        self._joined_at = {"": 0.0} | {machine.name: machine.joined_at for machine in machines}

    def of(self, node: Node, run: Run) -> str:
        if (joined_at := self._joined_at.get(node.machine)) is None:
            return ""
        return tokens.for_run(self._token, run.id, node.machine, joined_at)

    def admitted_to(self, run: Run) -> tuple[bytes, ...]:
        """For its servers. Every machine is listed, seated or not, so that a server that is out of
        touch with the coordinator still knows a new worker, and one that comes back."""
        return _digests(self._token, run.id, run.generation, tuple(self._joined_at.items()))


@lru_cache(maxsize=1024)
def _digests(
    token: str, run_id: str, generation: int, machines: tuple[tuple[str, float], ...]
) -> tuple[bytes, ...]:
    credentials = (tokens.for_run(token, run_id, *machine) for machine in machines)
    return tuple(tokens.digest(tokens.for_servers(each, generation)) for each in credentials)
