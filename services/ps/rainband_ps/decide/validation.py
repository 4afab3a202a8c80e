"""Refuses what no correct worker sends. The checks that need tensors are each rule's own."""

import math

from pydantic import TypeAdapter

from rainband.errors import SpecError
from rainband.job.blueprint import Blueprint
from rainband.job.position import RunPosition
from rainband.v1.shard_pb2 import Turn

_POSITION = TypeAdapter(RunPosition)


def check_turn(turn: Turn, blueprint: Blueprint) -> None:
    state, transfer = turn.state, turn.push.transfer
    if state.HasField("checksum") and len(state.checksum.values) != 8 * len(blueprint.parameters):
        raise SpecError("a checksum must have two float32 values for each parameter")
    if not (0 <= transfer.round_trip_seconds < math.inf and 0 <= transfer.model_seconds < math.inf):
        raise SpecError("a transfer's seconds must be finite, and 0 or more")


def read_position(text: str) -> RunPosition | None:
    try:
        return _POSITION.validate_json(text) if text else None
    except ValueError:
        raise SpecError("position_json is not a position that shard 0 gave") from None
