"""The SDK against a scripted coordinator, for faults that a real one cannot produce on cue."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import rainband
from rainband.calls import connection
from rainband.v1 import control_pb2 as pb
from rainband.v1 import control_pb2_grpc, run_pb2

LOST = grpc.StatusCode.UNAVAILABLE


def state(name, **fields):
    return run_pb2.Run(id="abc", name="digits", state=f"RUN_STATE_{name}", **fields)


def notice(sequence):
    return pb.Event(sequence=sequence, kind=pb.EVENT_KIND_NOTICE, text=f"notice {sequence}")


class Coordinator(control_pb2_grpc.ControlServiceServicer):
    """Each watch plays the next script. The first reply to a submit or a pause is lost."""

    def __init__(self):
        self.run = state("RUNNING")
        self.scripts = []
        self.watched_after = []
        self.submissions = []
        self.model = b"weights"

    def ListNodes(self, request, context):
        return pb.ListNodesResponse()

    def GetRun(self, request, context):
        if request.run != "abc":
            context.abort(grpc.StatusCode.NOT_FOUND, f"there is no run {request.run}")
        return pb.GetRunResponse(run=self.run)

    def ListRuns(self, request, context):
        page = int(request.page_token or 0)
        token = str(page + 1) if page < 2 else ""
        return pb.ListRunsResponse(runs=[run_pb2.Run(id=str(page))], next_page_token=token)

    def SubmitRun(self, requests, context):
        self.submissions.append(list(requests))
        if len(self.submissions) == 1:
            context.abort(LOST, "")
        return pb.SubmitRunResponse(run=self.run)

    def PauseRun(self, request, context):
        if self.run.state == run_pb2.RUN_STATE_PAUSED:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "digits is paused")
        self.run = state("PAUSED")
        context.abort(LOST, "")

    def WatchRun(self, request, context):
        self.watched_after.append(request.after)
        for item in self.scripts.pop(0) if self.scripts else [LOST]:
            if item is LOST:
                context.abort(LOST, "")
            elif item == "hang":
                ended = threading.Event()
                if context.add_callback(ended.set):
                    ended.wait()
            else:
                yield pb.WatchRunResponse(**{type(item).__name__.lower(): item})

    def ReadMetrics(self, request, context):
        point = run_pb2.Point(kind=run_pb2.POINT_KIND_TRAIN, step=1, values={"loss": 2})
        yield pb.ReadMetricsResponse(points=[point])

    def ListFiles(self, request, context):
        return pb.ListFilesResponse()

    def ExportModel(self, request, context):
        yield pb.ExportModelResponse(run=self.run)
        yield pb.ExportModelResponse(data=self.model[:3])
        yield pb.ExportModelResponse(data=self.model[3:])


@pytest.fixture
def coordinator(monkeypatch, tmp_path):
    monkeypatch.setenv("RAINBAND_TOKEN", "token")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text("def build_model(): ...\ndef train_data(): ...\n")
    servicer, server = Coordinator(), grpc.server(ThreadPoolExecutor(4))
    control_pb2_grpc.add_ControlServiceServicer_to_server(servicer, server)
    monkeypatch.setenv("RAINBAND_ADDRESS", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    yield servicer
    server.stop(None).wait()


@pytest.fixture
def client(coordinator):
    with rainband.Client(patience=0.3) as client:
        yield client


def test_a_retried_submit_sends_everything_again_under_one_key(coordinator, client, tmp_path):
    weights = bytes(range(256)) * 5000
    (tmp_path / "start.pt").write_bytes(weights)
    assert client.submit(rainband.RunSpec(model="model.py", weights="start.pt")).id == "abc"
    first, second = coordinator.submissions
    assert first == second
    assert first[0].header.idempotency_key
    assert b"".join(piece.weights for piece in second) == weights


def test_a_watch_carries_on_from_its_last_event(coordinator, client):
    done = state("COMPLETED", progress=run_pb2.Progress(steps=5))
    coordinator.scripts = [[state("RUNNING"), notice(4), LOST], [LOST], [notice(7), done]]
    events = list(client.run("abc").watch())
    kinds = [event.kind for event in events]
    assert kinds == ["progress", "notice", "reconnecting", "notice", "progress"]
    assert coordinator.watched_after == [0, 4, 4]
    assert (events[-1].run.state, events[-1].run.steps) == ("completed", 5)


def test_a_stream_that_ends_early_is_not_the_end_of_the_run(coordinator, client):
    coordinator.scripts = [[state("RUNNING")], [state("STOPPED")]]
    assert client.run("abc").wait().state == "stopped"


def test_waiting_ends_with_its_timeout_or_the_clients_patience(coordinator, client):
    coordinator.scripts = [[state("RUNNING"), "hang"]]
    with pytest.raises(TimeoutError, match=r"digits is still running after 0\.2 s"):
        client.run("abc").wait(0.2)
    with pytest.raises(rainband.UnreachableError, match=r"gave up after 0\.3 s"):
        client.run("abc").wait()


def test_a_pause_whose_reply_was_lost_succeeds_but_a_second_does_not(client):
    run = client.run("abc")
    assert run.pause().state == "paused"
    with pytest.raises(rainband.StateError, match="digits is paused"):
        run.pause()


def test_listings_follow_pages_and_refusals_are_our_own_errors(client):
    assert [run.id for run in client.runs()] == ["0", "1", "2"]
    assert [run.id for run in client.runs(limit=2)] == ["0", "1"]
    with pytest.raises(rainband.NotFoundError, match="there is no run other"):
        client.run("other")


@pytest.mark.parametrize("listening", [False, True])
def test_first_contact_with_a_dead_or_silent_port_fails_soon(coordinator, monkeypatch, listening):
    monkeypatch.setattr(connection, "FIRST_CONTACT_SECONDS", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(rainband.UnreachableError, match=f"the coordinator at {address}: "):
            rainband.train("model.py", address=address, progress=False)


def test_train_fills_the_folder_and_keeps_nothing_else(coordinator, tmp_path):
    coordinator.scripts = [[notice(1), state("COMPLETED")]]
    events = []
    result = rainband.train("model.py", out="a", mode="elastic", alpha=0.3, progress=events.append)
    assert (result.state, events[0].text) == ("completed", "notice 1")
    assert json.loads(coordinator.submissions[0][0].header.spec_json)["mode"]["alpha"] == 0.3
    files = {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()}
    assert files.keys() == {"model.safetensors", "metrics.jsonl", "summary.json"}
    assert files["model.safetensors"] == b"weights"


def test_a_failed_run_raises_with_the_users_traceback_and_leaves_a_summary(coordinator, tmp_path):
    failure = run_pb2.Failure(message="KeyError: 1", traceback="  File model.py", node="worker-1")
    coordinator.scripts = [[state("FAILED", failure=failure)]]
    with pytest.raises(rainband.RunFailedError) as caught:
        rainband.train("model.py", out="a", progress=False)
    assert str(caught.value) == "run digits failed on worker-1: KeyError: 1\n  File model.py"
    assert json.loads((tmp_path / "a/summary.json").read_text())["state"] == "failed"


def test_a_result_without_a_folder_still_has_its_tied_weights(coordinator):
    import safetensors.torch
    import torch

    metadata = {"format": "pt", "head.weight": "embed.weight"}
    coordinator.model = safetensors.torch.save({"embed.weight": torch.arange(3.0)}, metadata)
    coordinator.scripts = [[state("COMPLETED")]]
    result = rainband.train("model.py", progress=False)
    weights = result.state_dict()
    assert (result.out, sorted(weights)) == (None, ["embed.weight", "head.weight"])
    assert weights["head.weight"] is weights["embed.weight"]
    assert weights["head.weight"].tolist() == [0, 1, 2]
