"""Which GPUs the user's code sees on a real worker, whose machine has a mock `nvidia-smi`."""

import os
import sys

import pytest

import rainband
from tests.support import nvidia_smi
from tests.support.by_hand import Services

pytestmark = pytest.mark.long

TOKEN = "for-this-test-only"
WITH_A_DRIVER = """
import runpy, sys
from rainband.node import gpus
gpus._ask_driver = lambda: (1, "")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# A script, since Rainband leaves its model on the CPU even where the worker has a GPU.
SCRIPT = """
import os
visible = os.environ.get("CUDA_VISIBLE_DEVICES")

import torch, rainband

model = torch.nn.Linear(1, 1)
run = rainband.prepare(model, torch.utils.data.TensorDataset(torch.ones(1, 1)))
for step in run.steps():
    for (inputs,) in step:
        step.backward(model(inputs).sum())
(run.files / "visible").write_text(visible)
"""


@pytest.mark.parametrize(
    ("device", "seen"),
    [("cpu", [(None, "")]), ("cuda:1", [(0, ""), (None, "MIG-a2")])],
    ids=["cpu", "mig"],
)
def test_a_trainer_sees_only_the_gpu_that_it_is_to_use(tmp_path, device, seen):
    nvidia_smi.install(tmp_path, nvidia_smi.MIXED)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    machine = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    with Services(tmp_path, RAINBAND_TOKEN=TOKEN, **machine) as services:
        address = services.coordinator().address
        services.start("ps", "--coordinator", address)
        flags = "--coordinator", address, "--device", device, "--work-dir", tmp_path
        services.start("worker", *flags, under=[sys.executable, "-c", WITH_A_DRIVER])
        with rainband.Client(address, token=TOKEN) as client:
            for gpus_per_worker, expected in seen:
                spec = rainband.RunSpec(script=script, gpus_per_worker=gpus_per_worker)
                result = (run := client.submit(spec)).wait(90)
                assert result.state == "completed", result.failure
                run.export(out := tmp_path / run.id)
                assert (out / "files/visible").read_text() == expected
