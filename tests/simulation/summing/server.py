"""A server that only sums, round the real `Recovery` and `Leader`, as their host has them."""

from rainband.errors import StateError
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide import assembly
from rainband_ps.decide.leader import Held
from rainband_ps.decide.on_workers.recovery import Recovery
from rainband_ps.decide.run import Run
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
        if commit.HasField("seal"):
            self.kept = range(commit.seal.oldest_step, commit.seal.next_step)
            self.world.most_kept = max(self.world.most_kept, len(self.kept))


class First(Follower):
    def __init__(self, world, assignment):
        super().__init__(world, assignment)
        saved = world.checkpoints[assignment.restore[0]]
        self.recovery, self.leader = Recovery(saved.position, world.now), None
        self.brought = [(self.recovery.best, saved.steps)]
        self.steps, self.log = (), []
        self.staged, self.accepted = {}, ()
        self.turns, self.answers = {}, {}
        self.obey(assignment)

    def obey(self, assignment):
        self.assignment = assignment
        if self.has_begun():
            self.leader.obey(self.assignment, self.world.now)
            self.flush()

    def tick(self):
        if self.has_begun():
            self.flush()
            report = self.leader.report(self.world.now)
            self.world.report_concerns(self)
            self.world.report(self, report)

    def arrive(self, hello, steps):
        if not self.leader:
            self.recovery.add(hello, self.world.now)
            self.brought.append((hello, steps))

    def has_begun(self):
        world, recovery = self.world, self.recovery
        if not (self.leader or recovery.awaited(self.assignment, world.now)):
            self.steps = next(steps for by, steps in self.brought if by is recovery.best)
            run = Run(world.plan, world.pacing, world.blueprint, recovery.position, world.now)
            settings = recovery, self.generation, world.kept_steps, world.now
            self.leader = assembly.with_state_on_workers(
                run, len(self.placement.addresses), *settings
            )
            self.leader.obey(self.assignment, world.now)
            self.flush()
            world.audit.began(self)
        return bool(self.leader)

    def open(self, hello):
        session = self.leader.open(hello, self.world.now)
        self.flush()
        return session

    def close(self, session):
        self.leader.close(session, self.world.now)
        self.flush()

    def hand_in(self, session, turn, gradient):
        """Yields for as long as the leader holds the turn back."""
        events = self.leader.turn(session, turn, b"", lambda: self.world.now)
        while isinstance(counted := next(events), Held):
            self.flush()
            yield
        self.staged[session] = gradient
        if counted.verdict == pb.VERDICT_ACCEPTED and gradient.is_alone:  # which no commit carries
            self._accept(gradient)
        self.turns[session] = events
        self.flush()

    def flush(self):
        """Turns are answered whether or not their workers are there to read the answer."""
        for session, events in list(self.turns.items()):
            try:
                if isinstance(answer := next(events), pb.Reply):
                    self.answers[session] = answer
                    del self.turns[session]
            except StateError:
                del self.turns[session]
        for commit in self.leader.drain(self.world.now):
            self.log.append(commit)
            self.apply(commit)

    def apply(self, commit):
        super().apply(commit)
        match commit.WhichOneof("kind"):
            case "accept":
                self._accept(self.staged[commit.accept.session])
            case "discard":
                self.accepted = ()
            case "seal" if commit.seal.next_step > len(self.steps):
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
