"""What shard 0 tells the coordinator about a run, wherever its state lives."""

from rainband.job.reasons import Waiting
from rainband.v1.node_pb2 import Concerns
from rainband_ps.decide.phases import Phase, Phases
from rainband_ps.decide.run import Run

_SLOW_SECONDS = 10.0


def concerns(run: Run, phases: Phases, now: float) -> Concerns:
    roster, referee = run.roster, run.referee
    returning = {roster.members[session].seat for session in phases.returning}
    return Concerns(
        overdue=[seat for seat in roster.attendance.overdue(now) if seat not in returning],
        spares=int(phases.is_training and referee.wants_spare(now)),
        unsound={seat: how for seat, how in referee.unsound.items() if roster.admits(seat)},
        dead_end=phases.failure or "",
        heard=roster.attendance.heard(now),
    )


def reason(run: Run, phases: Phases, now: float) -> str:
    """Why the run is not training, if it is not."""
    if not phases.is_live:
        return "saving the checkpoint"
    if phases.is_training and (shortfall := run.roster.shortfall(now)):
        return shortfall
    if phases.current is Phase.MEASURING:
        return ""
    for session, grant in run.dispatcher.grants.items():
        if now - grant.since > _SLOW_SECONDS and (held := grant.ledger.held(session)):
            kind = "batch" if grant.ledger is run.ledger else "evaluation batch"
            name = run.member(session).name
            return f"{name} has been busy with {kind} {held[0]} for {now - grant.since:.0f} s"
    if phases.is_training:
        return run.referee.reason(now)
    if phases.is_evaluating:
        return "evaluating"
    return Waiting("waiting for the training loops to return")
