"""A cluster with TLS on plain machines, each a network namespace, whose cables can be pulled."""

from contextlib import ExitStack, contextmanager

import pytest

from benchmarks import links
from tests.deploy.job import Job
from tests.deploy.shell import Shell
from tests.support.waiting import wait_for

NAMES = ["coordinator", "server-0", "server-1", "worker-0", "worker-1", "worker-2", "client"]


@pytest.fixture
def shells(folder):
    with ExitStack() as stack:
        hosts = dict(zip(NAMES, stack.enter_context(links.network(len(NAMES))), strict=True))
        Shell()("rainband", "certs", "--out", folder, *(hosts[name].address for name in NAMES[:3]))
        Shell()("rainband", "certs", "--out", folder, "--name", "caller")
        address, shells = f"{hosts['coordinator'].address}:7470", {}
        for name, host in hosts.items():
            own = "node" if name in NAMES[:3] else "caller"
            variables = {
                "ADDRESS": address,
                "COORDINATOR": address,
                "NAME": name,
                "TOKEN_FILE": folder / "token",
                "TLS_CA": folder / "ca.pem",
                "TLS_CERT": folder / f"{own}.pem",
                "TLS_KEY": folder / f"{own}.key",
                "TLS_CLIENT_AUTH": "1",
            }
            shell = shells[name] = Shell(host, **{f"RAINBAND_{k}": v for k, v in variables.items()})
            command = {
                "coordinator": [
                    "rainband-coordinator",
                    "--listen=:7470",
                    "--state",
                    folder / "state",
                ],
                "server": ["rainband-ps", "--listen=:7471"],
                "worker": ["rainband-worker"],
            }.get(name.partition("-")[0])
            if command:
                stack.enter_context(shell.daemon(folder / f"{name}.log", *command))
        wait_for(
            lambda: shells["client"]("rainband", "nodes", check=False).stdout.count("idle") == 5,
            120,
        )
        yield shells


@contextmanager
def partitioned(shell):
    """Packets vanish, and neither side is told."""
    chains = " ".join(
        f"chain {way} {{ type filter hook {way} priority 0; policy drop; }};"
        for way in ("input", "output")
    )
    shell("nft", f"table inet cut {{ {chains} }}")
    yield
    shell("nft", "delete table inet cut")


def test_a_run_outlasts_partitions_and_strangers_are_refused(shells, folder, undisturbed):
    client, job = shells["client"], Job(folder)
    job.submit(client, "--shards=2", "--set=transport=network")  # the hosts share their memory
    job.advance(4, workers=3)
    with partitioned(shells["worker-1"]):
        job.advance(10, workers=2)
    job.advance(14, workers=3)
    with partitioned(shells["server-1"]):
        wait_for(lambda: "server-1 does not answer" in job.logs())
        client("rainband", "drain", "server-1")  # or the run would wait 90 s for what it holds
        assert job.advance(20, workers=3)["servers"] == ["server-0"]
    job.finish(undisturbed)
    assert "worker-1 is back" in job.logs()
    assert "server-1 was lost; rolling back" in job.logs()

    for unset, complaint in (
        (["TLS_CA", "TLS_CERT", "TLS_KEY"], "if the other side uses TLS, set --tls-ca"),
        (["TLS_CERT", "TLS_KEY"], "cannot reach the coordinator"),
        (["TOKEN_FILE"], "the token is missing or wrong"),
    ):
        without = (f"--unset=RAINBAND_{name}" for name in unset)
        refused = client("env", *without, "RAINBAND_INSECURE=1", "rainband", "runs", check=False)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert complaint in refused.stderr
