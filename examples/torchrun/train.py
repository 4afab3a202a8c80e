"""Plain DDP on scikit-learn's digits, with a snapshot. It knows nothing of Rainband.

Train with `torchrun --nproc-per-node 2 examples/torchrun/train.py --epochs 30`,
or with `rainband train examples/torchrun/train.py --torchrun --workers 2 -- --epochs 30`.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SNAPSHOT = Path("snapshot.pt")


def digits(held_out: bool) -> TensorDataset:
    pixels, labels = load_digits(return_X_y=True)
    chosen = (torch.arange(len(labels)) % 5 == 0) == held_out
    return TensorDataset(torch.tensor(pixels / 16).float()[chosen], torch.tensor(labels)[chosen])


def main(epochs: int, lr: float) -> None:
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    dist.init_process_group("nccl" if has_gpu else "gloo")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    first_epoch = 0
    if SNAPSHOT.exists():
        snapshot = torch.load(SNAPSHOT, map_location=device)
        model.load_state_dict(snapshot["model"])
        optimizer.load_state_dict(snapshot["optimizer"])
        first_epoch = snapshot["epochs"]

    ddp = DistributedDataParallel(model)
    data = digits(held_out=False)
    sampler = DistributedSampler(data)
    test_images, test_labels = (tensor.to(device) for tensor in digits(held_out=True).tensors)
    for epoch in range(first_epoch, epochs):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(data, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            F.cross_entropy(ddp(images.to(device)), labels.to(device)).backward()
            optimizer.step()
        if dist.get_rank() == 0:
            accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
            print(f"epoch {epoch + 1}: accuracy {accuracy:.3f}")
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(states | {"epochs": epoch + 1}, SNAPSHOT)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--lr", type=float, default=0.01)
    main(**vars(parser.parse_args()))
