"""A GAN that learns points on a ring. Its critic and its generator take turns."""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rainband

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--points", type=int, default=192_000)
parser.add_argument("--batch-size", type=int, default=96)
args = parser.parse_args()
torch.manual_seed(7)

angles = 2 * math.pi * torch.rand(args.points)
ring = torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(args.points, 2)
loader = DataLoader(TensorDataset(ring, torch.randn(args.points, 8)), args.batch_size)


def network(inputs, outputs):
    layers = nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


critic, generator = network(2, 1), network(8, 2)
gan = nn.ModuleDict({"critic": critic, "generator": generator})
optimizers = {name: torch.optim.Adam(gan[name].parameters(), 1e-3, (0.5, 0.99)) for name in gan}


def loss_of(player, real, noise):
    if player == "generator":
        return F.softplus(-critic(generator(noise))).mean()
    return (F.softplus(-critic(real)) + F.softplus(critic(generator(noise).detach()))).mean()


run = rainband.prepare(gan, loader)
out = run.files
for step in run.steps():
    player = "generator" if step.index % 2 else "critic"
    gan.zero_grad()
    for real, noise in step:
        step.backward(loss_of(player, real, noise))
    optimizers[player].step()

with torch.no_grad():
    print(
        f"mean distance from the centre: {generator(torch.randn(1000, 8)).norm(dim=1).mean():.2f}"
    )
torch.save(gan.state_dict(), out / "gan.pt")
