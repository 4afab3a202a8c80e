"""The points of a run's curves, to and from protobuf."""

from rainband.records import Point
from rainband.rpc.decode import enum_word
from rainband.v1 import run_pb2


def encode_point(point: Point) -> run_pb2.Point:
    kind = run_pb2.PointKind.Value(f"POINT_KIND_{point.kind.upper()}")
    return run_pb2.Point(kind=kind, step=point.step, values=point.values)


def decode_point(message: run_pb2.Point) -> Point:
    kind = enum_word(run_pb2.PointKind, message.kind, "POINT_KIND_")
    return Point(kind, message.step, dict(sorted(message.values.items())))
