"""Takes a trainer through a run's steps. `Driver._take_step` is the place to start reading.

The one driver serves every mode, through its `Exchange`, and trains on a cluster or alone in the
process, through its `Seat`. `Turns` does whatever else shard 0 asks for between two batches.
"""

import enum
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from rainband.hooks import Hook
from rainband.tensors.amendments import Amendments
from rainband.trainer.changes.tracker import Changes
from rainband.trainer.code.framework_hook import FrameworkHook
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.device.device import Number
from rainband.trainer.group.choice import make_exchange
from rainband.trainer.group.turns import HeadTurns
from rainband.trainer.link.results import Result
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.exchange import Outcome
from rainband.trainer.optim.stepper import Stepper
from rainband.trainer.randomness.seeds import derive, seed_all
from rainband.trainer.seat import Dismissed, Seat
from rainband.trainer.setup import Setup
from rainband.trainer.state import RunState
from rainband.trainer.turns import Turns
from rainband.v1.shard_pb2 import AskedEvaluation


class Cue(enum.Enum):
    """What a step is waiting for the user's loop to do."""

    BEGIN = enum.auto()
    """To run its code up to `for batch in step`."""
    COMPUTE = enum.auto()
    """To take a batch, and call `finish_batch` after its backward pass."""
    OPTIMIZE = enum.auto()
    """To step its optimizer, and run the rest of its body."""


class Driver:
    def __init__(self, seat: Seat, setup: Setup, replica: Replica) -> None:
        plan, mode = setup.plan, setup.plan.mode
        self.replica, self._seat, self._plan, self._mode = replica, seat, plan, mode
        self._hooks, self._batches = setup.hooks, setup.batches
        self.stepper = stepper = Stepper(setup.solver, plan, replica.parameters)
        self._changes = changes = Changes(
            replica.module, replica.inventory, seat.read_origin, replica.mend, mode.sends_gradients
        )
        replica.tables.before_pull = changes.weights.check_tables
        self._state: RunState | None = None
        """This worker's copy of the run's state, if the workers step together."""
        if mode.workers_step:
            self._state = RunState(plan, replica, stepper, changes, setup.own_loop)
        seat.exchange = self._exchange = make_exchange(
            plan, replica, stepper, self._state, seat.crew
        )
        turns = HeadTurns if seat.crew and seat.crew.is_head else Turns
        self._turns = turns(seat, setup, replica, changes, self._state, self._evaluated)
        self.evaluator = self._turns.evaluator

        self.has_optimizer = mode.workers_step or not mode.sends_gradients
        """Or else it is on the servers."""
        self.loop_steps = False
        """The user's loop steps it."""
        self.step = 0
        """The latest one."""
        self._cues: Iterator[Cue] = iter(())
        self._cue: Cue | None = None
        self.batch: int | None = None
        """The one that the loop has taken at this cue."""
        self.outcome: Outcome | None = None
        """Of the latest step, once its batches are done."""
        self._step_may_edit = bool(self._hooks) or stepper.runs_users_code
        self._framework = next((h for h in self._hooks if isinstance(h, FrameworkHook)), None)
        for name, kept in self._framework.kept.items() if self._framework else ():
            replica.kept.add(name, kept)
        self._variables = setup.hook_variables(self._framework)
        if self._variables and self.has_optimizer:
            replica.kept.add("the hooks' variables", self._variables)
        if self._variables and self._framework:
            self._framework.follow(self._variables)

    def _take_step(self) -> Iterator[Cue]:
        """At each `yield`, the user's loop runs until it next calls on the driver.

        Where the workers step together, this one may have any number of the step's batches, and
        gets the mean of them all. In the other modes, its step is one batch of its own.
        """
        exchange, turns, seat = self._exchange, self._turns, self._seat
        stepper, changes, sends_gradients = self.stepper, self._changes, self._mode.sends_gradients

        # 1. Set the rate.
        self.step, rate_drops = exchange.begin_step(turns.work.train)
        stepper.begin(self.step, rate_drops)
        if self._framework and self._framework.before_step():
            self._settle()
        if self.loop_steps:
            self.seed_for("before")
            yield Cue.BEGIN
            self._settle()

        # 2. Compute batches and push their gradient, until the step's own is on the parameters.
        self.outcome = outcome = None
        while outcome is None:
            if not turns.await_work(in_step=True):
                self._give_up_step()
                return
            if not exchange.has_sealed_step:
                changes.watch(weights=sends_gradients)
                yield Cue.COMPUTE
                if sends_gradients:
                    turns.hand_in()
            with seat.surviving():
                self.outcome = outcome = exchange.await_outcome(seat.session)

        # 3. Whatever else the step's batches changed in the model, every worker changes alike.
        if self._state:
            changes.replace_with(outcome.amendments)
            self._step_may_edit |= bool(outcome.amendments)
            self.seed_for("after")

        # 4. Clip the gradient and step the optimizer, unless the servers have done so.
        if self.has_optimizer:
            stepper.prepare(outcome.changed_values)
            if self.loop_steps:
                yield Cue.OPTIMIZE
            else:
                stepper.step(outcome.has_gradient)
            stepper.finish(is_whole=not turns.is_stopping)
            if self._framework:
                self._framework.step_loss = outcome.loss
            for hook in self._hooks:
                with self._calling(hook, "after_step"):
                    hook.after_step(self.replica.module)
            if self._framework:
                self._framework.after_users_hooks()
            self.replica.check_frozen()
            self._settle()

        # 5. Count the step. A replica pushes its weights now, if its lease is done.
        with seat.surviving():
            exchange.end_step(seat.session, is_whole=not turns.is_stopping)
        if not sends_gradients:
            turns.hand_in()
        self.replica.clear_gradients()

    # What a loop calls at each step, in this order.

    def await_step(self) -> bool:
        """Does whatever else shard 0 asks for until then. False when there are no more."""
        self._seat.between_steps()
        return self._turns.await_work(in_step=False)

    def begin_step(self) -> bool:
        """False when there are no more."""
        if not self.await_step():
            return False
        self._cues = self._take_step()
        self._advance()
        return True

    def next_batch(self) -> MicroBatches | None:
        """None once the step's gradient is there, or the step is over."""
        if self._cue is Cue.BEGIN or self.batch is not None:
            self._advance()
        if self._cue is not Cue.COMPUTE:
            return None
        session, lease = self._seat.session, self._turns.work.train
        assert session is not None
        self.batch = lease.batches.pop(0)
        if self.step == self._plan.total_steps - 1:
            self._changes.untrained.audit_soon()
        session.stopwatch.count_batch()
        self._exchange.begin_batch(session, self.batch, lease)
        with session.stopwatch.timing("data"):
            return self._batches.take(self.batch, [*lease.batches, *lease.upcoming])

    def expect_backward(self, weight: Number | None, is_final: bool) -> None:
        """The next backward pass is the batch's last. `Exchange` explains the arguments."""
        is_last = self._exchange.expects_each_backward or not self._turns.work.train.batches
        if self._seat.session and is_last:
            self._exchange.expect_backward(self._seat.session, weight, is_final)

    def give_up_backward(self) -> None:
        self._exchange.give_up_backward()

    def finish_batch(self, loss: Number, weight: Number, scale: float) -> None:
        """Its gradients are on the parameters."""
        session, batch, lease = self._seat.session, self.batch, self._turns.work.train
        assert session is not None
        assert batch is not None
        if self._seat.must_say_leaving:
            lease.ClearField("batches")
        result = Result(batch, loss, weight, self.stepper.rate, self._batches.size_of(batch), scale)
        with self._seat.surviving():
            self._exchange.absorb(session, result, is_last=not lease.batches)
        # The code after `step.backward` belongs to the batch, but the code after `run.step` is to
        # see the weights that the optimizer has left.
        if not self.loop_steps:
            self._advance()
        self._tell_of_push()

    def add_effects(self, batch: int, effects: bytes) -> None:
        """What it has done to the loop's variables. They come back in the step's `outcome`."""
        self._exchange.add_effects(batch, effects)

    def end_step(self) -> None:
        """For a loop that steps the optimizer, at the end of its body."""
        self._advance()
        if not self._mode.sends_gradients:
            self._tell_of_push()

    # What it calls at other times.

    def leave_steps_to_loop(self) -> None:
        self.loop_steps = self._step_may_edit = True
        self._exchange.leave_steps_to_loop()
        self._settle()

    def upcoming_step(self) -> int:
        """A replica must have been given it first, as it has been after `await_step`."""
        if self._state:
            return self._state.step
        return self._plan.step_of(self._turns.work.train.batches[0])

    def between_epochs(self, epoch: int, is_loaded_again: bool = False) -> None:
        """Before and after the code around an epoch's steps, which every worker runs alike."""
        self._settle()
        if self._state and is_loaded_again:
            self._state.load_again()
        seed_all(derive(self._plan.spec.seed, "epoch", epoch))

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """On the model or its gradients, of what is computed inside."""
        grads = [(parameter, parameter.grad) for parameter in self.replica.module.parameters()]
        for parameter, _ in grads:
            parameter.grad = None
        try:
            with self._changes.set_aside(audit=False), self.replica.holding(None):
                self._changes.resume()
                yield
                self._changes.take_back()
        finally:
            self._changes.watch(weights=self._mode.sends_gradients)
            for parameter, grad in grads:
                parameter.grad = grad

    def reload(self, batch: int) -> MicroBatches:
        return self._batches.take(batch, self._turns.work.train.batches)

    def evaluate(self, call: str) -> dict[str, float]:
        """Of the model as it is now. `call` tells this from the others since the last step."""
        if not self._state:  # no other worker has these weights
            with self.leaving_no_trace():
                return self.evaluator.metrics_as_is()
        steps = self._state.step + (self._cue is Cue.OPTIMIZE)
        asked = AskedEvaluation(key=f"{steps} {call}", step=None if self.is_done else steps)
        with ExitStack() as stack:
            if not self.is_done:
                self._changes.settle()
                stack.enter_context(self.leaving_no_trace())
            metrics = self._turns.share_evaluation(asked) or self.evaluator.metrics_as_is()
        seed_all(derive(self._plan.spec.seed, "evaluated", asked.key))
        return metrics

    @property
    def is_alone(self) -> bool:
        """No other process has a part in the open step, or will hear of it."""
        return self._turns.work.train.is_alone and not self._seat.crew

    @property
    def has_lead(self) -> bool:
        """As shard 0 last said. Unlike `is_lead`, this does not make the run wait for the lead."""
        return bool(self._seat.session and self._seat.session.is_lead)

    @property
    def loss(self) -> float:
        """The step's mean, once its batches are done."""
        return float(self.outcome.loss) if self.outcome else math.nan

    @property
    def is_done(self) -> bool:
        return self._turns.is_done

    @property
    def copied_buffer(self) -> str:
        """One that changes in training, and could have been averaged."""
        return self._changes.untrained.copied_buffer

    def find_changes(self) -> Amendments:
        """What the user's code has changed in the model since it was last the run's."""
        with self._changes.set_aside() as held:
            return held

    def note(self, values: Mapping[str, Number]) -> None:
        if (session := self._seat.session) and not self._batches.in_hand.is_trial:
            read = self.replica.device.fetch(list(values.values()))
            session.note(self.step + 1, list(values), read)

    def is_lead(self) -> bool:
        return self._seat.is_lead(self.is_done)

    def files(self) -> Path:
        return self._seat.files(self.is_done)

    def stop_run(self) -> None:
        """Hands in what has been trained, ends the training, and helps with the evaluation."""
        self._turns.is_stopping = True
        if self._cue is Cue.OPTIMIZE:  # the loop was left after its optimizer's step
            self.end_step()
        self.replica.clear_gradients()
        self._exchange.abandon_step(self._seat.session)
        self._turns.drop_lease()
        self._go_on_without_loop()

    def hand_over(self) -> None:
        """After an exception, leaves as if told to, since ours may be the last copy of the state.

        That is whole only during a batch, and only if the batch has not edited a weight.
        """
        is_in_batch = self._state and self._cue is Cue.COMPUTE and not self.loop_steps
        if is_in_batch and not self._changes.take_back().edits:
            self._changes.resume()
            self.replica.clear_gradients()
            self._seat.begin_leaving()
            self._seat.disconnect()
            self._go_on_without_loop()

    def take_result(self) -> bool:
        """Once `is_done`, for the code that follows: the run's model, and the lead's files."""
        self._seat.after_training()
        return self._turns.take_result()

    def _advance(self) -> None:
        self._cue = self.batch = None  # for good, if the step raises
        self._cue = next(self._cues, None)

    def _go_on_without_loop(self) -> None:
        while self.begin_step():
            if self._cue:  # there is no loop left to take it; a new trainer will have one
                raise Dismissed

    def _give_up_step(self) -> None:
        """The run has ended, or gone on without us. A loop runs the rest of its body regardless."""
        self._exchange.abandon_step(self._seat.session)
        self._changes.resume()
        if self._state and self.loop_steps:
            self._state.is_sound = False

    def _settle(self) -> None:
        """After code that every worker runs alike, whose changes therefore need not travel."""
        if self._state and self._step_may_edit:
            self._changes.settle()
        elif self._state:
            self._changes.resume()

    def seed_for(self, when: str) -> None:
        """Code that every worker runs must draw the same numbers on each."""
        seed_all(derive(self._plan.spec.seed, when, self.step))

    def _tell_of_push(self) -> None:
        if self._seat.session and not self._exchange.has_results:
            for hook in self._hooks:
                hook.after_exchange(self.replica.module)

    def _evaluated(self, metrics: Mapping[str, float], step: int) -> None:
        if self._state and not self.loop_steps:
            self.stepper.evaluated(metrics)
        for hook in self._hooks:
            if self._state:  # every worker calls it, on the same model
                with self._changes.set_aside(audit=False), self._calling(hook, "after_eval"):
                    hook.after_eval(metrics, step)
                    self._changes.settle()
            else:
                with self._calling(hook, "after_eval"):
                    hook.after_eval(metrics, step)

    def _calling(self, hook: Hook, method: str) -> AbstractContextManager[object]:
        """What it changes will travel. A framework says itself when it calls the user's code."""
        is_idle = getattr(type(hook), method) is getattr(Hook, method)
        if not self._variables or is_idle or hook is self._framework:
            return nullcontext()
        return self._variables.calling(f"{method} of {id(hook)}")
