"""Between protobuf messages and the coordinator's records."""

from rainband.errors import SpecError
from rainband.v1 import control_pb2, run_pb2
from rainband_coordinator.decide.records import Failure, Model, Node, Progress, Run, State
from rainband_coordinator.operate.intake import Submission
from rainband_coordinator.serve.stats import add_up
from rainband_coordinator.store.database.history import Stored


def decode_node(node: control_pb2.Node) -> Node:
    is_worker = node.role == control_pb2.ROLE_WORKER
    place = node.address, node.device, max(node.cpus, 1), node.cpu_pool, node.memory
    return Node(node.id, node.name, is_worker, *place)


def encode_node(node: Node, runs: list[Run]) -> control_pb2.Node:
    return control_pb2.Node(
        id=node.id,
        name=node.name,
        role=control_pb2.ROLE_WORKER if node.is_worker else control_pb2.ROLE_SERVER,
        address=node.address,
        device=node.device,
        cpus=node.cpus,
        cpu_pool=node.cpu_pool,
        memory=node.memory,
        runs=[run.id for run in runs],
        run_names=[run.name for run in runs],
        drained=node.drained,
    )


def decode_progress(progress: run_pb2.Progress) -> Progress:
    fields = {field.name: value for field, value in progress.ListFields()}
    return Progress.model_validate(fields | {"eval": dict(progress.eval)})


def encode_progress(progress: Progress) -> run_pb2.Progress:
    return run_pb2.Progress(**progress.model_dump())


def decode_failure(failure: run_pb2.Failure, node: str = "") -> Failure:
    return Failure(
        message=failure.message, traceback=failure.traceback, node=node, fatal=failure.fatal
    )


def decode_kind(kind: control_pb2.EventKind.ValueType) -> str:
    if kind not in control_pb2.EventKind.values():
        raise SpecError(f"{kind} is not a kind of event")
    return control_pb2.EventKind.Name(kind).removeprefix("EVENT_KIND_").lower()


def encode_event(stored: Stored) -> control_pb2.Event:
    sequence, time, event = stored
    return control_pb2.Event(
        sequence=sequence,
        time=time,
        kind=control_pb2.EventKind.Value(f"EVENT_KIND_{event.kind.upper()}"),
        text=event.text,
        node=event.node,
        step=event.step,
        values=event.values,
    )


def decode_submission(header: control_pb2.Submission) -> Submission:
    return Submission(
        header.spec_json, header.weights_size, header.model_name, header.idempotency_key
    )


def encode_model(model: Model) -> control_pb2.Model:
    fields = {"name", "description", "spec_json", "added_at"}
    return control_pb2.Model(**model.model_dump(include=fields))


def encode_state(state: State) -> run_pb2.RunState.ValueType:
    return run_pb2.RunState.Value(f"RUN_STATE_{state.name}")


def decode_state(state: run_pb2.RunState.ValueType) -> State:
    if not state or state not in run_pb2.RunState.values():
        raise SpecError(f"{state} is not a state of a run")
    return State[run_pb2.RunState.Name(state).removeprefix("RUN_STATE_")]


def encode_run(run: Run) -> run_pb2.Run:
    return run_pb2.Run(
        id=run.id,
        name=run.name,
        state=encode_state(run.state),
        reason=run.reason,
        spec_json=run.spec_json,
        progress=encode_progress(run.progress),
        failure=run_pb2.Failure(**run.failure.model_dump()) if run.failure else None,
        workers=[seat.name for seat in run.seats.values()],
        servers=[shard.name for shard in run.shards],
        submitted_at=run.submitted_at,
        stats=add_up(run),
        model_name=run.model_name,
        sweep_id=run.sweep_id,
        worker_limit=run.worker_limit or 0,
    )
