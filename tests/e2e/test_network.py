"""Addresses, proxies, large messages, long steps, and processes beside the channels."""

import runpy
import socket
import subprocess
import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import rainband
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.records import Checkpoint, Node, Run, ShardPlace
from rainband_coordinator.operate.assignments import assignments
from tests.support.by_hand import Services, succeeds
from tests.support.commands import run_train, train_command, write_model


def incidents(run):
    """What shows that a trainer or a server had to be replaced."""
    events = list(run.watch(timeout=30))
    departures = [event.text for event in events if event.kind == "worker_left"]
    notices = [event.text for event in events if event.kind == "notice"]
    return [text for text in departures if text != "completed"] + notices[2:]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_tensor_above_4_mib_trains(train, tmp_path, shards):
    changes = "def build_model(): return nn.Sequential(nn.Linear(4, 1600), nn.Linear(1600, 1600))"
    model_file = write_model(tmp_path, changes)
    run = train(model_file, shards=shards, solver={"type": "sgd", "lr": 0.5})

    functions = runpy.run_path(str(model_file))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = functions["build_model"]()
    inputs, labels = functions["train_data"]().tensors
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    torch.testing.assert_close(run.state_dict(), dict(model.state_dict()))


@pytest.mark.slow
def test_a_step_longer_than_every_timeout_evicts_no_one(train, tmp_path):
    changes = """
        import ctypes

        def compute_loss(model, batch):
            if model.training:
                print("computing")
                ctypes.PyDLL(None).sleep(25)  # and holds the interpreter's lock all the while
            return nn.functional.cross_entropy(model(batch[0]), batch[1])
    """
    run = train(write_model(tmp_path, changes), shards=2)
    computed = Counter(event.node for event in run.watch() if event.kind == "output")
    assert set(computed.values()) == {1}
    # An idle worker is borrowed meanwhile, and may be given back before the run ends.
    own, *borrowed = computed
    departures = {event.node: event.text for event in run.watch() if event.kind == "worker_left"}
    assert departures[own] == "completed"
    assert incidents(run) == ["left" for node in borrowed if departures[node] == "left"]


def test_a_loader_with_subprocesses_works_beside_live_channels(train, tmp_path):
    changes = """
        from torch.utils.data import DataLoader

        def compute_loss(model, batch):
            loader = DataLoader(TensorDataset(*batch), batch_size=8, num_workers=2)
            inputs, labels = map(torch.cat, zip(*loader))
            return nn.functional.cross_entropy(model(inputs), labels)
    """
    spec = {"shards": 2, "batch_size": 16}
    expected = train(write_model(tmp_path), **spec).state_dict()
    run = train(write_model(tmp_path, changes), **spec)
    assert incidents(run) == []
    torch.testing.assert_close(run.state_dict(), expected)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="loopback has no IPv6 address here")
@pytest.mark.long
def test_a_cluster_on_ipv6_trains_and_ignores_proxy_variables(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        with Services(tmp_path) as services:
            address = services.coordinator(listen="[::1]:0").address
            server = services.start("ps", "--coordinator", address, "--listen", "[::1]:0")
            services.start("worker", "--coordinator", address)
            done = run_train(write_model(tmp_path), "--address", address, "--out", tmp_path / "out")
            assert done.returncode == 0, done.stderr
            assert address.startswith("[::1]:")
            assert server.address.startswith("[::1]:")


def test_a_port_that_another_service_has_is_not_shared(cluster, tmp_path):
    with Services(tmp_path) as services:
        flags = "--coordinator", cluster.address, "--listen", cluster.address
        assert services.start("ps", *flags).refusal() == (
            1,
            f"rainband-ps: cannot listen on {cluster.address}: Address already in use",
        )


# Two networks with no way out. The first interface is not the one that leads to the coordinator.
NETWORKS = """set -e
ip link set lo up
ip link add other type veth peer name cluster
ip address add 192.0.2.1/24 dev other
ip address add 198.51.100.1/24 dev cluster
ip link set other up
ip link set cluster up
exec "$@"
"""
ISOLATED = "unshare", "--net", "sh", "-c", NETWORKS, "sh"
CHECK_HEALTH = """
import sys
from grpc_health.v1 import health_pb2, health_pb2_grpc
from rainband.rpc.channels import open_channel
from rainband.security import Security

stub = health_pb2_grpc.HealthStub(open_channel(sys.argv[1], Security(insecure=True)))
print(stub.Check(health_pb2.HealthCheckRequest(), timeout=30))
"""


@pytest.mark.long
def test_a_server_on_a_wildcard_advertises_its_address_towards_the_coordinator(tmp_path):
    if not succeeds(*ISOLATED, "true"):
        pytest.skip("a network namespace needs root, unshare and ip")
    with Services(tmp_path) as services:
        coordinator = services.coordinator("--insecure", listen="198.51.100.1:0", under=ISOLATED)
        flags = "--coordinator", coordinator.address, "--listen", "0.0.0.0:0", "--insecure"
        inside = "nsenter", f"--net=/proc/{coordinator.process.pid}/ns/net"
        address = services.start("ps", *flags, under=inside).address
        assert address.startswith("198.51.100.1:")
        answer = subprocess.check_output([*inside, sys.executable, "-c", CHECK_HEALTH, address])
        assert b"SERVING" in answer


@pytest.mark.long
def test_paced_streams_carry_the_same_numbers_as_loopback(train, tmp_path):
    """Only a stream that leaves loopback is cut into small chunks that wait for receipts."""
    if not succeeds(*ISOLATED, "true"):
        pytest.skip("a network namespace needs root, unshare and ip")
    changes = "def build_model(): return nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600))"
    model_file = write_model(tmp_path, changes)
    with Services(tmp_path) as services:
        coordinator = services.coordinator("--insecure", listen="198.51.100.1:0", under=ISOLATED)
        flags = "--coordinator", coordinator.address, "--insecure"
        inside = "nsenter", f"--net=/proc/{coordinator.process.pid}/ns/net"
        for _ in range(2):
            services.start("ps", *flags, "--listen", "198.51.100.1:0", under=inside)
            services.start("worker", *flags, under=inside)
        for side in ("servers", "workers"):
            keys = {"workers": 2, "shards": 2, "batch_size": 8, "transport": "grpc"}
            keys |= {"solver": {"type": "sgd", "lr": 0.1}}
            keys |= {"mode": {"type": "synchronous", "optimizer_on": side}}
            spec, out = tmp_path / f"{side}.yaml", tmp_path / side
            spec.write_text(rainband.RunSpec(model=model_file, **keys).to_yaml())
            command = train_command(spec, "--address", coordinator.address, "--out", out)
            subprocess.run([*inside, *command, "--insecure"], check=True, timeout=110)
            expected = train(model_file, **keys).state_dict()
            torch.testing.assert_close(load_file(out / "model.safetensors"), expected)


@pytest.mark.parametrize(
    ("cpus", "machines", "spec", "threads"),
    [(2, 1, {}, 1), (8, 1, {}, 2), (8, 2, {}, 4), (2, 1, {"threads": 3}, 3)],
)
def test_four_workers_share_out_the_cpus_of_their_machines(cpus, machines, spec, threads):
    spec_json = rainband.RunSpec(model="model.py", workers=4, **spec).to_json()
    cluster = Cluster([Run(id="run", name="run", spec_json=spec_json, submitted_at=0)], now=0)
    for number in range(4):
        name, pool = f"worker-{number}", f"machine-{number % machines}"
        cluster.attach(Node(name, name, is_worker=True, cpus=cpus, cpu_pool=pool), now=0)
    cluster.reconcile(now=0)
    responses = assignments(cluster, lambda run: None, "token").values()
    assert [response.work.threads for response in responses] == [threads] * 4


@pytest.mark.parametrize(
    ("device", "spec", "threads"),
    [("cpu", {}, 4), ("cuda:0", {}, 13), ("cuda:0", {"gpus_per_worker": 0}, 4)],
)
def test_a_summing_server_gets_the_cpus_that_workers_on_gpus_leave(device, spec, threads):
    keys = {"workers": 3, "mode": {"optimizer_on": "workers"}, **spec}
    spec_json = rainband.RunSpec(model="model.py", **keys).to_json()
    run = Run(id="run", name="run", spec_json=spec_json, submitted_at=0)
    cluster = Cluster([run], now=0)
    for name in ("a", "b", "c", "server"):
        cluster.attach(Node(name, name, name != "server", device=device, cpus=16), now=0)
    cluster.reconcile(now=0)
    run.shards = [ShardPlace(node="server", name="server", address="127.0.0.1:1")]
    run.restore = Checkpoint.of_origin(total_steps=1)
    [shard] = assignments(cluster, lambda run: None, "token")["server"].shards
    assert shard.threads == threads
