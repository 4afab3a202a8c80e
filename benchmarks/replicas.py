"""What the values of `elastic` and `diloco` do to a model, simulated in one process.

The workers are of equal speed. `fashion` is the Fashion-MNIST MLP, with 3 epochs of SGD in batches
of 32, and `text` is `language_model.py` for `--steps`. A case is a mode and, after commas, any
arguments of its function below. Prints a Markdown table.

    python benchmarks/replicas.py fashion --workers 16 synchronous elastic elastic,alpha=0.05625
    python benchmarks/replicas.py text --workers 4 synchronous diloco,sync_freq=30,mix=0.5
"""

import argparse
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import language_model
import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import TensorDataset

from rainband.spec import Diloco

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples" / "fashion_mnist"))

import mlp

Results = Iterator[tuple[str, Tensor]]
"""The weights that a run ends with, and a word on each if there are several ways to end it."""


@dataclass(frozen=True)
class Task:
    build_model: Callable[[], nn.Module]
    build_optimizer: Callable[[nn.Module], optim.Optimizer]
    compute_loss: Callable[[nn.Module, list[Tensor]], Tensor]
    data: TensorDataset
    held_out: TensorDataset
    batches: list[Tensor]
    """The rows of each."""
    build_scheduler: Callable[[optim.Optimizer, int], optim.lr_scheduler.LRScheduler]
    classifies: bool = False


def fashion() -> Task:
    data = mlp.train_data({})
    return Task(
        partial(mlp.build_model, {}),
        lambda model: optim.SGD(model.parameters(), lr=0.05, momentum=0.9, fused=True),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        data,
        mlp.eval_data({}),
        [rows for _ in range(3) for rows in torch.randperm(len(data)).split(32)],
        optim.lr_scheduler.CosineAnnealingLR,
        classifies=True,
    )


def text(batches: int, size: int) -> Task:
    data = TensorDataset(language_model.passages(held_out=False))
    rows = (torch.randperm(len(data)) for _ in range(1 + batches * size // len(data)))
    return Task(
        language_model.build_model,
        partial(language_model.build_optimizer, params={}),
        language_model.compute_loss,
        data,
        language_model.eval_data(),
        list(torch.cat(list(rows)).split(size)[:batches]),
        language_model.build_scheduler,
    )


class Replica:
    def __init__(self, task: Task, weights: Tensor) -> None:
        self._task, self._model = task, task.build_model()
        self.weights = weights.clone()
        vector_to_parameters(self.weights, self._model.parameters())  # they become views of it
        self._optimizer = task.build_optimizer(self._model)

    def train(self, rows: Tensor, rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.zero_grad()
        self._task.compute_loss(self._model, list(self._task.data[rows])).backward()
        self._optimizer.step()

    @torch.no_grad()
    def score(self) -> tuple[str, str]:
        """The held-out loss, and any accuracy."""
        batch = list(self._task.held_out.tensors)
        loss = f"{self._task.compute_loss(self._model, batch):.4f}"
        if not self._task.classifies:
            return loss, ""
        return loss, f"{(self._model(batch[0]).argmax(dim=1) == batch[1]).float().mean():.4f}"


class Simulation:
    def __init__(self, task: Task, workers: int, rate_scale: float) -> None:
        self._task, self._workers = task, workers
        model = task.build_model()
        self._start = parameters_to_vector(model.parameters()).detach()
        self._steps = [task.batches[i : i + workers] for i in range(0, len(task.batches), workers)]
        optimizer = task.build_optimizer(model)
        scheduler = task.build_scheduler(optimizer, len(self._steps))
        self._rates = []
        for _ in self._steps:
            self._rates.append(rate_scale * optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()

    def synchronous(self) -> Results:
        replica = Replica(self._task, self._start)
        for batches, rate in zip(self._steps, self._rates, strict=True):
            replica.train(torch.cat(batches), rate)
        yield "", replica.weights

    def elastic(self, alpha: float = 0, sync_freq: int = 8, overlapping: int = 0) -> Results:
        """`overlapping` other exchanges reach the centre between a worker's pull and its push."""
        workers, batches, centre = self._workers, self._task.batches, self._start.clone()
        replicas, last = self._replicas(), [self._start] * workers
        keep = min(1 - workers**-0.5, 0.75)
        on_the_way: deque[Tensor] = deque()
        for turn, first in enumerate(range(0, len(batches), sync_freq)):
            replica = replicas[worker := turn % workers]
            for number, rows in enumerate(batches[first : first + sync_freq], first):
                replica.train(rows, self._rates[number // workers])
            d = (alpha or 0.9 / workers) * (replica.weights - centre)
            if alpha or workers < 3:
                replica.weights -= d
            else:
                replica.weights.sub_(last[worker]).mul_(keep).add_(centre)
            last[worker] = centre.clone()
            on_the_way.append(d)
            if len(on_the_way) > overlapping:
                centre += on_the_way.popleft()
        yield "", centre + sum(on_the_way)

    def diloco(
        self,
        sync_freq: int = 30,
        fragments: int = 8,
        delay: int = 2,
        mix: float = 0,
        outer_lr: float = 0.7,
        outer_momentum: float | None = None,
    ) -> Results:
        momentum = Diloco(outer_momentum=outer_momentum).momentum_with(self._workers)
        fragments, size = min(fragments, sync_freq), len(self._start)
        replicas, centre, velocity = self._replicas(), self._start.clone(), torch.zeros(size)

        def mean(part: slice) -> Tensor:
            return torch.stack([replica.weights[part] for replica in replicas]).mean(dim=0)

        def outer_step(part: slice) -> None:
            change = mean(part) - centre[part]
            velocity[part] = momentum * velocity[part] + change
            centre[part] += outer_lr * (change + momentum * velocity[part])

        arriving: dict[int, slice] = {}
        for step, (batches, rate) in enumerate(zip(self._steps, self._rates, strict=True), 1):
            for replica, rows in zip(replicas, batches, strict=False):
                replica.train(rows, rate)
            if step == len(self._steps):
                break
            if step * fragments // sync_freq > (turn := (step - 1) * fragments // sync_freq):
                number = turn % fragments
                part = slice(size * number // fragments, size * (number + 1) // fragments)
                outer_step(part)
                arriving[step + delay] = part
            if step in arriving:
                part = arriving.pop(step)
                for replica in replicas:
                    replica.weights[part].lerp_(centre[part], 1 - mix)
        yield "ending with a plain mean", mean(slice(None))
        outer_step(slice(None))
        yield "ending with an outer step", centre

    def _replicas(self) -> list[Replica]:
        return [Replica(self._task, self._start) for _ in range(self._workers)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=("fashion", "text"))
    parser.add_argument("cases", nargs="+", metavar="MODE[,KEY=VALUE...]")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=1000, help="of the text task")
    parser.add_argument(
        "--batch-size", type=int, default=language_model.BATCH_SIZE, help="of the text task"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rate-scale", type=float, default=1, help="multiplies the workers' rate")
    args = parser.parse_args()

    torch.set_num_threads(1)
    # Decaying optimizer state sinks into denormals, on which a CPU is many times slower.
    torch.set_flush_denormal(True)
    torch.manual_seed(args.seed)
    task = fashion() if args.task == "fashion" else text(args.steps * args.workers, args.batch_size)
    simulation = Simulation(task, args.workers, args.rate_scale)
    modes: dict[str, Callable[..., Results]] = {
        mode.__name__: mode
        for mode in (simulation.synchronous, simulation.elastic, simulation.diloco)
    }

    print("| case | | held-out loss | accuracy |")
    print("| --- " * 4 + "|")
    for case in args.cases:
        name, *settings = case.split(",")
        if name not in modes:
            parser.error(f"unknown mode {name!r}; choose from {', '.join(modes)}")
        pairs = (setting.split("=") for setting in settings)
        keys = {key: int(value) if value.isdigit() else float(value) for key, value in pairs}
        for remark, weights in modes[name](**keys):
            print("|", " | ".join([case, remark, *Replica(task, weights).score()]), "|", flush=True)


if __name__ == "__main__":
    main()
