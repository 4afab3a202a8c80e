"""Rainband in the speed benchmarks: `rainband train`, on a cluster that is already up."""

import json
import os
import secrets
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import workload
from links import Host
from safetensors.torch import save_file

import rainband

SCRIPTS = Path(sysconfig.get_path("scripts"))
EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "fashion_mnist"


@dataclass(frozen=True)
class Cluster:
    address: str | None
    """None is the embedded cluster."""
    token: str = ""
    prefix: Sequence[str] = ()

    def command(self, params: dict, steps: int, spec: dict) -> list[str]:
        scratch = Path(params["scratch"])
        defaults = {
            "model": workload.__file__,
            "params": params,
            "workers": 2,
            "min_workers": 2,
            "threads": 1,
            "batch_size": workload.BATCH_SIZE,
            "max_steps": steps,
            "solver": {"type": "sgd", **workload.SOLVER},
        }
        (scratch / "spec.json").write_text(json.dumps(defaults | spec))
        words = [SCRIPTS / "rainband", "train", scratch / "spec.json", "--out", scratch / "out"]
        address = ["--address", self.address] if self.address else []
        return [*self.prefix, *map(str, words), *address]

    def train(self, params: dict, steps: int, spec: dict) -> Path:
        """Gives the out folder."""
        environment = os.environ | {"RAINBAND_TOKEN": self.token}
        command = self.command(params, steps, spec)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"rainband train failed:\n{done.stderr}")
        return Path(params["scratch"]) / "out"

    def speed(self, params: dict, steps: int, warmup: int, spec: dict) -> float:
        """Samples a second after the warm-up."""
        lines = (self.train(params, steps, spec) / "metrics.jsonl").read_text().splitlines()
        points = [json.loads(line)["values"] for line in lines]
        if len(points) != steps:
            raise RuntimeError(f"only {len(points)} of {steps} steps were applied")
        first, last = points[warmup - 1], points[-1]
        return (last["samples"] - first["samples"]) / (last["seconds"] - first["seconds"])


@contextmanager
def one_host() -> Iterator[Cluster]:
    """The cluster that `rainband train --workers 2` would start for itself."""
    with rainband.LocalCluster(workers=2, servers=1) as cluster:
        yield Cluster(cluster.address, cluster.token)


@contextmanager
def on_hosts(hosts: Sequence[Host], state: Path) -> Iterator[Cluster]:
    """Two workers, then the coordinator, then a server on each host that is left."""
    cluster = Cluster(f"{hosts[2].address}:7470", secrets.token_hex(), hosts[2].prefix)
    attach = ["--coordinator", cluster.address]
    commands = [["rainband-worker", *attach]] * 2
    commands += [["rainband-coordinator", "--listen", cluster.address, "--state", state]]
    commands += [["rainband-ps", *attach, "--listen", f"{h.address}:0"] for h in hosts[3:]]
    settings = {"RAINBAND_TOKEN": cluster.token, "RAINBAND_INSECURE": "1", "RAINBAND_TETHERED": "1"}
    with ExitStack() as stack:
        services = [
            stack.enter_context(
                subprocess.Popen(
                    [*host.prefix, SCRIPTS / name, *flags],
                    env=os.environ | settings,
                    stdin=subprocess.PIPE,
                    stderr=stack.enter_context(log.open("w")),
                )
            )
            for number, (host, (name, *flags)) in enumerate(zip(hosts, commands, strict=True))
            for log in [state.with_name(f"service-{number}.log")]
        ]
        _await_attached(state, services)
        yield cluster


def prepare_data(folder: Path) -> str:
    """Fashion-MNIST in one file that opens at once."""
    sys.path.append(str(EXAMPLES))
    from fashion_data import load_split

    tensors = {}
    for name, stem in (("train", "train"), ("test", "t10k")):
        tensors[f"{name}.images"], tensors[f"{name}.labels"] = load_split(stem).tensors
    save_file(tensors, folder / "data.safetensors")
    return str(folder / "data.safetensors")


def _await_attached(state: Path, services: Sequence[subprocess.Popen]) -> None:
    log = state.with_name("service-2.log")
    while log.read_text().count("node attached") < len(services) - 1:
        for service in services:
            try:
                service.wait(0.05)
            except subprocess.TimeoutExpired:
                continue
            raise RuntimeError(f"a service ended: {service.args}")
