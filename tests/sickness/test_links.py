"""A link between two servers may break at any moment."""

import pytest

from rainband.rpc.channels import open_channel
from rainband.security import Security
from rainband.v1 import shard_pb2 as pb
from rainband.v1.shard_pb2_grpc import ShardServiceStub
from tests.chaos.rig import SERVERS, frozen
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long


def test_a_link_that_breaks_before_the_first_commit_costs_a_rollback(rig, counting):
    leader, follower, _ = SERVERS
    trial = counting("synchronous", 90).start()
    trial.advance(30)
    trial.run.pause()
    trial.run.wait(60)
    [address] = [node.address for node in rig.client.nodes() if node.name == leader]
    hello = pb.Hello(run_id=trial.run.id, generation=2, follower=1)
    with (
        open_channel(address, Security(rig.cluster.token)) as channel,
        frozen([rig.process(follower)]),
    ):
        trial.run.resume()
        assert wait_for(lambda: trial.run.info().servers) == (leader, follower)
        # The test takes the follower's place on the link, so the commit never reaches it.
        link = ShardServiceStub(channel).Train(iter([pb.TrainRequest(hello=hello)]), timeout=30)
        next(link)
        link.cancel()
    trial.open_gate()
    assert trial.run.wait(60).state == "completed"
    assert trial.miscounted() == {}
    [notice] = [event.text for event in trial.run.logs() if "rolling back" in event.text]
    assert "link to this generation has broken" in notice
