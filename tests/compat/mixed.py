"""A cluster whose services are each of a release's own code, or of today's; and runs for it."""

import io
import os
import secrets
import socket
import subprocess
import sys
import zipfile

import psutil
import pytest

import rainband
from rainband.job.release import RELEASES
from rainband.node.child import Child
from rainband.security import Security
from tests.chaos.rig import MODES, Trial
from tests.support.pages import ROOT
from tests.support.waiting import wait_for

FIRST_COMMIT, FIRST = "43e789b", RELEASES[0]
OLD_MODES = {name: mode for name, mode in MODES.items() if name not in ("summing", "diloco")} | {
    "synchronous": {"type": "synchronous"}
}
_MODULES = {
    "coordinator": "rainband_coordinator",
    "server": "rainband_ps",
    "worker": "rainband_worker",
}


def check_out(commit, folder):
    """Gives the folders to import that commit's code from."""
    command = ["git", "archive", "--format=zip", commit, "src", "services"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"this copy lacks the history of {commit}: {done.stderr.decode().strip()}")
    zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(folder)
    return [folder / "src", *folder.glob("services/*")]


class MixedCluster:
    """A service's name begins with its kind, as in `worker-0`. What dies stays dead."""

    def __init__(self, folder, old_code):
        self._folder, self._children = folder, {}
        # While this is bound, a coordinator may listen on the port and nobody else is given it.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        address, token = f"127.0.0.1:{self._port.getsockname()[1]}", secrets.token_urlsafe(32)
        self.variables = {"RAINBAND_ADDRESS": address, "RAINBAND_TOKEN": token}
        self.old_variables = self.variables | {"PYTHONPATH": os.pathsep.join(map(str, old_code))}
        self.client = rainband.Client(address, security=Security(token=token))

    def close(self):
        self.client.close()
        for child in self._children.values():
            child.reap(child.kill())
        self._port.close()

    def start(self, *names, old=False):
        address, kinds = self.variables["RAINBAND_ADDRESS"], [n.partition("-")[0] for n in names]
        for name, kind in zip(names, kinds, strict=True):
            node = ["--coordinator", address, "--name", name]
            flags = {
                "coordinator": ["--listen", address, "--state", str(self._folder / "state")],
                "server": node,
                "worker": [*node, "--work-dir", str(self._folder)],
            }[kind]
            environment = os.environ | (self.old_variables if old else self.variables)
            log = self._folder / f"{name}.log"
            self._children[name] = Child(_MODULES[kind], flags, environment, self._folder, log)
        wait_for(self._is_listening, timeout=100)  # a client's first call waits only seconds

    def _is_listening(self):
        assert not self.dead()
        with socket.socket() as probe:
            return probe.connect_ex(self._port.getsockname()) == 0

    def replace(self, name):
        """As an operator would: SIGTERM, and today's code once the old has gone."""
        old = self._children[name]
        psutil.Process(old.pid).terminate()
        wait_for(old.has_exited)
        old.reap(old.kill())
        self.start(name)
        self.await_whole()

    def await_whole(self):
        def is_whole():
            assert not self.dead()
            return self.versions().keys() == self._children.keys() - {"coordinator"}

        wait_for(is_whole, timeout=100)

    def use(self, *names):
        """Drains every other node, and starts those that are not there yet."""
        for node in self.client.nodes():
            (self.client.undrain if node.name in names else self.client.drain)(node.id)
        for name in sorted(set(names) - self._children.keys()):
            self.start(name, old="old" in name)
        self.await_whole()

    def dead(self):
        children = self._children.items()
        return {name: child.cause_of_death() for name, child in children if child.has_exited()}

    def versions(self):
        return {node.name: node.version for node in self.client.nodes()}

    def log(self, name):
        return self._children[name].log.read_text()


def counting(cluster, folder, mode, batches=24, pace=0, **spec):
    """For two workers. In the gradient modes, each weight ends as its sample's count."""
    solver = {"type": "sgd", "lr": 8 if mode["type"] == "synchronous" else 4}
    spec = {"workers": 2, "min_workers": 2, "shards": 1, "mode": mode, "solver": solver} | spec
    trial = Trial(cluster, folder, "counting.py", batches, params={"pace": pace}, **spec)
    trial.open_gate()
    return trial


def assert_counted(trial, within=1e-3):
    trial.finish()
    counts = trial.run.state_dict()["counts"].tolist()
    if trial.spec.mode.sends_gradients:
        assert counts == pytest.approx([1] * trial.samples, abs=within)
    else:  # replicas are blended, so their counts show only that no sample was lost
        assert min(counts) > 0
    assert not trial.told("worker_left", "failed"), trial.told("notice")


def command(variables, *arguments):
    words = [sys.executable, "-P", "-m", "rainband", *map(str, arguments)]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
