"""A joined machine gets another address in mid-run, as from DHCP. The cluster has TLS."""

import re
from contextlib import ExitStack, closing
from itertools import count

import pytest

import rainband
from rainband.rpc.address import COORDINATOR_PORT, SERVER_PORT
from tests.chaos.network import NETWORK_SPEC, START_SECONDS, CoordinatorProxy, await_nodes, network
from tests.deploy.shell import Shell
from tests.partitions.trials import conclude, train_on, until
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(600)


class JoinedMachines:
    """A head with a server, `roaming` with a worker and a server, and `fixed` with a worker."""

    extra_spec = NETWORK_SPEC

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._hosts = network(["head", "roaming", "fixed"], stack)
        subnet = self._hosts["roaming"].address.rpartition(".")[0]
        self._addresses = (f"{subnet}.{number}" for number in count(100))

        listen = f"--listen=0.0.0.0:{COORDINATOR_PORT}", "--advertise", self._hosts["head"].address
        log = self._start("head", "up", *listen, "--workers=0", "--servers=1")
        invited = wait_for(
            lambda: re.search(r"rainband join (\S+)\s", log.read_text()), START_SECONDS
        )
        self._start("roaming", "join", invited[1], "--name=roaming")
        self._start("fixed", "join", invited[1], "--name=fixed", "--no-server")

        proxy = stack.enter_context(closing(CoordinatorProxy(self._hosts["head"])))
        token = (folder / "head/rainband/token").read_text().strip()
        client = rainband.Client(
            proxy.address, token=token, tls_ca=folder / "head/state/tls/ca.pem"
        )
        self.client = stack.enter_context(client)
        await_nodes(client, 4)

    def move(self):
        """Gives `roaming` a new address in place of its own."""
        shell, address = Shell(self._hosts["roaming"]), next(self._addresses)
        shell("ip", "-4", "address", "flush", "dev", "eth0")
        shell("ip", "address", "add", f"{address}/24", "dev", "eth0")
        return address

    def _start(self, name, *words):
        home, log = self._folder / name, self._folder / f"{name}.log"
        shell = Shell(self._hosts[name], XDG_CONFIG_HOME=home, XDG_STATE_HOME=home)
        self._stack.enter_context(shell.daemon(log, "rainband", *words, "--state", home / "state"))
        return log


@pytest.fixture
def machines(namespaces, tmp_path):
    with ExitStack() as stack:
        yield JoinedMachines(tmp_path, stack)


@pytest.mark.parametrize("kind", ["script", "servers"])
def test_a_run_loses_no_step_and_the_server_is_shown_at_its_new_address(machines, training, kind):
    trial = training(machines, kind, workers=2)
    assert "roaming-server" in trial.run.info().servers
    expected = ("roaming-server", f"{machines.move()}:{SERVER_PORT}")
    until(
        trial, lambda: expected in [(node.name, node.address) for node in machines.client.nodes()]
    )
    train_on(trial)
    conclude(trial)
