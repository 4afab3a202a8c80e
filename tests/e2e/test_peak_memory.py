"""A real server stays within the memory by which its run was admitted."""

import re
from pathlib import Path

import pytest

import rainband
from rainband_coordinator.decide.memory import memory_needed
from rainband_coordinator.decide.records import Origin
from tests.support.commands import write_model

MODEL = """
def build_model():
    layers = (nn.Linear(2048, 2048) for _ in range(6))
    return nn.Sequential(nn.Linear(4, 2048), *layers, nn.Linear(2048, 2))
"""
MODEL_BYTES = 6 * 2048 * 2048 * 4


def peak(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.long
@pytest.mark.parametrize("side", ["workers", "servers"])
def test_with_adam_checkpoints_and_evaluations(tmp_path, side):
    spec = rainband.RunSpec(
        model=write_model(tmp_path, MODEL),
        mode={"type": "synchronous", "optimizer_on": side},
        workers=2,
        min_workers=2,
        batch_size=16,
        epochs=3,
        transport="network",
        solver="adamw",
        eval={"interval": 4},
        checkpoint={"interval": 4},
    )
    with rainband.LocalCluster(workers=2, servers=1) as cluster, cluster.client() as client:
        idle = peak(server := cluster.pids["server-0"])
        assert client.submit(spec).wait(timeout=100).state == "completed"
        admitted = memory_needed(spec, Origin(model_bytes=MODEL_BYTES, sha256=""))
        assert admitted / 3 < peak(server) - idle < admitted
