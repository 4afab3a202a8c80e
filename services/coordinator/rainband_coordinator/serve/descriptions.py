"""A run's message, even where the run holds something that a message cannot."""

from rainband.rpc.decode import enum_number
from rainband.v1 import run_pb2
from rainband_coordinator.decide.records import ACTIVE, Run
from rainband_coordinator.operate.coordinator import Coordinator, cause_of
from rainband_coordinator.serve import messages


def describe(coordinator: Coordinator, run: Run) -> run_pb2.Run:
    """Such a run fails if it is active, and is shown without its progress."""
    try:
        return messages.encode_run(run)
    except Exception as error:
        reason = f"cannot describe the run: {cause_of(error)}"
        if (life := coordinator.cluster.runs.get(run.id)) and life.run.state in ACTIVE:
            coordinator.fail(life, "describe the run", error)
            coordinator.settle()
            run = life.run
    return run_pb2.Run(
        id=run.id,
        name=run.name,
        state=enum_number(run_pb2.RunState, run.state),
        spec_json=run.spec_json,
        submitted_at=run.submitted_at,
        model_name=run.model_name,
        sweep_id=run.sweep_id,
        owner=run.owner,
        reason="" if run.failure else reason,
        failure=run_pb2.Failure(message=run.failure.message) if run.failure else None,
    )
