"""Calls beyond loopback, and addresses that change, in network namespaces of the test's own."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from benchmarks import links
from tests.support.by_hand import Services
from tests.support.commands import SCRIPTS, write_model
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(300),
    pytest.mark.skipif(not links.available(), reason="network namespaces need root, ip and tc"),
]
MOVED = "10.74.70.99"


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with links.network(2, link=None) as hosts:
        yield hosts


def run(host, *words, **variables):
    command = [*host.prefix, *map(str, words)]
    environment = os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)


def nodes(host, *flags):
    """Their addresses, by name."""
    printed = run(host, SCRIPTS / "rainband", "nodes", "--json", *flags).stdout
    return {node["name"]: node["address"] for node in json.loads(printed or "[]")}


def move(host):
    for change in (f"del {host.address}/24", f"add {MOVED}/24"):
        run(host, "ip", "address", *change.split(), "dev", "eth0").check_returncode()


def test_no_caller_leaves_loopback_in_the_clear_unless_told_to(hosts, tmp_path):
    head, other = hosts
    with Services(tmp_path) as services:
        listen = f"{head.address}:0"
        address = services.coordinator("--insecure", listen=listen, under=head.prefix).address
        refusal = f"calling {address} would send the token in the clear"
        for name in ("worker", "ps"):
            service = services.start(name, "--coordinator", address, under=other.prefix)
            status, line = service.refusal()
            assert (status, refusal in line) == (2, True)

        command = SCRIPTS / "rainband", "nodes", "--address", address
        program = f"import rainband; rainband.Client({address!r}, %s).nodes()"
        for caller in (command, (sys.executable, "-c", program % "")):
            assert refusal in run(other, *caller, RAINBAND_INSECURE="0").stderr
            assert run(other, *caller, RAINBAND_INSECURE="true").returncode == 0
        assert run(other, *command, "--insecure").returncode == 0
        assert run(other, sys.executable, "-c", program % "insecure=True").returncode == 0


def test_a_trainer_does_not_follow_a_loopback_coordinator_into_the_clear(hosts, tmp_path):
    head, _ = hosts
    with Services(tmp_path) as services:
        address = services.coordinator(under=head.prefix).address
        attach = "--coordinator", address
        services.start("ps", *attach, "--listen=:0", "--insecure", under=head.prefix)
        services.start("worker", *attach, under=head.prefix)
        train = SCRIPTS / "rainband", "train", write_model(tmp_path), "--address", address
        done = run(head, *train)
        assert done.returncode == 1
        assert "would send the token in the clear" in done.stderr


def test_a_server_started_by_hand_follows_its_address(hosts, tmp_path):
    head, other = hosts
    with Services(tmp_path, RAINBAND_INSECURE=1) as services:
        address = services.coordinator(listen=f"{head.address}:0", under=head.prefix).address
        flags = "--coordinator", address, "--name=ps", "--listen=:7471"
        server = services.start("ps", *flags, under=other.prefix)
        asking = head, "--address", address, "--insecure"
        wait_for(lambda: nodes(*asking) == {"ps": f"{other.address}:7471"}, timeout=120)
        before = server.log.read_text().count('"attached"')
        move(other)
        # TCP by itself would take 15 s to give up on the old connection.
        wait_for(lambda: server.log.read_text().count('"attached"') > before, timeout=12)
        assert nodes(*asking) == {"ps": f"{MOVED}:7471"}


def test_a_joined_machine_follows_its_address_and_serves_there(hosts, tmp_path):
    head, other = hosts
    with ExitStack() as stack:

        def start(host, *words):
            command = [*host.prefix, SCRIPTS / "rainband", *words]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process.stdout

        up = start(head, "up", f"--listen={head.address}:7470", "--workers=1", "--servers=0")
        join = next(line for line in up if line.startswith("rainband join")).split()[1:]
        assert "and a server" in next(start(other, *join, "--name=box", "--workers=0"))
        assert nodes(head)["box-server"] == f"{other.address}:7471"
        move(other)
        wait_for(lambda: nodes(head).get("box-server") == f"{MOVED}:7471", timeout=60)
        train = SCRIPTS / "rainband", "train", write_model(tmp_path), f"--address={head.address}"
        done = run(head, *train, "--set=transport=network")
        assert done.returncode == 0, done.stderr
