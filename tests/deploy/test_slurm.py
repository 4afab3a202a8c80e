"""The two batch scripts, on a Slurm cluster of three nodes."""

import os
import re
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks import links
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
    assert not (folder / "out" / "cluster").exists()
    assert "error" not in log.rpartition("job completed")[2]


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
