"""Between protobuf messages and the plain values that `decide` works with."""

import dataclasses
from typing import get_args

from rainband.job.plan import Plan
from rainband.rpc import decode
from rainband.v1 import node_pb2, run_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.commits import Commit
from rainband_ps.decide.leader import Instructions
from rainband_ps.decide.tally import RunPosition
from rainband_ps.decide.turns import Answer, BatchResult, Push, Score, Turn, Verdict, Want, Work

_COMMITS = {kind.__name__.lower(): kind for kind in get_args(Commit)}
_WANTS = {pb.WANT_WORK: Want.WORK, pb.WANT_MORE: Want.MORE, pb.WANT_EXCHANGE: Want.EXCHANGE}


def encode_commit(commit: Commit) -> pb.FollowResponse:
    return pb.FollowResponse(**{type(commit).__name__.lower(): dataclasses.asdict(commit)})  # type: ignore[arg-type]


def decode_commit(message: pb.FollowResponse) -> Commit:
    name = str(message.WhichOneof("kind"))
    body = getattr(message, name)
    fields = (f for f in body.DESCRIPTOR.fields if not f.has_presence or body.HasField(f.name))
    commit: Commit = _COMMITS[name](**{field.name: getattr(body, field.name) for field in fields})
    return commit


def decode_instructions(assignment: node_pb2.ShardAssignment) -> Instructions:
    return Instructions(
        assignment.seats,
        assignment.last_seat,
        assignment.saved_commit,
        assignment.save_step,
        pause=assignment.halt == node_pb2.HALT_PAUSE,
        stop=assignment.halt == node_pb2.HALT_STOP,
    )


def decode_turn(turn: pb.Turn) -> Turn:
    return Turn(
        _WANTS.get(turn.want, Want.NOTHING),
        _decode_push(turn.push) if turn.HasField("push") else None,
        [_decode_score(score) for score in turn.scores],
        [decode.point(note) for note in turn.notes],
        turn.lease_ahead,
        turn.stop,
    )


def _decode_push(push: pb.Push) -> Push:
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


def _decode_score(score: pb.Score) -> Score:
    values = {name: (value.mean, value.weight) for name, value in score.values.items()}
    return Score(score.snapshot, score.batch, values)


def encode_answer(answer: Answer, verdict: Verdict | None) -> pb.Reply:
    return pb.Reply(
        commit=answer.commit,
        verdict=pb.Verdict.Value(f"VERDICT_{verdict.name}") if verdict else pb.VERDICT_UNSPECIFIED,
        live_workers=answer.live_workers,
        work=_encode_work(answer.work) if answer.work else None,
        evaluations=[decode.encode_point(point) for point in answer.evaluations],
    )


def _encode_work(work: Work) -> pb.Work:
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
