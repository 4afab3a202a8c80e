"""The page of workers and servers."""

from typing import NamedTuple

from aiohttp import web

from rainband.reports.cluster_report import mirror_text
from rainband_coordinator.console.rendering import fields_of, page, see_other, viewer
from rainband_coordinator.decide.records import Node, Run
from rainband_coordinator.operate import operations
from rainband_coordinator.operate.coordinator import Coordinator


class Task(NamedTuple):
    """What a node is doing for one run."""

    verb: str
    run: Run
    reason: str = ""


def _task(node: Node, run: Run) -> Task:
    seats = run.seats.values()
    seat = next((seat for seat in seats if any(p.node == node.id for p in seat.places)), None)
    if seat and seat.leaving:
        return Task("leaving", run)
    if run.intent and run.shards:
        return Task("saving", run)
    if seat and (seat.held or not run.origin):
        return Task("preparing for", run)
    if run.reason or not run.shards:
        return Task("waiting in", run, run.reason)
    return Task("training" if node.is_worker else "serving", run)


class NodePages:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/nodes", self._list), web.post("/nodes", self._drain)]

    async def _list(self, request: web.Request) -> web.Response:
        cluster = self._coordinator.cluster
        nodes = [node for node in cluster.nodes.values() if node.connected]
        nodes.sort(key=lambda node: (len(node.name), node.name))  # so 9 comes before 10
        suspended_for = {node.id: cluster.suspensions_of(node) for node in nodes}
        work = cluster.work()
        tasks = {node.id: [_task(node, run) for run in work[node.id]] for node in nodes}
        mirror = self._coordinator.mirror_status()
        return await page(
            "nodes",
            nodes=nodes,
            work=work,
            tasks=tasks,
            suspended_for=suspended_for,
            mirror=mirror,
            mirror_text=mirror and mirror_text(mirror),
        )

    async def _drain(self, request: web.Request) -> web.Response:
        fields = await fields_of(request)
        operations.drain(
            self._coordinator, viewer(), fields.get("node", ""), fields.get("verb") == "undo"
        )
        return see_other("/nodes")
