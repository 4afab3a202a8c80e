"""The scripts that start a group's workers together. Slurm and the workers are stand-ins."""

import os
import subprocess

import pytest

from tests.support.pages import ROOT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long


@pytest.fixture
def start(tmp_path):
    def start(script, stand_ins, **variables):
        for name, body in stand_ins.items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / name).chmod(0o755)
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.Popen(["bash", ROOT / "deploy" / script], cwd=tmp_path, env=variables)

    (tmp_path / "started").touch()
    return start


def started(folder):
    return sorted((folder / "started").read_text().splitlines())


def test_a_containers_workers_have_a_device_each_and_all_leave_at_sigterm(start, tmp_path):
    worker = """
        trap 'echo left >> started; exit' TERM
        echo "$* $RAINBAND_HEALTH" >> started
        while sleep 0.02; do :; done
    """
    stand_ins = {"python": "echo cuda:0 cuda:1", "rainband-worker": worker}
    variables = {"GROUP_SIZE": "2", "RAINBAND_NAME": "pod", "RAINBAND_HEALTH": ":7472"}
    container = start("several-workers", stand_ins, **variables)
    wait_for(lambda: len(started(tmp_path)) == 2)
    container.terminate()
    assert container.wait(10) == 0
    first, second = "--device cuda:0 --name pod-0 :7472", "--device cuda:1 --name pod-1 "
    assert started(tmp_path) == [first, second, "left", "left"]


@pytest.mark.parametrize(
    ("size", "visible", "workers"),
    [
        ("1", "4,5,6,7", ["a-9.1 5"]),
        ("2", "4,5,6,7", ["a-9.1-0 6", "a-9.1-1 7"]),
        ("2", "0,1", ["a-9.1-0 0", "a-9.1-1 1"]),
        ("2", "", ["a-9.1-0 ", "a-9.1-1 "]),
    ],
)
def test_a_slurm_tasks_workers_have_a_gpu_each(start, tmp_path, size, visible, workers):
    stand_ins = {"srun": 'exec "${@: -3}"', "rainband": "echo token"}
    stand_ins["rainband-worker"] = 'echo "$2 $CUDA_VISIBLE_DEVICES" >> started'
    task = {"SLURMD_NODENAME": "a", "SLURM_JOB_ID": "9", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}
    task |= {"GROUP_SIZE": size, "CUDA_VISIBLE_DEVICES": visible, "RAINBAND_COORDINATOR": "unused"}
    assert start("slurm/workers.sbatch", stand_ins, **task).wait(10) == 0
    assert started(tmp_path) == workers
