"""What a worker does to its own state at each step, where the optimizer is on the workers."""

import math
from collections.abc import Mapping

from rainband.job.position import RunPosition
from rainband.rpc import decode
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.summing import Outcome, StepMean, StepPush
from rainband.trainer.optim.stepper import Stepper
from rainband.trainer.randomness.seeds import derive, seed_all
from rainband.trainer.setup import Setup
from rainband.trainer.state import RunState
from rainband.v1 import shard_pb2 as pb


class Steps:
    """A step is `begin`, any number of batches, `land`, the optimizer's step, and `end`."""

    def __init__(self, setup: Setup, replica: Replica) -> None:
        self._replica, self._hooks, self._solver = replica, setup.hooks, setup.solver
        self._seed = setup.plan.spec.seed
        self.stepper = Stepper(setup.solver, replica.parameters)
        self.push, self.mean = StepPush(setup.plan, replica), StepMean(replica)
        self.state = RunState(setup.plan, replica, self._evaluated)
        for name, kept in self.stepper.kept.items():
            self.state.kept.add(name, kept)
        self.loop_steps = False
        """The user's loop steps the optimizer."""
        self.is_open = self._is_settled = False
        self.landed: pb.SealedStep | None = None

    @property
    def loss(self) -> float:
        """The step's mean, once that has landed."""
        return self.landed.point.values.get("loss", math.nan) if self.landed else math.nan

    def leave_to_loop(self) -> None:
        self.loop_steps = True
        self._replica.changes.settle()

    def begin(self) -> int:
        self.is_open, self._is_settled = True, not self.loop_steps
        self._solver.rate_drops = self.state.rate_drops
        self.stepper.begin(self.state.step)
        self._seed_for("before")
        return self.state.step

    def before_batch(self) -> None:
        if not self._is_settled:  # every worker has run the loop's code up to here
            self._is_settled = True
            self._replica.changes.settle()

    def land(self, step: pb.SealedStep, outcome: Outcome) -> None:
        """Its mean goes onto the parameters."""
        self.landed = step
        if self._replica.changes.weights.is_watching:  # what counts of them is in the step
            self._replica.changes.take_back()
        self.mean.hand_out(outcome, step.has_gradient)
        self.stepper.prepare(step.groups_json)
        self._seed_for("after")

    def step_optimizer(self) -> None:
        """For a loop that does not."""
        if self.landed:
            self.stepper.step(self.landed.has_gradient)

    def end(self) -> bool:
        """False if the step was given up."""
        landed, self.landed, self.is_open = self.landed, None, False
        if landed is None:
            self.state.is_sound = not self.loop_steps
            return False
        replica = self._replica
        for hook in self._hooks:
            hook.after_step(replica.module)
        replica.check_frozen()
        self.mean.take_back()
        if self._hooks or self.loop_steps or self.stepper.runs_users_code or self.mean.has_amended:
            replica.changes.settle()
        replica.changes.resume()
        point = decode.point(landed.point) if landed.HasField("point") else None
        self.state.advance(RunPosition.from_json(landed.position_json), point)
        return True

    def _seed_for(self, when: str) -> None:
        """Code that every worker runs must draw the same numbers on each."""
        seed_all(derive(self._seed, when, self.state.step))

    def _evaluated(self, metrics: Mapping[str, float], step: int) -> None:
        if not self.loop_steps:
            self.stepper.evaluated(metrics)
        for hook in self._hooks:
            with self._replica.changes.set_aside(audit=False):
                hook.after_eval(metrics, step)
                self._replica.changes.settle()
