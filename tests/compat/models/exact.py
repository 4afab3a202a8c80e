"""A model whose training gives the same bits on any CPU.

Its data are small whole numbers, so their sums are exact in any order. Whatever does round is
element-wise, and multiplies only by powers of two, so a fused multiply-add rounds alike.
"""

import os
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import rainband

SAMPLES = 64
WIDTH = 600  # enough for the cut between two shards to fall inside a tensor


class Net(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(SAMPLES))
        self.position = nn.Parameter(torch.zeros(WIDTH))
        self.table = nn.Embedding.from_pretrained(torch.zeros(8, 2), False, sparse=table)
        self.register_buffer("total", torch.zeros(WIDTH))
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, samples, targets):
        target = targets.mean(0)
        if self.training:
            self.total += target
            self.batches += 1
        pull = (self.position - target).square().sum() / 2
        return pull - self.counts[samples].mean() - self.table(samples % 8).mean()


def build_model(params):
    return Net(params.get("sparse", False))


def train_data():
    samples = torch.arange(SAMPLES)
    return TensorDataset(samples, (samples[:, None] * torch.arange(WIDTH) % 7).float())


eval_data = train_data


def compute_loss(model, batch, params):
    if int(model.batches) == params.get("fail_at"):
        raise ValueError("this run was meant to fail")
    # Only the recording sets this, to have the time to stop a run in its middle.
    time.sleep(float(os.environ.get("SECONDS_PER_BATCH", 0)) * model.training)
    return model(*batch)


def compute_metrics(model, batch):
    # Under `counting.py` the counts gain 1 a step, so this is least at step 2.
    return {"error": (model.counts.sum() - 2).abs()}


class Reporter(rainband.Hook):
    def after_batch(self, batch, model):
        self.run.log(epoch=self.run.epoch)

    def after_eval(self, metrics, step):
        print(f"evaluated at step {step}")


def build_hooks():
    return [Reporter()]
