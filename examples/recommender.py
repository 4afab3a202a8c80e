"""Matrix factorization with sparse embedding tables, on made-up ratings.

Each step moves only the rows of its users and items, however large the tables are. Train with
`rainband train examples/recommender.py --workers 2 --batch-size 1024 --epochs 3`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

USERS, ITEMS, TASTES = 4_000, 1_000, 4


class Recommender(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.users = nn.Embedding(USERS, width, sparse=True)
        self.items = nn.Embedding(ITEMS, width, sparse=True)
        self.offset = nn.Parameter(torch.tensor(3.0))
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return (self.users(users) * self.items(items)).sum(1) + self.offset


def build_model(params: dict) -> nn.Module:
    return Recommender(params.get("width", 8))


def build_optimizer(model: Recommender) -> list[torch.optim.Optimizer]:
    tables = torch.optim.Adagrad([model.users.weight, model.items.weight], lr=0.2)
    return [tables, torch.optim.Adam([model.offset])]


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    users, items, ratings = batch
    return F.mse_loss(model(users, items), ratings)


def train_data() -> TensorDataset:
    return _ratings(400_000, seed=1)


def eval_data() -> TensorDataset:
    return _ratings(20_000, seed=2)


def _ratings(count: int, seed: int) -> TensorDataset:
    """A hidden taste for each user and item, and noise with a variance of 0.04."""
    generator = torch.Generator().manual_seed(0)
    likes, traits = (torch.randn(rows, TASTES, generator=generator) for rows in (USERS, ITEMS))
    generator.manual_seed(seed)
    users, items = (torch.randint(rows, [count], generator=generator) for rows in (USERS, ITEMS))
    noise = 0.2 * torch.randn(count, generator=generator)
    return TensorDataset(users, items, 3 + (likes[users] * traits[items]).sum(1) / 2 + noise)
