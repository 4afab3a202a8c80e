"""Today's coordinator gives each node, of the first release or today's, the runs that it can do."""

import json
import re
from contextlib import closing

import pytest
from safetensors.torch import load_file

from rainband.job.release import VERSION
from tests.chaos.rig import MODES
from tests.compat.mixed import FIRST, OLD_MODES, MixedCluster, assert_counted, command, counting
from tests.support.commands import write_model
from tests.support.waiting import pause_all, wait_for

pytestmark = pytest.mark.long

OLD_WORKERS, NEW_WORKERS = ("worker-old-0", "worker-old-1"), ("worker-new-0", "worker-new-1")
NO_NEW_SERVER = f"waiting for a parameter server of release {VERSION} or later"
WITH_A_COUNTER = """
class Net(nn.Linear):
    def forward(self, inputs):
        self.mark += self.training
        return super().forward(inputs)

def build_model():
    model = Net(4, 2)
    model.register_buffer("mark", torch.tensor(0.0))
    return model
"""
WITH_A_HOOK = """
import rainband

class Marker(rainband.Hook):
    def after_exchange(self, model):
        model.mark.fill_(4)

def build_hooks():
    return [Marker()]

def build_model():
    model = nn.Linear(4, 2)
    model.register_buffer("mark", torch.tensor(0.0))
    return model
"""


@pytest.fixture(scope="module")
def standing_cluster(old_code, tmp_path_factory):
    with closing(MixedCluster(tmp_path_factory.mktemp("mixed"), old_code)) as cluster:
        cluster.start("coordinator")
        yield cluster


@pytest.fixture
def mixed(standing_cluster):
    """Today's coordinator. A test chooses its nodes with `use`, and must harm none."""
    yield standing_cluster
    pause_all(standing_cluster.client)
    assert not standing_cluster.dead()


@pytest.mark.parametrize("mode", OLD_MODES)
def test_old_nodes_alone_train_a_new_run(mixed, tmp_path, mode):
    mixed.use("server-old", *OLD_WORKERS)
    assert_counted(counting(mixed, tmp_path / "run", OLD_MODES[mode]).start())


def test_a_run_that_needs_this_release_waits_for_its_nodes_and_lets_others_by(mixed, tmp_path):
    mixed.use("server-old", *OLD_WORKERS)
    trial = counting(mixed, tmp_path / "new", MODES["summing"], priority=1).start()
    assert re.fullmatch(
        "waiting for workers: it needs 2 and the cluster has 2, "
        "but worker-old-. and worker-old-. are of an older release",
        wait_for(lambda: trial.run.info().reason),
    )
    assert_counted(counting(mixed, tmp_path / "first", OLD_MODES["synchronous"]).start())

    mixed.use("server-old", *OLD_WORKERS, *NEW_WORKERS)
    wait_for(lambda: trial.run.info().reason == NO_NEW_SERVER)
    assert_counted(counting(mixed, tmp_path / "second", OLD_MODES["synchronous"]).start())

    mixed.use("server-old", "server-new", *OLD_WORKERS, *NEW_WORKERS)
    assert_counted(trial)
    assert {event.node for event in trial.told("worker_joined")} == set(NEW_WORKERS)
    for name in ("server-old", *OLD_WORKERS):
        assert trial.run.id not in mixed.log(name)


@pytest.mark.parametrize("mode", OLD_MODES)
@pytest.mark.parametrize("server", ["server-old", "server-new"])
def test_an_old_and_a_new_worker_train_together(mixed, tmp_path, server, mode):
    mixed.use(server, OLD_WORKERS[0], NEW_WORKERS[0])
    trial = counting(mixed, tmp_path / "run", OLD_MODES[mode], pace=0.01).start()
    assert_counted(trial)
    assert len({visit.pid for visit in trial.visits()}) == 2


@pytest.mark.parametrize("server", ["server-old", "server-new"])
def test_an_old_and_a_new_worker_train_together_under_topk(mixed, tmp_path, server):
    mixed.use(server, OLD_WORKERS[0], NEW_WORKERS[0])
    keys = {"pace": 0.01, "compression": "topk", "topk_fraction": 0.04}
    trial = counting(mixed, tmp_path / "run", OLD_MODES["synchronous"], **keys).start()
    assert_counted(trial, within=0.05)
    assert len({visit.pid for visit in trial.visits()}) == 2


@pytest.mark.parametrize("mode", OLD_MODES)
def test_new_workers_train_a_new_run_on_an_old_server(mixed, tmp_path, mode):
    mixed.use("server-old", *NEW_WORKERS)
    assert_counted(counting(mixed, tmp_path / "run", OLD_MODES[mode]).start())


def test_a_run_that_a_new_worker_began_lets_the_old_ones_go(mixed, tmp_path):
    mixed.use("server-new", OLD_WORKERS[0], NEW_WORKERS[0])
    trial = counting(mixed, tmp_path / "run", OLD_MODES["synchronous"], min_workers=1).start()
    assert_counted(trial)
    assert trial.told("worker_left", "of an older release", OLD_WORKERS[0])
    assert len({visit.pid for visit in trial.visits()}) == 1


@pytest.mark.parametrize("changes", [WITH_A_HOOK, WITH_A_COUNTER], ids=["hook", "buffer"])
def test_a_model_file_that_needs_a_new_server_waits_for_one(mixed, tmp_path, changes):
    mixed.use("server-old", *NEW_WORKERS)
    run = mixed.client.submit(write_model(tmp_path, changes), batch_size=16)
    wait_for(lambda: run.info().reason == NO_NEW_SERVER or not run.last_seen.is_active)
    assert run.last_seen.is_active
    mixed.use("server-old", "server-new", *NEW_WORKERS)
    result = run.wait(60)
    assert (result.state, result.samples, result.benched) == ("completed", 64, ())
    assert result.state_dict()["mark"] == 4


def test_nodes_shows_each_ones_release(mixed):
    mixed.use("server-old", "server-new", *OLD_WORKERS, *NEW_WORKERS)
    expected = {name: FIRST if "old" in name else VERSION for name in mixed.versions()}
    listed = json.loads(command(mixed.variables, "nodes", "--json"))
    assert {node["name"]: node["version"] for node in listed} == expected
    heads, *rows = map(str.split, command(mixed.variables, "nodes").splitlines())
    assert {row[1]: row[heads.index("version")] for row in rows} == expected


def test_the_old_command_trains_on_new_nodes(mixed, tmp_path):
    mixed.use("server-new", *NEW_WORKERS)
    command(mixed.old_variables, "train", write_model(tmp_path), "--out", tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors").keys() == {"weight", "bias"}
