"""Between protobuf messages and the plain values that the sequencer and the shard use."""

import dataclasses
from typing import get_args

from rainband.job.plan import Plan
from rainband.v1 import run_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.commits import Commit
from rainband_ps.decide.tally import RunPosition
from rainband_ps.decide.turns import BatchResult, Push, Score, Verdict, Work

_COMMITS = {kind.__name__.lower(): kind for kind in get_args(Commit)}


def encode_commit(commit: Commit) -> pb.FollowResponse:
    return pb.FollowResponse(**{type(commit).__name__.lower(): dataclasses.asdict(commit)})  # type: ignore[arg-type]


def decode_commit(message: pb.FollowResponse) -> Commit:
    name = str(message.WhichOneof("kind"))
    body = getattr(message, name)
    fields = (f for f in body.DESCRIPTOR.fields if not f.has_presence or body.HasField(f.name))
    commit: Commit = _COMMITS[name](**{field.name: getattr(body, field.name) for field in fields})
    return commit


def decode_push(push: pb.Push) -> Push:
    results = [
        BatchResult(
            r.batch, r.loss, r.weight, r.rate, r.push_norm if r.HasField("push_norm") else None
        )
        for r in push.batches
    ]
    return Push(
        push.sequence,
        results,
        push.version,
        push.diverged,
        push.mask,
        push.groups_json,
        push.keep_leases,
    )


def decode_score(score: pb.Score) -> Score:
    values = {name: (value.mean, value.weight) for name, value in score.values.items()}
    return Score(score.snapshot, score.batch, values)


def encode_verdict(verdict: Verdict) -> pb.Verdict.ValueType:
    return pb.Verdict.Value(f"VERDICT_{verdict.name}")


def encode_work(work: Work) -> pb.Work:
    return pb.Work(
        batches=work.batches,
        snapshot=work.snapshot,
        upcoming=work.upcoming,
        more=work.more,
        done=work.done,
        too_late=work.too_late,
    )


def encode_progress(plan: Plan, position: RunPosition) -> run_pb2.Progress:
    steps = plan.step_of(position.frontier + len(position.settled))
    return run_pb2.Progress(
        steps=steps,
        total_steps=plan.total_steps,
        samples=position.samples,
        skipped=position.skipped,
        frontier=position.frontier,
        seconds=position.seconds,
        loss=position.loss,
        eval=position.eval,
        best_step=position.best_step if position.reverted else None,
        epoch=min(steps, plan.total_steps - 1) // plan.steps_per_epoch,
    )
