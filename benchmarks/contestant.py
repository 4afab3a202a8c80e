"""Rainband in the speed benchmarks: `rainband train`, on a cluster that is already up."""

import json
import os
import secrets
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import timing
import workload
from layouts import Places
from safetensors.torch import save_file
from torch.utils.data import TensorDataset

import rainband

SCRIPTS = Path(sysconfig.get_path("scripts"))
EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "fashion_mnist"
TRANSPORT = "network"
"""Between hosts. They share their processes, so shared memory would get round the links. A server
beside a worker goes without it too, and is reached over that host's loopback."""
_MODULE = (sys.executable, "-P", "-m")
"""Unlike the installed commands, this works from the source tree too."""
_MOST_SECONDS = 1800
_LAST_LINES = 40


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen
    log: Path


@dataclass(frozen=True)
class Cluster:
    address: str | None
    """None is the embedded cluster."""
    token: str = ""
    prefix: Sequence[str] = ()
    workers: int = 2
    spec: Mapping[str, object] = field(default_factory=dict)
    """Keys of every run here."""
    services: Mapping[str, Service] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    """What a client needs in its environment, apart from the token."""

    def command(self, params: dict, steps: int, spec: dict) -> list[str]:
        """A model of the workload's gets its recipe. Any other file must bring its own."""
        scratch, own = Path(params["scratch"]), {}
        if "model" in params:
            recipe = workload.recipe(params)
            own = {"batch_size": recipe.batch_size, "solver": recipe.solver}
            own["precision"] = recipe.precision
        defaults = {
            "model": workload.__file__,
            "params": params,
            "workers": self.workers,
            "min_workers": self.workers,
            "threads": 1,
            "max_steps": steps,
            **own,
            **self.spec,
        }
        (scratch / "spec.json").write_text(json.dumps(defaults | spec))
        words = [*_MODULE, "rainband", "train", scratch / "spec.json", "--out", scratch / "out"]
        address = ["--address", self.address] if self.address else []
        return [*self.prefix, *map(str, words), *address]

    def train(self, params: dict, steps: int, spec: dict, settings: Sequence[str] = ()) -> Path:
        """Gives the out folder. Beside it, `train.log` has what the command printed."""
        environment = {**os.environ, **self.variables, "RAINBAND_TOKEN": self.token}
        command = self.command(params, steps, spec) + [f"--set={each}" for each in settings]
        done = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
            timeout=_MOST_SECONDS,
        )
        Path(params["scratch"], "train.log").write_text(done.stderr)
        if done.returncode:
            raise RuntimeError(f"rainband train failed:\n{done.stderr}")
        return Path(params["scratch"]) / "out"

    def progress(
        self, params: dict, steps: int, spec: dict, settings: Sequence[str] = ()
    ) -> list[timing.Point]:
        """Trains, and gives the end of each step."""
        # Saving the optimizer's state would only add to the wait after the last step.
        out = self.train(params, steps, {"checkpoint": {"resumable": False}} | spec, settings)
        lines = (out / "metrics.jsonl").read_text().splitlines()
        points = [json.loads(line)["values"] for line in lines]
        if len(points) != steps:
            raise RuntimeError(f"only {len(points)} of {steps} steps were applied")
        return [timing.Point(point["seconds"], point["samples"]) for point in points]

    def speed(self, params: dict, steps: int, warmup: int, spec: dict) -> float:
        """Samples a second after the warm-up."""
        return timing.speeds(self.progress(params, steps, spec), warmup)[0]


@contextmanager
def one_host(workers: int = 2, gpus_per_worker: int | None = None) -> Iterator[Cluster]:
    """The cluster that `rainband train --workers N` would start for itself."""
    with rainband.LocalCluster(workers, servers=1, gpus_per_worker=gpus_per_worker) as cluster:
        yield Cluster(cluster.address, cluster.token, workers=workers)


@contextmanager
def on_hosts(places: Places, transport: str = TRANSPORT, gpus: int = 0) -> Iterator[Cluster]:
    """The workers share that many GPUs. After a failure, the end of each log is printed."""
    address, token = f"{places.coordinator.address}:7470", secrets.token_hex()
    settings = {"RAINBAND_TOKEN": token, "RAINBAND_TETHERED": "1"}
    services: dict[str, Service] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        security = _certify(places, folder / "certs") if places.tls else {"RAINBAND_INSECURE": "1"}
        for name, command in _commands(places, address, folder / "state", gpus).items():
            log = folder / f"{name}.log"
            process = subprocess.Popen(
                command,
                env=os.environ | settings | security,
                stdin=subprocess.PIPE,
                stderr=stack.enter_context(log.open("w")),
            )
            services[name] = Service(stack.enter_context(process), log)
        for service in services.values():  # so that they all end at once, and not in turn
            stack.callback(service.process.stdin.close)
        spec = {"transport": transport, "shards": len(places.servers)}
        try:
            _await_attached(services)
            prefix, workers = places.coordinator.prefix, len(places.workers)
            yield Cluster(address, token, prefix, workers, spec, services, security)
        except Exception:
            for name, service in services.items():
                lines = service.log.read_text().splitlines()[-_LAST_LINES:]
                print(f"--- {name}", *lines, sep="\n", file=sys.stderr)
            raise


def fashion_mnist(split: str) -> TensorDataset:
    sys.path.append(str(EXAMPLES))
    from fashion_data import load_split

    return load_split(split)


def prepare_data(folder: Path) -> str:
    """Fashion-MNIST in one file that opens at once."""
    tensors = {}
    for name, stem in (("train", "train"), ("test", "t10k")):
        tensors[f"{name}.images"], tensors[f"{name}.labels"] = fashion_mnist(stem).tensors
    save_file(tensors, folder / "data.safetensors")
    return str(folder / "data.safetensors")


def _certify(places: Places, folder: Path) -> dict[str, str]:
    """Gives the variables that turn TLS on."""
    addresses = [host.address for host in (places.coordinator, *places.servers)]
    command = [*_MODULE, "rainband", "certs", "--out", folder, *addresses]
    subprocess.run(command, check=True, capture_output=True)
    files = {"CA": "ca.pem", "CERT": "node.pem", "KEY": "node.key"}
    return {f"RAINBAND_TLS_{role}": str(folder / name) for role, name in files.items()}


def _commands(places: Places, address: str, state: Path, gpus: int) -> dict[str, list]:
    serve = [*_MODULE, "rainband_coordinator", "--listen", address, "--state", state]
    commands = {"coordinator": [*places.coordinator.prefix, *serve]}
    for role, hosts in (("worker", places.workers), ("ps", places.servers)):
        for number, host in enumerate(hosts):
            name = f"{role}-{number}"
            flags = ["--coordinator", address, "--name", name]
            if role == "ps":
                flags += ["--listen", f"{host.address}:0"]
            else:
                flags += ["--device", f"cuda:{number % gpus}" if gpus else "cpu"]
            commands[name] = [*host.prefix, *_MODULE, f"rainband_{role}", *flags]
    return commands


def _await_attached(services: Mapping[str, Service]) -> None:
    while services["coordinator"].log.read_text().count("node attached") < len(services) - 1:
        for name, service in services.items():
            try:
                service.process.wait(0.05)
            except subprocess.TimeoutExpired:
                continue
            raise RuntimeError(f"{name} ended")
