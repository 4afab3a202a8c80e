"""Every RPC and every route of the console, as each kind of caller. A new one needs a row here."""

import importlib
import itertools
import pkgutil
from contextlib import closing, suppress
from functools import cached_property

import grpc
import pytest
from google.protobuf import json_format, message_factory

import rainband
from rainband.calls.submission import Submission
from rainband.rpc import tokens
from rainband.rpc.channels import open_channel
from rainband_coordinator.console.app import make_app
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.store.state_folder import StateFolder
from rainband_coordinator.store.weights_folder import WeightsFolder
from tests.support.commands import write_model
from tests.support.waiting import pause_all, wait_for

CALLERS = [
    *("nobody", "forger", "node token", "node", "other trainer", "trainer"),
    *("other pass", "pass", "other user", "owner", "admin"),
]
"""The forger has a run's credential with a wrong signature, and the admin the cluster's token.
A pass is what a trainer shows to servers."""
ANYONE = set(CALLERS)
PEOPLE, OWNERS, ADMINS = {"other user", "owner", "admin"}, {"owner", "admin"}, {"admin"}
OF_THE_RUN, AT_ITS_SERVERS = {"trainer", "admin"}, {"pass", "admin"}

HELLO = {"run_id": "{placed}", "generation": 1, "shard": 9}
RPCS = {
    "AccessService": {
        "GetCaller": (PEOPLE | {"node"}, {}),
        "ListUsers": (PEOPLE, {}),
        "AddUser": (ADMINS, {}),
        "RemoveUser": (ADMINS, {"name": "nobody"}),
        "Invite": (ADMINS, {"seconds": 1}),
        "CancelInvitations": (ADMINS, {}),
        "Redeem": (set(), {}),  # no token stands in for an invitation
        "Certify": ({"node"}, {}),
        "ListMachines": (PEOPLE, {}),
        "RevokeMachine": (ADMINS, {"name": "nobody"}),
    },
    "ControlService": {
        "SubmitRun": (PEOPLE, {}),
        "GetRun": (PEOPLE, {"run": "{run}"}),
        "ListRuns": (PEOPLE, {}),
        "WatchRun": (PEOPLE, {"run": "{run}"}),
        "ReadEvents": (PEOPLE, {"run": "{run}"}),
        "PauseRun": (OWNERS, {"run": "{run}"}),
        "ResumeRun": (OWNERS, {"run": "{run}"}),
        "StopRun": (OWNERS, {"run": "{run}"}),
        "ScaleRun": (OWNERS, {"run": "{run}", "workers": 2}),
        "DeleteRun": (OWNERS, {"run": "{run}"}),
        "ReadMetrics": (PEOPLE, {"run": "{run}"}),
        "ExportModel": (PEOPLE, {"run": "{run}"}),
        "ListCheckpoints": (PEOPLE, {"run": "{run}"}),
        "ListFiles": (PEOPLE, {"run": "{run}"}),
        "ReadFile": (PEOPLE, {"run": "{run}", "name": "x"}),
        "ListNodes": (PEOPLE, {}),
        "DrainNode": (ADMINS, {"node": "worker-0", "undo": True}),
        "AddModel": (OWNERS, "replacement"),
        "GetModel": (PEOPLE, {"name": "{model}"}),
        "ListModels": (PEOPLE, {}),
        "RemoveModel": (OWNERS, {"name": "{model}"}),
        "BackUp": (ADMINS, {}),
    },
    "NodeService": {
        "Attach": ({"node", "node token", "admin"}, {}),
        "Upload": (OF_THE_RUN, {"header": {"run_id": "{placed}", "part": {"generation": 99}}}),
        "Download": (OF_THE_RUN, {"run_id": "{placed}", "file": "bundle"}),
        "ListReturned": (OF_THE_RUN, {"run_id": "{placed}"}),
        "PutReturned": (OF_THE_RUN, {"header": {"run_id": "{placed}", "name": "x"}}),
        "RemoveReturned": (OF_THE_RUN, {"run_id": "{placed}", "name": "x"}),
    },
    "ShardService": {
        "Train": (AT_ITS_SERVERS, {"hello": HELLO}),
        "Heartbeat": (AT_ITS_SERVERS, {"hello": HELLO}),
        "Hold": (AT_ITS_SERVERS, {"hello": HELLO}),
        "ReadHeld": (AT_ITS_SERVERS, {"hello": HELLO}),
    },
    "SweepService": {
        "SubmitSweep": (PEOPLE, {}),
        "ListSweeps": (PEOPLE, {}),
        "ReadSweep": (PEOPLE, {"sweep": "{sweep}"}),
        "StopSweep": (OWNERS, {"sweep": "{sweep}"}),
        "RestartTrial": (OWNERS, {"sweep": "{sweep}", "trial": 1}),
        "DeleteSweep": (OWNERS, {"sweep": "{sweep}"}),
    },
}

ROUTES = [
    (ANYONE, "/static", "/static/icon.svg", None),
    (ANYONE, "/sign-out", "/sign-out", {}),
    (PEOPLE, "/", "/", None),
    (PEOPLE, "/sign-in", "/sign-in", None),
    (PEOPLE, "/sign-in", "/sign-in", {"token": "{token}"}),
    (PEOPLE, "/runs", "/runs", None),
    (PEOPLE, "/frame", "/frame", None),
    (PEOPLE, "/deleted", "/deleted?run={run}", None),
    (PEOPLE, "/compare", "/compare?run={run}", None),
    (PEOPLE, "/runs/{run}", "/runs/{run}", None),
    *(
        (OWNERS, "/runs/{run}", "/runs/{run}", {"verb": verb, "workers": "2"})
        for verb in ("pause", "resume", "stop", "skip", "scale", "delete")
    ),
    (PEOPLE, "/runs/{run}/log", "/runs/{run}/log", None),
    (PEOPLE, "/runs/{run}/weights", "/runs/{run}/weights", None),
    (PEOPLE, "/runs/{run}/checkpoints", "/runs/{run}/checkpoints", None),
    (PEOPLE, "/runs/{run}/files", "/runs/{run}/files", None),
    (PEOPLE, "/runs/{run}/file", "/runs/{run}/file?name=x", None),
    (PEOPLE, "/nodes", "/nodes", None),
    (ADMINS, "/nodes", "/nodes", {"node": "worker-0", "verb": "undo"}),
    (PEOPLE, "/sweeps", "/sweeps", None),
    (PEOPLE, "/sweeps/{sweep}", "/sweeps/{sweep}", None),
    (OWNERS, "/sweeps/{sweep}", "/sweeps/{sweep}", {"verb": "stop"}),
    (OWNERS, "/sweeps/{sweep}", "/sweeps/{sweep}", {"verb": "skip", "trial": "1"}),
    (OWNERS, "/sweeps/{sweep}", "/sweeps/{sweep}", {"verb": "restart", "trial": "1"}),
    (PEOPLE, "/models", "/models", None),
    (PEOPLE, "/model", "/model?name={model}", None),
    (PEOPLE, "/new", "/new?model={model}", None),
    (PEOPLE, "/new", "/new?model={model}", {"workers": "none"}),
    (PEOPLE, "/new", "/new?run={run}", None),
    (PEOPLE, "/new", "/new?run={run}", {"workers": "none"}),
]
"""Who is admitted, the route, a path on it, and the form that is posted if it is a POST."""

NEVER_STARTS = {"workers": 2, "min_workers": 2}
WAITS = """
import time

def compute_loss(model, batch):
    time.sleep(600)
"""


def services():
    names = (each.name for each in pkgutil.iter_modules(rainband.v1.__path__))
    files = [importlib.import_module(f"rainband.v1.{n}") for n in names if n.endswith("_pb2")]
    return {n: s for file in files for n, s in file.DESCRIPTOR.services_by_name.items()}


class Belongings:
    """Ada's. Each is made when a row first names it."""

    numbers = itertools.count()

    def __init__(self, team, code, placed):
        self._ada, self._code, self.placed, self.token = team.ada, code, placed, None

    def __getitem__(self, name):
        return getattr(self, name)

    def fill(self, value):
        if isinstance(value, dict):
            return {key: self.fill(inner) for key, inner in value.items()}
        return value.format_map(self) if isinstance(value, str) else value

    @cached_property
    def run(self):
        return self._ada.submit(self._code, **NEVER_STARTS).id

    @cached_property
    def sweep(self):
        space = {"space": {"seed": [1]}}
        return self._ada.sweep({"model": str(self._code), "sweep": space, **NEVER_STARTS}).id

    @cached_property
    def model(self):
        return self._ada.add_model(f"model-{next(self.numbers)}", self._code).name

    def replacement(self, kind):
        submission = Submission.prepare(rainband.RunSpec(model=self._code))
        header = {"name": self.model, "submission": submission.header(""), "replace": True}
        return list(submission.requests(kind, header))


@pytest.fixture(scope="module")
def placed(team, tmp_path_factory):
    """A run of ada's that the server holds."""
    run = team.ada.submit(write_model(tmp_path_factory.mktemp("placed"), WAITS))
    wait_for(lambda: (info := run.info()).state == "running" and not info.reason)
    yield run.id
    for sweep in team.admin.sweeps():
        with suppress(rainband.StateError):
            team.admin.find_sweep(sweep.id).stop()
    pause_all(team.admin)


@pytest.fixture(scope="module")
def credentials(team, placed):
    secret = team.cluster.token
    return {
        "nobody": "unknown",
        "forger": tokens.for_run("another token", placed),
        "node token": tokens.for_nodes(secret),
        "other pass": tokens.for_servers(tokens.for_run(secret, "0" * 12), 1),
        "pass": tokens.for_servers(tokens.for_run(secret, placed), 1),
        "node": team.enrol("node"),
        "other trainer": tokens.for_run(secret, "0" * 12),
        "trainer": tokens.for_run(secret, placed),
        "other user": team.tokens["bo"],
        "owner": team.tokens["ada"],
        "admin": secret,
    }


@pytest.fixture
def admitted(team, placed, credentials, tmp_path):
    """The callers for whom `attempt(token, belongings)` is true."""

    def admitted(attempt):
        found, belongings = set(), Belongings(team, write_model(tmp_path), placed)
        for caller in CALLERS:
            if caller == "admin":  # the owner may have deleted them
                belongings = Belongings(team, write_model(tmp_path), placed)
            belongings.token = credentials[caller]
            found |= {caller} if attempt(credentials[caller], belongings) else set()
        return found

    return admitted


def test_every_rpc_has_a_row():
    served = {name: set(service.methods_by_name) for name, service in services().items()}
    assert served == {name: set(rows) for name, rows in RPCS.items()}


def test_every_route_has_a_row(tmp_path):
    coordinator = Coordinator(StateFolder(tmp_path), WeightsFolder(None), "token")
    with closing(coordinator.database):
        routes = make_app(coordinator).router.routes()
    served = {(route.method.replace("HEAD", "GET"), route.resource.canonical) for route in routes}
    assert served == {("GET" if form is None else "POST", route) for _, route, _, form in ROUTES}


@pytest.mark.parametrize(("service", "name"), [(s, name) for s in RPCS for name in RPCS[s]])
def test_who_may_call(team, admitted, service, name):
    expected, fields = RPCS[service][name]
    kind = message_factory.GetMessageClass(services()[service].methods_by_name[name].input_type)
    [server] = (node.address for node in team.admin.nodes() if node.role == "server")
    address = server if service == "ShardService" else team.cluster.address

    def attempt(token, belongings):
        if isinstance(fields, str):
            messages = belongings[fields](kind)
        else:
            messages = [json_format.ParseDict(belongings.fill(fields), kind())]
        with open_channel(address, team.security(token)) as channel:
            call = channel.stream_stream(f"/rainband.v1.{service}/{name}")
            try:
                next(call((each.SerializeToString() for each in messages), timeout=30), None)
            except grpc.RpcError as error:
                status = error.code().name
            else:
                status = "OK"
        assert status not in ("UNAVAILABLE", "UNIMPLEMENTED", "UNKNOWN", "DEADLINE_EXCEEDED")
        return status not in ("UNAUTHENTICATED", "PERMISSION_DENIED")

    assert admitted(attempt) == expected


@pytest.mark.parametrize(
    ("expected", "route", "path", "form"), ROUTES, ids=[f"{row[2]} {row[3]}" for row in ROUTES]
)
def test_who_may_use_the_console(team, credentials, admitted, expected, route, path, form):
    people = {credentials[caller] for caller in PEOPLE}

    def attempt(token, belongings):
        headers = {"Authorization": f"Bearer {token}", "Sec_Fetch_Site": "same-origin"}
        headers = team.sign_in(token) if token in people else headers
        status = team.request(belongings.fill(path), belongings.fill(form), **headers).status
        assert status < 500
        return status not in (401, 403)

    assert admitted(attempt) == expected


def test_a_run_that_is_run_again_is_the_viewers(team, placed, tmp_path):
    adas, bo = Belongings(team, write_model(tmp_path), placed), team.sign_in(team.tokens["bo"])
    again = team.request(f"/new?run={adas.run}", {}, **bo).headers["Location"]
    assert team.bo.run(again.removeprefix("/runs/")).info().owner == "bo"
    for path in ("/models", f"/model?name={adas.model}"):
        assert b"by ada" in team.request(path, **bo).content
