"""Gives a leader the rounds and the state that its run's mode calls for."""

from rainband_ps.decide.halt import Halt
from rainband_ps.decide.leader import Leader
from rainband_ps.decide.on_servers import ServerSaver, StateOnServers
from rainband_ps.decide.on_workers.recovery import Recovery
from rainband_ps.decide.on_workers.saver import WorkerSaver
from rainband_ps.decide.on_workers.state import StateOnWorkers
from rainband_ps.decide.on_workers.step_log import StepLog
from rainband_ps.decide.parts import Rounds
from rainband_ps.decide.phases import Phases
from rainband_ps.decide.run import Run
from rainband_ps.decide.streaming.rounds import StreamingRounds
from rainband_ps.decide.whole_rounds import WholeRounds


def with_state_on_servers(run: Run, shards: int, now: float) -> Leader:
    saver = ServerSaver(run)
    phases = Phases(run, saver)
    streams = run.plan.mode.fragment_count
    rounds: Rounds = StreamingRounds(run, phases, now) if streams else WholeRounds(run, phases)
    return Leader(run, phases, Halt(), rounds, StateOnServers(run, rounds, saver), shards)


def with_state_on_workers(
    run: Run, shards: int, recovery: Recovery, generation: int, kept_steps: int, now: float
) -> Leader:
    """`run` starts from the position that `recovery` has found."""
    steps = StepLog(run.plan, generation, recovery.position, kept_steps)
    saver = WorkerSaver(run, steps, recovery.checkpoint)
    phases, halt = Phases(run, saver), Halt()
    rounds = WholeRounds(run, phases)
    state = StateOnWorkers(run, phases, halt, rounds, steps, saver)
    state.begin(recovery, now)
    return Leader(run, phases, halt, rounds, state, shards)
