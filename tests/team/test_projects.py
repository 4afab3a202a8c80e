"""A project's folder and its requirements, on workers that have neither."""

import platform
import shutil
from functools import partial
from importlib.metadata import version

import pytest

from rainband.v1 import control_pb2
from tests.support.commands import write_model
from tests.support.waiting import wait_for
from tests.support.web import request

_NETWORK = """\
import torch, yaml

def settings(path):
    with open(path) as file:
        return yaml.safe_load(file)

def network(path):
    return torch.nn.Linear(4, settings(path)["classes"])
"""
_SCRIPT = """\
import sys, torch, rainband
from tiny import network

model = network(sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.utils.data.TensorDataset(torch.eye(4).repeat(8, 1), torch.arange(32) % 2)
run = rainband.prepare(model, data, keep={"optimizer": optimizer}, batch_size=8, epochs=2)
for step in run.steps():
    for inputs, labels in step:
        step.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def project(rig, tmp_path):
    files = {
        "scripts/fit.py": _SCRIPT,
        "src/tiny/__init__.py": _NETWORK,
        "configs/small.yaml": "classes: 3",
        "configs/wide.yaml": "classes: 5",
        "configs/local.yaml": "classes: 7",
        ".gitignore": "local.yaml",
    }
    for name, text in files.items():
        (path := tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "work"


def test_a_project_trains_once_its_folder_is_gone(cli, client, project):
    flags = "--script --project work --set requires=torch>=2 --workers 2"
    assert cli(f"models add tiny work/scripts/fit.py {flags} -- configs/small.yaml").status == 0
    shutil.rmtree(project)

    result = client.submit("tiny").wait(60)
    assert (result.state, result.steps) == ("completed", 4), result.failure
    assert result.state_dict()["bias"].shape == (3,)

    # 64 is the default, and overrides the script's 8 all the same.
    done = cli("train tiny --batch-size 64 --workers 1 -- configs/wide.yaml")
    assert "completed: 2 steps" in done.out, done.err
    assert "runs/tiny/model.safetensors" in done.out
    assert client.run(client.runs(1)[0].id).state_dict()["bias"].shape == (5,)
    assert "cannot set project" in cli("submit tiny --project .").err


@pytest.mark.long
def test_the_consoles_form_starts_a_script(rig, client, project):
    client.add_model("form", project / "scripts/fit.py", script=True, project=project)
    ask = partial(request, rig.cluster.console_link(), Authorization=f"Bearer {rig.cluster.token}")
    assert b"# batch_size: 64" in ask("/model?name=form").content
    assert b"as the script says" in ask("/new?model=form").content
    typed = {"args": "configs/wide.yaml", "mode.type": "", "batch_size": "", "epochs": "1"}
    run = client.run(ask("/new?model=form", typed).headers["Location"].removeprefix("/runs/"))
    assert (run.wait(60).steps, len(run.state_dict()["bias"])) == (4, 5)


@pytest.mark.long
def test_a_sweep_gives_each_trial_its_own_arguments(client, project):
    keys = {"script": project / "scripts/fit.py", "args": "configs/{params.size}.yaml"}
    space = {"params.size": ["small", "wide"]}
    trials = client.sweep(keys | {"project": project, "sweep": {"space": space}}).wait(60).trials
    found = {
        t.values["params.size"]: len(client.run(t.run_id).state_dict()["bias"]) for t in trials
    }
    assert found == {"small": 3, "wide": 5}
    assert [trial.steps for trial in trials] == [8, 8]


@pytest.mark.long
def test_a_file_that_git_ignores_is_said_not_to_have_travelled(client, project):
    keys = {"script": True, "args": ["configs/local.yaml"], "project": project}
    failure = client.submit(project / "scripts/fit.py", **keys).wait(60).failure
    assert "configs/local.yaml did not travel" in failure.message


def test_a_run_waits_for_a_package_and_nodes_say_what_they_run_on(cli, client, tmp_path):
    run = client.submit(write_model(tmp_path), requires=["torch<2"])
    wait_for(lambda: f"lack torch<2 (found {version('torch')})" in run.info().reason)
    assert not run.info().workers
    found = {(node["python"], node["torch"]) for node in cli("nodes --json").json}
    assert found == {(platform.python_version(), version("torch"))}
    listed = client._connection.call(client._stub.ListNodes, control_pb2.ListNodesRequest())
    assert not any(node.packages for node in listed.nodes)


@pytest.mark.long
def test_a_registered_models_run_is_extended_by_either_command(cli, client, tmp_path):
    client.add_model("short", write_model(tmp_path), batch_size=32)
    assert "completed: 2 steps" in cli("train short --name longer").out
    assert "completed: 4 steps" in cli("train short --name longer --resume --epochs 2").out
    assert cli("resume longer --epochs 3").out == "longer resumed from step 4\n"
    assert client.run("longer").wait(60).steps == 6
