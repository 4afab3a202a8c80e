"""Between protobuf messages and the coordinator's records."""

from rainband.v1 import control_pb2, run_pb2
from rainband_coordinator.records import Event, Failure, Node, Point, Progress, Run
from rainband_coordinator.stats import add_up


def decode_node(node: control_pb2.Node) -> Node:
    is_worker = node.role == control_pb2.ROLE_WORKER
    place = node.address, node.device, max(node.cpus, 1), node.cpu_pool, node.memory
    return Node(node.id, node.name, is_worker, *place)


def encode_node(node: Node, runs: list[str]) -> control_pb2.Node:
    return control_pb2.Node(
        id=node.id,
        name=node.name,
        role=control_pb2.ROLE_WORKER if node.is_worker else control_pb2.ROLE_SERVER,
        address=node.address,
        device=node.device,
        cpus=node.cpus,
        cpu_pool=node.cpu_pool,
        memory=node.memory,
        runs=runs,
    )


def decode_progress(progress: run_pb2.Progress) -> Progress:
    fields = {field.name: value for field, value in progress.ListFields()}
    return Progress.model_validate(fields | {"eval": dict(progress.eval)})


def decode_failure(failure: run_pb2.Failure, node: str = "") -> Failure:
    return Failure(
        message=failure.message, traceback=failure.traceback, node=node, fatal=failure.fatal
    )


def decode_point(point: run_pb2.Point) -> Point:
    kind = run_pb2.PointKind.Name(point.kind).removeprefix("POINT_KIND_").lower()
    return Point(kind, point.step, dict(point.values))


def encode_point(point: Point) -> run_pb2.Point:
    kind = run_pb2.PointKind.Value(f"POINT_KIND_{point.kind.upper()}")
    return run_pb2.Point(kind=kind, step=point.step, values=point.values)


def encode_event(sequence: int, time: float, event: Event) -> control_pb2.Event:
    return control_pb2.Event(
        sequence=sequence,
        time=time,
        kind=control_pb2.EventKind.Value(f"EVENT_KIND_{event.kind.upper()}"),
        text=event.text,
        node=event.node,
        step=event.step,
        values=event.values,
    )


def encode_run(run: Run) -> run_pb2.Run:
    return run_pb2.Run(
        id=run.id,
        name=run.name,
        state=run_pb2.RunState.Value(f"RUN_STATE_{run.state.name}"),
        reason=run.reason,
        spec_json=run.spec_json,
        progress=run_pb2.Progress(**run.progress.model_dump()),
        failure=run_pb2.Failure(**run.failure.model_dump()) if run.failure else None,
        workers=[seat.name for seat in run.seats.values()],
        servers=[shard.name for shard in run.shards],
        submitted_at=run.submitted_at,
        stats=add_up(run),
    )
