"""The gRPC face of sweeps."""

import json
from collections.abc import AsyncIterator
from functools import partial

from rainband.rpc.decode import copied, enum_number
from rainband.v1 import sweep_pb2 as pb
from rainband.v1.run_pb2 import RunState
from rainband.v1.sweep_pb2_grpc import SweepServiceServicer
from rainband_coordinator.decide.standings import Standings
from rainband_coordinator.decide.trials import Trial
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.intake import Submission
from rainband_coordinator.serve import messages
from rainband_coordinator.serve.gate import caller_of
from rainband_coordinator.serve.serving import Context, answering
from rainband_coordinator.sweeps import operations

_PAGE = 200


class SweepService(SweepServiceServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._caller = partial(caller_of, coordinator)
        self._sweeps = coordinator.database.sweeps

    async def SubmitSweep(
        self, requests: AsyncIterator[pb.SubmitSweepRequest], context: Context
    ) -> pb.SubmitSweepResponse:
        async with answering(context):
            requests = aiter(requests)
            submission = copied(Submission, (await anext(requests, pb.SubmitSweepRequest())).header)
            chunks = ((each.bundle, each.weights) async for each in requests)
            sweep = await operations.submit(
                self._coordinator, self._caller(context), submission, chunks
            )
            standings = operations.standings(self._coordinator, sweep)
        return pb.SubmitSweepResponse(sweep=encode_sweep(standings))

    async def ListSweeps(
        self, request: pb.ListSweepsRequest, context: Context
    ) -> AsyncIterator[pb.ListSweepsResponse]:
        async with answering(context):
            for sweep in self._sweeps.newest(request.limit or None):
                standings = operations.standings(self._coordinator, sweep)
                yield pb.ListSweepsResponse(sweep=encode_sweep(standings))

    async def ReadSweep(
        self, request: pb.ReadSweepRequest, context: Context
    ) -> AsyncIterator[pb.ReadSweepResponse]:
        async with answering(context):
            standings = operations.standings(self._coordinator, self._sweeps.find(request.sweep))
        sweep = encode_sweep(standings)
        yield pb.ReadSweepResponse(sweep=sweep)
        for first in range(0, len(standings.trials), _PAGE):
            page = standings.trials[first : first + _PAGE]
            yield pb.ReadSweepResponse(trials=[encode_trial(t, sweep.metric) for t in page])

    async def StopSweep(
        self, request: pb.StopSweepRequest, context: Context
    ) -> pb.StopSweepResponse:
        async with answering(context):
            trial = request.trial if request.HasField("trial") else None
            caller, is_named = self._caller(context), trial is not None
            operations.stop(
                self._coordinator, caller, request.sweep, trial, skip_evaluation=is_named
            )
        return pb.StopSweepResponse()

    async def RestartTrial(
        self, request: pb.RestartTrialRequest, context: Context
    ) -> pb.RestartTrialResponse:
        async with answering(context):
            operations.restart(
                self._coordinator, self._caller(context), request.sweep, request.trial
            )
        return pb.RestartTrialResponse()

    async def DeleteSweep(
        self, request: pb.DeleteSweepRequest, context: Context
    ) -> pb.DeleteSweepResponse:
        async with answering(context):
            await operations.delete(self._coordinator, self._caller(context), request.sweep)
        return pb.DeleteSweepResponse()


def encode_sweep(standings: Standings) -> pb.Sweep:
    sweep, best = standings.sweep, standings.best
    goal = sweep.spec.settings.goal
    return copied(
        pb.Sweep,
        sweep,
        state=enum_number(RunState, standings.state),
        counts={str(state): count for state, count in standings.counts.items()},
        metric=goal.metric,
        maximizes=goal.maximizes,
        best=encode_trial(best, goal.metric) if best else None,
        notes=standings.notes,
        waiting=standings.waiting,
    )


def encode_trial(trial: Trial, metric: str) -> pb.Trial:
    return copied(
        pb.Trial,
        trial,
        state=enum_number(RunState, trial.state),
        values_json=json.dumps(trial.values),
        score=trial.score(metric),
        reason=trial.reason(metric),
        progress=messages.encode_progress(trial.progress),
    )
