"""The batches since the last push. Their losses stay on the device until it is made."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rainband.v1 import shard_pb2 as pb
from rainband_worker.model.objective import check_weight

Number = Tensor | float


@dataclass(frozen=True, slots=True)
class Result:
    batch: int
    loss: Number
    weight: Number
    rate: float
    samples: int


def read_results(
    results: list[Result], squares: list[Tensor]
) -> tuple[list[pb.BatchResult], float]:
    """Also adds up the squared norms. It is the one point at which the host waits for a GPU."""
    numbers = _to_host([*squares, *(n for result in results for n in (result.loss, result.weight))])
    losses, weights = numbers[len(squares) :: 2], numbers[len(squares) + 1 :: 2]
    messages = [
        pb.BatchResult(
            batch=r.batch, loss=loss, weight=check_weight(weight), rate=r.rate, samples=r.samples
        )
        for r, loss, weight in zip(results, losses, weights, strict=True)
    ]
    return messages, sum(numbers[: len(squares)])


def _to_host(numbers: list[Number]) -> list[float]:
    remote = {i: n for i, n in enumerate(numbers) if isinstance(n, Tensor) and not n.is_cpu}
    values = (
        torch.stack([n.double().reshape(()) for n in remote.values()]).tolist() if remote else []
    )
    fetched = dict(zip(remote, values, strict=True))
    return [fetched[i] if i in fetched else float(number) for i, number in enumerate(numbers)]
