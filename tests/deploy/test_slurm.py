"""The two batch scripts, on a Slurm cluster of three nodes."""

import copy
import os
import re
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from benchmarks import links
from tests.deploy.cluster import invitation, nodes
from tests.deploy.job import WORKERS, Job
from tests.deploy.shell import Shell
from tests.support.commands import write_model
from tests.support.pages import ROOT
from tests.support.waiting import wait_for

SCRIPTS = ROOT / "deploy" / "slurm"
NODES = {f"node{number}": f"10.74.70.{10 + number}" for number in (1, 2, 3)}
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
ReturnToService=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rb-")))
        folder.chmod(0o755)
        [host] = stack.enter_context(links.network(1, name="slurm"))
        shell = Shell(host, SLURM_CONF=folder / "slurm.conf")
        text = CONFIGURATION.format(host=socket.gethostname().partition(".")[0], folder=folder)
        for port, (name, address) in enumerate(NODES.items(), 17001):
            shell("ip", "address", "add", f"{address}/24", "dev", "eth0")
            text += f"NodeName={name} NodeHostname={name} NodeAddr={address} Port={port} CPUs=1\n"
        (folder / "slurm.conf").write_text(text)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge = [
            "munged",
            "-Ff",
            *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()),
        ]
        stack.enter_context(shell.daemon(folder / "munge.log", *munge))
        wait_for((folder / "munge.socket").exists)
        stack.enter_context(shell.daemon(folder / "slurmctld.log", "slurmctld", "-D"))
        for name in NODES:
            stack.enter_context(shell.daemon(folder / f"{name}.log", "slurmd", "-D", "-N", name))
        wait_for(lambda: shell("sinfo", "-h", "-o", "%D %T", check=False).stdout == "3 idle\n")
        try:
            yield shell
        finally:
            shell("scancel", "--user", "root")
            wait_for(lambda: not shell("squeue", "-h"))


def submit(slurm, folder, *words):
    return slurm("sbatch", "--parsable", "--chdir", folder, "--output", folder / "job.log", *words)


def ending(slurm, folder, job_id):
    """The job's state and exit code, once it is over."""
    try:
        wait_for(lambda: not slurm("squeue", "-h", "--job", job_id), timeout=240)
    finally:
        print((folder / "job.log").read_text())
    shown = slurm("scontrol", "show", "job", job_id)
    return re.search(r"JobState=(\w+).*ExitCode=(\d+)", shown, re.DOTALL).groups()


def reach(job, step):
    job.move_gate(step)
    log = job.folder / "job.log"
    held = "|".join(f"busy with batch {step * WORKERS + n} " for n in range(WORKERS))
    wait_for(lambda: log.exists() and re.search(held, log.read_text()), 180)


def test_a_job_trains_and_resumes_when_it_is_requeued_and_at_its_time_limit(
    slurm, folder, undisturbed
):
    def start_again(restarts):
        # Slurm holds a requeued job back for two minutes.
        pending = f"JobState=PENDING.*Restarts={restarts}"
        wait_for(
            lambda: re.search(pending, slurm("scontrol", "show", "job", job_id), re.DOTALL), 120
        )
        slurm("scontrol", "update", f"JobId={job_id}", "StartTime=now")

    job = Job(folder)
    job_id = submit(
        slurm,
        folder,
        "--nodes=3",
        SCRIPTS / "train.sbatch",
        "out",
        job.spec,
        "--shards=2",
        "--overwrite",
    )
    reach(job, 3)  # the first checkpoint
    slurm("scontrol", "requeue", job_id)
    start_again(1)
    reach(job, 16)
    slurm("scancel", "--batch", "--signal=USR1", job_id)
    start_again(2)
    job.open_gate()
    assert ending(slurm, folder, job_id) == ("COMPLETED", "0")
    log = (folder / "job.log").read_text()
    assert re.findall(r"resuming job from step (\d+)", log) == ["3", "16"]
    assert "shards were asked for" not in log
    job.check(folder / "out", undisturbed)
    assert [path.name for path in (folder / "out/.rainband/slurm").iterdir()] == ["state"]
    assert "error" not in log.rpartition("job completed")[2]


def test_a_job_can_have_a_server_on_every_node(slurm, folder, undisturbed):
    job = Job(folder)
    words = [SCRIPTS / "train.sbatch", "out", job.spec, "--shards=3"]
    job_id = submit(slurm, folder, "--nodes=3", "--export=ALL,SERVERS=all", *words)
    reach(job, 1)
    files = {"token-file": "token", "tls-ca": "ca.pem"}
    files |= {"tls-cert": "node.pem", "tls-key": "node.key"}
    flags = [f"--{flag}={folder}/out/.rainband/slurm/certs/{name}" for flag, name in files.items()]
    flags += [f"--address={NODES['node1']}:{20000 + int(job_id)}"]
    found = slurm.json("rainband", "nodes", "--json", *flags)
    hosts = [node["address"].partition(":")[0] for node in found if node["role"] == "server"]
    assert hosts == list(NODES.values())
    job.open_gate()
    assert ending(slurm, folder, job_id) == ("COMPLETED", "0")
    assert "shards were asked for" not in (folder / "job.log").read_text()
    job.check(folder / "out", undisturbed)


def test_a_job_exits_with_the_runs_status(slurm, folder):
    write_model(folder, "def build_model(): raise KeyError('no')")
    job_id = submit(slurm, folder, SCRIPTS / "train.sbatch", "out", "model.py")
    assert ending(slurm, folder, job_id) == ("FAILED", "1")
    assert "KeyError: 'no'" in (folder / "job.log").read_text()


def test_lent_workers_join_a_standing_cluster_and_leave_when_warned(
    slurm, folder, undisturbed, monkeypatch
):
    standing = {"RAINBAND_COORDINATOR": "127.0.0.1:7470", "RAINBAND_TOKEN": "secret"}
    monkeypatch.setattr(slurm, "variables", slurm.variables | standing)
    with slurm.daemon(
        folder / "up.log", "rainband", "up", "--workers=1", "--state", folder / "state"
    ):
        wait_for(lambda: slurm.succeeds("rainband", "nodes"))
        job = Job(folder)
        job.submit(slurm)
        lent = submit(slurm, folder, "--ntasks=2", SCRIPTS / "workers.sbatch")
        job.advance(8, workers=3)
        slurm("scancel", "--signal=TERM", lent)  # as the time limit's warning does
        job.advance(20, workers=1)
        job.finish(undisturbed)
        assert "was lost" not in job.logs()
    assert ending(slurm, folder, lent) == ("COMPLETED", "0")


@contextmanager
def head(slurm, folder):
    """A standing cluster with TLS, one worker and one server. Gives its admin's shell."""
    admin = copy.copy(slurm)
    admin.variables = slurm.variables | {"XDG_CONFIG_HOME": folder / "head"}
    up = ["up", "--listen=0.0.0.0:7470", "--workers=1", "--servers=1", "--state", folder / "state"]
    with admin.daemon(log := folder / "up.log", "rainband", *up):
        wait_for(lambda: "rainband join" in log.read_text(), 180)
        yield admin


def lend(slurm, folder, *flags, **variables):
    exported = ",".join(["ALL", *(f"{name}={value}" for name, value in variables.items())])
    return submit(slurm, folder, *flags, f"--export={exported}", SCRIPTS / "workers.sbatch")


def train_while_two_nodes_come_and_go(slurm, admin, folder, lent, undisturbed):
    wait_for(lambda: len(nodes(admin, "server")) == 3, 180)
    job = Job(folder)
    job.submit(admin, "--shards=3")
    assert len(job.advance(8, workers=3)["servers"]) == 3
    slurm("scancel", "--signal=TERM", lent)
    job.advance(20, workers=1)
    assert ending(slurm, folder, lent) == ("COMPLETED", "0")
    job.finish(undisturbed)
    assert "was lost" not in job.logs()


def test_lent_nodes_can_bring_a_server_each_which_hands_over_when_warned(
    slurm, folder, undisturbed
):
    with head(slurm, folder) as admin:
        tls = folder / "state" / "tls"
        admin("rainband", "certs", "--out", tls, *NODES.values())
        lent = lend(
            slurm,
            folder,
            "--nodes=2",
            SERVERS="all",
            RAINBAND_COORDINATOR="127.0.0.1",
            RAINBAND_TOKEN=admin("rainband", "node-token"),
            RAINBAND_TLS_CA=tls / "ca.pem",
            RAINBAND_TLS_CERT=tls / "node.pem",
            RAINBAND_TLS_KEY=tls / "node.key",
        )
        train_while_two_nodes_come_and_go(slurm, admin, folder, lent, undisturbed)


def test_invited_nodes_leave_in_good_order_when_warned(slurm, folder, undisturbed):
    with head(slurm, folder) as admin:
        invited = {"RAINBAND_INVITATION": invitation(admin), "XDG_STATE_HOME": folder / "nodes"}
        lent = lend(slurm, folder, "--nodes=2", SERVERS="all", **invited)
        train_while_two_nodes_come_and_go(slurm, admin, folder, lent, undisturbed)


def test_each_task_is_a_machine_that_later_jobs_bring_back(slurm, folder):
    with head(slurm, folder) as admin:
        invited = {"RAINBAND_INVITATION": invitation(admin), "XDG_STATE_HOME": folder / "nodes"}
        tasks = ["--nodelist=node1", "--nodes=1", "--ntasks=2", "--overcommit"]
        for asked, servers in (("all", 2), ("", 1)):
            lent = lend(slurm, folder, *tasks, "--open-mode=truncate", SERVERS=asked, **invited)
            wait_for(lambda: len(nodes(admin, "worker")) == 3, 180)
            wait_for(lambda: (folder / "job.log").read_text().count("has joined") == 2, 180)
            assert len(nodes(admin, "server")) == servers
            machines = admin.json("rainband", "machines", "--json")
            assert {machine["name"] for machine in machines} == {"node1", "node1-2"}
            slurm("scancel", "--signal=TERM", lent)
            assert ending(slurm, folder, lent) == ("COMPLETED", "0")
            wait_for(lambda: len(nodes(admin, "worker")) == 1)
            admin("rainband", "invite", "--cancel")
