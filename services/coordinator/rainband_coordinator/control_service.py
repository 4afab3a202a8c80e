"""The coordinator's gRPC face towards clients."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator

from rainband.errors import SpecError, StateError
from rainband.v1 import control_pb2 as pb
from rainband.v1 import run_pb2
from rainband.v1.control_pb2_grpc import ControlServiceServicer
from rainband_coordinator import messages, submissions
from rainband_coordinator.coordinator import Coordinator
from rainband_coordinator.export import join_model
from rainband_coordinator.records import ACTIVE, Intent
from rainband_coordinator.serving import Context, answering, off_the_loop


class ControlService(ControlServiceServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._database = coordinator.database

    async def SubmitRun(
        self, requests: AsyncIterator[pb.SubmitRunRequest], context: Context
    ) -> pb.SubmitRunResponse:
        async with answering(context):
            run = await submissions.receive(self._coordinator, aiter(requests))
        return pb.SubmitRunResponse(run=messages.encode_run(run))

    async def GetRun(self, request: pb.GetRunRequest, context: Context) -> pb.GetRunResponse:
        async with answering(context):
            run = self._coordinator.find(request.run).run
        return pb.GetRunResponse(run=messages.encode_run(run))

    async def ListRuns(self, request: pb.ListRunsRequest, context: Context) -> pb.ListRunsResponse:
        token, live = request.page_token, self._coordinator.cluster.runs
        async with answering(context):
            if token and not (token.isdecimal() and len(token) < 18):
                raise SpecError("page_token must come from an earlier page")
            size = min(request.page_size or 100, 1_000)
            runs, rest = self._database.page_of_runs(int(token) if token else None, size)
        return pb.ListRunsResponse(
            runs=[messages.encode_run(live[r.id].run if r.id in live else r) for r in runs],
            next_page_token=str(rest or ""),
        )

    async def WatchRun(
        self, request: pb.WatchRunRequest, context: Context
    ) -> AsyncIterator[pb.WatchRunResponse]:
        async with answering(context):
            run, after = self._coordinator.find(request.run).run, min(request.after, 2**62)
            sent = messages.encode_run(run)
            yield pb.WatchRunResponse(run=sent)
            while True:
                change = self._coordinator.progressed.next
                # The state is read before the events, so a final state comes after all of them.
                run = self._coordinator.find(run.id).run
                current, over = messages.encode_run(run), run.state not in ACTIVE
                for after, time, event in self._database.events(run.id, after):  # noqa: B020
                    yield pb.WatchRunResponse(event=messages.encode_event(after, time, event))
                if over or current != sent:
                    yield pb.WatchRunResponse(run=(sent := current))
                if over:
                    return
                await change.wait()

    async def PauseRun(self, request: pb.PauseRunRequest, context: Context) -> pb.PauseRunResponse:
        return pb.PauseRunResponse(run=await self._steer(request.run, Intent.PAUSE, context))

    async def StopRun(self, request: pb.StopRunRequest, context: Context) -> pb.StopRunResponse:
        return pb.StopRunResponse(run=await self._steer(request.run, Intent.STOP, context))

    async def ResumeRun(
        self, request: pb.ResumeRunRequest, context: Context
    ) -> pb.ResumeRunResponse:
        return pb.ResumeRunResponse(run=await self._steer(request.run, None, context))

    async def ReadMetrics(
        self, request: pb.ReadMetricsRequest, context: Context
    ) -> AsyncIterator[pb.ReadMetricsResponse]:
        async with answering(context):
            for page in self._database.points(self._coordinator.find(request.run).run.id):
                yield pb.ReadMetricsResponse(points=map(messages.encode_point, page))

    async def ExportModel(
        self, request: pb.ExportModelRequest, context: Context
    ) -> AsyncIterator[pb.ExportModelResponse]:
        coordinator, folder = self._coordinator, self._coordinator.folder
        async with answering(context):
            run = coordinator.find(request.run).run
            saved, blueprint = run.saved, coordinator.blueprint(run)
            if saved is None or blueprint is None or not saved.name:
                raise StateError(f"{run.name} has no trained weights yet")
            await asyncio.to_thread(folder.checkpoints(run.id).verify, saved.name)
            files = [folder.file(run.id, name) for name in saved.files]
            async for chunk in off_the_loop(
                join_model(blueprint, folder.file(run.id, "origin"), files)
            ):
                yield pb.ExportModelResponse(data=chunk)

    async def ListNodes(
        self, request: pb.ListNodesRequest, context: Context
    ) -> pb.ListNodesResponse:
        cluster, runs = self._coordinator.cluster, defaultdict(list)
        for run in (life.run for life in cluster.active):
            for node in [s.node for s in run.seats.values()] + [s.node for s in run.shards]:
                runs[node].append(run.id)
        nodes = (node for node in cluster.nodes.values() if node.connected)
        return pb.ListNodesResponse(nodes=[messages.encode_node(n, runs[n.id]) for n in nodes])

    async def _steer(self, reference: str, intent: Intent | None, context: Context) -> run_pb2.Run:
        async with answering(context):
            life = self._coordinator.find(reference)
            if intent is None:
                life.resume()
            else:
                life.halt(intent)
            self._coordinator.adopt(life)
        return messages.encode_run(life.run)
