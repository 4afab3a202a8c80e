"""A small transformer that predicts the next character of Debian's `fortunes`: a model file.

It has 0.25 million parameters, or 2.4 million with the params in `LARGE`. The text is 2.5 MB, so
1,000 steps of 4 batches see none of it twice.
`rainband train benchmarks/language_model.py --workers 4 --max-steps 1000` trains it.
"""

import math
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from shapes import Block
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

TEXT = Path("/usr/share/games/fortunes")
CHARACTERS, CONTEXT, HEADS = 128, 64, 4
LARGE = {"width": 256, "depth": 3, "lr": 0.0015}
BATCH_SIZE = 6
_HELD_OUT_EVERY = 25
_WARMUP_STEPS = 50


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, width)
        self.positions = nn.Embedding(CONTEXT, width)
        for table in (self.characters, self.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width, HEADS) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CHARACTERS))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.characters(text) + self.positions.weight))


def build_model(params: dict) -> nn.Module:
    return Transformer(params.get("width", 96), params.get("depth", 2))


def train_data() -> DataLoader:
    return DataLoader(TensorDataset(passages(held_out=False)), BATCH_SIZE, shuffle=True)


def eval_data() -> TensorDataset:
    return TensorDataset(passages(held_out=True))


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    text = batch[0].long()
    return F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


def build_optimizer(model: nn.Module, params: dict) -> torch.optim.Optimizer:
    rate = params.get("lr", 0.003)
    return torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), fused=True)


def build_scheduler(
    optimizer: torch.optim.Optimizer, total_steps: int
) -> torch.optim.lr_scheduler.LRScheduler:
    def factor(step: int) -> float:
        cosine = (1 + math.cos(math.pi * step / total_steps)) / 2
        return min(1, (step + 1) / _WARMUP_STEPS) * cosine

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def fortunes() -> str:
    if not (TEXT / "literature.u8").exists() or not (TEXT / "wisdom.u8").exists():
        raise FileNotFoundError(f"{TEXT} lacks the text; install Debian's package `fortunes`")
    return "".join(file.read_text("utf-8") for file in sorted(TEXT.glob("*.u8")))


@cache
def passages(held_out: bool) -> Tensor:
    """Rows of `CONTEXT` + 1 characters that do not overlap."""
    text = torch.frombuffer(bytearray(fortunes().encode("ascii", "replace")), dtype=torch.uint8)
    rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    return rows[(torch.arange(len(rows)) % _HELD_OUT_EVERY == 0) == held_out]
