"""`diloco` under seeded schedules of faults. A shard's weights are the list of its outer steps."""

from collections import Counter, defaultdict
from functools import cached_property
from itertools import count

import pytest

from rainband.tensors import wire
from rainband.v1 import shard_pb2 as pb
from rainband_coordinator.decide.records import State
from rainband_ps.decide.streaming.fragment_ledger import FragmentLedger
from tests.simulation.nodes import SessionLost, Shard, Worker, is_last, results
from tests.simulation.test_promises import fired_in, samples_in
from tests.simulation.test_sick_workers import SEEDS, SLOW, Ward, paces, suspended
from tests.simulation.world import EVAL_BATCHES, World, make_spec

MODES = {
    "explicit": {"type": "diloco", "sync_freq": 3, "fragments": 3, "delay": 2},
    "automatic": {"type": "diloco"},
}
modes = pytest.mark.parametrize("mode", MODES)


class FragmentedShard(Shard):
    def __init__(self, world, assignment):
        self.waiting = defaultdict(tuple)
        super().__init__(world, assignment)

    def apply(self, commit, first):
        if commit.HasField("accept"):
            sequence, carried = self.staged[commit.accept.session]
            assert sequence == commit.accept.sequence
            for fragment, samples in enumerate(commit.accept.fragment_samples):
                assert samples == samples_in(self.world, carried.get(fragment, ()))
                self.waiting[fragment] += carried.get(fragment, ())
        elif commit.HasField("update"):
            step = tuple(
                (fragment, self.waiting.pop(fragment)) for fragment in commit.update.fragments
            )
            assert all(batches for _, batches in step), "an outer step on no push"
            self.history = (*self.history, step)
        else:
            super().apply(commit, first)
            return
        self.commit += 1


class StreamingWorker(Worker):
    """Its turns are all in the foreground, but like a real one it holds two leases at a time."""

    def _take_part(self, seat, placement):
        self.seat, self.placement, self.first = seat, placement, None
        self.first = yield from self._reach(0)
        self.session = self.first.leader.open(pb.Hello(seat=seat, worker=self.name), self.world.now)
        self.first.flush()
        self.sequences, self.unsent, self.landings = count(1), defaultdict(tuple), []
        work = yield from self._ask(pb.Turn(want=pb.WANT_WORK))
        while not is_last(work):
            if work.HasField("evaluate"):
                yield from self._take_time(work)
                work = yield from self._evaluate(work.evaluate)
            else:
                work = yield from self._stream(work)
        while True:
            yield from self._reach(0)

    def _stream(self, work):
        following = (
            (yield from self._ask(pb.Turn(want=pb.WANT_MORE))) if work.train.batches else None
        )
        self.world.fired["flush"] += not work.train.batches
        while True:
            push = yield from self._train_and_stage(work)
            if self.hands_in or self.leaves_its_loop:
                yield from self._turn(pb.Turn(push=push, hands_in=self.hands_in))
                self.unsent, self.landings = defaultdict(tuple), []
                return (yield from self._ask(pb.Turn(want=pb.WANT_WORK, stop=self.leaves_its_loop)))
            goes_on = bool(following and following.train.batches and not push.diverged)
            push.keep_leases, want = goes_on, pb.WANT_UNSPECIFIED if goes_on else pb.WANT_WORK
            answer = yield from self._turn(pb.Turn(push=push, want=want, lease_ahead=goes_on))
            yield from self._pull(answer)
            if answer.verdict != pb.VERDICT_ACCEPTED:
                self.unsent, self.landings = defaultdict(tuple), []
                return (
                    (yield from self._ask(pb.Turn(want=pb.WANT_WORK))) if goes_on else answer.work
                )
            if not goes_on:
                return answer.work
            self.world.fired["keep_leases"] += 1
            work, following = following, answer.work

    def _train_and_stage(self, work):
        began, everything = self.world.now, range(self.world.plan.mode.fragment_count)
        yield from self._take_time(work)
        yield from self._hang_if_sick()
        seconds = (self.world.now - began) or 0.01 * len(work.train.batches)
        for fragment in everything:
            self.unsent[fragment] += tuple(work.train.batches)
        self.world.trained.update(work.train.batches)
        self.hands_in = bool(self.assignment and self.assignment.hand_in)
        fragments = (
            everything if self.hands_in or self.leaves_its_loop else work.train.carry.fragments
        )
        yield from self._land(fragments)
        self.landings.append(work.train.carry)
        sequence, carried = next(self.sequences), {f: self.unsent.pop(f) for f in fragments}
        for index in reversed(range(len(self.placement.addresses))):
            (yield from self._reach(index)).staged[self.session] = sequence, carried
        return pb.Push(
            sequence=sequence,
            batches=results(work.train.batches),
            diverged=self._diverges(work.train.batches),
            compute_seconds=seconds,
            norm=1.0,
            parts=[pb.Part(name=wire.fragment(wire.CHANGE, each)) for each in fragments],
            transfer=pb.Transfer(model_seconds=self.world.random.random() / 10),
        )

    def _land(self, needed):
        while len(self.landings) > 1 or any(set(c.fragments) & set(needed) for c in self.landings):
            number = self.landings.pop(0).round
            while not self.first.leader.rounds.has_closed(self.session, number, self.world.now):
                self.first.flush()
                yield from self._reach(0)
            self.first.flush()
        if self.session not in self.first.leader.run.roster.members:
            raise SessionLost


class StreamingWorld(World):
    worker_kind, shard_kind = StreamingWorker, FragmentedShard

    @cached_property
    def trained(self):
        """How often each batch was."""
        return Counter()

    def _make_spec(self, mode, workers, shards):
        spec, _ = make_spec("elastic", workers, shards, self.ending == "early_stopping")
        spec = spec.replace({"mode": MODES[mode], "epochs": 5})
        return spec, spec.to_json()


def play(world, faults):
    world.history, world.position = world.play(faults)
    return world


def carried(world, history):
    """For each fragment, how often it has had each batch."""
    counts = [Counter() for _ in range(world.plan.mode.fragment_count)]
    for fragment, batches in (each for step in history for each in step):
        counts[fragment].update(batches)
    return counts


def check_counted_batches_are_whole(world):
    for history, _, position in world.checkpoints.values():
        if not position.reverted:
            whole = set.intersection(*map(set, carried(world, history)))
            settled = {*range(position.frontier), *position.settled}
            assert len(settled - whole) <= position.skipped, "a batch is missing from a fragment"
            assert position.skipped or position.samples == samples_in(world, settled)
            assert world.poisoned.isdisjoint(whole)


def check_completed(world):
    assert world.run.state == State.COMPLETED
    assert world.position.frontier == world.plan.total_batches
    assert bool(world.position.skipped) == (min(world.poisoned) < world.plan.total_batches)
    assert world.position.eval == {"id": (EVAL_BATCHES - 1) / 2}
    check_counted_batches_are_whole(world)


@modes
def test_every_fragment_gets_every_batch_whatever_dies(mode):
    worlds = [play(StreamingWorld(seed, mode), faults=seed % 12) for seed in range(72)]
    for world in worlds:
        check_completed(world)
    fired = fired_in(worlds)
    for event in ("kill_worker", "kill_server", "freeze", "hang_up", "keep_leases", "flush"):
        assert fired[event] >= 10, fired


@modes
def test_with_no_fault_each_gets_each_exactly_once(mode):
    for seed in range(20):
        world = StreamingWorld(seed, mode)
        world.poisoned = {world.plan.total_batches}
        for counts in carried(world, play(world, faults=0).history):
            assert counts == Counter(range(world.plan.total_batches))


def test_the_simulation_notices_a_batch_that_counts_too_soon(monkeypatch):
    apply = FragmentLedger.apply

    def at_the_first_fragment(self, fragments):
        for lease in self._leases:
            lease.unsent.clear()
        return apply(self, fragments)

    monkeypatch.setattr(FragmentLedger, "apply", at_the_first_fragment)
    with pytest.raises(AssertionError):
        check_completed(play(StreamingWorld(0, "explicit"), faults=0))


@modes
@pytest.mark.parametrize("ending", ["stop", "early_stopping"])
def test_a_run_that_ends_early_counts_only_whole_batches(mode, ending):
    worlds = [play(StreamingWorld(seed, mode, ending), faults=seed % 6) for seed in range(18)]
    for world in worlds:
        check_counted_batches_are_whole(world)
    assert sum(world.position.frontier < world.plan.total_batches for world in worlds) >= 3


class StreamingWard(Ward, StreamingWorld):
    pass


@paces
@pytest.mark.parametrize("sickness", ["nan", "hangs"])
def test_a_sick_worker_costs_no_batch(sickness, seconds):
    for seed in SEEDS[seconds]:
        world = play(StreamingWard(seed, "explicit").prepare(seconds, sickness, 1), faults=0)
        check_completed(world)
        assert suspended(world) <= {node.name for node in world.sick}


@modes
def test_slow_steps_alone_bench_and_kill_nobody(mode):
    for seed in SEEDS[SLOW]:
        world = play(StreamingWard(seed, mode).prepare(SLOW, None, 1), faults=0)
        assert not world.notices
        check_completed(world)
