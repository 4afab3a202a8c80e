"""The coordinator's gRPC face towards clients."""

from collections.abc import AsyncIterator, Callable
from functools import partial

from rainband.rpc.decode import copied, encode_point
from rainband.v1 import control_pb2 as pb
from rainband.v1 import run_pb2
from rainband.v1.control_pb2_grpc import ControlServiceServicer
from rainband_coordinator.decide import steering
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE
from rainband_coordinator.operate import operations, returned
from rainband_coordinator.operate.backup import backing_up
from rainband_coordinator.operate.checkpoints import checkpoints_of
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.export import exporting, read_whole
from rainband_coordinator.operate.intake import Submission
from rainband_coordinator.serve import messages
from rainband_coordinator.serve.descriptions import describe
from rainband_coordinator.serve.gate import caller_of
from rainband_coordinator.serve.serving import Context, answering
from rainband_coordinator.store.database.runs import Selection


class ControlService(ControlServiceServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._caller = partial(caller_of, coordinator)
        self._history = coordinator.database.history
        self._models = coordinator.database.models
        self._describe = partial(describe, coordinator)

    # Runs.

    async def SubmitRun(
        self, requests: AsyncIterator[pb.SubmitRunRequest], context: Context
    ) -> pb.SubmitRunResponse:
        async with answering(context):
            requests = aiter(requests)
            submission = copied(Submission, (await anext(requests, pb.SubmitRunRequest())).header)
            chunks = ((each.bundle, each.weights) async for each in requests)
            run = await operations.submit(
                self._coordinator, self._caller(context), submission, chunks
            )
        return pb.SubmitRunResponse(run=self._describe(run))

    async def GetRun(self, request: pb.GetRunRequest, context: Context) -> pb.GetRunResponse:
        async with answering(context):
            run = self._coordinator.find(request.run).run
        return pb.GetRunResponse(run=self._describe(run))

    async def ListRuns(self, request: pb.ListRunsRequest, context: Context) -> pb.ListRunsResponse:
        async with answering(context):
            which = Selection(set(map(messages.decode_state, request.states)), request.model_name)
            runs, token = operations.list_runs(
                self._coordinator, which, request.page_token, request.page_size
            )
        return pb.ListRunsResponse(runs=map(self._describe, runs), next_page_token=token)

    async def WatchRun(
        self, request: pb.WatchRunRequest, context: Context
    ) -> AsyncIterator[pb.WatchRunResponse]:
        async with answering(context):
            run, after = self._coordinator.find(request.run).run, min(request.after, 2**62)
            sent = self._describe(run)
            yield pb.WatchRunResponse(run=sent)
            while True:
                change = self._coordinator.progressed.next
                self._caller(context)  # raises once the user has been removed
                # The state is read before the events, so a final state comes after all of them.
                run = self._coordinator.find(run.id).run
                current, over = self._describe(run), run.state not in ACTIVE
                for page in self._history.events(run.id, after):
                    for stored in page:
                        yield pb.WatchRunResponse(event=messages.encode_event(stored))
                    after = page[-1].sequence
                if over or current != sent:
                    yield pb.WatchRunResponse(run=(sent := current))
                if over:
                    return
                await change.wait()

    async def ReadEvents(
        self, request: pb.ReadEventsRequest, context: Context
    ) -> AsyncIterator[pb.ReadEventsResponse]:
        async with answering(context):
            run = self._coordinator.find(request.run).run.id
            kinds = set(map(messages.decode_kind, request.kinds))
            whole = not request.HasField("tail")
            after = 0 if whole else self._history.start_of_tail(run, kinds, request.tail)
            for page in self._history.events(run, after, kinds):
                yield pb.ReadEventsResponse(events=map(messages.encode_event, page))
            yield pb.ReadEventsResponse(sequence=self._history.start_of_tail(run, (), 0))

    async def PauseRun(self, request: pb.PauseRunRequest, context: Context) -> pb.PauseRunResponse:
        return pb.PauseRunResponse(run=await self._steer(request.run, steering.pause, context))

    async def StopRun(self, request: pb.StopRunRequest, context: Context) -> pb.StopRunResponse:
        return pb.StopRunResponse(run=await self._steer(request.run, steering.stop, context))

    async def ResumeRun(
        self, request: pb.ResumeRunRequest, context: Context
    ) -> pb.ResumeRunResponse:
        async with answering(context):
            length = request.epochs or None, request.max_steps or None
            caller, values = self._caller(context), dict(request.secrets)
            run = operations.resume(self._coordinator, caller, request.run, *length, values)
        return pb.ResumeRunResponse(run=self._describe(run))

    async def ScaleRun(self, request: pb.ScaleRunRequest, context: Context) -> pb.ScaleRunResponse:
        run = await self._steer(
            request.run, lambda life: steering.scale(life, request.workers), context
        )
        return pb.ScaleRunResponse(run=run)

    async def DeleteRun(
        self, request: pb.DeleteRunRequest, context: Context
    ) -> pb.DeleteRunResponse:
        async with answering(context):
            await operations.delete(self._coordinator, self._caller(context), request.run)
        return pb.DeleteRunResponse()

    async def ReadMetrics(
        self, request: pb.ReadMetricsRequest, context: Context
    ) -> AsyncIterator[pb.ReadMetricsResponse]:
        async with answering(context):
            for page in self._history.points(self._coordinator.find(request.run).run.id):
                yield pb.ReadMetricsResponse(points=map(encode_point, page))

    async def ExportModel(
        self, request: pb.ExportModelRequest, context: Context
    ) -> AsyncIterator[pb.ExportModelResponse]:
        step = request.step if request.HasField("step") else None
        opening = exporting(self._coordinator, request.run, step)
        async with answering(context), opening as (run, chunks):
            yield pb.ExportModelResponse(run=self._describe(run))
            async for chunk in chunks:
                yield pb.ExportModelResponse(data=chunk)

    async def ListCheckpoints(
        self, request: pb.ListCheckpointsRequest, context: Context
    ) -> pb.ListCheckpointsResponse:
        async with answering(context):
            found = checkpoints_of(self._coordinator, self._coordinator.find(request.run).run)
        return pb.ListCheckpointsResponse(checkpoints=map(messages.encode_checkpoint, found))

    async def ListFiles(
        self, request: pb.ListFilesRequest, context: Context
    ) -> pb.ListFilesResponse:
        async with answering(context):
            files, damage = await returned.list_files(self._coordinator, request.run)
        return pb.ListFilesResponse(files=(copied(pb.File, file) for file in files), damage=damage)

    async def ReadFile(
        self, request: pb.ReadFileRequest, context: Context
    ) -> AsyncIterator[pb.ReadFileResponse]:
        opening = returned.opening_file(self._coordinator, request.run, request.name)
        async with answering(context), opening as (file, reader):
            yield pb.ReadFileResponse(file=copied(pb.File, file))
            async for chunk in read_whole(reader):
                yield pb.ReadFileResponse(data=chunk)

    # Nodes.

    async def ListNodes(
        self, request: pb.ListNodesRequest, context: Context
    ) -> pb.ListNodesResponse:
        cluster = self._coordinator.cluster
        nodes, work = [n for n in cluster.nodes.values() if n.connected], cluster.work()
        described = (messages.encode_node(n, work[n.id], cluster.suspensions_of(n)) for n in nodes)
        status = self._coordinator.mirror_status()
        mirror = copied(pb.Mirror, status) if status else None
        return pb.ListNodesResponse(nodes=described, mirror=mirror)

    async def DrainNode(
        self, request: pb.DrainNodeRequest, context: Context
    ) -> pb.DrainNodeResponse:
        async with answering(context):
            node = operations.drain(
                self._coordinator, self._caller(context), request.node, request.undo
            )
        work = self._coordinator.cluster.work()
        return pb.DrainNodeResponse(node=messages.encode_node(node, work[node.id], []))

    # Registered models.

    async def AddModel(
        self, requests: AsyncIterator[pb.AddModelRequest], context: Context
    ) -> pb.AddModelResponse:
        async with answering(context):
            requests = aiter(requests)
            header = (await anext(requests, pb.AddModelRequest())).header
            model = await operations.add_model(
                self._coordinator,
                self._caller(context),
                header.name,
                header.description,
                header.replace,
                copied(Submission, header.submission),
                ((each.bundle, each.weights) async for each in requests),
            )
        return pb.AddModelResponse(model=copied(pb.Model, model))

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.GetModelResponse:
        async with answering(context):
            model = self._models.find(request.name)
        return pb.GetModelResponse(model=copied(pb.Model, model))

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> AsyncIterator[pb.ListModelsResponse]:
        async with answering(context):
            for model in self._models.all():
                yield pb.ListModelsResponse(model=copied(pb.Model, model))

    async def RemoveModel(
        self, request: pb.RemoveModelRequest, context: Context
    ) -> pb.RemoveModelResponse:
        async with answering(context):
            await operations.remove_model(self._coordinator, self._caller(context), request.name)
        return pb.RemoveModelResponse()

    # The whole state.

    async def BackUp(
        self, request: pb.BackUpRequest, context: Context
    ) -> AsyncIterator[pb.BackUpResponse]:
        async with answering(context), backing_up(self._coordinator, request.seals_keys) as pieces:
            async for piece in pieces:
                yield copied(pb.BackUpResponse, piece)

    async def _steer(
        self, reference: str, change: Callable[[Lifecycle], None], context: Context
    ) -> run_pb2.Run:
        async with answering(context):
            run = operations.steer(self._coordinator, self._caller(context), reference, change)
        return self._describe(run)
