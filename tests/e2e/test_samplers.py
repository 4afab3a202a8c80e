"""A loader's batches of unequal sizes train as they do in a plain loop."""

import runpy

import torch

from tests.support.commands import write_model

BUCKETS = """
from torch.utils.data import DataLoader

class Buckets:
    def set_epoch(self, epoch):
        self.epoch = epoch
    def __iter__(self):
        order = torch.randperm(64, generator=torch.Generator().manual_seed(self.epoch))
        return (part.tolist() for part in order.split([3, 21, 9, 1, 12, 18]))

def train_data():
    return DataLoader(eval_data(), batch_sampler=Buckets())
"""


def test_a_batch_sampler_trains_as_in_a_plain_loop(train, tmp_path):
    path, solver = write_model(tmp_path, BUCKETS), {"type": "sgd", "lr": 0.5}
    run = train(path, workers=2, epochs=3, solver=solver, loader_workers=1, micro_batch_size=8)
    file = runpy.run_path(str(path))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = file["build_model"]()
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.5), file["train_data"]()
    for epoch in range(3):
        loader.batch_sampler.set_epoch(epoch)
        batches = iter(loader)
        for pair in zip(batches, batches, strict=True):
            inputs, labels = map(torch.cat, zip(*pair, strict=True))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    torch.testing.assert_close(run.state_dict(), dict(model.state_dict()))
