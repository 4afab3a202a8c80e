"""Turns messages into records, so that protobuf types go no further; and points back again."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

from google.protobuf.message import Message

from rainband.job.blueprint import Blueprint, OptimizerSpec, ParameterGroup, TensorSpec
from rainband.records import (
    Checkpoint,
    Event,
    Failure,
    Mirror,
    ModelInfo,
    Node,
    Point,
    RunInfo,
    SweepInfo,
    Trial,
)
from rainband.stats import RunStats, ServerStats, WorkerStats
from rainband.v1 import control_pb2, run_pb2, sweep_pb2

T = TypeVar("T")


def enum_word(enum: Any, number: int) -> Any:
    """`RUN_STATE_QUEUED` as "queued". A newer coordinator may send a value that we lack."""
    if number not in enum.values():
        return "unknown"
    return enum.Name(number).removeprefix(_prefix(enum)).lower()


def enum_number(enum: Any, word: str) -> Any:
    return enum.Value(_prefix(enum) + word.upper())


def _prefix(enum: Any) -> Any:
    return enum.Name(0).removesuffix("UNSPECIFIED")


def copied(kind: type[T], source: object, /, **given: object) -> T:
    """A record or a message. Each field that is not `given` is the source's of the same name."""
    described: Any = kind
    taken = {name: getattr(source, name) for name in _fields(described) if name not in given}
    return kind(**taken, **given)


@cache
def _fields(kind: Any) -> tuple[str, ...]:
    """The public protos keep a field that has lost its use, and mark it as deprecated."""
    if not issubclass(kind, Message):
        return tuple(kind.__dataclass_fields__)
    return tuple(each.name for each in kind.DESCRIPTOR.fields if not each.GetOptions().deprecated)


def run_info(run: run_pb2.Run) -> RunInfo:
    progress = run.progress
    return copied(
        RunInfo,
        run,
        state=enum_word(run_pb2.RunState, run.state),
        steps=progress.steps,
        total_steps=progress.total_steps,
        epoch=progress.epoch,
        samples=progress.samples,
        skipped=progress.skipped,
        seconds=progress.seconds,
        loss=progress.loss if progress.HasField("loss") else None,
        eval=dict(sorted(progress.eval.items())),
        spec=json.loads(run.spec_json or "{}"),
        failure=copied(Failure, run.failure) if run.state == run_pb2.RUN_STATE_FAILED else None,
        workers=tuple(run.workers),
        groups=tuple(tuple(group.workers) for group in run.groups),
        servers=tuple(run.servers),
        ranks=tuple(run.ranks),
        missing_secrets=tuple(run.missing_secrets),
        best_step=progress.best_step if progress.HasField("best_step") else None,
        stats=_stats(run.stats) if run.HasField("stats") else None,
        model=run.model_name or None,
        sweep_id=run.sweep_id or None,
        worker_limit=run.worker_limit or None,
        benched=tuple(copied(Failure, failure) for failure in run.benched),
        eval_step=progress.eval_step if progress.HasField("eval_step") else None,
    )


def checkpoint(message: control_pb2.Checkpoint) -> Checkpoint:
    progress = message.progress
    final = progress.steps if progress.eval else None
    return copied(
        Checkpoint,
        message,
        step=progress.steps,
        epoch=progress.epoch,
        loss=progress.loss if progress.HasField("loss") else None,
        eval=dict(sorted(progress.eval.items())),
        eval_step=progress.eval_step if progress.HasField("eval_step") else final,
    )


def mirror(message: control_pb2.Mirror) -> Mirror:
    lag = message.lag_seconds if message.HasField("lag_seconds") else None
    return copied(Mirror, message, lag_seconds=lag)


def model(message: control_pb2.Model) -> ModelInfo:
    return copied(ModelInfo, message, spec=json.loads(message.spec_json))


def sweep_info(sweep: sweep_pb2.Sweep, trials: Iterable[sweep_pb2.Trial] = ()) -> SweepInfo:
    return copied(
        SweepInfo,
        sweep,
        state=enum_word(run_pb2.RunState, sweep.state),
        spec=json.loads(sweep.spec_json),
        counts=dict(sorted(sweep.counts.items())),
        best=_trial(sweep.best) if sweep.HasField("best") else None,
        trials=tuple(map(_trial, trials)),
        notes=tuple(sweep.notes),
    )


def _trial(trial: sweep_pb2.Trial) -> Trial:
    return Trial(
        number=trial.number,
        state=enum_word(run_pb2.RunState, trial.state),
        values=json.loads(trial.values_json),
        run_id=trial.run_id or None,
        run_name=trial.run_name or None,
        score=trial.score if trial.HasField("score") else None,
        eval=dict(sorted(trial.progress.eval.items())),
        steps=trial.progress.steps,
        total_steps=trial.progress.total_steps,
        seconds=trial.progress.seconds,
        failure=trial.failure or None,
        eval_step=trial.progress.eval_step if trial.progress.HasField("eval_step") else None,
        reason=trial.reason,
        is_waiting=trial.is_waiting,
    )


def event(message: control_pb2.Event) -> Event:
    kind = enum_word(control_pb2.EventKind, message.kind)
    return copied(Event, message, kind=kind, values=dict(sorted(message.values.items())), run=None)


def node(message: control_pb2.Node) -> Node:
    role = enum_word(control_pb2.Role, message.role)
    runs, names, benched = tuple(message.runs), tuple(message.run_names), tuple(message.benched_for)
    return copied(Node, message, role=role, runs=runs, run_names=names, benched_for=benched)


def blueprint(message: run_pb2.Blueprint) -> Blueprint:
    fields = {field.name: value for field, value in message.ListFields()}
    for kind in ("parameters", "buffers", "tables"):
        fields[kind] = tuple(
            TensorSpec(t.name, t.dtype, tuple(t.shape)) for t in fields.get(kind, ())
        )
    fields["optimizers"] = tuple(map(_optimizer, message.optimizers))
    fields["aliases"] = dict(message.aliases)
    return Blueprint(**fields)


def _optimizer(message: run_pb2.OptimizerSpec) -> OptimizerSpec:
    groups = (ParameterGroup(tuple(g.parameters), g.values_json) for g in message.groups)
    return OptimizerSpec(message.name, tuple(groups))


def _stats(stats: run_pb2.RunStats) -> RunStats:
    workers = tuple(copied(WorkerStats, worker) for worker in stats.workers)
    servers = tuple(copied(ServerStats, server) for server in stats.servers)
    return RunStats(workers, servers, stats.mean_staleness, stats.max_staleness)


def encode_point(point: Point) -> run_pb2.Point:
    kind = enum_number(run_pb2.PointKind, point.kind)
    return run_pb2.Point(kind=kind, step=point.step, values=point.values)


def point(message: run_pb2.Point) -> Point:
    kind = enum_word(run_pb2.PointKind, message.kind)
    return Point(kind, message.step, dict(sorted(message.values.items())))
