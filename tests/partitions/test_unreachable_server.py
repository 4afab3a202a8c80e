"""A server that can call the coordinator, but that no worker can call."""

import pytest

from rainband.rpc.address import SERVER_PORT
from tests.partitions.trials import conclude, train_on, until

pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize("kind", ["script", "servers"])
@pytest.mark.parametrize(
    ("verdict", "shard"), [("reject with tcp reset", 0), ("drop", 1)], ids=["reset", "drop"]
)
def test_it_is_suspended_and_the_run_moves_to_an_idle_one(rig, training, kind, verdict, shard):
    trial = training(rig, kind)
    servers = trial.run.info().servers
    closed, [idle] = servers[shard], set(rig.servers) - set(servers)
    marked = set()

    def has_moved():
        info = trial.run.info()
        marked.update(node.name for node in rig.client.nodes() if info.name in node.benched_for)
        suspended = marked | {failure.node for failure in info.benched}
        assert suspended <= {closed}, f"{closed} is at fault, and {sorted(suspended)} are suspended"
        return marked and idle in info.servers and closed not in info.servers

    rule = f"tcp dport {SERVER_PORT} {verdict}"
    with rig.cut(rig.workers, [closed], both_ways=False, verdict=rule):
        until(trial, has_moved)
        train_on(trial)
        conclude(trial)
    assert not [e for e in trial.told("notice", "suspended") if e.node in rig.workers]
    assert not trial.told("worker_left", "suspended")
