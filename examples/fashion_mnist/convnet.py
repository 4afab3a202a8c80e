"""Two convolutions with pooling, then two dense layers, for Fashion-MNIST."""

from fashion_data import load_split
from torch import nn
from torch.utils.data import TensorDataset


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def train_data(params: dict) -> TensorDataset:
    return load_split("train", params.get("data"))


def eval_data(params: dict) -> TensorDataset:
    return load_split("t10k", params.get("data"))
