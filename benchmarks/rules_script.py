"""A script with the usual counters and meters, which clocks what Rainband does about them."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import workload

import rainband
from rainband.trainer.batch_feed import BatchFeed
from rainband.trainer.sharing import Sharing


class Clock:
    """It passes for a standard class, so that Rainband does not follow its seconds too."""

    __module__ = "time"
    seconds = 0.0

    def call(self, sign: int, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.thread_time()
        try:
            return function(*arguments)
        finally:
            self.seconds += sign * (time.thread_time() - began)

    def each(self, sign: int, items: Iterator[Any]) -> Iterator[Any]:
        while (item := self.call(sign, next, items, None)) is not None:
            yield item


def install(clock: Clock) -> None:
    """Counts the time in `Sharing`, less that of getting and serving the batches themselves."""
    serve, take, serve_one = Sharing.serve, BatchFeed.take_batch, BatchFeed.serve_one
    Sharing.serve = lambda *given: clock.each(1, serve(*given))  # type: ignore[method-assign]
    BatchFeed.take_batch = lambda *given: clock.call(-1, take, *given)  # type: ignore[method-assign]
    BatchFeed.serve_one = lambda *given, **more: clock.each(-1, serve_one(*given, **more))  # type: ignore[method-assign]


class Meter:
    def __init__(self) -> None:
        self.sum, self.count, self.avg = 0.0, 0, 0.0

    def update(self, value: float, count: int) -> None:
        self.sum, self.count = self.sum + value * count, self.count + count
        self.avg = self.sum / self.count


def main() -> None:
    params = json.loads(sys.argv[1])
    model, recipe = workload.build_model(params), workload.recipe(params)
    optimizer = torch.optim.SGD(model.parameters(), fused=True, **recipe.settings)
    install(clock := Clock())
    run = rainband.prepare(model, workload.train_data(params), batch_size=recipe.batch_size)
    best, seen, meter, seconds, began = float("inf"), 0, Meter(), [], time.perf_counter()
    for step in run.steps():
        for batch in step:
            loss = workload.compute_loss(model, batch, params)
            step.backward(loss)
            meter.update(loss.item(), len(batch[0]))
            seen += len(batch[0])
        optimizer.step()
        best = min(best, step.loss)
        seconds.append([time.perf_counter() - began, clock.seconds])
        clock.seconds, began = 0.0, time.perf_counter()
    (run.files / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
