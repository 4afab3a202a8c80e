"""Synchronous SGD: push each batch's gradient, and pull the weights of the next batch's step."""

import json

from rainband import wire
from rainband.v1 import shard_pb2 as pb
from rainband_worker.modes.exchange import GradientExchange


class SynchronousExchange(GradientExchange):
    def hand_in(self, want: pb.Want.ValueType) -> None:
        mask = self.gradient.finish()
        push, parts = self.wrap(wire.GRADIENT, self.gradient.flat)
        push.mask, push.groups_json = mask, json.dumps(self.values)
        self.pull(pb.Turn(push=push, want=want), parts)
