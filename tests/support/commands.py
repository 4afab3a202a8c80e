"""A small model file, and the installed commands as a user runs them."""

import runpy
import subprocess
import sysconfig
import textwrap
from pathlib import Path

import safetensors.torch

SCRIPTS = Path(sysconfig.get_path("scripts"))

_CLASSIFIER = """\
import torch
from torch import nn
from torch.utils.data import TensorDataset

def build_model():
    return nn.Linear(4, 2)

def train_data():
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())

eval_data = train_data

"""

AS_IF_IN_COMPANY = """
from rainband.trainer.modes.lease_push import LeasePush
def _begin_in_company(self, is_alone, begin=LeasePush.begin):
    begin(self, is_alone=False)
def build_hooks():
    LeasePush.begin = _begin_in_company
    return []
"""
"""Makes a lone worker push. With a real second one, who computes what would depend on timing."""


def write_model(folder, changes=""):
    """A classifier of 64 samples. A function in `changes` replaces the one of that name."""
    path = folder / "model.py"
    path.write_text(_CLASSIFIER + textwrap.dedent(changes))
    return path


def load_trained(model_file, out):
    model = runpy.run_path(str(model_file))["build_model"]()
    safetensors.torch.load_model(model, out / "model.safetensors")
    return model


def train_command(*arguments):
    return [str(word) for word in (SCRIPTS / "rainband", "train", *arguments)]


def run_train(*arguments):
    return subprocess.run(train_command(*arguments), capture_output=True, text=True, timeout=90)
