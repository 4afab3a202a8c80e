"""Whether a push counts, and what else happens to it in every kind of round."""

from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.phases import Phases
from rainband_ps.decide.run import Run
from rainband_ps.decide.tally import samples_in

SETTLING = (pb.VERDICT_ACCEPTED, pb.VERDICT_SKIPPED)
"""The verdicts that settle a push's batches for good."""


def batches_of(push: pb.Push) -> list[int]:
    return [result.batch for result in push.batches]


def judge(
    run: Run, phases: Phases, session: int, push: pb.Push, has_slot: bool, now: float
) -> pb.Verdict.ValueType:
    """Its batches must be open in the ledger, and its result neither too old nor in doubt."""
    batches, limit = batches_of(push), run.pacing.max_staleness
    if not (phases.is_training and batches and run.ledger.may_settle(session, batches)):
        return pb.VERDICT_LATE
    is_stale = not has_slot or (limit is not None and run.version - push.version > limit)
    if push.diverged and push.may_overflow and not is_stale:
        return pb.VERDICT_SKIPPED
    if is_stale or not run.referee.stands(run.member(session).seat, push, now):
        return pb.VERDICT_STALE
    return pb.VERDICT_SKIPPED if push.diverged else pb.VERDICT_ACCEPTED


def acceptance(run: Run, session: int, push: pb.Push) -> pb.Commit:
    accept = pb.Commit.Accept(
        session=session,
        sequence=push.sequence,
        first_batch=min(batches_of(push), default=0),
        weight=sum(result.weight for result in push.batches),
        samples=sum(samples_in(run.plan, result) for result in push.batches),
        mask=push.mask,
        edited=push.edited,
    )
    return pb.Commit(accept=accept)


def end_lease(run: Run, session: int, push: pb.Push, now: float) -> None:
    """Whatever the verdict. Batches that it did not settle go back to be leased again."""
    if push.keep_leases:
        run.ledger.release(session, batches_of(push))
        run.news += 1
    else:
        run.dispatcher.clock(session, now, push.compute_seconds)
        run.release(session)


def may_lease_ahead(run: Run, phases: Phases, session: int, now: float) -> bool:
    """Whether a replica may have a further lease before it pushes the one that it holds."""
    if not (phases.is_training and run.ledger.held(session)):
        return False
    if phases.is_winding_down or run.roster.shortfall(now):
        return False
    has_case = bool(run.referee.case(run.member(session).seat, now))
    has_evaluation = any(each.ledger.has_free() for each in run.evaluations.open.values())
    return run.pacing.rounds.may_extend(has_case or has_evaluation)
