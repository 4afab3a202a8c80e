"""`StepDriver` and the loops over it, method for method, without tensors."""

from collections import deque
from contextlib import contextmanager
from struct import pack
from zlib import crc32

from rainband.job.position import RunPosition
from rainband.trainer import step_driver
from rainband.trainer.seat import Dismissed
from rainband.v1 import shard_pb2 as pb
from rainband_worker.process.seat import IDLE_SECONDS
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
        self.is_done = self.in_step = self._stopping = self._said_leaving = False
        self._landed = self._checksum = self._own = None
        self._hand_in_tries = step_driver._HAND_IN_TRIES
        self.leave()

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
        yield from self._steps_loop() if self.world.loop_steps else self._built_in_loop()
        if not self.is_done:
            yield from self._stop_run()
        generation = self.generation
        self.leave()
        while self.generation == generation:
            yield from self._wait()
        raise Dismissed

    def leave(self):
        if self.session:
            self.session.close()
        self.session = self._told = None
        self._steps, self._results = deque(), []
        self._take(pb.Work())

    def _built_in_loop(self):
        while self.in_step or (yield from self._begin_step()):
            if (batch := (yield from self._batch_of_step())) is None:
                self._end_step()
            elif self.leaves_its_loop:
                return
            else:
                yield from self._compute(batch)

    def _steps_loop(self):
        while (yield from self._begin_step()):
            while (batch := (yield from self._batch_of_step())) is not None:
                yield from self._compute(batch)
            if self.leaves_its_loop:
                return
            self._end_step()

    def _begin_step(self):
        while not self.is_done:
            with self._surviving():
                yield from self._join()
                if (yield from self._has_step()):
                    self.in_step = True
                    return True
        return False

    def _batch_of_step(self):
        while not (self._lease.load or self.is_done):
            with self._surviving():
                yield from self._join()
                if not (yield from self._has_step()):
                    continue
                if not self._steps:
                    return self._batches.pop(0)
                if (yield from self._land()):
                    break
        return None

    def _end_step(self):
        landed, self._landed, self.in_step = self._landed, None, False
        if landed is None:
            if self.world.loop_steps:
                self.world.fired["spoiled"] += 1
                self.state.spoil()
            return
        self.state.advance(*landed)
        self.world.drift_if_due(self)
        self.world.audit.applied(self.state)
        is_needed = not (self._steps or any(push.is_alone for push in landed[0].pushes))
        self._checksum = pb.Checksum(values=pack("2f", self.state.drift, 1)) if is_needed else None
        self._ask_for_mean()

    def _compute(self, batch):
        world, batches = self.world, self._results
        assert self.state.is_resumable, "a batch was computed on half a checkpoint"
        if not batches:
            self._began = world.now
        yield from self._sleep(self.worker.batch_seconds)
        while self.worker.sickness == "hangs":
            yield
            if self.is_withdrawn:  # its agent kills it
                raise Dismissed
        batches.append(batch)
        with self._surviving():
            if not self._batches or self._must_say_leaving:
                self._results, is_alone = [], self._lease.train.is_alone and not self._batches
                push = pb.Push(
                    batches=results(batches),
                    diverged=self.worker.sickness == "nan"
                    or not world.poisoned.isdisjoint(batches),
                    compute_seconds=max(world.now - self._began, 0.1 * len(batches)),
                    is_alone=is_alone,
                )
                self._own = Gradient(
                    tuple(batches), self.state.weights, self.name, is_alone, self.state.drift
                )
                yield from self._turn(self._own, push=push)
            if self._steps and not world.loop_steps and (yield from self._land()):
                self._end_step()

    def _stop_run(self):
        if self._landed:
            self._end_step()
            self._checksum = None
        self.in_step, self._stopping = False, True
        self._results, self._batches = [], []
        with self._surviving():
            if self.session and not (self._steps or self._order):
                yield from self._turn()
        while (yield from self._begin_step()):
            if self.world.loop_steps:
                raise Dismissed
            yield from self._batch_of_step()
            self._end_step()

    @property
    def _must_say_leaving(self):
        return self.is_leaving and not self._said_leaving

    def _has_step(self):
        if self._steps:
            self.state.observe(RunPosition.from_json(self._steps[0].position_json))
            return True
        lease = self._lease
        if self._told:
            self.state.observe(self._told)
        if self._order:
            self._save()
        if lease.load:
            yield from self._load(lease.load)
        elif lease.leave:
            raise Dismissed
        elif lease.done:
            self.is_done = True
        elif lease.final_changes:
            digest = crc32(pack("d", self.state.drift))
            yield from self._turn(final_changes=pb.FinalChanges(digest=digest))
        elif not self._batches or (self._must_say_leaving and not self._results):
            yield from self._turn()
        elif lease.HasField("evaluate"):
            weights, score = self.state.weights, self.world.score
            scores = scores_of(lease.evaluate, lambda batch: score(weights, batch))
            yield from self._turn(scores=scores)
        else:
            return True
        return False

    def _turn(self, gradient=None, **result):
        self._said_leaving = leaving = self.is_leaving
        state = pb.WorkerState(
            position_json=self._position(),
            checksum=self._checksum,
            in_step=self.in_step and self.world.loop_steps,
            leaving=leaving,
        )
        turn = pb.Turn(want=pb.WANT_WORK, stop=self._stopping, state=state, **result)
        idle_seconds = step_driver._HAND_IN_SECONDS if leaving else IDLE_SECONDS
        answer = yield from self.session.turn(turn, gradient, idle_seconds)
        self._take(answer.work)
        self._steps, told = deque(answer.catch_up.steps), answer.catch_up.position_json
        self._told = RunPosition.from_json(told) if told else None
        self._ask_for_mean()

    def _take(self, work):
        self._lease, self._batches = work, list(work.train.batches or work.evaluate.batches)
        self._order = work.save if work.HasField("save") else None

    def _ask_for_mean(self):
        lease = self._lease
        trains = lease.WhichOneof("task") in (None, "train", "load")
        is_needed = (
            not self._steps[0].is_alone if self._steps else trains and not lease.train.is_alone
        )
        if self.session and self._told and is_needed and self.session.mean_asked is None:
            self.session.mean_asked = self.state.step

    def _land(self):
        is_alone, asked = self._steps[0].is_alone, self.session.mean_asked
        assert asked == self.state.step or (is_alone and asked is None), "another step's mean"
        mean = None if asked is None else (yield from self.session.finish_mean())
        if is_alone:
            mean = self.session.first.steps[self.state.step]
            assert mean.pushes == (self._own,), "the worker no longer has its own gradient"
            self.world.fired["alone"] += 1
        elif mean and any(push.is_alone for push in mean.pushes):
            raise AssertionError("the servers were asked for a gradient that they never had")
        if mean is None:
            self.world.fired["mean_gone"] += 1
            if self._order:  # shard 0 waits for the checkpoint for as long as the session lasts
                self.leave()
            self._steps, self._told = deque(), None
            self._take(pb.Work())
            return False
        self._landed = mean, RunPosition.from_json(self._steps.popleft().position_json)
        return True

    def _position(self):
        return self.state.position.to_json() if self.state.is_sound else ""

    def _join(self):
        if self.session:
            return
        if self.must_leave_at_once and self.generation and self._hand_in_tries:
            self._hand_in_tries -= 1
        else:
            yield from self._wait(has_state=self.state.step > 0)
            while not self.generation:
                yield from self._wait(has_state=self.state.step > 0)
        self.session = Session(self.world, self)
        yield from self.session.open(self._position(), self.state.steps)

    def _save(self):
        order, self._order = self._order, None
        saved = self.state.copy(order.complete, self.in_step and self.world.loop_steps)
        assert saved.position == self._told, "a checkpoint is not of the position ordered"
        self.uploads.append((self.world.now + self.world.transfer(), self.session, order, saved))

    def _load(self, file):
        self._take(pb.Work())
        self._checksum, self.state.is_sound = None, False
        yield from self._sleep(self.world.transfer())
        while not (self.world.hears(self.name) or self.must_leave_at_once):
            yield
        if saved := self.world.download(self.name, file):
            self.state.load(saved)
        if self.session.mean_asked is not None:
            self.leave()

    def _wait(self, has_state=False):
        yield
        if self.must_leave_at_once if has_state else self.is_leaving:
            raise Dismissed

    def _sleep(self, seconds):
        until = self.world.now + seconds
        while self.world.now < until:
            yield

    @contextmanager
    def _surviving(self):
        try:
            yield
        except SessionLost:
            self.leave()
