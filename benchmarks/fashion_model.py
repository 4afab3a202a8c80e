"""The Fashion-MNIST example's MLP, or with `params.convolutions` a small convnet.

The convnet is the example's at a quarter of the width, so that two cores can train it.
"""

import torch
import torch.nn.functional as F
from contestant import fashion_mnist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def build_model(params: dict) -> nn.Module:
    if params.get("convolutions"):
        first, second = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 16, 3, padding=1)
        stem = [first, nn.MaxPool2d(2), nn.ReLU(), second, nn.MaxPool2d(2), nn.ReLU()]
        head = [nn.Linear(16 * 7 * 7, 32), nn.ReLU(), nn.Linear(32, 10)]
        return nn.Sequential(*stem, nn.Flatten(), *head)
    hidden = [nn.Linear(28 * 28, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def train_data() -> DataLoader:
    return DataLoader(fashion_mnist("train"), batch_size=32, shuffle=True)


def eval_data() -> TensorDataset:
    return fashion_mnist("t10k")


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def build_optimizer(model: nn.Module, params: dict) -> torch.optim.Optimizer:
    if params.get("adam"):
        return torch.optim.Adam(model.parameters(), params.get("lr", 0.002), fused=True)
    return torch.optim.SGD(model.parameters(), params.get("lr", 0.05), momentum=0.9, fused=True)


def build_scheduler(
    optimizer: torch.optim.Optimizer, total_steps: int
) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)
