"""The deterministic run that every deployment trains, and that a test can hold at any batch."""

import json

import safetensors.torch
import torch

from tests.support.commands import write_model
from tests.support.waiting import wait_for

BATCHES, WORKERS = 96, 3
_MODEL = f"""
import pathlib, time

def train_data():
    inputs = torch.randn({BATCHES} * 4, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long(), torch.arange(len(inputs)) // 4)

def compute_loss(model, batch, params):
    while batch[2][0] >= int(pathlib.Path(params["gate"]).read_text()):
        time.sleep(0.05)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])

del eval_data
"""


class Job:
    """`seen_as` is the path that `folder` has for the workers."""

    def __init__(self, folder, seen_as=None):
        self.folder, self.spec = folder, folder / "spec.json"
        keys = {
            "model": str(write_model(folder, _MODEL)),
            "params": {"gate": f"{seen_as or folder}/gate/step"},
            "workers": WORKERS,
            "batch_size": 4,
            "shuffle": False,
            "deterministic": True,
            "checkpoint": {"interval": 3},
        }
        self.spec.write_text(json.dumps(keys))
        # In a folder of its own, since `folder` may have a machine's state in it.
        (folder / "gate").mkdir(exist_ok=True)
        self.move_gate(0)

    def move_gate(self, step):
        (self.folder / "gate/new").write_text(str(step * WORKERS))
        (self.folder / "gate/new").replace(self.folder / "gate/step")

    def open_gate(self):
        self.move_gate(BATCHES)

    def submit(self, shell, *flags):
        self._shell, self._id = shell, shell("rainband", "submit", self.spec, *flags)

    def info(self):
        return self._shell.json("rainband", "show", self._id, "--json")

    def logs(self):
        return self._shell("rainband", "logs", self._id)

    def advance(self, step, workers):
        """Trains up to that step, and gives the run once it holds so many workers."""
        self.move_gate(step)

        def arrived():
            info = self.info()
            assert info["state"] in ("queued", "running"), info
            return info if (info["steps"], len(info["workers"])) == (step, workers) else None

        return wait_for(arrived, timeout=180)

    def finish(self, expected):
        self.open_gate()
        self._shell("rainband", "watch", self._id, timeout=180)
        self._shell("rainband", "export", self._id, "--out", self.folder / "out")
        self.check(self.folder / "out", expected)

    @staticmethod
    def check(out, expected):
        weights = safetensors.torch.load_file(out / "model.safetensors")
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
