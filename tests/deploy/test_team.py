"""The README's lines for several machines, each a network namespace with a home of its own."""

import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest

from benchmarks import links
from tests.deploy.job import Job
from tests.deploy.shell import Shell
from tests.support.pages import blocks
from tests.support.waiting import wait_for

UP, JOIN, INVITE = (shlex.split(block, comments=True) for block in blocks("README.md", "sh")[-3:])


class Machine:
    def __init__(self, host, home, stack):
        home.mkdir()
        self.host, self._home, self._stack = host, home, stack
        self.shell = Shell(host, HOME=home, XDG_CONFIG_HOME="", XDG_STATE_HOME="")

    def start(self, words, awaited):
        """Gives the first line of its output that matches."""
        (log := self._home / "log").write_text("")
        command = ["env", "-C", self._home, *words]
        self.process = self._stack.enter_context(self.shell.daemon(log, *command))
        return wait_for(lambda: re.search(f"^.*{awaited}.*\n", log.read_text(), re.MULTILINE), 180)[
            0
        ]

    def plug(self, state):
        subprocess.run(["ip", "-n", self.host.namespace, "link", "set", "eth0", state], check=True)

    def cut_power(self):
        self.plug("down")
        self.process.kill()


@pytest.fixture
def machines(folder):
    with ExitStack() as stack:
        hosts = stack.enter_context(links.network(4))
        yield [Machine(host, folder / f"home-{n}", stack) for n, host in enumerate(hosts)]


def test_a_run_outlasts_the_loss_of_either_joined_machine(machines, folder, undisturbed):
    head, *joined, laptop = machines
    line = shlex.split(head.start(UP, "rainband join"))
    assert line[:-1] == JOIN[:-1]
    assert line[-1].startswith(f"{head.host.address}:7470/")
    names = [machine.start(line, "1 worker and a server").split()[0] for machine in joined]
    laptop.shell(*shlex.split(head.shell(*INVITE)))
    for own in ("worker-0", "worker-1"):  # so that the joined machines do all the training
        head.shell("rainband", "drain", own)

    job = Job(folder)
    job.submit(laptop.shell, "--shards=3")
    for step, machine, name in zip((4, 12), joined, names, strict=True):
        info = job.advance(step, workers=2)
        assert f"{name}-worker-0" in info["workers"]
        assert f"{name}-server" in info["servers"]
        machine.cut_power()
        assert not any(f"{name}-server" == each for each in job.advance(step + 4, 1)["servers"])
        machine.plug("up")
        assert machine.start(line, "has joined").startswith(f"{name} has")
        for verb in ("pause", "resume"):  # which puts a shard on its server again
            job.move_gate(step + 5)
            laptop.shell("rainband", verb, info["id"])
    job.finish(undisturbed)
    assert job.info()["owner"] == "ada"


def test_a_machine_behind_a_firewall_runs_no_server_and_cannot_pass_for_the_head(machines):
    head, walled, impostor, _ = machines
    line = shlex.split(head.start([*UP, "--workers=0"], "rainband join"))
    rules = "add table ip f; add chain ip f in { type filter hook input priority 0; }"
    walled.shell("nft", f"{rules}; add rule ip f in tcp dport 7471 drop")
    assert walled.start(line, "has joined").endswith("with 1 worker\n")
    as_head = [*line, "--advertise", head.host.address]
    assert impostor.start(as_head, "has joined").endswith("with 1 worker\n")
