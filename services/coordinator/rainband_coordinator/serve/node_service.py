"""The coordinator's gRPC face towards workers and servers."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

import structlog

from rainband.errors import ForbiddenError, NotFoundError, SpecError
from rainband.job.reasons import Waiting
from rainband.job.release import VERSION, release_conflict
from rainband.job.returned import History, ReturnedFile
from rainband.node.machine import host_id
from rainband.rpc import decode
from rainband.text import abridged
from rainband.v1 import node_pb2 as pb
from rainband.v1.control_pb2 import File
from rainband.v1.node_pb2_grpc import NodeServiceServicer
from rainband_coordinator.decide import gangs, generations, seating
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Event, Failure, Node
from rainband_coordinator.operate import returned
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.credentials import with_credentials
from rainband_coordinator.operate.downloads import downloading
from rainband_coordinator.operate.export import off_the_loop, read_ranges
from rainband_coordinator.serve import messages, uploads
from rainband_coordinator.serve.gate import caller_of, while_admitted
from rainband_coordinator.serve.serving import Context, answering
from rainband_coordinator.serve.stats import note_stats

log = structlog.get_logger()
News = TypeVar("News", pb.TrainerExit, pb.DataReport, pb.RankReport, pb.ShardReport)


def _stored(file: ReturnedFile, history: History) -> pb.StoredFile:
    return pb.StoredFile(file=decode.copied(File, file), history=history)


class NodeService(NodeServiceServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._caller = partial(caller_of, coordinator)
        self._cluster = coordinator.cluster

    async def Attach(
        self, requests: AsyncIterator[pb.AttachRequest], context: Context
    ) -> AsyncIterator[pb.AttachResponse]:
        coordinator, requests = self._coordinator, aiter(requests)
        async with answering(context):
            node = messages.decode_node((await anext(requests, pb.AttachRequest())).node)
            if not node.id:
                raise SpecError("the stream must open with the node's description")
            if conflict := release_conflict(abridged(node.name), node.version, VERSION):
                log.warning("node refused", node=node.name, reason=conflict)
                raise ForbiddenError(conflict)  # at any other refusal, a node would try again
            caller = self._caller(context)
            node.machine = "" if caller.is_admin else caller.name
            node.is_remote = node.host != host_id()
            machine = coordinator.database.accounts.machine(node.machine)
            self._cluster.check_newcomer(node)
            node.drained = node.id in coordinator.database.drains
        coordinator.attach(node)
        log.info("node attached", node=node.name, version=node.version)
        listening = asyncio.create_task(self._listen(node, requests))
        try:
            sent = None
            # Not before the next reconciliation, which is the first to know of this node.
            await coordinator.reassigned.next.wait()
            while self._cluster.is_attached(node) and node.connected:
                change = coordinator.reassigned.next
                if (news := (coordinator.assignments[node.id], coordinator.signposts)) != sent:
                    sent = news
                    yield self._completed(with_credentials(news[0], coordinator.token, machine))
                await change.wait()
        finally:
            listening.cancel()
            self._detach(node)
            log.info("node detached", node=node.name)

    async def Upload(
        self, requests: AsyncIterator[pb.UploadRequest], context: Context
    ) -> pb.UploadResponse:
        async with answering(context):
            requests = while_admitted(self._coordinator, context, requests)
            await uploads.receive(self._coordinator, self._caller(context), requests)
        return pb.UploadResponse()

    async def Download(
        self, request: pb.DownloadRequest, context: Context
    ) -> AsyncIterator[pb.DownloadResponse]:
        async with answering(context):
            self._caller(context).check_serves(request.run_id)
        opening = downloading(self._coordinator, request.run_id, request.file)
        async with answering(context), opening as file:
            fd, size = file.fileno(), os.fstat(file.fileno()).st_size
            ranges = [(fd, min(r.offset, size), r.size) for r in request.ranges]
            async for chunk in off_the_loop(read_ranges(ranges or [(fd, 0, size)])):
                self._caller(context)  # raises once its machine has been revoked
                yield pb.DownloadResponse(data=chunk)

    async def ListReturned(
        self, request: pb.ListReturnedRequest, context: Context
    ) -> pb.ListReturnedResponse:
        async with answering(context):
            self._caller(context).check_serves(request.run_id)
            files = await returned.list_versions(self._coordinator, request.run_id)
        return pb.ListReturnedResponse(files=(_stored(*each) for each in files))

    async def PutReturned(
        self, requests: AsyncIterator[pb.PutReturnedRequest], context: Context
    ) -> pb.PutReturnedResponse:
        async with answering(context):
            requests = while_admitted(self._coordinator, context, requests)
            header = (await anext(requests, pb.PutReturnedRequest())).header
            self._caller(context).check_serves(header.run_id)
            pieces = ((each.data, each.sha256) async for each in requests)
            history = dict(header.history)
            stored = await returned.put_file(
                self._coordinator, header.run_id, header.name, header.size, history, pieces
            )
        return pb.PutReturnedResponse(stored=_stored(*stored) if stored else None)

    async def RemoveReturned(
        self, request: pb.RemoveReturnedRequest, context: Context
    ) -> pb.RemoveReturnedResponse:
        async with answering(context):
            self._caller(context).check_serves(request.run_id)
            history = dict(request.history)
            await returned.remove_file(self._coordinator, request.run_id, request.name, history)
        return pb.RemoveReturnedResponse()

    def _completed(self, response: pb.AttachResponse) -> pb.AttachResponse:
        coordinator = self._coordinator
        response.signposts.extend(coordinator.signposts)
        if (life := self._cluster.runs.get(response.work.run_id)) and life.run.spec.secrets:
            response.work.secrets.update(coordinator.secrets.of(life.run.secrets_holder))
        return response

    async def _listen(self, node: Node, requests: AsyncIterator[pb.AttachRequest]) -> None:
        try:
            async for request in requests:
                if not self._cluster.is_attached(node):
                    break
                self._cluster.heard(node, time.monotonic())
                if request.leaving and not node.leaving:
                    node.leaving = True
                    self._coordinator.nodes_changed()
                if (links := dict(request.links)) != node.links:
                    node.links = links
                    self._coordinator.nodes_changed()
                if request.HasField("output"):
                    self._take_output(node, request.output)
                if request.HasField("rank"):
                    self._take(self._take_rank, node, request.rank)
                if request.HasField("exit"):
                    self._take(self._take_exit, node, request.exit)
                if request.HasField("data"):
                    self._take(self._take_data, node, request.data)
                for report in request.shards:
                    self._take(self._take_report, node, report)
        finally:
            self._detach(node)

    def _detach(self, node: Node) -> None:
        self._cluster.detach(node, time.monotonic())
        self._coordinator.nodes_changed()

    def _take_output(self, node: Node, output: pb.Output) -> None:
        try:
            life = self._coordinator.find(output.run_id)
        except NotFoundError:
            return
        run, step = life.run, life.run.progress.steps
        events = [Event(run.id, "output", line, node.name, step) for line in output.lines]
        with self._coordinator.failing(life, "store the run's output"):
            self._coordinator.record(run, events=events)

    def _take(self, act: Callable[[Lifecycle, Node, News], None], node: Node, news: News) -> None:
        if life := self._cluster.runs.get(news.run_id):
            with self._coordinator.failing(life, "take a node's report"):
                act(life, node, news)
            if life.dirty:
                self._coordinator.settle()

    def _take_exit(self, life: Lifecycle, node: Node, ended: pb.TrainerExit) -> None:
        failure = messages.decode_failure(ended.failure) if ended.HasField("failure") else None
        if life.run.gang:
            gangs.trainer_ended(life, ended.seat, failure, time.monotonic())
        else:
            seating.trainer_ended(life, ended.seat, failure, time.monotonic(), ended.process)

    def _take_rank(self, life: Lifecycle, node: Node, report: pb.RankReport) -> None:
        if (gang := life.run.gang) and report.seat in gang.start.seats:
            after = gangs.hear(life, messages.decode_rank(report, node.name), time.monotonic())
            self._coordinator.record(life.run, map(decode.point, report.points), after=after)

    def _take_data(self, life: Lifecycle, node: Node, report: pb.DataReport) -> None:
        life.dirty |= life.data_vote.hear(report.seat, messages.decode_view(report))

    def _take_report(self, life: Lifecycle, node: Node, report: pb.ShardReport) -> None:
        if not life.is_current(report.generation):
            return
        servers = [shard.node for shard in life.run.shards]
        if report.HasField("stats") and node.id in servers:
            note_stats(life.run, servers.index(node.id), report.stats)
        if servers[0] == node.id:
            life.shard_reason = Waiting(report.reason) if report.is_waiting else report.reason
            generations.hear_notices(life, list(report.notices))
            if report.HasField("progress"):
                life.run.progress = messages.decode_progress(report.progress)
            if report.HasField("progress") or life.run.gang:
                before, life.concerns = life.concerns, messages.decode_concerns(report.concerns)
                life.dirty |= life.concerns != before
            after = None
            if report.HasField("beginning") and life.run.begun != report.generation:
                generations.began(life, after := report.beginning.step, report.beginning.worker)
            self._coordinator.record(life.run, map(decode.point, report.points), after=after)
        concerns = report.concerns
        if why := concerns.dead_end or concerns.timed_out:
            failure = Failure(message=why, node=node.name, fatal=bool(concerns.dead_end))
            gangs.fail(life, failure, time.monotonic()) if life.run.gang else life.give_up(failure)
        if report.HasField("failure"):
            generations.shard_failed(
                life, messages.decode_failure(report.failure, node.name), time.monotonic()
            )
        elif report.HasField("ending"):
            generations.ended(
                life, report.ending.complete, report.ending.stopped, report.ending.lost
            )
