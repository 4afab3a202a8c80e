from contextlib import ExitStack, closing

import psutil
import pytest

import rainband
from tests.chaos.rig import Rig, Trial
from tests.support.by_hand import Services
from tests.support.certificates import Authority
from tests.support.normed_loop import BATCH_SIZE, SOLVER
from tests.support.proxy import Proxy
from tests.support.waiting import pause_all

TOKEN = "the-token-of-the-lanes"


class ProxiedRig(Rig):
    """Two workers and two servers under TLS. Whoever calls a server goes through `proxy`."""

    def __init__(self, folder):
        self.workers, self.servers = ("worker-0", "worker-1"), ("server-0", "server-1")
        self._started = {}
        authority = Authority(folder, "authority")
        tls = [f"--{key.replace('_', '-')}={path}" for key, path in authority.issue("node").items()]
        with ExitStack() as stack:
            self.proxy = stack.enter_context(closing(Proxy()))
            services = stack.enter_context(Services(folder, RAINBAND_TOKEN=TOKEN))
            address = services.coordinator(*tls).address
            for name in (*self.servers, *self.workers):
                role = (
                    ["ps", "--advertise", self.proxy.listen()] if "server" in name else ["worker"]
                )
                flags = "--coordinator", address, "--name", name, *tls
                self._started[name] = services.start(*role, *flags)
            for name in self.servers:
                advertised = self._started[name].address
                [self.proxy.targets[advertised]] = self._ports(name, psutil.CONN_LISTEN)
            client = rainband.Client(address, token=TOKEN, **authority.issue("user"))
            self.client = stack.enter_context(client)
            self.await_whole()
            self._stack = stack.pop_all()

    def close(self):
        self._stack.close()

    def process(self, name):
        return psutil.Process(self._started[name].process.pid)

    def is_from_a_server(self, connection):
        ports = (self._ports(name, psutil.CONN_ESTABLISHED) for name in self.servers)
        return any(connection.caller_port in each for each in ports)

    def trial(self, folder, batches, transport="network", model="normed.py", **spec):
        """With the optimizer on the workers. The proxy's counts begin anew."""
        self.proxy.reset()
        if model == "normed.py":
            spec |= {"batch_size": BATCH_SIZE, "solver": SOLVER}
        trial = Trial(self, folder, model, batches, checkpoint={"interval": 10**6}, **spec)
        trial.spec = trial.spec.replace({"transport": transport, "mode.optimizer_on": "workers"})
        return trial

    def _ports(self, name, status):
        connections = self.process(name).net_connections("tcp")
        return {each.laddr.port for each in connections if each.status == status}


@pytest.fixture(scope="package")
def proxied_rig(tmp_path_factory):
    with closing(ProxiedRig(tmp_path_factory.mktemp("proxied"))) as rig:
        yield rig


@pytest.fixture
def rig(proxied_rig):
    yield proxied_rig
    proxied_rig.proxy.reset()
    pause_all(proxied_rig.client)
    for node in (node for node in proxied_rig.client.nodes() if node.drained):
        proxied_rig.client.undrain(node.id)
