"""Between protobuf messages and the coordinator's records."""

import sys

from rainband.errors import SpecError
from rainband.rpc.decode import copied, enum_number, enum_word
from rainband.v1 import control_pb2, node_pb2, run_pb2
from rainband_coordinator.decide.records import (
    Concerns,
    DataView,
    Failure,
    Node,
    Progress,
    RankReport,
    Run,
    State,
)
from rainband_coordinator.operate.checkpoints import Listed
from rainband_coordinator.serve.stats import add_up
from rainband_coordinator.store.database.history import Stored


def decode_node(node: control_pb2.Node) -> Node:
    is_worker = node.role == control_pb2.ROLE_WORKER
    place = node.address, node.device, max(node.cpus, 1), node.cpu_pool, node.memory, node.host
    release = node.version, node.python, node.torch
    # A thousand workers mostly have the same few hundred packages.
    packages = {sys.intern(name): sys.intern(version) for name, version in node.packages.items()}
    keys = "admins_only", "installs", "device_id", "device_pool"
    more = {key: getattr(node, key) for key in keys}
    return Node(node.id, node.name, is_worker, *place, *release, packages, **more)


def encode_node(node: Node, runs: list[Run], suspended_for: list[Run]) -> control_pb2.Node:
    role = control_pb2.ROLE_WORKER if node.is_worker else control_pb2.ROLE_SERVER
    ids, names = [run.id for run in runs], [run.name for run in runs]
    suspended = [run.name for run in suspended_for]
    group = runs[0].group_of(node.id) if runs and node.is_worker else None
    return copied(
        control_pb2.Node,
        node,
        role=role,
        address=node.shown_address,
        runs=ids,
        run_names=names,
        benched_for=suspended,
        packages={},
        group=group.name if group else "",
    )


def decode_view(report: node_pb2.DataReport) -> DataView:
    statistics = list(report.train.statistics), list(report.eval.statistics)
    return DataView(samples=(report.train.samples, report.eval.samples), statistics=statistics)


def decode_concerns(concerns: node_pb2.Concerns) -> Concerns:
    seats = {
        name: list(getattr(concerns, name)) for name in ("overdue", "heard", "seats_with_state")
    }
    return copied(Concerns, concerns, unsound=dict(concerns.unsound), **seats)


def decode_rank(report: node_pb2.RankReport, node: str) -> RankReport:
    return copied(
        RankReport,
        report,
        began_at=report.began_at if report.HasField("began_at") else None,
        stored=[(each.first, each.last) for each in report.stored],
        failure=decode_failure(report.failure, node) if report.HasField("failure") else None,
    )


def decode_progress(progress: run_pb2.Progress) -> Progress:
    fields = {field.name: value for field, value in progress.ListFields()}
    return Progress.model_validate(fields | {"eval": dict(progress.eval)})


def encode_progress(progress: Progress) -> run_pb2.Progress:
    return run_pb2.Progress(**progress.model_dump())


def encode_checkpoint(listed: Listed) -> control_pb2.Checkpoint:
    progress, is_continuable = encode_progress(listed.progress), not listed.obstacle
    return copied(control_pb2.Checkpoint, listed, progress=progress, is_continuable=is_continuable)


def decode_failure(failure: run_pb2.Failure, node: str = "") -> Failure:
    fields = {field.name: value for field, value in failure.ListFields()}
    return Failure.model_validate({"message": "", **fields, "node": node})


def decode_kind(kind: control_pb2.EventKind.ValueType) -> str:
    if kind not in control_pb2.EventKind.values():
        raise SpecError(f"{kind} is not a kind of event")
    return str(enum_word(control_pb2.EventKind, kind))


def encode_event(stored: Stored) -> control_pb2.Event:
    sequence, time, event = stored
    kind = enum_number(control_pb2.EventKind, event.kind)
    return copied(control_pb2.Event, event, kind=kind, sequence=sequence, time=time)


def decode_state(state: run_pb2.RunState.ValueType) -> State:
    if not state or state not in run_pb2.RunState.values():
        raise SpecError(f"{state} is not a state of a run")
    return State(enum_word(run_pb2.RunState, state))


def encode_run(run: Run) -> run_pb2.Run:
    seats = [[place.name for place in seat.places] for seat in run.seats.values()]
    return copied(
        run_pb2.Run,
        run,
        state=enum_number(run_pb2.RunState, run.state),
        progress=encode_progress(run.progress),
        failure=run.failure and copied(run_pb2.Failure, run.failure),
        workers=[name for names in seats for name in names],
        groups=[run_pb2.Group(workers=names) for names in seats if run.has_groups],
        servers=[shard.name for shard in run.shards],
        stats=add_up(run),
        ranks=run.gang.start.names if run.gang else (),
        starts=run.gang.starts if run.gang else 0,
        benched=[copied(run_pb2.Failure, failure) for failure in run.suspended.values()],
    )
