"""Between protobuf messages and the plain values that `decide` works with."""

import dataclasses
import math
from array import array
from typing import BinaryIO, get_args

from pydantic import TypeAdapter

from rainband.errors import SpecError
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.rpc import decode
from rainband.tensors import wire
from rainband.v1 import node_pb2, run_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.leader import Instructions
from rainband_ps.decide.log import Commit
from rainband_ps.decide.turns import (
    Answer,
    BatchResult,
    Checksum,
    Push,
    Score,
    Step,
    Transfer,
    Turn,
    Verdict,
    Want,
    Work,
)

_COMMITS = {kind.__name__.lower(): kind for kind in get_args(Commit)}
_POSITION = TypeAdapter(RunPosition)
_WANTS = {
    pb.WANT_WORK: Want.WORK,
    pb.WANT_MORE: Want.MORE,
    pb.WANT_EXCHANGE: Want.EXCHANGE,
    pb.WANT_LEAD: Want.LEAD,
}


def encode_commit(commit: Commit) -> pb.Commit:
    return pb.Commit(**{type(commit).__name__.lower(): dataclasses.asdict(commit)})  # type: ignore[arg-type]


def decode_commit(message: pb.Commit) -> Commit:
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
        saved_file=assignment.saved_file,
        last_old_seat=assignment.last_old_seat,
        has_spare=assignment.has_spare,
        fragile_step=assignment.failing_step,
        awaits_evaluation=assignment.awaits_evaluation,
        away=assignment.away,
        reached=assignment.reached,
        hurry=assignment.hurry,
        is_healing=assignment.is_healing,
    )


def decode_turn(turn: pb.Turn, outputs: BinaryIO, parameters: int) -> Turn:
    outputs.seek(0)
    state, is_final = turn.state, turn.HasField("final_changes")
    holder = turn.final_changes if is_final else turn
    return Turn(
        _WANTS.get(turn.want, Want.NOTHING),
        _decode_push(holder.push) if holder.HasField("push") else None,
        [_decode_score(score, outputs) for score in turn.scores.batches],
        [decode.point(note) for note in turn.notes],
        turn.lease_ahead,
        turn.stop,
        decode_position(state.position_json),
        state.in_step,
        state.leaving,
        _decode_checksum(state.checksum, parameters) if state.HasField("checksum") else None,
        is_final,
        turn.final_changes.digest,
        turn.wound_up,
        state.minds_lead,
        turn.hands_in,
    )


def decode_position(text: str) -> RunPosition | None:
    try:
        return _POSITION.validate_json(text) if text else None
    except ValueError:
        raise SpecError("position_json is not a position that shard 0 gave") from None


def _decode_checksum(checksum: pb.Checksum, parameters: int) -> Checksum:
    if len(checksum.values) != 8 * parameters:
        raise SpecError("a checksum must have two float32 values for each parameter")
    return Checksum(tuple(array("f", checksum.values)), checksum.hardware)


def _decode_push(push: pb.Push) -> Push:
    results = [
        BatchResult(
            r.batch,
            r.loss,
            r.weight,
            r.rate,
            r.push_norm if r.HasField("push_norm") else None,
            r.samples,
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
        push.compute_seconds,
        push.norm,
        [n for part in push.parts if (n := wire.split_fragment(part.name)[1]) is not None],
        _decode_transfer(push.transfer) if push.HasField("transfer") else None,
        push.is_alone,
    )


def _decode_transfer(transfer: pb.Transfer) -> Transfer:
    seconds = transfer.round_trip_seconds, transfer.model_seconds
    if not all(0 <= each < math.inf for each in seconds):
        raise SpecError("a transfer's seconds must be finite, and 0 or more")
    return Transfer(*seconds)


def _decode_score(score: pb.Score, outputs: BinaryIO) -> Score:
    values = {name: (value.mean, value.weight) for name, value in score.values.items()}
    return Score(score.snapshot, score.batch, values, outputs.read(min(score.outputs_size, 2**62)))


def encode_answer(plan: Plan, answer: Answer, verdict: Verdict | None) -> pb.Reply:
    return pb.Reply(
        verdict=pb.Verdict.Value(f"VERDICT_{verdict.name}") if verdict else pb.VERDICT_UNSPECIFIED,
        live_workers=answer.live_workers,
        work=_encode_work(plan, answer.work) if answer.work else None,
        evaluations=[decode.encode_point(point) for point in answer.evaluations],
        is_lead=answer.is_lead,
        catch_up=pb.CatchUp(
            steps=map(_encode_step, answer.steps), position_json=answer.position.to_json()
        )
        if answer.position
        else None,
    )


def _encode_step(step: Step) -> pb.SealedStep:
    return pb.SealedStep(
        position_json=step.position.to_json(),
        has_gradient=step.has_gradient,
        mask=step.mask,
        point=decode.encode_point(step.point) if step.point else None,
        groups_json=step.groups_json,
        is_alone=step.is_alone,
    )


def _encode_work(plan: Plan, work: Work) -> pb.Work:
    save = None
    if order := work.save:
        save = node_pb2.CheckpointPart(
            commit=order.number,
            progress=encode_progress(plan, order.position),
            complete=order.weights_only,
            points=map(decode.encode_point, order.points),
        )
    message = pb.Work(save=save)
    if work.load:
        message.load = work.load
    elif work.last_word:
        message.final_changes = True
    elif work.too_late and plan.mode.workers_step:
        message.leave = True
    elif work.too_late:
        message.next_generation = True
    elif work.done:
        message.done = True
    elif work.snapshot is not None:
        message.evaluate.CopyFrom(
            pb.Work.Evaluate(
                snapshot=work.snapshot,
                batches=work.batches,
                is_final=work.is_final,
                joins_outputs=work.joins_outputs,
            )
        )
    elif work.batches or work.carry:
        message.train.CopyFrom(
            pb.Work.Train(
                batches=work.batches,
                upcoming=work.upcoming,
                more=work.more,
                rate_drops=work.rate_drops,
                carry=pb.Carry(**dataclasses.asdict(work.carry)) if work.carry else None,
                is_alone=work.is_alone,
            )
        )
    return message


def encode_progress(plan: Plan, position: RunPosition) -> run_pb2.Progress:
    steps = plan.step_of(position.frontier + len(position.settled))
    has_best = position.reverted or position.best_step == plan.total_steps
    return run_pb2.Progress(
        steps=steps,
        total_steps=plan.total_steps,
        samples=position.samples,
        skipped=position.skipped,
        frontier=position.frontier,
        seconds=position.seconds,
        loss=position.loss,
        eval=position.eval,
        eval_step=position.eval_step if position.eval and not position.is_scored else None,
        best_step=position.best_step if has_best else None,
        epoch=min(steps, plan.total_steps - 1) // plan.steps_per_epoch,
    )
