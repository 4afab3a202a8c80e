"""Training with no services, under plain `python` and in `rainband check`.

The driver is the one that a cluster's trainers have. Only shard 0 is replaced, by what little it
would decide for a run with one worker.
"""

import sys
from collections.abc import Callable, Generator
from functools import cache
from pathlib import Path

from torch import Tensor

from rainband.errors import ModelError
from rainband.job.judging import early_stopping_remarks, is_out_of_patience, judge
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.records import Point
from rainband.rpc.decode import encode_point
from rainband.text import measurements, printable
from rainband.trainer.driver import Driver
from rainband.trainer.evaluator import combine, means_of
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.session import Session
from rainband.trainer.link.streams import Streams
from rainband.trainer.model.inventory import Inventory, averaged_buffers
from rainband.trainer.model.replica import Replica
from rainband.trainer.model.signs import data_of
from rainband.trainer.seat import Seat
from rainband.trainer.setup import Setup
from rainband.v1 import shard_pb2 as pb

_ALONE = {
    "mode": {"type": "synchronous", "sync_freq": 1, "optimizer_on": "workers"},
    "compression": "none",
    "topk_fraction": 0.01,
    "transport": "grpc",
}
_ORIGIN_BYTES = 256 << 20
"""Of frozen tensors that are copied, in case a batch changes one. A cluster has them on disk."""

OnStep = Callable[[pb.Push, pb.SealedStep], None]


def drive_locally(
    setup: Setup,
    files: Callable[[], Path],
    most_steps: int | None = None,
    on_step: OnStep | None = None,
) -> Driver:
    """With `most_steps`, the last evaluation is as short as a periodic one too."""
    setup.check(setup.plan.mode, workers_step=True)
    setup.settle(setup.plan.spec.over(setup.recipe.keys).replace(_ALONE))
    inventory, blueprint = setup.take_stock(True, averaged_buffers(setup.recipe, setup.model))
    shard = LocalShard(setup.plan, most_steps, on_step)
    seat = LocalSeat(Session(setup.plan.spec, shard, Streams()), inventory, files)
    replica = Replica(setup.model, inventory, blueprint, setup.plan.spec, setup.device)
    return Driver(seat, setup, replica)


class LocalSeat(Seat):
    def __init__(self, session: Session, inventory: Inventory, files: Callable[[], Path]) -> None:
        self.session, self._folder = session, cache(files)
        self._origin, room = {}, _ORIGIN_BYTES
        for name, tensor in sorted(inventory.frozen.items(), key=lambda item: item[1].nbytes):
            if (room := room - tensor.nbytes) >= 0:
                self._origin[name] = data_of(tensor).to("cpu", copy=True)

    def read_origin(self, name: str) -> Tensor:
        if name not in self._origin:
            raise ModelError(
                f"a batch changed {name}, which is frozen and too large to keep a copy of without "
                "a cluster; change it after the optimizer's step"
            )
        return self._origin[name]

    def is_lead(self, is_done: bool) -> bool:
        return True

    def files(self, is_done: bool) -> Path:
        self._folder().mkdir(parents=True, exist_ok=True)
        return self._folder().absolute()


class LocalShard:
    """It leases each step whole, so the gradients never leave the worker."""

    def __init__(self, plan: Plan, most_steps: int | None, on_step: OnStep | None) -> None:
        self._plan, self._most_steps, self._on_step = plan, most_steps, on_step
        self._position, self._step, self._is_stopped = RunPosition(), 0, False
        self._outputs, self._reply = bytearray(), pb.Reply()
        self._tasks = self._go_through_run()
        next(self._tasks)

    def ask(self, request: pb.TrainRequest, into: Destination | None = None) -> None:
        self._reply = reply = pb.Reply(is_lead=True)
        if request.turn.HasField("asked"):  # there is nobody to share it with
            return
        if request.HasField("turn"):
            self._is_stopped |= request.turn.stop
            reply.work.CopyFrom(self._tasks.send(request.turn))
            reply.catch_up.position_json = self._position.to_json()
        elif request.outputs.HasField("snapshot"):
            reply.outputs = bytes(self._outputs[request.outputs.offset :])
        else:
            self._outputs += request.outputs.data

    def reply(self) -> pb.Reply:
        return self._reply

    def _go_through_run(self) -> Generator[pb.Work, pb.Turn, None]:
        """Yields each task, and is sent the turn that answers it."""
        plan, spec, position = self._plan, self._plan.spec, self._position
        last = min(plan.total_steps, self._most_steps or plan.total_steps)
        yield pb.Work()
        while self._step < last and not (self._is_stopped or is_out_of_patience(spec, position)):
            turn = yield pb.Work(train=self._lease())
            if turn.HasField("push"):
                self._seal(turn.push)
                interval, step = spec.eval.interval, self._step
                if interval and step % interval == 0 and step < plan.total_steps:
                    yield from self._evaluate(is_final=False)
        yield pb.Work(final_changes=True)
        if spec.early_stopping and position.eval_step < self._step:
            yield from self._evaluate(is_final=False)
        position.reverted = position.best_step not in (None, plan.total_steps)
        is_early = is_out_of_patience(spec, position) and self._step < plan.total_steps
        for remark in early_stopping_remarks(spec, position.best_step, is_early):
            _say(remark)
        yield from self._evaluate(is_final=True)
        while True:
            yield pb.Work(done=True)

    def _lease(self) -> pb.Work.Train:
        """There is no wait to load ahead in, but loaders of their own can work meanwhile."""
        plan = self._plan
        upcoming = plan.batches_of(self._step + 1) if plan.spec.loader_workers else ()
        return pb.Work.Train(batches=plan.batches_of(self._step), upcoming=upcoming, is_alone=True)

    def _seal(self, push: pb.Push) -> None:
        self._position.frontier = self._plan.batches_of(self._step).stop
        sealed = self._reply.catch_up.steps.add(mask=push.mask, is_alone=True)
        sealed.position_json = self._position.to_json()
        if push.diverged:
            _say(f"step {self._step:,} held NaN or infinity, and is skipped")
        elif means := combine([{"loss": (batch.loss, batch.weight)} for batch in push.batches]):
            point = Point("train", self._step + 1, {"loss": means["loss"].mean})
            sealed.has_gradient = True
            sealed.point.CopyFrom(encode_point(point))
        self._step += 1
        if self._on_step:
            self._on_step(push, sealed)

    def _evaluate(self, is_final: bool) -> Generator[pb.Work, pb.Turn, None]:
        plan, position = self._plan, self._position
        is_whole = is_final and self._most_steps is None
        count = plan.eval_batches if is_whole else min(plan.eval_batches, plan.spec.eval.batches)
        if not count:
            return
        self._outputs.clear()
        scores = yield from self._scores(pb.Work.Evaluate(batches=range(count), is_final=is_final))
        position.eval = means_of(scores)
        if self._outputs:
            whole = pb.Work.Evaluate(batches=[count], joins_outputs=True)
            position.eval |= means_of((yield from self._scores(whole)))
        position.eval_step, position.evaluations = self._step, position.evaluations + 1
        position.is_scored = is_final
        _say(f"eval at step {position.evaluated_step:,}: {measurements(position.eval)}")
        if not is_final or self._most_steps:  # a check should find a metric that is misnamed
            judge(plan.spec, position, self._step, position.eval)

    def _scores(self, task: pb.Work.Evaluate) -> Generator[pb.Work, pb.Turn, list[pb.Score]]:
        """A worker whose loop has just been left gives the task back once."""
        while not (turn := (yield pb.Work(evaluate=task))).HasField("scores"):
            pass
        return list(turn.scores.batches)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
