"""What `train.sbatch` keeps and removes. Slurm and Rainband's commands are stand-ins."""

import os
import subprocess

import pytest

from tests.support.pages import ROOT

pytestmark = pytest.mark.long

STAND_INS = {
    "scontrol": "echo NodeAddr=127.0.0.1",
    "scancel": "exit 1",
    "srun": "exec sleep 600",
    # The state gets a line for each start.
    "rainband-coordinator": 'mkdir -p "$4"; echo start >> "$4/rainband.db"; exec sleep 600',
    "rainband": """
        case $1 in
        certs) mkdir "$3"; touch "$3/token" ;;
        nodes) [[ $(cat out/.rainband/slurm/state/rainband.db) != "$BEFORE" ]] && echo server-0 ;;
        train)
            echo "$*" > command
            rm -f out/.rainband/*.json
            [[ -z $BOOKMARK ]] || touch "out/.rainband/$BOOKMARK"
            exit "$STATUS" ;;
        esac
    """,
}


class Jobs:
    def __init__(self, folder):
        self.folder, self.own = folder, folder / "out/.rainband/slurm"
        (folder / "bin").mkdir()
        for name, body in STAND_INS.items():
            (folder / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
            (folder / "bin" / name).chmod(0o755)
        self.notes = folder / "out/cluster/notes.txt"
        self.notes.parent.mkdir(parents=True)
        self.notes.write_text("the user's own")

    def run(self, *flags, status=0, bookmark="completed.json", earlier_starts=0):
        """Gives whether it resumed."""
        variables = {"SLURM_JOB_NUM_NODES": 1, "SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "a"}
        variables |= {"SLURMD_NODENAME": "a", "PATH": f"{self.folder}/bin:{os.environ['PATH']}"}
        variables |= {"STATUS": status, "BOOKMARK": bookmark}
        variables["BEFORE"] = "\n".join(["start"] * earlier_starts)
        done = subprocess.run(
            ["bash", ROOT / "deploy/slurm/train.sbatch", "out", "model.py", *flags],
            cwd=self.folder,
            env={name: str(value) for name, value in variables.items()},
            timeout=60,
        )
        assert done.returncode == status
        assert self.notes.read_text() == "the user's own"
        return "--resume" in (self.folder / "command").read_text()

    def starts(self):
        return len((self.own / "state/rainband.db").read_text().split())


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


def test_a_completed_run_keeps_its_state_for_more_epochs_until_it_is_overwritten(jobs):
    assert not jobs.run()
    assert [path.name for path in jobs.own.iterdir()] == ["state"]
    assert jobs.run("--epochs=4", earlier_starts=1)
    assert jobs.starts() == 2
    assert not jobs.run("--overwrite")
    assert jobs.starts() == 1


def test_a_run_that_cannot_be_extended_leaves_no_state(jobs):
    jobs.run(bookmark="")
    assert not jobs.own.exists()


def test_an_unfinished_run_of_the_earlier_script_goes_on_and_a_failure_keeps_the_logs(jobs):
    for name, text in {".rainband/run.json": "", "cluster/state/rainband.db": "start\n"}.items():
        (jobs.folder / "out" / name).parent.mkdir()
        (jobs.folder / "out" / name).write_text(text)
    assert jobs.run(status=1, bookmark="run.json", earlier_starts=1)
    assert jobs.starts() == 2
    assert (jobs.own / "coordinator.log").exists()
