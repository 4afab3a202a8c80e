"""A model's own methods train as in a plain loop, once the file's functions call them."""

import runpy

import pytest
import torch

from tests.support.commands import write_model

LIT = """
class Lit(nn.Linear):
    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.3)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2, momentum=0.5)
def build_model(): return Lit(4, 2)
"""
CALLS = """
def compute_loss(model, batch): return model.training_step(batch, 0)
def build_optimizer(model): return model.configure_optimizers()
"""
MODES = [{"optimizer_on": "servers"}, {"optimizer_on": "workers"}, {"type": "averaging"}]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_models_own_methods_train_through_the_files_functions(train, tmp_path, mode):
    path, workers = write_model(tmp_path, LIT + CALLS), 1 if "type" in mode else 2
    run = train(path, mode=mode, workers=workers, batch_size=16 // workers, shuffle=False)
    file = runpy.run_path(str(path))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = file["build_model"]()
    optimizer = model.configure_optimizers()
    for batch in torch.utils.data.DataLoader(file["train_data"](), 16):
        optimizer.zero_grad()
        model.training_step(batch, 0).backward()
        optimizer.step()
    torch.testing.assert_close(run.state_dict(), dict(model.state_dict()))
    notices = [event.text for event in run.watch() if event.kind == "notice"]
    assert notices[1:] == [
        "loss: from compute_loss; optimizer: SGD, from build_optimizer; schedule: none"
    ]
