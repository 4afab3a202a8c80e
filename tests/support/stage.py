"""A real coordinator in this process, with a run and nodes that a test arranges by hand."""

import asyncio
import re
import time
from concurrent.futures import Future
from threading import Thread

import grpc
from structlog.testing import capture_logs

import rainband
from rainband.rpc import tokens
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.v1 import node_pb2
from rainband.v1.control_pb2_grpc import add_ControlServiceServicer_to_server
from rainband.v1.node_pb2_grpc import NodeServiceServicer, add_NodeServiceServicer_to_server
from rainband_coordinator.accounts import users
from rainband_coordinator.console.app import serving_console
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Node, Progress, Run, State
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.serve.control_service import ControlService
from rainband_coordinator.store.state_folder import StateFolder
from rainband_coordinator.store.weights_folder import WeightsFolder
from tests.support.web import request

NAME = "<b>[red]digits"


class ScriptedNodeService(NodeServiceServicer):
    version = ""

    async def Attach(self, requests, context):
        yield node_pb2.AttachResponse(version=self.version)


class Stage:
    """Nothing reconciles, so `run` and the nodes stay as the test leaves them."""

    def __init__(self, folder):
        spec_json = rainband.RunSpec(model="model.py", workers=2).to_json()
        self.run = Run(id="abc", name=NAME, spec_json=spec_json, submitted_at=time.time())
        self.run.state = State.RUNNING
        self.run.progress = Progress(steps=50, total_steps=90, eval={"loss": 0.5})
        self.node_service, self._ready = ScriptedNodeService(), Future()
        self._thread = Thread(target=asyncio.run, args=[self._serve(folder)])
        self._thread.start()
        self.address, self._link, self._stop = self._ready.result(60)

    async def _serve(self, folder):
        coordinator = Coordinator(StateFolder(folder), WeightsFolder(None), "token")
        self.coordinator, self._loop = coordinator, asyncio.get_running_loop()
        with coordinator.database.transaction():
            coordinator.database.runs.add(self.run, "")
        coordinator.cluster.runs["abc"] = Lifecycle(self.run)
        coordinator.cluster.attach(Node("w0", "worker-0", True, version="<u>0.1"), 0)
        coordinator.cluster.attach(Node("w1", "worker-1", True), 0)
        server, stopped = grpc.aio.server(), asyncio.Event()
        add_ControlServiceServicer_to_server(ControlService(coordinator), server)
        add_NodeServiceServicer_to_server(self.node_service, server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        console = serving_console(coordinator, Address("127.0.0.1", 0), Security("token"))
        with capture_logs() as logs:
            await console.__aenter__()
        self._ready.set_result(
            (address, logs[0]["link"], lambda: self._loop.call_soon_threadsafe(stopped.set))
        )
        await stopped.wait()
        await console.__aexit__(None, None, None)
        await server.stop(None)
        coordinator.database.close()

    def close(self):
        self._stop()
        self._thread.join()

    def info(self):
        with rainband.Client() as client:
            return client.run("abc").last_seen

    def call(self, function, *arguments):
        """In the coordinator's thread, which alone may use the database."""

        async def call():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(60)

    def store(self, write):
        self.call(self.coordinator.commit, lambda: write(self.coordinator.database))

    def add_user(self, name):
        self.call(users.add, self.coordinator, name, False, token := tokens.new(tokens.USER))
        return token

    def request(self, path, form=None, token="token"):
        return request(self._link, path, form, Authorization=f"Bearer {token}")

    def page(self, path, token="token"):
        response = self.request(path, token=token)
        assert response.status == 200
        html = " ".join(response.content.decode().split())
        assert not re.search("<[biu]>|<module>|[\x07\x1b]", html)
        return html
