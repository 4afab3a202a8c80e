"""What plain PyTorch makes of `models/normed.py`, when several batches make a step."""

import copy
import runpy
import sys
from unittest.mock import patch

import torch
import torch.nn.functional as F

from tests.support.reference import MODELS, TOLERANCE, chunks

BATCH_SIZE = 16
SOLVER = {"type": "sgd", "lr": 0.02, "momentum": 0.9}
MODEL_BYTES = 4 * 512 * 512
"""Of its largest matrix, which is over nine tenths of it."""


def assert_equals_plain_pytorch(run, steps, workers):
    expected = _train(steps, workers)
    torch.testing.assert_close(run.state_dict(), expected, rtol=0, atol=TOLERANCE)


def _train(steps, workers):
    """Each batch begins with the step's statistics, and the step ends with the mean of theirs."""
    with patch.object(sys, "path", [str(MODELS), *sys.path]):
        file = runpy.run_path(str(MODELS / "normed.py"))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = file["build_model"]()
    data = file["train_data"]({"samples": steps * workers * BATCH_SIZE})
    optimizer = torch.optim.SGD(model.parameters(), SOLVER["lr"], SOLVER["momentum"])
    for step in chunks(chunks(range(len(data)), BATCH_SIZE), workers):
        optimizer.zero_grad()
        buffers = [copy.deepcopy(dict(model.named_buffers())) for _ in step]
        for batch, own in zip(step, buffers, strict=True):
            inputs, labels, _ = data[list(batch)]
            outputs = torch.func.functional_call(model, own, inputs)
            (F.cross_entropy(outputs, labels) / workers).backward()
        optimizer.step()
        for name, buffer in model.named_buffers():
            buffer.copy_(torch.stack([own[name] for own in buffers]).double().mean(0))
    return model.state_dict()
