"""Turns messages into records, so that protobuf types go no further; and points back again."""

import json
from collections.abc import Iterable
from typing import Any

from rainband.job.blueprint import Blueprint, OptimizerSpec, ParameterGroup, TensorSpec
from rainband.records import Event, Failure, ModelInfo, Node, Point, RunInfo, SweepInfo, Trial
from rainband.stats import RunStats, ServerStats, WorkerStats
from rainband.v1 import control_pb2, run_pb2, sweep_pb2


def enum_word(enum: Any, number: int, prefix: str) -> Any:
    """`RUN_STATE_QUEUED` as "queued". A newer coordinator may send a value that we lack."""
    return enum.Name(number).removeprefix(prefix).lower() if number in enum.values() else "unknown"


def run_info(run: run_pb2.Run) -> RunInfo:
    progress, failure = run.progress, run.failure
    failed = run.state == run_pb2.RUN_STATE_FAILED
    return RunInfo(
        id=run.id,
        name=run.name,
        state=enum_word(run_pb2.RunState, run.state, "RUN_STATE_"),
        reason=run.reason,
        steps=progress.steps,
        total_steps=progress.total_steps,
        epoch=progress.epoch,
        samples=progress.samples,
        skipped=progress.skipped,
        seconds=progress.seconds,
        loss=progress.loss if progress.HasField("loss") else None,
        eval=dict(sorted(progress.eval.items())),
        spec=json.loads(run.spec_json or "{}"),
        failure=Failure(failure.message, failure.traceback, failure.node) if failed else None,
        workers=tuple(run.workers),
        servers=tuple(run.servers),
        submitted_at=run.submitted_at,
        best_step=run.progress.best_step if run.progress.HasField("best_step") else None,
        stats=_stats(run.stats) if run.HasField("stats") else None,
        model=run.model_name or None,
        sweep_id=run.sweep_id or None,
        worker_limit=run.worker_limit or None,
    )


def model(message: control_pb2.Model) -> ModelInfo:
    spec = json.loads(message.spec_json)
    return ModelInfo(message.name, message.description, spec, message.added_at)


def sweep_info(sweep: sweep_pb2.Sweep, trials: Iterable[sweep_pb2.Trial] = ()) -> SweepInfo:
    return SweepInfo(
        id=sweep.id,
        name=sweep.name,
        state=enum_word(run_pb2.RunState, sweep.state, "RUN_STATE_"),
        spec=json.loads(sweep.spec_json),
        submitted_at=sweep.submitted_at,
        metric=sweep.metric,
        maximizes=sweep.maximizes,
        counts=dict(sorted(sweep.counts.items())),
        best=_trial(sweep.best) if sweep.HasField("best") else None,
        trials=tuple(map(_trial, trials)),
    )


def _trial(trial: sweep_pb2.Trial) -> Trial:
    return Trial(
        number=trial.number,
        state=enum_word(run_pb2.RunState, trial.state, "RUN_STATE_"),
        values=json.loads(trial.values_json),
        run_id=trial.run_id or None,
        run_name=trial.run_name or None,
        score=trial.score if trial.HasField("score") else None,
        eval=dict(sorted(trial.progress.eval.items())),
        steps=trial.progress.steps,
        total_steps=trial.progress.total_steps,
        seconds=trial.progress.seconds,
        failure=trial.failure or None,
    )


def event(message: control_pb2.Event) -> Event:
    return Event(
        kind=enum_word(control_pb2.EventKind, message.kind, "EVENT_KIND_"),
        text=message.text,
        node=message.node,
        step=message.step,
        values=dict(sorted(message.values.items())),
        sequence=message.sequence,
        time=message.time,
    )


def node(message: control_pb2.Node) -> Node:
    return Node(
        id=message.id,
        name=message.name,
        role=enum_word(control_pb2.Role, message.role, "ROLE_"),
        address=message.address,
        device=message.device,
        cpus=message.cpus,
        memory=message.memory,
        runs=tuple(message.runs),
        run_names=tuple(message.run_names),
        drained=message.drained,
    )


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
    workers = tuple(WorkerStats(**{f.name: v for f, v in w.ListFields()}) for w in stats.workers)
    servers = tuple(ServerStats(**{f.name: v for f, v in s.ListFields()}) for s in stats.servers)
    return RunStats(workers, servers, stats.mean_staleness, stats.max_staleness)


def encode_point(point: Point) -> run_pb2.Point:
    kind = run_pb2.PointKind.Value(f"POINT_KIND_{point.kind.upper()}")
    return run_pb2.Point(kind=kind, step=point.step, values=point.values)


def point(message: run_pb2.Point) -> Point:
    kind = enum_word(run_pb2.PointKind, message.kind, "POINT_KIND_")
    return Point(kind, message.step, dict(sorted(message.values.items())))
