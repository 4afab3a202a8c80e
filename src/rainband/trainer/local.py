"""The driver of a trainer that is alone. It computes every batch of a step."""

import math
import sys
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from torch import Tensor

from rainband.errors import ModelError
from rainband.job.judging import early_stopping_remarks, is_out_of_patience, judge
from rainband.job.position import RunPosition
from rainband.records import Point
from rainband.rpc.decode import encode_point
from rainband.text import measurements, printable
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.device.device import Number
from rainband.trainer.driving import Stepping
from rainband.trainer.evaluator import Evaluator, combine
from rainband.trainer.link.results import Result
from rainband.trainer.model.inventory import Inventory, averaged_buffers
from rainband.trainer.model.replica import Replica
from rainband.trainer.model.signs import data_of
from rainband.trainer.setup import Setup
from rainband.trainer.steps import Steps
from rainband.v1 import shard_pb2 as pb

_ALONE = {
    "mode": {"type": "synchronous", "sync_freq": 1, "optimizer_on": "workers"},
    "compression": "none",
    "topk_fraction": 0.01,
    "transport": "grpc",
}
_ORIGIN_BYTES = 256 << 20
"""Of frozen tensors that are copied, in case a batch changes one. A cluster has them on disk."""


class SoloDriver(Stepping):
    def __init__(
        self, setup: Setup, files: Callable[[], Path], most_steps: int | None = None
    ) -> None:
        """With `most_steps`, the last evaluation is as short as a periodic one too."""
        setup.check(setup.plan.mode, workers_step=True)
        setup.settle(setup.plan.spec.over(setup.file.keys).replace(_ALONE))
        self._setup, self._plan, self._most_steps = setup, setup.plan, most_steps
        inventory, blueprint = setup.take_stock(True, averaged_buffers(setup.file, setup.model))
        origin = _Origin(inventory)
        self.replica = Replica(
            setup.model, inventory, blueprint, self._plan.spec, setup.device, origin
        )
        self.steps, self._evaluator = Steps(setup, self.replica), Evaluator(setup, self.replica)
        self.stepper, self.kept = self.steps.stepper, self.steps.state.kept
        self.step, self.is_done = 0, False
        self._folder = cache(files)
        self._position = RunPosition()
        self._left: deque[int] = deque()
        self._mean: pb.SealedStep | None = None
        """Once the step's last batch is finished."""
        self._has_batch = False

    @property
    def loss(self) -> float:
        return self.steps.loss

    def leave_steps_to_loop(self) -> None:
        self.steps.leave_to_loop()

    def begin_step(self) -> bool:
        last = min(self._plan.total_steps, self._most_steps or self._plan.total_steps)
        if self.steps.state.step == last or is_out_of_patience(self._plan.spec, self._position):
            self.stop_run()
        if not self.is_done:
            self.step = self.steps.begin()
            self._left = deque(self._plan.batches_of(self.step))
        return not self.is_done

    def batch_of_step(self) -> MicroBatches | None:
        steps, changes = self.steps, self.replica.changes
        steps.before_batch()
        if self._has_batch:
            self._has_batch = False
            steps.push.take_changes()
            changes.resume()
        if self._left:
            steps.push.begin(is_alone=True)
            return self._setup.batches.take(self._left[0], [*self._left][1:])
        assert self._mean is not None
        outcome = steps.push.take_outcome()
        if not self._mean.has_gradient:
            outcome = replace(outcome, amendments=None, buffers_share=0)
        steps.land(self._mean, outcome)
        return None

    def end_step(self) -> None:
        self.steps.end()
        spec, step = self._plan.spec, self.steps.state.step
        if spec.eval.interval and step % spec.eval.interval == 0 and step < self._plan.total_steps:
            self._evaluate(is_final=False)

    def next_batch(self) -> MicroBatches | None:
        while self.steps.is_open or self.begin_step():
            if batch := self.batch_of_step():
                return batch
            self.steps.step_optimizer()
            self.end_step()
        return None

    def expect_backward(self, weight: Number | None, is_final: bool) -> None:
        return

    def give_up_backward(self) -> None:
        return

    def finish_batch(self, loss: Number, weight: Number) -> bool:
        batch, push = self._left.popleft(), self.steps.push
        samples = self._setup.batches.size_of(batch)
        push.absorb(Result(batch, loss, weight, self.stepper.rate, samples), not self._left)
        if not self._left:
            self._mean = self._take_mean()
        self.replica.clear_gradients()
        self._has_batch = True
        return not self._left

    def stop_run(self) -> None:
        if self.is_done:
            return
        if self.steps.landed:  # the loop was left after its optimizer's step
            self.steps.end()
        self.steps.push.close()
        self.steps.state.last_word()
        spec, position = self._plan.spec, self._position
        if spec.early_stopping and position.eval_step < self.steps.state.step:
            self._evaluate(is_final=False)
        position.reverted = position.best is not None
        self.steps.state.observe(replace(position))
        is_early = is_out_of_patience(spec, position) and self.step + 1 < self._plan.total_steps
        for remark in early_stopping_remarks(spec, position.best_step, is_early):
            _say(remark)
        self._evaluate(is_final=True)
        self.is_done = True

    def take_result(self) -> bool:
        return True

    def note(self, values: Mapping[str, Number]) -> None:
        """There are no curves to add them to."""

    def is_lead(self) -> bool:
        return True

    def files(self) -> Path:
        self._folder().mkdir(parents=True, exist_ok=True)
        return self._folder().absolute()

    def _take_mean(self) -> pb.SealedStep:
        push = self.steps.push.finish_alone()
        means = combine([{"loss": (batch.loss, batch.weight)} for batch in push.batches])
        self._position.frontier = self._plan.batches_of(self.step).stop
        step = pb.SealedStep(position_json=self._position.to_json(), mask=push.mask)
        if means and not push.diverged and math.isfinite(loss := means["loss"].mean):
            step.has_gradient = True
            step.point.CopyFrom(encode_point(Point("train", self.step + 1, {"loss": loss})))
        elif means:
            _say(f"step {self.step:,} held NaN or infinity, and is skipped")
        return step

    def _evaluate(self, is_final: bool) -> None:
        plan, position, step = self._plan, self._position, self.steps.state.step
        is_whole = is_final and self._most_steps is None
        count = plan.eval_batches if is_whole else min(plan.eval_batches, plan.spec.eval.batches)
        if not count:
            return
        evaluator, lease = (
            self._evaluator,
            pb.Work.Evaluate(batches=range(count), is_final=is_final),
        )
        with self.replica.changes.set_aside():
            scores = evaluator.score(lease)
        means = combine([{k: (v.mean, v.weight) for k, v in s.values.items()} for s in scores])
        if outputs := evaluator.take_outputs():
            means |= evaluator.score_outputs(lease, outputs)[0].values
        position.eval = {name: each.mean for name, each in means.items()}
        position.eval_step, position.evaluations = step, position.evaluations + 1
        position.is_scored = is_final
        _say(f"eval at step {position.evaluated_step:,}: {measurements(position.eval)}")
        if not is_final or self._most_steps:  # a check should find a metric that is misnamed
            judge(plan.spec, position, step, position.eval)
        self.steps.state.observe(replace(position))


class _Origin:
    """The frozen tensors as they were at first."""

    def __init__(self, inventory: Inventory) -> None:
        self._values, room = {}, _ORIGIN_BYTES
        for name, tensor in sorted(inventory.frozen.items(), key=lambda item: item[1].nbytes):
            if (room := room - tensor.nbytes) >= 0:
                self._values[name] = data_of(tensor).to("cpu", copy=True)

    def __call__(self, name: str) -> Tensor:
        if name not in self._values:
            raise ModelError(
                f"a batch changed {name}, which is frozen and too large to keep a copy of without "
                "a cluster; change it after the optimizer's step"
            )
        return self._values[name]


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
