"""Lightning, with manual optimization of two networks, and `ModelCheckpoint`."""

import argparse
from pathlib import Path

import lightning as L
import torch
from gate import wait_before
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--devices", default="auto")
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--gate")
args = parser.parse_args()


class Adversaries(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.forger, self.judge = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 1), nn.Tanh())

    def configure_optimizers(self):
        return [torch.optim.SGD(n.parameters(), 0.02, 0.9) for n in (self.forger, self.judge)]

    def on_train_start(self):
        if self.global_step:
            print(f"resuming at step {self.global_step // 2}")

    def training_step(self, real):
        wait_before(self.global_step // 2)
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            gap = self.judge(real + 1).mean() - self.judge(self.forger(real)).mean()
            self.manual_backward(sign * gap)
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def validation_step(self, real):
        self.log("error", (self.forger(real) - real - 1).square().mean(), sync_dist=True)


L.seed_everything(0)
data, model = torch.randn(96, 4), Adversaries()
trainer = L.Trainer(
    devices=args.devices,
    num_nodes=args.nodes,
    strategy="ddp_find_unused_parameters_true",
    max_epochs=6,
    callbacks=[ModelCheckpoint("checkpoints", monitor="error", save_top_k=2, save_last=True)],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
last = Path("checkpoints/last.ckpt")
loaders = DataLoader(data, 8, shuffle=True), DataLoader(data[:24], 8)
trainer.fit(model, *loaders, ckpt_path=last if last.exists() else None)
if trainer.is_global_zero:
    torch.save(model.state_dict(), "weights0.pt")
trainer.validate(model, loaders[1], ckpt_path="best", verbose=False)
torch.save(model.state_dict(), f"best{trainer.global_rank}.pt")
