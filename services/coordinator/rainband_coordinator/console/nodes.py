"""The page of workers and servers."""

from aiohttp import web

from rainband_coordinator.console.rendering import fields_of, page, see_other, viewer
from rainband_coordinator.operate import operations
from rainband_coordinator.operate.coordinator import Coordinator


class NodePages:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/nodes", self._list), web.post("/nodes", self._drain)]

    async def _list(self, request: web.Request) -> web.Response:
        cluster = self._coordinator.cluster
        nodes = [node for node in cluster.nodes.values() if node.connected]
        nodes.sort(key=lambda node: (len(node.name), node.name))  # so 9 comes before 10
        benchings = {node.id: cluster.benchings(node) for node in nodes}
        return await page("nodes", nodes=nodes, work=cluster.work(), benchings=benchings)

    async def _drain(self, request: web.Request) -> web.Response:
        fields = await fields_of(request)
        operations.drain(
            self._coordinator, viewer(), fields.get("node", ""), fields.get("verb") == "undo"
        )
        return see_other("/nodes")
