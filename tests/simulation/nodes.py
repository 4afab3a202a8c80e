"""Servers and workers without tensors or sockets, round the real sequencer.

A shard's weights are the list of its updates. A push says which batches went into it and how many
updates the weights behind it had had, which is all that the promises are about.
"""

from collections import deque
from dataclasses import dataclass

from rainband.errors import StateError
from rainband.v1 import node_pb2
from rainband_ps.decide import commits
from rainband_ps.decide.sequencer import Sequencer
from rainband_ps.decide.turns import BatchResult, Push, Score


@dataclass(frozen=True)
class Contribution:
    batches: tuple[int, ...]
    based_on: tuple[int, ...]
    """For each shard, the length of its history when the worker pulled from it."""


class Shard:
    def __init__(self, world, assignment):
        self.world, self.assignment = world, assignment
        self.generation = assignment.placement.generation
        history, position = world.checkpoints[assignment.restore[0]]
        self.history = list(history)
        self.commit = self.measured = 0
        self.staged = {}
        self.accepted = []
        self.uploads = deque()
        self.log = []
        self.sequencer = None
        if assignment.shard == 0:
            self.sequencer = Sequencer(world.plan, world.pacing, position, world.now)
            self.obey(assignment)

    def obey(self, assignment):
        if self.sequencer:
            self.sequencer.reseat(assignment.seats, assignment.last_seat)
            self.sequencer.saver.confirm(assignment.saved_commit)
            if assignment.halt == node_pb2.HALT_PAUSE:
                self.sequencer.pause()
            self.flush()

    def flush(self):
        for commit in self.sequencer.log.drain():
            self.log.append(commit)
            self.apply(commit)

    def apply(self, commit):
        self.commit += 1
        match commit:
            case commits.Accept(session, sequence):
                staged_sequence, contribution = self.staged[session]
                assert staged_sequence == sequence
                self.accepted.append(contribution)
            case commits.Update():
                self.history.append(frozenset(self.accepted))
                self.accepted = []
            case commits.Discard():
                self.accepted = []
            case commits.Save():
                cut = self.sequencer and self.sequencer.saver.points.pop(self.commit)
                self.uploads.append((self.commit, tuple(self.history), cut))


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
            self.shard = Shard(self.world, response.shards[0])

    def _live(self):
        world = self.world
        while True:
            yield
            if not (shard := self.shard):
                continue
            leader = world.shard_at(shard.assignment.placement, 0)
            if shard.sequencer:
                self._finish_measuring(shard)
            elif leader:
                for commit in leader.log[shard.commit : shard.commit + world.random.randint(1, 4)]:
                    shard.apply(commit)
            if shard.uploads and world.upload(shard, *shard.uploads[0]):
                shard.uploads.popleft()

    def _finish_measuring(self, leader):
        measures = [n for n, commit in enumerate(leader.log, 1) if commit == commits.Measure()]
        placement = leader.assignment.placement
        shards = [self.world.shard_at(placement, k) for k in range(len(placement.addresses))]
        if len(measures) > leader.measured and all(s and s.commit >= measures[-1] for s in shards):
            leader.measured += 1
            leader.sequencer.measured(1.0, self.world.now)
            leader.flush()


class SessionLost(Exception):
    pass


class Worker:
    """Follows the protocol, and yields wherever a real one could be delayed or killed."""

    is_worker = True

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.assignment = None
        self.frozen_until = 0.0
        self.leader = self.session = None
        self.life = self._live()

    def obey(self, response):
        self.assignment = response.work if response.HasField("work") else None

    def hang_up(self):
        """What the kernel does for a dead process, and what a broken link does to a live one."""
        if self.session:
            self.leader.sequencer.close(self.session)
            self.leader.flush()
            self.session = None

    def _live(self):
        while True:
            yield
            if self.assignment and self.assignment.founder:
                self.world.found()
            if self.assignment and self.assignment.HasField("placement"):
                try:
                    yield from self._train(self.assignment.seat, self.assignment.placement)
                except (SessionLost, StateError):
                    self.hang_up()

    def _reach(self, index):
        """Waits for a shard to answer; the wait ends only if our orders change."""
        while True:
            yield
            now = self.assignment
            if not now or (now.seat, now.placement) != (self.seat, self.placement):
                raise SessionLost
            if shard := self.world.shard_at(self.placement, index):
                if self.leader and self.session not in self.leader.sequencer.roster.members:
                    raise SessionLost
                return shard

    def _train(self, seat, placement):
        world, count = self.world, len(placement.addresses)
        self.seat, self.placement, self.leader = seat, placement, None
        self.leader = yield from self._reach(0)
        sequencer = self.leader.sequencer
        self.session = sequencer.open(seat, self.name, world.now)
        self.leader.flush()
        for sequence in range(1, 10**9):
            sequencer.release(self.session)
            while not (work := sequencer.work(self.session, world.now)):
                yield from self._reach(0)
            commit, version, based_on = sequencer.log.length, sequencer.version, []
            based_on.append(len(self.leader.history))
            for index in range(1, count):
                while (shard := (yield from self._reach(index))).commit < commit:
                    pass
                based_on.append(len(shard.history))
            while work.done:
                yield from self._reach(0)
            batches = list(work.batches)
            if work.snapshot is not None:
                yield from self._reach(0)
                scores = [Score(work.snapshot, batch, {"id": (batch, 1)}) for batch in batches]
                sequencer.score(self.session, scores * world.random.randint(1, 2))
                self.leader.flush()
                continue
            while work.more:
                yield from self._reach(0)
                batches += (work := sequencer.more(self.session, world.now)).batches
            staged = sequence, Contribution(tuple(batches), tuple(based_on))
            for index in reversed(range(count)):
                (yield from self._reach(index)).staged[self.session] = staged
            results = [BatchResult(batch) for batch in batches]
            push = Push(sequence, results, version, not world.poisoned.isdisjoint(batches))
            for _ in range(2 if world.happens("retry", 0.1) else 1):
                sequencer.push(self.session, push, world.now)
                self.leader.flush()
