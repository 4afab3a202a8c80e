"""The images, and the Compose file."""

import pytest

from tests.deploy.docker import COMPOSE
from tests.deploy.job import Job
from tests.support.waiting import wait_for


@pytest.fixture
def compose(docker, folder, monkeypatch):
    (folder / "token").write_text("a token\n")
    for name, value in (
        ("TOKEN_FILE", folder / "token"),
        ("DATA", folder),
        ("RAINBAND_TOKEN", "a token"),
    ):
        monkeypatch.setitem(docker.variables, name, value)
    try:
        yield lambda *words: docker(*COMPOSE, *words)
    finally:
        print(docker(*COMPOSE, "logs", "--tail", 10))
        docker(*COMPOSE, "down", "--volumes", "--timeout", 1)


def test_only_the_images_that_need_torch_have_it(docker):
    for target, needs in (
        ("coordinator", False),
        ("client", False),
        ("ps", True),
        ("worker", True),
    ):
        command = ["--entrypoint", "python", f"rainband-{target}", "-c", "import torch"]
        assert docker.succeeds("docker", "run", "--rm", *command) == needs
    assert docker("docker", "run", "--rm", "rainband-client", "--version").startswith("rainband ")


def test_a_run_outlasts_scaling_a_killed_server_and_a_restarted_coordinator(
    docker, compose, folder, undisturbed
):
    up = ["up", "--no-build", "--no-recreate", "--wait", "--scale"]
    compose(*up, "worker=1")
    containers = docker.json("docker", "inspect", *compose("ps", "--quiet").split())
    assert [each["State"]["Health"]["Status"] for each in containers] == ["healthy"] * 4
    assert all(each["HostConfig"]["ReadonlyRootfs"] for each in containers)
    assert {docker("docker", "exec", each["Id"], "id", "-u") for each in containers} == {"10001"}
    ports = (each["NetworkSettings"]["Ports"].values() for each in containers)
    assert {host["HostIp"] for own in ports for port in own for host in port or ()} == {"127.0.0.1"}

    console = ["curl", "--fail", "--noproxy", "*", "http://127.0.0.1:7480/nodes"]
    assert "2 servers" in docker(*console, "--oauth2-bearer", "a token")

    job = Job(folder, seen_as="/data")
    job.submit(docker, "--shards", 2)
    job.advance(4, workers=1)
    compose(*up, "worker=3")
    assert len(job.advance(11, workers=3)["servers"]) == 2
    docker("docker", "kill", compose("ps", "--quiet", "server").split()[0])
    assert len(job.advance(17, workers=3)["servers"]) == 1
    compose("restart", "coordinator")
    wait_for(lambda: docker.succeeds("rainband", "nodes"))
    job.advance(23, workers=3)
    job.finish(undisturbed)
    assert "rolling back to the last checkpoint" in job.logs()

    running = compose("ps", "--quiet").split()
    compose("stop")
    assert [each["State"]["ExitCode"] for each in docker.json("docker", "inspect", *running)] == [
        0
    ] * 5
