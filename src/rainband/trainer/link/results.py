"""The batches since the last push. Their losses stay on the device until it is made."""

from collections.abc import Sequence
from dataclasses import dataclass

from rainband.trainer.code.objective import check_weight
from rainband.trainer.device.device import Device, Number
from rainband.v1 import shard_pb2 as pb


@dataclass(frozen=True, slots=True)
class Result:
    batch: int
    loss: Number
    weight: Number
    rate: float
    samples: int
    scale: float = 1.0
    """By which a GradScaler has multiplied its gradient."""


def read_results(
    device: Device, results: Sequence[Result], others: Sequence[Number]
) -> tuple[list[pb.BatchResult], list[float]]:
    """And those other numbers. It is the one point at which the host waits for a GPU's work."""
    numbers = device.fetch([*others, *(n for r in results for n in (r.loss, r.weight))])()
    losses, weights = numbers[len(others) :: 2], numbers[len(others) + 1 :: 2]
    messages = [
        pb.BatchResult(
            batch=r.batch, loss=loss, weight=check_weight(weight), rate=r.rate, samples=r.samples
        )
        for r, loss, weight in zip(results, losses, weights, strict=True)
    ]
    return messages, numbers[: len(others)]
