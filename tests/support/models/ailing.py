"""`counting.py`, on workers that a test can make sick: `AGENT_PID.ails` in its folder says how."""

import math
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import counting
import psutil
import torch
from torch.utils.data import TensorDataset

AGENT = psutil.Process().parent().ppid()
SCALES = {"gives nan": math.nan, "is wild": 1e6}


def ailment(params):
    with suppress(FileNotFoundError):
        return Path(params["folder"], f"{AGENT}.ails").read_text()


def hang(params):
    Path(params["folder"], f"{os.getpid()}.hung").touch()
    threading.Event().wait()


def build_model(params):
    match ailment(params):
        case "lacks a package":
            import a_package_that_is_missing  # noqa: F401
        case "lacks memory":
            os.kill(os.getpid(), signal.SIGKILL)  # as the kernel would
    return counting.build_model(params)


def train_data(params):
    samples = torch.arange(params["samples"])
    match ailment(params):
        case "lacks the path":
            Path(params["folder"], "missing.npy").read_bytes()
        case "sees nothing":
            samples = samples[:0]
        case "sees half":
            samples = samples[: len(samples) // 2]
        case "sees other contents":
            samples = samples.flip(0)
        case "hangs in the data":
            hang(params)
    return TensorDataset(samples)


def eval_data(params):
    return TensorDataset(torch.arange(8 * params["batch_size"]))


def compute_loss(model, batch, params):
    sickness = ailment(params)
    if not model.training:
        if sickness == "raises in evaluation":
            raise ValueError("the held-out set is cursed")
        return model["counts"][batch[0]].mean() * (math.nan if sickness == "gives nan" else 1)
    if sickness == "hangs":
        hang(params)
    if sickness == "raises":
        raise OSError("this machine is cursed")
    scale = math.nan if int(batch[0][0]) in params.get("poisoned", ()) else SCALES.get(sickness, 1)
    return counting.compute_loss(model, batch, params) * scale
