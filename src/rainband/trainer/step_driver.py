"""The driver with the optimizer on the workers, each of which goes through every step."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from rainband.errors import NotFoundError, UnreachableError
from rainband.job.position import RunPosition
from rainband.node.machine import give_back_freed_memory
from rainband.rpc import decode
from rainband.tensors.flat import stream_file
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.device.device import Number
from rainband.trainer.driver import Driver, Seat
from rainband.trainer.link.results import Result
from rainband.trainer.link.session import Session
from rainband.trainer.model.checksum import start_checksum
from rainband.trainer.model.replica import Replica
from rainband.trainer.setup import Setup
from rainband.trainer.steps import Steps
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import UploadHeader
from rainband_worker.process.assignment import Dismissed

_HAND_IN_SECONDS = 20.0
"""For which a trainer that must leave at once waits to hear that the run can do without it."""
_HAND_IN_TRIES = 3


class StepDriver(Driver):
    def __init__(self, seat: Seat, setup: Setup, replica: Replica) -> None:
        super().__init__(seat, setup, replica)
        self._uploads = ThreadPoolExecutor(1)
        self._own = own = Steps(setup, replica)
        self._push, self._state = own.push, own.state
        self.stepper, self.kept = own.stepper, own.state.kept
        self._said_leaving = self._has_batch = False
        self._sends_early, self._is_spoilt = True, False
        """A push is spoilt once it holds part of a backward pass that raised."""
        self._unsent: pb.Push | None = None
        self._steps: deque[pb.SealedStep] = deque()
        """Those that are committed, and yet to be applied here. The lease is for after them."""
        self._told: RunPosition | None = None
        """The run's position after those. None unless shard 0 has accepted our state."""
        self._checksum: Callable[[], pb.Checksum] | None = None
        self._hand_in_tries, self._uploaded_at = _HAND_IN_TRIES, 0.0

    @property
    def loss(self) -> float:
        return self._own.loss

    def leave_steps_to_loop(self) -> None:
        self._own.leave_to_loop()

    def begin_step(self) -> bool:
        self._between_steps()
        while not self.is_done:
            with self._surviving():
                if self._has_step(self._session or self._join()):
                    self.step = self._own.begin()
                    return True
        return False

    def batch_of_step(self) -> MicroBatches | None:
        self._own.before_batch()
        self._hand_in()
        self._replica.changes.resume()
        while not (self._lease.load or self.is_done):
            with self._surviving():
                session = self._session or self._join()
                if self._lease.load or not self._has_step(session):
                    continue
                if not self._steps:
                    self._begin_batch(session)
                    self._push.begin(self._lease.train.is_alone)
                    return self._load_batch(session)
                if self._land(session):
                    break
        return None

    def end_step(self) -> None:
        landed, replica = self._own.landed, self._replica
        if self._own.end() and landed:
            # One that is catching up will have moved on before anyone sees it.
            is_needed = not (landed.is_alone or self._steps)
            self._checksum = (
                start_checksum(replica.parameters, replica.device) if is_needed else None
            )
            with self._surviving():
                self._ask_for_mean()

    def next_batch(self) -> MicroBatches | None:
        while self._own.is_open or self.begin_step():
            if batch := self.batch_of_step():
                return batch
            self._apply()
        return None

    def expect_backward(self, weight: Number | None, is_final: bool) -> None:
        if self._session and self._sends_early and not self._lease.train.batches:
            self._push.expect_backward(self._session, self._batch, weight, is_final)

    def give_up_backward(self) -> None:
        self._is_spoilt |= self._push.give_up_backward()
        self._sends_early &= not self._is_spoilt  # so that the second try gets through

    def finish_batch(self, loss: Number, weight: Number) -> bool:
        session = self._session
        assert session is not None
        is_last = not self._lease.train.batches or self._must_say_leaving
        samples = self._batches.size_of(self._batch)
        self._push.absorb(Result(self._batch, loss, weight, self.stepper.rate, samples), is_last)
        with self._surviving():
            if self._is_spoilt:
                self.leave()  # the lease is then handed out again
            elif is_last:
                self._unsent = self._push.finish(session)
        self._replica.clear_gradients()
        self._has_batch = True
        if not self._own.loop_steps:  # or else the code after `step.backward` belongs to the batch
            self._hand_in()
            # So that the code after `run.step` sees the new weights, as it does in the other modes.
            with self._surviving():
                if self._session and self._steps and self._land(session):
                    self._apply()
            self._replica.changes.resume()
        return is_last and self._session is not None

    def stop_run(self) -> None:
        if self._own.landed:  # the loop was left after its optimizer's step
            self.end_step()
            self._checksum = None  # the code after the loop has run, and need not be alike
        self._replica.clear_gradients()
        self._hand_in()
        self._replica.changes.resume()
        self._own.is_open, self._stopping = False, True
        self._push.close()
        self._lease.ClearField("train")
        self._lease.ClearField("evaluate")
        with self._surviving():
            if self._session:  # the loop may have been left between a backward pass and its step
                self._session.uplink.withdraw()
            if self._session and not (self._steps or self._lease.HasField("save")):
                self._turn(self._session, pb.Turn())
        while self.begin_step():
            if (
                self._own.loop_steps
            ):  # there is no loop left to take it; a new trainer will have one
                raise Dismissed
            self.batch_of_step()
            self._apply()

    def hand_over(self) -> None:
        """After an exception, leaves as if told to, since ours may be the last copy of the state.

        That is whole only during a batch, and only if the batch has not edited a weight.
        """
        changes = self._replica.changes
        if self._push.is_open and not self._own.loop_steps and not changes.take_back().edits:
            changes.resume()
            self._replica.clear_gradients()
            self._feed.leave()
            self.leave()
            self.next_batch()

    def take_result(self) -> bool:
        return True

    def leave(self) -> None:
        super().leave()
        self._push.close()
        self._lease, self._told, self._unsent = pb.Work(), None, None
        self._is_spoilt = False
        self._steps.clear()

    @property
    def _must_say_leaving(self) -> bool:
        return self._feed.leaving and not self._said_leaving

    def _has_step(self, session: Session) -> bool:
        """Whether there is a step to apply or a batch to compute. If not, it does what there is."""
        self._adopt_threads()
        if self._steps:
            self._state.observe(RunPosition.from_json(self._steps[0].position_json))
            return True
        lease = self._lease
        if self._told:
            self._state.observe(self._told)
        if lease.HasField("save"):
            self._save(session, lease)
        if lease.load:
            self._load(session, lease.load)
        elif lease.leave:
            raise Dismissed
        elif lease.done:
            self.is_done = True
        elif lease.final_changes:
            changes = pb.FinalChanges(digest=self._state.last_word())
            self._turn(session, pb.Turn(final_changes=changes))
        elif not (lease.train.batches or lease.evaluate.batches) or (
            self._must_say_leaving and not self._push.results
        ):
            self._turn(session, pb.Turn())
        elif lease.HasField("evaluate"):
            with self._replica.changes.set_aside():
                scores = self._scored(session, partial(self._evaluator.score, lease.evaluate))
            self._turn(session, pb.Turn(scores=pb.Scores(batches=scores)))
        else:
            return True
        return False

    def _hand_in(self) -> None:
        """Ends the batch that has been finished, if there is one."""
        if self._has_batch:
            self._has_batch, push, self._unsent = False, self._unsent, None
            self._push.take_changes()
            with self._surviving():
                if push and self._session:
                    push.groups_json = self.stepper.groups_json()
                    self._push.send_changes(self._session, push)
                    self._turn(self._session, pb.Turn(push=push))

    def _turn(self, session: Session, turn: pb.Turn) -> None:
        turn.want, turn.stop = pb.WANT_WORK, self._stopping
        turn.state.leaving = self._said_leaving = self._feed.leaving
        if self._checksum:
            turn.state.checksum.CopyFrom(self._checksum())
        sent = session.send_turn(self._stamped(turn))
        self._prefetch(session)
        reply = session.finish_turn(sent)
        self._lease, self._steps = reply.work, deque(reply.catch_up.steps)
        told = reply.catch_up.position_json
        self._told = RunPosition.from_json(told) if told else None
        self._ask_for_mean()

    def _ask_for_mean(self) -> None:
        lease = self._lease
        trains = not (
            lease.HasField("evaluate") or lease.final_changes or lease.done or lease.leave
        )
        is_needed = (
            not self._steps[0].is_alone if self._steps else trains and not lease.train.is_alone
        )
        if self._session and self._told and is_needed and not self._session.means.is_waiting:
            self._session.means.request(self._state.step, self._own.mean.destination)

    def _land(self, session: Session) -> bool:
        with session.stopwatch.timing("network"):
            # One that was asked for before the step proved to be ours alone is empty.
            buffers_share = session.means.finish() if session.means.is_waiting else None
        if self._steps[0].is_alone:
            self._own.land(self._steps.popleft(), self._push.take_outcome())
            return True
        if buffers_share is None:  # we have fallen too far behind, as the next turn will show
            if self._lease.HasField("save"):  # shard 0 would wait for it while the session lasts
                self.leave()
            self._steps.clear()
            self._lease, self._told = pb.Work(), None
            return False
        step = self._steps.popleft()
        self._own.land(step, self._own.mean.outcome(step.mask, buffers_share))
        return True

    def _apply(self) -> None:
        self._own.step_optimizer()
        self.end_step()

    def _position_json(self) -> str:
        return self._state.position.to_json() if self._state.is_sound else ""

    def _hello(self) -> pb.Hello:
        points = map(decode.encode_point, self._state.points)
        return pb.Hello(position_json=self._position_json(), points=points)

    def _stamped(self, turn: pb.Turn) -> pb.Turn:
        turn.state.position_json, turn.state.minds_lead = (
            self._position_json(),
            self._lead.is_minded,
        )
        turn.state.in_step = self._own.is_open and self._own.loop_steps
        return turn

    def _join(self) -> Session:
        assignment = self._feed.current
        is_placed = assignment.HasField("placement")
        if self._feed.must_leave_at_once and is_placed and self._hand_in_tries:
            self._hand_in_tries -= 1  # ours may be the last copy of the state
            return self._open(assignment)
        return self._connect(has_state=self._state.step > 0)

    def _is_dawdling(self, session: Session) -> bool:
        """Once it has said that it is leaving, shard 0 keeps it only for the sake of its state."""
        if not self._said_leaving:
            return super()._is_dawdling(session)
        if self._files.is_transferring:
            self._uploaded_at = time.monotonic()
        idle = min(session.idle_seconds(), time.monotonic() - self._uploaded_at)
        return self._feed.must_leave_at_once and idle > _HAND_IN_SECONDS

    def _save(self, session: Session, lease: pb.Work) -> None:
        """Copies the state now, and uploads it while training goes on."""
        header = UploadHeader(part=lease.save)
        header.part.generation = session.generation
        lease.ClearField("save")
        weights_only = header.part.complete and not self._plan.spec.checkpoint.resumable
        tensors, metadata = self._state.copy(weights_only)

        def send() -> None:
            self._files.upload(header, partial(stream_file, tensors, metadata))
            tensors.clear()
            give_back_freed_memory()

        upload = self._uploads.submit(send)
        # Shard 0 waits for the checkpoint for as long as the session lasts.
        upload.add_done_callback(lambda done: session.close() if done.exception() else None)

    def _load(self, session: Session, file: str) -> None:
        self._lease, self._checksum = pb.Work(), None
        self._state.is_sound = False  # it may have been outvoted
        # A newer checkpoint may have replaced it, and we stop waiting only if we are leaving.
        with suppress(NotFoundError, UnreachableError):
            self._state.load(self._files, file)
        give_back_freed_memory()
        if session.means.is_waiting:  # for the mean of a step that we have now passed
            self.leave()
