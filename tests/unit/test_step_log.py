"""The steps that shard 0 keeps for workers that are behind."""

from types import SimpleNamespace

from rainband.job.position import RunPosition
from rainband.rpc.channels import MAX_MESSAGE_BYTES
from rainband.v1.shard_pb2 import CatchUp, SealedStep
from rainband_ps.decide.on_workers.step_log import StepLog


def test_all_that_are_kept_fit_into_one_reply():
    log = StepLog(SimpleNamespace(step_of=int), 0, RunPosition(), most=256)
    for _ in range(40):
        log.add(SealedStep(effects={0: bytes(1 << 20)}), needed_from=0)
    assert log.reaches(30)
    assert CatchUp(steps=log.since(log.oldest)).ByteSize() < MAX_MESSAGE_BYTES
