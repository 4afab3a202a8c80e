"""No number in a spec harms the coordinator, a server, or anybody else's run."""

import json
import random
import sqlite3
from contextlib import ExitStack, closing

import numpy as np
import pytest
import safetensors.numpy

import rainband
from rainband.cli import main
from rainband.node.run_files import RunFiles
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.v1 import node_pb2, run_pb2
from tests.support.by_hand import Services
from tests.support.commands import write_model
from tests.support.extreme_specs import NUMBERS, extreme_spec
from tests.support.raw import GROUP, Seat
from tests.support.waiting import pause_all, wait_for

pytestmark = pytest.mark.long

TOKEN = "for-this-test-only"
LARGEST = 2**63 - 1
NEED_MORE_SEATS = "min_workers", "gpus_per_worker", "processes_per_worker"


class Cluster(ExitStack):
    """A coordinator and a server, with a seat that founds runs and computes nothing."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.model = folder, write_model(folder)
        self.services = self.enter_context(Services(folder, RAINBAND_TOKEN=TOKEN))
        self.coordinator = self.services.coordinator()
        self.address = self.coordinator.address
        self.server = self.services.start("ps", "--coordinator", self.address)
        self.client = self.enter_context(rainband.Client(self.address, token=TOKEN))
        self.seat = Seat(Address.parse(self.address), Security(TOKEN))
        self.callback(self.seat.leave)

    def restart(self, meanwhile=lambda: None):
        self.coordinator.process.kill()
        self.coordinator.process.wait()
        meanwhile()
        self.coordinator = self.services.coordinator(listen=self.address)
        assert self.coordinator.address == self.address

    def schedule(self, spec, samples):
        """Submits the run, and gives it once its seat has been told where its shard is."""
        run = self.client.submit(spec)
        wait_for(
            lambda: self.seat.assignment.run_id == run.id and self.seat.assignment.describes_run
        )
        group = run_pb2.ParameterGroup(parameters=[0], values_json=json.dumps(GROUP))
        blueprint = run_pb2.Blueprint(
            parameters=[run_pb2.TensorSpec(name="w", dtype="F32", shape=[8])],
            optimizers=[run_pb2.OptimizerSpec(name="SGD", groups=[group])],
            train_samples=samples,
            eval_samples=samples,
        )
        description = node_pb2.RunDescription(seat=self.seat.assignment.seat, blueprint=blueprint)
        origin = safetensors.numpy.save({"weights/w": np.zeros(8, np.float32)})
        files = RunFiles(lambda: Address.parse(self.address), Security(TOKEN), run.id, lambda: True)
        with closing(files):
            files.upload(node_pb2.UploadHeader(description=description), lambda: [origin])
        wait_for(lambda: self.seat.assignment.HasField("placement"))
        return run

    def command(self, *words):
        with pytest.raises(SystemExit) as caught:
            main([*words, "--address", self.address])
        assert caught.value.code == 0, words

    def assert_well(self):
        for service in (self.coordinator, self.server):
            assert service.process.poll() is None
        for service in self.services.started:
            assert "Traceback" not in service.log.read_text()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("extremes")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared, monkeypatch):
    monkeypatch.setenv("RAINBAND_TOKEN", TOKEN)
    yield shared
    pause_all(shared.client)


def test_a_run_that_the_first_release_stored_with_such_numbers_is_listed_and_scheduled(cluster):
    run = cluster.schedule(rainband.RunSpec(model=cluster.model), 640)
    pause_all(cluster.client)

    def store_as_it_did():
        with closing(sqlite3.connect(cluster.folder / "state/rainband.db")) as database, database:
            [(text,)] = database.execute("SELECT record FROM runs WHERE id = ?", [run.id])
            record = json.loads(text)
            spec = json.loads(record["spec_json"]) | {"threads": 2**32, "epochs": LARGEST}
            spec["solver"]["lr"] = 1e300
            record["spec_json"], record["progress"]["total_steps"] = json.dumps(spec), LARGEST * 10
            text = json.dumps(record)
            database.execute("UPDATE runs SET record = ? WHERE id = ?", [text, run.id])

    cluster.restart(store_as_it_did)
    info = run.info()
    assert (info.spec["threads"], info.total_steps) == (2**32, LARGEST)
    for words in (["runs"], ["show", run.id], ["show", run.id, "--spec"]):
        cluster.command(*words)
    run.resume()
    wait_for(lambda: cluster.seat.assignment.HasField("placement"))
    assert cluster.seat.assignment.threads == 1024
    cluster.assert_well()


def test_valid_specs_are_scheduled_listed_and_reopened_and_harm_nothing(cluster):
    assert {"threads", "epochs", "solver.lr", "mode.n_push"} <= NUMBERS.keys()
    chance, totals = random.Random(0), {}
    for number in range(24):
        spec = extreme_spec(chance, cluster.model, but=NEED_MORE_SEATS)
        run = cluster.schedule(spec, chance.choice([1, 1000, 10**9, LARGEST]))
        totals[run.id] = run.info().total_steps
        assert 0 < totals[run.id] <= LARGEST, spec
        if number in (5, 17):
            cluster.restart()
        cluster.command("show", run.id)
        run.pause()
        assert run.wait(timeout=60).state == "paused", spec
    cluster.command("runs")
    assert totals.items() <= {run.id: run.total_steps for run in cluster.client.runs()}.items()

    cluster.client.drain(next(n.name for n in cluster.client.nodes() if n.name.startswith("raw")))
    cluster.services.start("worker", "--coordinator", cluster.address, "--work-dir", cluster.folder)
    ordinary = cluster.client.submit(cluster.model, epochs=10**12, max_steps=3).wait(timeout=90)
    assert (ordinary.state, ordinary.steps) == ("completed", 3)
    cluster.assert_well()
