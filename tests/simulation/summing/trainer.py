"""A trainer whose workers step, without tensors. It yields wherever a real one could be held up.

Its methods follow those of `Driver`, `Turns`, `SummingExchange` and `ClusterSeat`, in that order.
The user's loop is part of `_take_step` here.
"""

from collections import deque
from contextlib import contextmanager
from struct import pack
from zlib import crc32

from rainband.job.position import RunPosition
from rainband.trainer.seat import Dismissed
from rainband.v1 import shard_pb2 as pb
from rainband_worker.process.seat import HAND_IN_SECONDS, HAND_IN_TRIES, IDLE_SECONDS
from tests.simulation.nodes import SessionLost, results, scores_of
from tests.simulation.summing.session import Session
from tests.simulation.summing.state import Gradient, State


class Trainer:
    def __init__(self, world, worker, assignment):
        self.world, self.worker, self.name = world, worker, worker.name
        self.is_withdrawn = self.leaves_its_loop = False
        self.reassign(assignment)
        self.state, self.session = State(), None
        self.uploads = deque()
        self.came_at_step = len(world.audit.furthest)
        self._is_done = self._is_stopping = self._is_in_step = False
        self._is_next_shared = self._has_said_leaving = False
        self._checksum = self._own = None
        self._hand_in_tries = HAND_IN_TRIES
        self._start_afresh()

    def reassign(self, assignment):
        if assignment and not self.is_withdrawn:
            self.assignment, self.generation = assignment, assignment.placement.generation
        else:
            self.is_withdrawn, self.generation = True, 0

    @property
    def is_leaving(self):
        return self.must_leave_at_once or self.assignment.leave

    @property
    def must_leave_at_once(self):
        return self.is_withdrawn or self.worker.is_leaving

    def train(self):
        """Ends only by raising `Dismissed`."""
        while self.assignment.held or not self.assignment.HasField("blueprint"):
            if self.assignment.held:
                self.world.report_data(self.name, self.assignment.seat)
            elif self.assignment.describes_run:
                self.world.found(self.name)
            yield from self._wait()
        while not self._is_stopping and (yield from self._await_work(in_step=False)):
            yield from self._take_step()
        if not self._is_done:
            yield from self._stop_run()
        generation = self.generation
        self.disconnect()
        while self.generation == generation:
            yield from self._wait()
        raise Dismissed

    # As in `Driver`.

    def _take_step(self):
        """The built-in loop is left before a batch, and one that steps after its optimizer."""
        loop_steps, has_loop = self.world.loop_steps, not self._is_stopping
        self._is_in_step = True
        if loop_steps and not has_loop:
            raise Dismissed
        outcome = None
        while outcome is None:
            if not (yield from self._await_work(in_step=True)):
                self._give_up_step()
                break
            if not self._sealed:
                if not has_loop:
                    raise Dismissed
                if self.leaves_its_loop and not loop_steps:
                    self._is_stopping = True
                    return
                yield from self._compute(self._work.train.batches.pop(0))
                yield from self._hand_in()
            with self._surviving():
                outcome = yield from self._await_outcome()
        self._is_stopping |= self.leaves_its_loop and loop_steps
        if outcome:
            self._end_step(*outcome, is_whole=not self._is_stopping)

    def _compute(self, batch):
        assert self.state.is_resumable, "a batch was computed on half a checkpoint"
        if not self._results:
            self._began = self.world.now
        if len(self._results) % self.worker.lanes == 0:
            yield from self._sleep(self.worker.batch_seconds)
        while self.worker.sickness == "hangs":
            yield
            if self.is_withdrawn:  # its agent kills it
                raise Dismissed
        if self._must_say_leaving:
            self._work.train.ClearField("batches")
        self._results.append(batch)

    def _stop_run(self):
        self._abandon_step()
        if self._work.WhichOneof("task") in ("train", "evaluate"):
            self._work.ClearField("task")
        while (yield from self._await_work(in_step=False)):
            yield from self._take_step()

    def _give_up_step(self):
        self._abandon_step()
        if self.world.loop_steps:
            self.world.fired["spoiled"] += 1
            self.state.spoil()

    # As in `Turns`.

    def _await_work(self, in_step):
        while not self._is_done:
            with self._surviving():
                if not self.session:
                    self._start_afresh()
                    yield from self._connect()
                if in_step and self._work.HasField("load"):
                    return False
                self._catch_up()
                if self._sealed or (yield from self._do_task()):
                    return True
        return False

    def _hand_in(self):
        if not self._work.train.batches:
            with self._surviving():
                push = self._finish_push()
                yield from self._turn(pb.Turn(push=push), self._own)

    def _do_task(self):
        work = self._work
        if work.HasField("save"):
            self._save(work.save)
            work.ClearField("save")
        is_leaving = self._must_say_leaving and not self._results
        match work.WhichOneof("task"):
            case "train" if work.train.batches and not is_leaving:
                return True
            case "evaluate" if not is_leaving:
                weights, score = self.state.weights, self.world.score
                scores = scores_of(work.evaluate, lambda batch: score(weights, batch))
                yield from self._ask(scores=scores)
            case "load":
                self._work = pb.Work()
                yield from self._load(work.load)
                if self.session.mean_asked is not None:
                    raise SessionLost
            case "final_changes":
                digest = crc32(pack("d", self.state.drift))
                yield from self._ask(final_changes=pb.FinalChanges(digest=digest))
            case "leave":
                raise Dismissed
            case "done":
                self._is_done = True
            case _:
                yield from self._ask()
        return False

    def _ask(self, **result):
        yield from self._turn(pb.Turn(stop=self._is_stopping, **result))

    def _turn(self, turn, gradient=None):
        turn.want = pb.WANT_WORK
        turn.state.CopyFrom(self._describe_state())
        turn.state.leaving = self._has_said_leaving = self.is_leaving
        idle_seconds = HAND_IN_SECONDS if self._has_said_leaving else IDLE_SECONDS
        reply = yield from self.session.turn(turn, gradient, idle_seconds)
        self._finish(reply)
        self._work = reply.work

    # As in `SummingExchange`.

    def _start_afresh(self):
        self._work, self._results = pb.Work(), []
        self._sealed, self._told = deque(), None

    def _describe_state(self):
        return pb.WorkerState(
            position_json=self._position_json,
            checksum=self._checksum,
            in_step=self._is_in_step and self.world.loop_steps,
        )

    @property
    def _position_json(self):
        return self.state.position.to_json() if self.state.is_sound else ""

    def _finish(self, reply):
        task, position = reply.work.WhichOneof("task"), reply.catch_up.position_json
        self._sealed = deque(reply.catch_up.steps)
        self._told = RunPosition.from_json(position) if position else None
        self._is_next_shared = task in ("train", None) and not reply.work.train.is_alone
        if task == "load":
            self._checksum = None
        self._ask_for_mean()

    def _catch_up(self):
        told = RunPosition.from_json(self._sealed[0].position_json) if self._sealed else self._told
        if told:
            self.state.observe(told)

    def _finish_push(self):
        world, state = self.world, self.state
        batches, self._results = self._results, []
        is_alone = self._work.train.is_alone and world.plan.is_step(batches)
        self._own = Gradient(tuple(batches), state.weights, self.name, is_alone, state.drift)
        return pb.Push(
            batches=results(batches),
            diverged=self.worker.sickness == "nan" or not world.poisoned.isdisjoint(batches),
            compute_seconds=max(
                world.now - self._began, 0.1 * -(-len(batches) // self.worker.lanes)
            ),
            is_alone=is_alone,
        )

    def _await_outcome(self):
        """Gives the sealed step and its mean."""
        if not (self.session and self._sealed):
            return None
        is_alone, asked = self._sealed[0].is_alone, self.session.mean_asked
        assert asked == self.state.step or (is_alone and asked is None), "another step's mean"
        mean = None if asked is None else (yield from self.session.finish_mean())
        step = self._sealed.popleft()
        if is_alone:
            mean = self.session.first.steps[self.state.step]
            assert mean.pushes == (self._own,), "the worker no longer has its own gradient"
            self.world.fired["alone"] += 1
        elif mean is None:
            self.world.fired["mean_gone"] += 1
            raise SessionLost
        elif any(push.is_alone for push in mean.pushes):
            raise AssertionError("the servers were asked for a gradient that they never had")
        return step, mean

    def _end_step(self, step, mean, is_whole):
        self._is_in_step = False
        self.state.advance(mean, RunPosition.from_json(step.position_json))
        self.world.drift_if_due(self)
        self.world.audit.applied(self.state)
        is_voted = is_whole and not (step.is_alone or self._sealed)
        self._checksum = pb.Checksum(values=pack("2f", self.state.drift, 1)) if is_voted else None
        self._ask_for_mean()

    def _abandon_step(self):
        self._is_in_step, self._results = False, []

    def _ask_for_mean(self):
        is_shared = not self._sealed[0].is_alone if self._sealed else self._is_next_shared
        if self._told and is_shared and self.session.mean_asked is None:
            self.session.mean_asked = self.state.step

    # As in `ClusterSeat`.

    def disconnect(self):
        if session := self.session:
            self.session = None
            session.close()

    @contextmanager
    def _surviving(self):
        try:
            yield
        except SessionLost:
            self.disconnect()

    @property
    def _must_say_leaving(self):
        return self.is_leaving and not self._has_said_leaving

    def _connect(self):
        if self.must_leave_at_once and self.generation and self._hand_in_tries:
            self._hand_in_tries -= 1
            yield from self._open()
        while not self.session:
            yield from self._wait(has_state=self.state.step > 0)
            if self.generation:
                with self._surviving():
                    yield from self._open()

    def _open(self):
        self.session = Session(self.world, self)
        yield from self.session.open(self._position_json, self.state.steps)

    def _save(self, order):
        saved = self.state.copy(order.complete, self._is_in_step and self.world.loop_steps)
        assert saved.position == self._told, "a checkpoint is not of the position ordered"
        self.uploads.append((self.world.now + self.world.transfer(), self.session, order, saved))

    def _load(self, file):
        self.state.is_sound = False
        yield from self._sleep(self.world.transfer())
        while not (self.world.hears(self.name) or self.must_leave_at_once):
            yield
        if saved := self.world.download(self.name, file):
            self.state.load(saved)

    def _wait(self, has_state=False):
        yield
        if self.must_leave_at_once if has_state else self.is_leaving:
            raise Dismissed

    def _sleep(self, seconds):
        until = self.world.now + seconds
        while self.world.now < until:
            yield
