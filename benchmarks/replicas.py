"""What the values of `elastic` and `diloco` do to a model, simulated in one process.

The workers are of equal speed. A case is a mode and, after commas, any arguments of its function
below or, for `diloco`, any keys of the mode. Prints a Markdown table.

    python benchmarks/replicas.py mlp --workers 16 synchronous elastic elastic,alpha=0.05625
    python benchmarks/replicas.py text --workers 4 synchronous diloco diloco,outer_step=nesterov
"""

import argparse
from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, count, islice

import torch
import yaml
from tasks import TASKS, Task
from torch import Tensor, nn

from rainband.job.blueprint import TensorSpec
from rainband.spec import Diloco
from rainband.tensors.cuts import as_matrix, holdings
from rainband.tensors.layout import Layout
from rainband_ps.centre.rules.isotropic import isotropic_step


class Replica:
    def __init__(self, task: Task, weights: Tensor | None = None) -> None:
        self._model_file, self._model = task.model_file, task.build_model()
        self.parameters = [each for each in self._model.parameters() if each.requires_grad]
        own = nn.utils.parameters_to_vector(self.parameters).detach()
        self.weights = own if weights is None else own.copy_(weights)
        nn.utils.vector_to_parameters(self.weights, self.parameters)  # they become views of it
        self.optimizer = task.model_file.build_optimizer(self._model, task.params)

    def train(self, batch: list[Tensor], rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = rate
        self._model_file.compute_loss(self._model, batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def score(self) -> tuple[str, str]:
        """The held-out loss, and any accuracy."""
        data = self._model_file.eval_data()
        batches = [list(data[rows]) for rows in torch.arange(len(data)).split(64)]
        loss = sum(self._model_file.compute_loss(self._model, b) * len(b[0]) for b in batches)
        if len(data.tensors) == 1:
            return f"{loss / len(data):.4f}", ""
        right = sum((self._model(inputs).argmax(1) == labels).sum() for inputs, labels in batches)
        return f"{loss / len(data):.4f}", f"{right / len(data):.4f}"


class Simulation:
    """Each mode gives the weights that a run ends with."""

    def __init__(self, task: Task, workers: int, steps: int, rate_scale: float) -> None:
        self._task, self._workers = task, workers
        first, loader = Replica(task), task.model_file.train_data()
        self._start, self._shapes = first.weights, [each.shape for each in first.parameters]
        self._data = loader.dataset
        epochs = (torch.randperm(len(self._data)).split(loader.batch_size) for _ in count())
        self._batches = list(islice(chain.from_iterable(epochs), steps * workers))
        self._steps = [self._batches[n * workers : (n + 1) * workers] for n in range(steps)]
        scheduler = task.model_file.build_scheduler(first.optimizer, steps)
        self._rates = []
        for _ in self._steps:
            self._rates.append(rate_scale * first.optimizer.param_groups[0]["lr"])
            first.optimizer.step()
            scheduler.step()

    def synchronous(self) -> Tensor:
        replica = Replica(self._task, self._start)
        for batches, rate in zip(self._steps, self._rates, strict=True):
            replica.train(list(self._data[torch.cat(batches)]), rate)
        return replica.weights

    def elastic(self, alpha: float = 0, sync_freq: int = 8, overlapping: int = 0) -> Tensor:
        """`overlapping` other exchanges reach the centre between a worker's pull and its push."""
        workers, batches, centre = self._workers, self._batches, self._start.clone()
        replicas, last = self._replicas(), [self._start] * workers
        keep = min(1 - workers**-0.5, 0.75)
        on_the_way: deque[Tensor] = deque()
        for turn, first in enumerate(range(0, len(batches), sync_freq)):
            replica = replicas[worker := turn % workers]
            for number, rows in enumerate(batches[first : first + sync_freq], first):
                replica.train(list(self._data[rows]), self._rates[number // workers])
            d = (alpha or 0.9 / workers) * (replica.weights - centre)
            if alpha or workers < 3:
                replica.weights -= d
            else:
                replica.weights.sub_(last[worker]).mul_(keep).add_(centre)
            last[worker] = centre.clone()
            on_the_way.append(d)
            if len(on_the_way) > overlapping:
                centre += on_the_way.popleft()
        return centre + sum(on_the_way)

    def diloco(self, lag: int = 2, **keys: object) -> Tensor:
        """A fragment comes back `lag` steps after its push, and is mixed in as with `delay: 0`."""
        mode = Diloco.model_validate({"sync_freq": 30} | keys)
        replicas, centre = self._replicas(), self._start.clone()
        is_adaptive = "eps" in replicas[0].optimizer.defaults
        mode, _ = mode.decided(self._workers, len(self._steps), is_adaptive)
        outer_lr, momentum = mode.outer_values(self._workers)
        velocity, fragments = torch.zeros_like(centre), list(self._fragments(mode))

        def exchange(part: slice, columns: int) -> list[Tensor]:
            """Gives what each replica will add to that part."""
            pushed = [replica.weights[part] for replica in replicas]
            change = sum(pushed) / len(pushed) - centre[part]
            if mode.outer_step == "isotropic":
                isotropic_step(change, velocity[part], columns, outer_lr, momentum)
            else:
                velocity[part].mul_(momentum).add_(change)
                change = outer_lr * (change + momentum * velocity[part])
            centre[part] += change
            return [(1 - mode.mix) * (centre[part] - each) for each in pushed]

        arriving: dict[int, list[tuple[slice, list[Tensor]]]] = {}
        for step, (batches, rate) in enumerate(zip(self._steps, self._rates, strict=True), 1):
            for replica, rows in zip(replicas, batches, strict=True):
                replica.train(list(self._data[rows]), rate)
            is_last = step == len(self._steps)
            for due in list(arriving) if is_last else [step]:
                for part, moves in arriving.pop(due, ()):
                    for replica, move in zip(replicas, moves, strict=True):
                        replica.weights[part] += move
            before, turn = (n * len(fragments) // mode.sync_freq for n in (step - 1, step))
            if is_last or turn > before:
                pieces = chain(*fragments) if is_last else fragments[before % len(fragments)]
                arriving[step + lag] = [(part, exchange(part, columns)) for part, columns in pieces]
        return centre

    def _fragments(self, mode: Diloco) -> Iterator[list[tuple[slice, int]]]:
        """As one server would cut them: each piece's place in the weights, and its columns."""
        layout = Layout(TensorSpec(str(n), "F32", tuple(s)) for n, s in enumerate(self._shapes))
        starts = list(accumulate((shape.numel() for shape in self._shapes), initial=0))
        columns = [as_matrix(shape)[1] for shape in self._shapes]
        for span in holdings(layout, mode, shards=1)[0].fragments:
            firsts = ((starts[piece.index] + piece.first, piece) for piece in span.pieces)
            yield [(slice(first, first + p.count), columns[p.index]) for first, p in firsts]

    def _replicas(self) -> list[Replica]:
        return [Replica(self._task, self._start) for _ in range(self._workers)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("cases", nargs="+", metavar="MODE[,KEY=VALUE...]")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, help="default: the task's batches, among the workers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rate-scale", type=float, default=1, help="multiplies the workers' rate")
    args = parser.parse_args()

    torch.set_num_threads(1)
    # Decaying optimizer state sinks into denormals, on which a CPU is many times slower.
    torch.set_flush_denormal(True)
    torch.manual_seed(args.seed)
    task = TASKS[args.task]
    steps = args.steps or task.batches // args.workers
    simulation = Simulation(task, args.workers, steps, args.rate_scale)
    modes: dict[str, Callable[..., Tensor]] = {
        mode.__name__: mode
        for mode in (simulation.synchronous, simulation.elastic, simulation.diloco)
    }

    print("| case | held-out loss | accuracy |")
    print("| --- " * 3 + "|")
    for case in args.cases:
        name, *settings = case.split(",")
        if name not in modes:
            parser.error(f"unknown mode {name!r}; choose from {', '.join(modes)}")
        pairs = (setting.split("=") for setting in settings)
        weights = modes[name](**{key: yaml.safe_load(value) for key, value in pairs})
        print("|", " | ".join([case, *Replica(task, weights).score()]), "|", flush=True)


if __name__ == "__main__":
    main()
