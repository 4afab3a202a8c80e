"""A server that only sums, round the real `Muster` and `SummingLeader`, as their host has them."""

from rainband.errors import StateError
from rainband_ps.decide import log as commits
from rainband_ps.decide.on_workers.recovery import Arrival, Muster
from rainband_ps.decide.on_workers.state import SummingLeader
from rainband_ps.decide.turns import Verdict
from rainband_ps.serve.messages import decode_instructions
from tests.simulation.summing.state import Mean


class Follower:
    def __init__(self, world, assignment):
        self.world, self.placement = world, assignment.placement
        self.generation = assignment.placement.generation
        self.name = assignment.placement.addresses[assignment.shard]
        self.commit = 0
        self.kept = range(0)
        """The steps whose means it has. The one after them is open."""

    def obey(self, assignment):
        pass

    def tick(self):
        if first := self.world.shard_at(self.placement, 0, self.name):
            for commit in first.log[self.commit : self.commit + self.world.random.randint(2, 8)]:
                self.apply(commit)

    def apply(self, commit):
        self.commit += 1
        if isinstance(commit, commits.Seal):
            self.kept = range(commit.oldest_step, commit.next_step)
            self.world.most_kept = max(self.world.most_kept, len(self.kept))


class First(Follower):
    def __init__(self, world, assignment):
        super().__init__(world, assignment)
        saved = world.checkpoints[assignment.restore[0]]
        self.muster, self.leader = Muster(saved.position, world.now), None
        self.brought = [(saved.position, saved.steps)]
        self.steps, self.log = (), []
        self.staged, self.accepted = {}, ()
        self.turns, self.answers = {}, {}
        self.obey(assignment)

    def obey(self, assignment):
        self.instructions = decode_instructions(assignment)
        if self.has_begun():
            self.leader.obey(self.instructions, self.world.now)
            self.flush()

    def tick(self):
        if self.has_begun():
            ending = self.leader.ending(self.world.now)
            self.flush()
            self.world.report_concerns(self)
            self.world.report(self, ending)

    def arrive(self, seat, name, position, steps):
        if not self.leader:
            self.muster.add(seat, Arrival(name, position), self.world.now)
            self.brought.append((position, steps))

    def has_begun(self):
        world, muster = self.world, self.muster
        if not (self.leader or muster.awaited(self.instructions, world.now)):
            self.steps = next(steps for at, steps in self.brought if at is muster.position)
            settings = self.generation, world.kept_steps, world.blueprint, world.now
            self.leader = SummingLeader(world.plan, world.pacing, muster, *settings)
            self.leader.obey(self.instructions, world.now)
            self.flush()
            world.audit.began(self)
        return bool(self.leader)

    def open(self, seat, name, position):
        session = self.leader.open(seat, name, position, self.world.now)
        self.flush()
        return session

    def close(self, session):
        self.leader.close(session, self.world.now)
        self.flush()

    def may_hand_in(self, session, turn):
        may = self.leader.may_hand_in(session, turn, self.world.now)
        self.flush()
        return may

    def hand_in(self, session, turn, gradient):
        self.staged[session] = gradient
        verdict = self.leader.hand_in(session, turn, self.world.now)
        if verdict is Verdict.ACCEPTED and gradient.is_alone:  # which no commit carries
            self._accept(gradient)
        self.turns[session] = turn
        self.flush()

    def flush(self):
        """Turns are answered whether or not their workers are there to read the answer."""
        for session, turn in list(self.turns.items()):
            try:
                if answer := self.leader.answer(session, turn, self.world.now):
                    self.answers[session] = answer
                    del self.turns[session]
            except StateError:
                del self.turns[session]
        for commit in self.leader.drain(self.world.now):
            self.log.append(commit)
            self.apply(commit)

    def apply(self, commit):
        super().apply(commit)
        match commit:
            case commits.Accept(session):
                self._accept(self.staged[session])
            case commits.Discard():
                self.accepted = ()
            case commits.Seal(next_step) if next_step > len(self.steps):
                self.steps, self.accepted = (*self.steps, Mean(self.accepted)), ()

    def _accept(self, gradient):
        self.accepted += (gradient,)
        self.world.audit.accepted(gradient, self.steps)


class Server:
    is_worker = False

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.shard = None
        self.frozen_until = 0.0
        self.is_leaving = False
        self._obeyed = None
        self.life = self._live()

    def obey(self, response):
        if response is self._obeyed:
            return
        self._obeyed, assignment = response, next(iter(response.shards), None)
        if not assignment:
            self.shard = None
        elif self.shard and self.shard.generation == assignment.placement.generation:
            self.shard.obey(assignment)
        else:
            self.shard = (Follower if assignment.shard else First)(self.world, assignment)

    def _live(self):
        while True:
            yield
            if self.shard:
                self.shard.tick()
            elif self.is_leaving:
                self.world.see_off(self)
