"""Synchronous SGD: push each batch's gradient, and pull the weights of the next batch's step."""

from rainband.v1 import shard_pb2 as pb
from rainband_worker.modes.exchange import GradientExchange


class SynchronousExchange(GradientExchange):
    def hand_in(self, want: pb.Want.ValueType) -> None:
        self.pull(pb.Turn(push=self.send_gradient(), want=want))
