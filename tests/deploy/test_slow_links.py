"""A slow link is not taken for a dead one, nor its worker for one that hangs."""

import json
from contextlib import ExitStack

import pytest

from benchmarks import links
from tests.deploy.shell import Shell
from tests.support.commands import AS_IF_IN_COMPANY, write_model
from tests.support.waiting import wait_for

NAMES = ["coordinator", "server", "worker-0", "worker-1"]
STEPS = 3
# 3.2 MB, which take over a minute at 400 kbit/s.
MODEL = f"""
import os, pathlib, time

def build_model():
    return nn.Sequential(nn.Linear(4, 900), nn.Linear(900, 900), nn.Linear(900, 2))

def train_data():
    return TensorDataset(torch.ones({STEPS}, 4), torch.arange({STEPS}))

def compute_loss(model, batch, params):
    folder, step = pathlib.Path(params["folder"]), batch[1].item()
    with (folder / "begun").open("a") as file:
        print(step, os.environ["TEST_HOST"], os.getpid(), file=file)
    while not (folder / f"go-{{step}}").exists():
        time.sleep(0.05)
    return model(batch[0]).square().mean()

del eval_data
"""


class Scene:
    """A run on one worker, held in its second batch. A spare would get whatever that one lost."""

    def __init__(self, stack, folder, optimizer_on):
        self._stack, self._folder = stack, folder
        hosts = stack.enter_context(links.network(len(NAMES), round_trip_ms=100))
        self.hosts = dict(zip(NAMES, hosts, strict=True))
        address = f"{hosts[0].address}:7470"
        variables = {"ADDRESS": address, "COORDINATOR": address, "TOKEN": "t" * 32, "INSECURE": 1}
        variables = {f"RAINBAND_{name}": value for name, value in variables.items()}
        self.shells = {
            name: Shell(host, TEST_HOST=name, **variables) for name, host in self.hosts.items()
        }
        for shell in self.shells.values():  # unlike BBR, it fills whatever queue there is
            shell("ip", "route", "replace", "10.74.70.0/24", "dev", "eth0", "congctl", "cubic")
        self._client = self.shells["coordinator"]
        self._start("coordinator", "coordinator", "--listen", address, "--state", folder / "state")
        self._start("server", "ps", "--listen", f"{hosts[1].address}:7471")
        for name in NAMES[2:]:
            self._start(name, "worker", "--name", name)
        wait_for(
            lambda: self._client("rainband", "nodes", check=False).stdout.count("idle") == 3, 300
        )
        self._id = self._client("rainband", "submit", self._write_spec(optimizer_on))
        self.finish_batch(0)
        self.worker = self.hosts[self.begun()[-1][1]]

    def begun(self):
        """Each batch that anyone has begun, with that trainer's host and process."""
        path = self._folder / "begun"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(int(step), host, pid) for step, host, pid in map(str.split, lines)]

    def finish_batch(self, step, timeout=600):
        """Returns once another has been begun."""
        (self._folder / f"go-{step}").touch()
        wait_for(lambda: len(self.begun()) > step + 1, timeout)

    def finish(self):
        """Gives the run's log."""
        for step in range(STEPS):
            (self._folder / f"go-{step}").touch()
        self._client("rainband", "watch", self._id)
        return self._client("rainband", "logs", self._id)

    def _start(self, name, service, *flags):
        log = self._folder / f"{name}.log"
        self._stack.enter_context(self.shells[name].daemon(log, f"rainband-{service}", *flags))

    def _write_spec(self, optimizer_on):
        keys = {
            "model": str(write_model(self._folder, MODEL + AS_IF_IN_COMPANY)),
            "params": {"folder": str(self._folder)},
            "mode": {"type": "synchronous", "optimizer_on": optimizer_on},
            "solver": {"type": "sgd", "lr": 1e-6},  # a leap in the loss would get a second opinion
            "workers": 1,
            "batch_size": 1,
            "shuffle": False,
            "transport": "network",  # the hosts do share their memory
        }
        (self._folder / "spec.json").write_text(json.dumps(keys))
        return self._folder / "spec.json"


@pytest.mark.parametrize(
    ("optimizer_on", "link"),
    [
        ("servers", "rate 400kbit burst 64kb latency 20ms"),
        ("workers", "rate 400kbit burst 8kb latency 2s"),
    ],
    ids=["a short queue", "a long queue"],
)
def test_a_push_and_a_pull_of_over_a_minute_cost_no_batch(folder, optimizer_on, link):
    with ExitStack() as stack:
        scene = Scene(stack, folder, optimizer_on)
        links.shape(scene.worker, link)
        scene.finish_batch(1)
        links.shape(scene.worker, links.GIGABIT)
        log = scene.finish()
        trainer = scene.begun()[0][1:]
        assert scene.begun() == [(step, *trainer) for step in range(STEPS)], log
        assert "was lost" not in log


def test_a_link_that_is_dead_only_towards_the_server_is_found(folder):
    """The worker's heartbeats go on, and it keeps saying that it waits for its link."""
    with ExitStack() as stack:
        scene = Scene(stack, folder, "servers")
        scene.shells["server"]("ip", "route", "add", "blackhole", scene.worker.address)
        scene.finish_batch(1)
        (_, first, _), (step, second, _) = scene.begun()[1:3]
        assert (step, second != first) == (1, True)
        scene.finish()
