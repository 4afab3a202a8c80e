"""The images, and the Compose files."""

from contextlib import contextmanager

import pytest

from rainband.rpc import tokens
from tests.deploy.cluster import await_joining, find_pair, invitation, log_in, nodes
from tests.deploy.job import Job
from tests.deploy.shell import Shell
from tests.support.pages import ROOT
from tests.support.waiting import wait_for

UP = ["up", "--no-build", "--no-recreate", "--wait", "--scale"]


@contextmanager
def project(docker, *overlays):
    files = [f"--file={ROOT / 'deploy' / name}" for name in ("compose.yaml", *overlays)]

    def compose(*words):
        return docker("docker-compose", *files, *words)

    try:
        yield compose
    finally:
        print(compose("logs", "--tail", 10))
        compose("down", "--volumes", "--timeout", 1)


@pytest.fixture
def compose(docker, folder, monkeypatch, request):
    (folder / "token").write_text("a token\n")
    variables = {"TOKEN_FILE": folder / "token", "DATA": folder, "RAINBAND_TOKEN": "a token"}
    (folder / "node-token").write_text(tokens.for_nodes("a token"))
    variables["NODE_TOKEN_FILE"] = folder / "node-token"
    monkeypatch.setattr(docker, "variables", docker.variables | variables)
    with project(docker, *getattr(request, "param", ())) as compose:
        yield compose


def test_only_the_images_that_need_torch_have_it(docker):
    for target, needs in (
        ("coordinator", False),
        ("client", False),
        ("ps", True),
        ("worker", True),
        ("join", True),
    ):
        command = ["--entrypoint", "python", f"rainband-{target}", "-c", "import torch"]
        assert docker.succeeds("docker", "run", "--rm", *command) == needs
    assert docker("docker", "run", "--rm", "rainband-client", "--version").startswith("rainband ")


def test_a_run_outlasts_scaling_a_killed_server_and_a_restarted_coordinator(
    docker, compose, folder, undisturbed
):
    compose(*UP, "worker=1")
    containers = docker.json("docker", "inspect", *compose("ps", "--quiet").split())
    assert [each["State"]["Health"]["Status"] for each in containers] == ["healthy"] * 4
    assert all(each["HostConfig"]["ReadonlyRootfs"] for each in containers)
    assert {docker("docker", "exec", each["Id"], "id", "-u") for each in containers} == {"10001"}
    ports = (each["NetworkSettings"]["Ports"].values() for each in containers)
    assert {host["HostIp"] for own in ports for port in own for host in port or ()} == {"127.0.0.1"}

    console = ["curl", "--fail", "--noproxy", "*", "http://127.0.0.1:7480/nodes"]
    assert "2 servers" in docker(*console, "--oauth2-bearer", "a token")

    ada = Shell(docker.host, RAINBAND_TOKEN=docker("rainband", "users", "add", "ada"))
    job = Job(folder, seen_as="/data")
    job.submit(ada, "--shards", 2)
    job.advance(4, workers=1)
    compose(*UP, "worker=3")
    assert len(job.advance(11, workers=3)["servers"]) == 2
    docker("docker", "kill", compose("ps", "--quiet", "server").split()[0])
    assert len(job.advance(17, workers=3)["servers"]) == 1
    compose("restart", "coordinator")
    wait_for(lambda: docker.succeeds("rainband", "nodes"))
    job.advance(23, workers=3)
    job.finish(undisturbed)
    assert job.info()["owner"] == "ada"
    assert "rolling back to the last checkpoint" in job.logs()

    running = compose("ps", "--quiet").split()
    compose("stop")
    assert docker.exit_codes(*running) == [0] * 5


@pytest.mark.parametrize("compose", [["compose.beside.yaml"]], indirect=True, ids=["beside"])
def test_each_worker_has_a_server_that_comes_and_goes_with_it(docker, compose, folder, undisturbed):
    compose(*UP, "worker=2")
    assert len(nodes(docker, "server")) == len(nodes(docker, "worker")) == 2
    worker, server = find_pair(docker, folder, "/data")
    container, _, pid = server.rpartition("-")  # the default name is the host's, and the pid
    assert worker.rpartition("-")[0] == container

    job = Job(folder, seen_as="/data")
    job.submit(docker, "--shards", 2)
    assert len(job.advance(4, workers=2)["servers"]) == 2
    docker("docker", "exec", container, "bash", "-c", f"kill -KILL {pid}")
    job.open_gate()  # so that the worker can hand in the batch that it holds
    restarts = ["docker", "inspect", "--format={{.RestartCount}}", container]
    wait_for(lambda: docker(*restarts) == "1", 120)
    wait_for(lambda: len(nodes(docker, "server")) == len(nodes(docker, "worker")) == 2, 180)
    job.finish(undisturbed)

    running = compose("ps", "--quiet").split()
    compose("stop")
    assert docker.exit_codes(*running) == [0] * 3


def test_a_machine_joins_and_a_person_logs_in_from_outside(
    docker, folder, undisturbed, monkeypatch
):
    certs, address = folder / "certs", docker.host.address
    docker("rainband", "certs", "--out", certs, address, "coordinator", "127.0.0.1")
    docker("chmod", "a+r", *certs.iterdir())
    variables = {"ADVERTISE": address, "CERTS": certs, "DATA": folder}
    variables |= {"RAINBAND_TOKEN_FILE": certs / "token", "RAINBAND_TLS_CA": certs / "ca.pem"}
    monkeypatch.setattr(docker, "variables", docker.variables | variables)
    with project(docker, "compose.team.yaml") as compose:
        compose(*UP, "worker=1")
        assert compose("exec", "worker", "ls", "/run/secrets").split() == ["ca.pem", "node-token"]
        assert "ca.key" not in compose("exec", "server", "ls", "/run/secrets")
        ada = log_in(docker, docker.neighbour, folder / "ada")
        machine = Shell(docker.neighbour, XDG_STATE_HOME=folder / "machine")
        # The container has the gate's folder as /data, and the machine does not.
        compose("exec", "worker", "ln", "--symbolic", "/data", folder)
        job = Job(folder)
        with machine.daemon(log := folder / "join.log", "rainband", "join", invitation(docker)):
            assert await_joining(log.read_text)[1] == "1 worker and a server"
            job.submit(ada, "--shards", 2)
            assert len(job.advance(4, workers=2)["servers"]) == 2
            job.finish(undisturbed)
        assert job.info()["owner"] == "ada"


def test_the_join_image_hands_its_run_over_and_comes_back_as_the_same_machine(
    docker, folder, undisturbed, request
):
    head = Shell(docker.neighbour, XDG_CONFIG_HOME=folder / "head")
    up = ["up", "--listen=0.0.0.0:7470", "--workers=0", "--servers=1", "--state", folder / "state"]
    volume = docker("docker", "volume", "create")
    request.addfinalizer(lambda: docker("docker", "volume", "rm", volume))
    with head.daemon(log := folder / "up.log", "rainband", *up):
        wait_for(lambda: "rainband join" in log.read_text(), 180)
        run = ["--init", "--network=host", f"--volume={volume}:/var/lib/rainband"]
        run += [f"--volume={folder}:/data:ro", f"--env=RAINBAND_INVITATION={invitation(head)}"]
        job = Job(folder, seen_as="/data")
        with docker.container(*run, "rainband-join") as container:
            name, size = await_joining(lambda: docker.logs(container))
            assert size == "1 worker and a server"
            job.submit(head, "--shards", 2)
            assert f"{name}-server" in job.advance(4, workers=1)["servers"]
            docker("docker", "kill", "--signal=TERM", container)
            wait_for(lambda: "handing the work over" in docker.logs(container))
            job.move_gate(8)
            assert docker("docker", "wait", container) == "0"
        head("rainband", "invite", "--cancel")
        with docker.container(*run, "rainband-join") as container:
            assert await_joining(lambda: docker.logs(container))[0] == name
            job.finish(undisturbed)
        assert "was lost" not in job.logs()
