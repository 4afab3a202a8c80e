"""How much DOWNPOUR's stale gradients cost each optimizer, and which damping wins it back.

One process simulates the workers in turn, so every gradient is `workers - 1` updates old, as it
is among workers of equal speed. The model is the Fashion-MNIST MLP, with batches of 64 and a
cosine schedule. Prints test accuracies as a Markdown table.

    python benchmarks/staleness.py [--workers 8] [--epochs 1] [--rate-scale 1] [OPTIMIZER ...]
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import optim
from torch.utils.data import TensorDataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples" / "fashion_mnist"))

import mlp

BATCH_SIZE = 64
WARMUP_BATCHES = 200
OPTIMIZERS: dict[str, partial[optim.Optimizer]] = {
    "sgd": partial(optim.SGD, lr=0.1, fused=True),
    "adam": partial(optim.Adam, lr=0.001, fused=True),
    "adagrad": partial(optim.Adagrad, lr=0.01, fused=True),
    "rmsprop": partial(optim.RMSprop, lr=0.001),
    "adadelta": partial(optim.Adadelta, lr=1.0),
}


@dataclass(frozen=True)
class Damping:
    """The rate is divided by `workers ** power`, and may ramp up at the start."""

    power: float
    warm_up: bool

    def factor(self, workers: int, batch: int, total_batches: int) -> float:
        # The cap is that of `damping: auto`: a short run is not spent warming up.
        ramp = min(WARMUP_BATCHES, total_batches / 10) if self.warm_up else 1
        return min(1, (batch + 1) / ramp) / workers**self.power


UNDAMPED = Damping(power=0, warm_up=False)
DAMPINGS = {
    "undamped": UNDAMPED,
    "warm-up": Damping(power=0, warm_up=True),
    "warm-up, ÷ √workers": Damping(power=0.5, warm_up=True),
    "warm-up, ÷ workers": Damping(power=1, warm_up=True),
}


def simulate(
    build_optimizer: Callable[..., optim.Optimizer],
    workers: int,
    damping: Damping,
    *,
    data: TensorDataset,
    epochs: int,
    seed: int,
) -> torch.nn.Module:
    """Train with one optimizer on the server, and return the server's model."""
    torch.manual_seed(seed)
    server = mlp.build_model({})
    replicas = [copy.deepcopy(server) for _ in range(workers)]
    optimizer = build_optimizer(server.parameters())
    [group] = optimizer.param_groups
    base_rate = group["lr"]
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(data)).split(BATCH_SIZE)]

    for index, rows in enumerate(batches):
        replica = replicas[index % workers]
        inputs, labels = data[rows]
        loss = F.cross_entropy(replica(inputs), labels)
        gradients = torch.autograd.grad(loss, list(replica.parameters()))

        for parameter, gradient in zip(server.parameters(), gradients, strict=True):
            parameter.grad = gradient
        cosine = (1 + math.cos(math.pi * index / len(batches))) / 2
        group["lr"] = base_rate * cosine * damping.factor(workers, index, len(batches))
        optimizer.step()
        replica.load_state_dict(server.state_dict())
    return server


@torch.no_grad()
def accuracy(model: torch.nn.Module, data: TensorDataset) -> float:
    inputs, labels = data.tensors
    return (model(inputs).argmax(dim=1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("optimizers", nargs="*", metavar="OPTIMIZER", help=", ".join(OPTIMIZERS))
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rate-scale", type=float, default=1, help="multiplies every rate")
    parser.add_argument("--data", help="a folder that holds Fashion-MNIST")
    args = parser.parse_args()
    if unknown := [name for name in args.optimizers if name not in OPTIMIZERS]:
        parser.error(f"unknown optimizer {unknown[0]!r}; choose from {', '.join(OPTIMIZERS)}")

    torch.set_num_threads(1)
    # Decaying optimizer state sinks into denormals, on which a CPU is many times slower.
    torch.set_flush_denormal(True)
    params = {"data": args.data}
    train = partial(simulate, data=mlp.train_data(params), epochs=args.epochs, seed=args.seed)
    test_data = mlp.eval_data(params)
    columns = {"1 worker": (1, UNDAMPED)} | {
        f"{args.workers}, {title}": (args.workers, damping) for title, damping in DAMPINGS.items()
    }

    print("| optimizer | rate | " + " | ".join(columns) + " |")
    print("| --- " * (2 + len(columns)) + "|")
    for name in args.optimizers or OPTIMIZERS:
        rate = OPTIMIZERS[name].keywords["lr"] * args.rate_scale
        optimizer = partial(OPTIMIZERS[name], lr=rate)
        cells = [f"{accuracy(train(optimizer, *case), test_data):.3f}" for case in columns.values()]
        print(f"| {name} | {rate:g} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
