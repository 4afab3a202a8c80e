"""A link between two servers may break at any moment."""

import pytest

from rainband.rpc.channels import open_channel
from rainband.security import Security
from rainband.v1 import shard_pb2 as pb
from rainband.v1.shard_pb2_grpc import ShardServiceStub

pytestmark = pytest.mark.long


@pytest.mark.parametrize("mode", ["synchronous", "summing"])
def test_the_log_goes_on_where_its_stream_broke(rig, counting, mode):
    trial = counting(mode, 90, checkpoint={"interval": 1000}).start()
    trial.advance(0)
    leader = trial.run.info().servers[0]
    [address] = [node.address for node in rig.client.nodes() if node.name == leader]
    hello = pb.Hello(run_id=trial.run.id, generation=1, follower=1, heard=2**60)
    with open_channel(address, Security(rig.cluster.token)) as channel:
        for batch in range(9, 90, 9):
            trial.move_gate(batch)
            # The test takes the follower's place, so what is sent meanwhile never reaches it.
            link = ShardServiceStub(channel).Train(iter([pb.TrainRequest(hello=hello)]), timeout=30)
            next(link)
            link.cancel()
            trial.advance(batch)
    trial.finish()
    assert trial.miscounted() == {}
    assert not trial.told("notice", "continuing from")
