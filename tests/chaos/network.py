"""A rig whose services each have a network namespace, so that links can be cut. Needs root."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import ClassVar

import rainband
from benchmarks import links
from rainband.hosting.supervisor import Supervisor
from rainband.rpc.address import COORDINATOR_PORT, SERVER_PORT
from rainband.rpc.certificates import issue
from rainband.security import Security
from tests.chaos.rig import EXTRA_SPEC, Rig
from tests.support.proxy import Proxy
from tests.support.transport import TRANSPORT
from tests.support.waiting import wait_for

# The hosts share their memory, and no cut would reach what travels there.
NETWORK_SPEC = EXTRA_SPEC | {"transport": "grpc" if TRANSPORT == "grpc" else "network"}
NEEDS = "root, and the programs ip, nft and tc"
START_SECONDS = 300
_networks = count()


def can_cut():
    return links.available(with_cuts=True)


def network(names, stack):
    """A host for each name, on a switch of their own."""
    hosts = links.network(len(names), f"chaos{next(_networks)}", link=None)
    return dict(zip(names, stack.enter_context(hosts), strict=True))


def await_nodes(client, number):
    """Of a cluster whose coordinator may be yet to listen."""

    def are_attached():
        with suppress(rainband.UnreachableError):
            return len(client.nodes()) == number

    wait_for(are_attached, START_SECONDS, interval=0.2)


class CoordinatorProxy(Proxy):
    """Leads from our `address` on loopback to the coordinator on a host, whatever is cut."""

    def __init__(self, host):
        super().__init__()
        self._host = host
        self.address = self.listen()
        self.targets[self.address] = COORDINATOR_PORT

    def _accept(self, listener, address):
        links.enter(self._host)
        super()._accept(listener, address)


class NetworkCluster:
    """As much of `rainband.LocalCluster` as a rig needs."""

    has_tls = False
    beside: ClassVar = {}
    """By service, another whose host it shares."""

    def __init__(self, workers, servers, state, on_notice):
        self.state, self.logs = Path(state), Path(state, "logs")
        authority = self.state / "tls/ca.pem" if self.has_tls else None
        self._security = Security(
            secrets.token_urlsafe(32), tls_ca=authority, insecure=not self.has_tls
        )
        self._supervisors = {}
        names = [f"server-{n}" for n in range(servers)] + [f"worker-{n}" for n in range(workers)]
        (self.state / "scratch").mkdir(parents=True)
        with ExitStack() as stack:
            self.hosts = network(
                ["coordinator", *(n for n in names if n not in self.beside)], stack
            )
            self.hosts |= {name: self.hosts[other] for name, other in self.beside.items()}
            self._proxy = CoordinatorProxy(self.hosts["coordinator"])
            stack.callback(self._proxy.close)
            for name in self.hosts:
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(self._start, name, on_notice, stack).result()
            self._cleanup = stack.pop_all()

    @property
    def pids(self):
        return {name: each.children[name].pid for name, each in self._supervisors.items()}

    def client(self):
        return rainband.Client(self._proxy.address, security=self._security)

    def close(self):
        self._cleanup.close()

    def _start(self, name, on_notice, stack):
        """Moves this thread to the host. The one that starts the service again is born there."""
        links.enter(self.hosts[name])
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAINBAND_")}
        environment |= {"RAINBAND_TOKEN": self._security.token} | self._protection(name)
        supervisor = Supervisor({name: self._command(name)}, environment, self.logs)
        self._supervisors[name] = supervisor
        stack.callback(supervisor.kill_all)
        supervisor.start(lambda: [name], START_SECONDS)
        supervisor.watch(on_notice)

    def _protection(self, name):
        if not self.has_tls:
            return {"RAINBAND_INSECURE": "1"}
        files = {"CA": self._security.tls_ca}
        if not name.startswith("worker"):
            addresses = [self.hosts[name].address, "127.0.0.1"]
            *_, files["CERT"], files["KEY"] = issue(self.state / "tls", name, addresses)
        return {f"RAINBAND_TLS_{kind}": str(path) for kind, path in files.items()}

    def _command(self, name):
        if name == "coordinator":
            flags = ["--listen", f"0.0.0.0:{COORDINATOR_PORT}", "--state", str(self.state)]
            return "rainband_coordinator", flags
        coordinator = f"{self.hosts['coordinator'].address}:{COORDINATOR_PORT}"
        flags = ["--coordinator", coordinator, "--name", name]
        if name.startswith("server"):
            return "rainband_ps", [*flags, "--listen", f"{self.hosts[name].address}:{SERVER_PORT}"]
        return "rainband_worker", [*flags, "--device=cpu", f"--work-dir={self.state / 'scratch'}"]


class NetworkRig(Rig):
    cluster_class = NetworkCluster
    extra_spec = NETWORK_SPEC

    def __init__(self, state, **services):
        super().__init__(state, **services)
        self.hosts = self.cluster.hosts
        try:
            await_nodes(self.client, len(self.hosts) - 1)
        except BaseException:
            self.close()
            raise

    def cut(self, senders, receivers, both_ways=True, verdict="drop"):
        """For a `with` block. The services are given by name, and none is cut off from itself."""
        pairs = {(one, other) for one in senders for other in receivers if one != other}
        if both_ways:
            pairs |= {(other, one) for one, other in pairs}
        return links.cut([(self.hosts[one], self.hosts[other]) for one, other in pairs], verdict)
