"""Servers and workers without tensors or sockets, round the real `Leader`.

A shard's weights are the list of its updates. A push says which batches went into it and how many
updates the weights behind it had had, which is all that the promises are about.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import count

from rainband.errors import StateError
from rainband.job.blueprint import Blueprint
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide import assembly
from rainband_ps.decide.leader import Counted, Held
from rainband_ps.decide.run import Run


def results(batches):
    return [pb.BatchResult(batch=batch, weight=1) for batch in batches]


def scores_of(task, values):
    """`values` gives a batch's mean and weight, by metric."""
    scores = pb.Scores()
    for batch in task.batches:
        means = {k: pb.WeightedMean(mean=m, weight=w) for k, (m, w) in values(batch).items()}
        scores.batches.add(snapshot=task.snapshot, batch=batch, values=means)
    return scores


def is_last(work):
    return work.done or work.next_generation


@dataclass(frozen=True)
class Contribution:
    batches: tuple[int, ...]
    based_on: tuple[int, ...]
    """For each shard, the length of its history when the worker pulled from it."""
    norm: float


class Shard:
    def __init__(self, world, assignment):
        self.world, self.assignment = world, assignment
        self.name = assignment.placement.addresses[assignment.shard]
        self.generation = assignment.placement.generation
        self.history, self.best, position = world.checkpoints[assignment.restore[0]]
        self.began_with, self.commit = self.history, 0
        self.staged, self.snapshots = {}, {}
        self.evaluated = []
        """The weights of every evaluation that was begun."""
        self.accepted = ()
        self.uploads = deque()
        self.log = []
        self.leader = None
        if assignment.shard == 0:
            shards = len(assignment.placement.addresses)
            run = Run(world.plan, world.pacing, Blueprint(), position, world.now)
            self.leader = assembly.with_state_on_servers(run, shards, world.now)
            world.leaders.append(self)
            self.obey(assignment)

    def obey(self, assignment):
        if self.leader:
            self.leader.obey(assignment, self.world.now)
            self.flush()

    def flush(self):
        while decided := self.leader.drain(self.world.now):
            self.log += decided
            for commit in decided:
                self.apply(commit, self)

    def apply(self, commit, first):
        """`first` is shard 0."""
        self.commit += 1
        match commit.WhichOneof("kind"):
            case "accept":
                staged_sequence, contribution = self.staged[commit.accept.session]
                assert staged_sequence == commit.accept.sequence
                self.accepted += (contribution,)
            case "measure":
                first.leader.add_norm(self.assignment.shard, [1.0])
            case "update":
                if self.world.pacing.measures_norm:
                    assert commit.update.norm == len(self.assignment.placement.addresses) ** 0.5
                self.history, self.accepted = (*self.history, self.accepted), ()
            case "discard":
                self.accepted = ()
            case "snapshot":
                self.snapshots[self.commit] = self.history
                self.evaluated.append(self.history)
            case "forget":
                del self.snapshots[commit.forget.snapshot]
            case "keep":
                self.best = self.snapshots[commit.keep.snapshot]
            case "revert":
                self.history = self.best
            case "save":
                point = self.leader and self.leader.run.saves.pop(self.commit)
                self.uploads.append((self.commit, (self.history, self.best), point))


class Server:
    is_worker = False

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.shard = None
        self.frozen_until = 0.0
        self.life = self._live()

    def obey(self, response):
        if not response.shards:
            self.shard = None
        elif self.shard and self.shard.generation == response.shards[0].placement.generation:
            self.shard.obey(response.shards[0])
        else:
            self.shard = self.world.shard_kind(self.world, response.shards[0])

    def _live(self):
        world = self.world
        while True:
            yield
            if not (shard := self.shard):
                continue
            if not shard.leader and (
                first := world.shard_at(shard.assignment.placement, 0, self.name)
            ):
                for commit in first.log[shard.commit : shard.commit + world.random.randint(1, 4)]:
                    shard.apply(commit, first)
                first.flush()
            if shard.leader:
                world.report_concerns(shard)
            if shard.uploads and world.upload(shard, *shard.uploads[0]):
                shard.uploads.popleft()


class SessionLost(Exception):
    pass


class Worker:
    """Follows the protocol, and yields wherever a real one could be delayed or killed."""

    is_worker = True

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.assignment = None
        self.frozen_until = 0.0
        self.first = self.session = None
        self.is_exchanging = self.leaves_its_loop = False
        self.sickness = None
        self.life = self._live()

    def obey(self, response):
        self.assignment = response.work if response.HasField("work") else None

    @property
    def work(self):
        return self.assignment

    def hang_up(self):
        """What the kernel does for a dead process, and what a broken link does to a live one."""
        if self.session:
            self.first.leader.close(self.session, self.world.now)
            self.first.flush()
            self.session, self.is_exchanging = None, False

    def _live(self):
        while True:
            yield
            if self.assignment and self.assignment.held:
                self.world.report_data(self.name, self.assignment.seat)
                continue
            if self.assignment and self.assignment.describes_run:
                self.world.found(self.name)
            if self.assignment and self.assignment.HasField("placement"):
                try:
                    yield from self._take_part(self.assignment.seat, self.assignment.placement)
                except (SessionLost, StateError):
                    self.hang_up()

    def _take_part(self, seat, placement):
        self.seat, self.placement, self.first = seat, placement, None
        self.first = yield from self._reach(0)
        self.session = self.first.leader.open(pb.Hello(seat=seat, worker=self.name), self.world.now)
        self.first.flush()
        self.sequences = count(1)
        work = yield from self._ask(pb.Turn(want=pb.WANT_WORK))
        while not is_last(work):
            yield from self._take_time(work)
            if work.HasField("evaluate"):
                work = yield from self._evaluate(work.evaluate)
            elif self.leaves_its_loop:
                work = yield from self._ask(pb.Turn(want=pb.WANT_WORK, stop=True))
            elif self.world.plan.mode.type == "elastic":
                work = yield from self._exchange(work.train)
            else:
                work = yield from self._train(work.train)
        while True:
            yield from self._reach(0)

    def _take_time(self, work):
        batches = len(work.train.batches or work.evaluate.batches)
        until = self.world.now + self.world.seconds_a_batch * batches
        while self.world.now < until:
            yield from self._reach(0)

    def _hang_if_sick(self):
        while self.sickness == "hangs":
            yield from self._reach(0)

    def _evaluate(self, work):
        scores = None
        yield from self._hang_if_sick()
        if self.world.ending == "early_stopping" and self.world.happens("slow_evaluation", 0.3):
            for _ in range(self.world.random.randrange(60)):
                yield from self._reach(0)
        if (weights := self.first.snapshots.get(work.snapshot)) is not None:
            spoilt = dict.fromkeys(("id", "loss"), (math.nan, 1)) if self.sickness == "nan" else {}
            scores = scores_of(work, lambda batch: self.world.score(weights, batch) | spoilt)
        return (yield from self._ask(pb.Turn(want=pb.WANT_WORK, scores=scores)))

    def _train(self, work):
        batches = list(work.batches)
        while work.more:
            self.world.fired["more"] += 1
            work = (yield from self._turn(pb.Turn(want=pb.WANT_MORE))).work.train
            batches += work.batches
        return (
            yield from self._ask(pb.Turn(want=pb.WANT_WORK, push=(yield from self._stage(batches))))
        )

    def _exchange(self, work):
        """Reads the centre and then pushes; over a network, with its next lease already begun."""
        overlaps = self.world.random.random() < 0.5
        ahead = yield from self._ask(pb.Turn(want=pb.WANT_EXCHANGE, lease_ahead=overlaps))
        keeps = bool(ahead.train.batches and not self._diverges(work.batches))
        push = yield from self._stage(work.batches, keeps)
        if not keeps:
            return (yield from self._ask(pb.Turn(want=pb.WANT_WORK, push=push)))
        self.world.fired["keep_leases"] += 1
        answer = yield from self._turn(pb.Turn(push=push))
        yield from self._pull(answer)
        if answer.verdict != pb.VERDICT_ACCEPTED:
            raise SessionLost
        return ahead

    def _stage(self, batches, keep_leases=False):
        yield from self._hang_if_sick()
        sequence, norm = next(self.sequences), 1e6 if self.sickness == "wild" else 1.0
        contribution = Contribution(tuple(batches), self.based_on, norm)
        for index in reversed(range(len(self.placement.addresses))):
            shard = yield from self._reach(index)
            shard.staged[self.session] = sequence, contribution
        return pb.Push(
            sequence=sequence,
            batches=results(batches),
            version=self.version,
            diverged=self._diverges(batches),
            keep_leases=keep_leases,
            norm=norm,
        )

    def _diverges(self, batches):
        return self.sickness == "nan" or not self.world.poisoned.isdisjoint(batches)

    def _ask(self, turn):
        """A turn with a pull."""
        answer = yield from self._turn(turn)
        yield from self._pull(answer)
        return answer.work

    def _turn(self, turn):
        world = self.world
        leader = (yield from self._reach(0)).leader
        events = leader.turn(self.session, turn, b"", lambda: world.now)
        while isinstance(next(events), Held):
            yield from self._reach(0)
        self.first.flush()
        if turn.WhichOneof("result") and world.happens("retry", 0.1):
            assert isinstance(
                next(leader.turn(self.session, turn, b"", lambda: world.now)), Counted
            )
            self.first.flush()
        self.is_exchanging = False
        while True:
            answer, commit = next(events), leader.run.log.length
            self.first.flush()
            if isinstance(answer, pb.Reply):
                break
            world.fired["no_free_slot"] += turn.want == pb.WANT_EXCHANGE
            yield from self._reach(0)
        if turn.want == pb.WANT_EXCHANGE and leader.phases.is_training:
            self.is_exchanging = True
            world.count_exchanges(self.first)
        answer.commit = commit  # which the other shards apply before they answer
        return answer

    def _pull(self, answer):
        self.version, based_on = self.first.leader.run.version, [len(self.first.history)]
        for index in range(1, len(self.placement.addresses)):
            while (shard := (yield from self._reach(index))).commit < answer.commit:
                pass
            based_on.append(len(shard.history))
        self.based_on = tuple(based_on)

    def _reach(self, index):
        """Waits for a shard to answer; the wait ends only if our assignment changes."""
        while True:
            yield
            now = self.assignment
            if not now or (now.seat, now.placement) != (self.seat, self.placement):
                raise SessionLost
            if shard := self.world.shard_at(self.placement, index, self.name):
                if self.first:
                    self.first.leader.run.member(self.session)
                return shard
