"""The points of a run's curves, to and from protobuf."""

from typing import Any

from rainband.records import Point
from rainband.v1 import run_pb2

_KINDS: dict[int, str] = {
    number: name.removeprefix("POINT_KIND_").lower() for name, number in run_pb2.PointKind.items()
}


def encode_point(point: Point) -> run_pb2.Point:
    kind = run_pb2.PointKind.Value(f"POINT_KIND_{point.kind.upper()}")
    return run_pb2.Point(kind=kind, step=point.step, values=point.values)


def decode_point(message: run_pb2.Point) -> Point:
    """A newer sender may have a kind that we lack."""
    kind: Any = _KINDS.get(message.kind, "unknown")
    return Point(kind, message.step, dict(sorted(message.values.items())))
