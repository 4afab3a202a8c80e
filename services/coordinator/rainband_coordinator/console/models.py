"""The pages of registered models, and starting a run of one."""

from aiohttp import web

from rainband.spec.unset import describe
from rainband_coordinator.console.new_training import NewTraining
from rainband_coordinator.console.rendering import page
from rainband_coordinator.console.runs import listing
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.store.database.runs import Selection


class ModelPages:
    """A model is named in the query, since a path could not hold a name such as `..`."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._models = coordinator.database.models

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/models", self._list),
            web.get("/model", self._show),
            web.get("/new", self._new),
            web.post("/new", self._start),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        return await page("models", models=self._models.all())

    async def _show(self, request: web.Request) -> web.Response:
        model = self._models.find(request.query.get("name", ""))
        runs = listing(self._coordinator, Selection(model=model.name), request)
        return await page("model", 200, model=model, spec=describe(model.spec), **runs)

    async def _new(self, request: web.Request) -> web.Response:
        training = await NewTraining.asked_for(self._coordinator, request.query)
        return await training.show()

    async def _start(self, request: web.Request) -> web.Response:
        training = await NewTraining.asked_for(self._coordinator, request.query)
        return await training.start(request)
