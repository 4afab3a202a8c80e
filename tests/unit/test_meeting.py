"""Shard 0's rules for a torchrun script's collectives, with sessions that are lost at random."""

import random
from collections import Counter, deque

import pytest

from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.meeting import DEADLOCK_SECONDS, Meeting

GROUPS = {"all": (0, 1, 2), "pair": (0, 2), "other pair": (1, 2)}


def channel(name, count=0):
    return pb.Channel(name=name, ranks=GROUPS[name], count=count)


def call(name, count=0, signature="barrier", **fields):
    fields = {"signature": signature, "call": f"{signature}()", "timeout_seconds": 60} | fields
    return pb.Collective(channel=channel(name, count), **fields)


class Rank:
    """As `Link` is. A result is the number of the session that worked it out."""

    def __init__(self, number, program):
        self.number, self.to_call = number, deque(n for n in program if number in GROUPS[n])
        self.called, self.used, self.results = Counter(), Counter(), {}
        self.has_ended = self.is_in_session = False

    def held(self, name):
        count = self.used[name]
        while (name, count) in self.results:
            count += 1
        return count

    def open(self):
        return [(n, c) for n in self.called for c in range(self.used[n], self.called[n])]


class Schedule:
    """Each message is a function in its stream's queue, and a lost session drops them all."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        program = self.random.choices(list(GROUPS), k=12)
        self.ranks = [Rank(number, program) for number in range(3)]
        self.meeting, self.session, self.used = Meeting(3), 0, {}
        self.lose_session()

    def run(self):
        for turn in range(5000):
            if all(rank.has_ended for rank in self.ranks):
                return
            if turn < 400 and self.random.random() < 0.04:
                self.lose_session()
            elif self.random.random() < 0.3:
                self.advance(self.random.choice(self.ranks))
            elif busy := [queue for queue in self.streams.values() if queue]:
                self.random.choice(busy).popleft()()
            assert not self.meeting.dead_end(now=0)
        pytest.fail("the ranks are stuck")

    def post(self, stream, act):
        self.streams.setdefault(stream, deque()).append(act)

    def lose_session(self):
        self.streams, self.given = {}, Counter()
        self.session += 1
        if self.random.random() < 0.5:  # with its server
            self.meeting = Meeting(3)
        self.meeting.ended = {rank.number for rank in self.ranks if rank.has_ended}
        claims = {}
        for rank in (rank for rank in self.ranks if not rank.has_ended):
            rank.is_in_session = False
            claims[rank.number] = [channel(name, rank.held(name)) for name in rank.called]
        assert not self.meeting.absent(claims)
        for number, reply in self.meeting.resume(claims).items():
            self.post(("down", number), lambda n=number, r=reply: self.rejoin(self.ranks[n], r))

    def rejoin(self, rank, reply):
        self.use(rank, reply)
        rank.results, rank.is_in_session = {}, True
        for key in rank.open():
            self.send(rank, *key)

    def advance(self, rank):
        if rank.to_call and len(rank.open()) < 3:
            rank.called[name := rank.to_call.popleft()] += 1
            if rank.is_in_session:
                self.send(rank, name, rank.called[name] - 1)
        elif not (rank.to_call or rank.open() or rank.has_ended):
            rank.has_ended = True
            self.lose_session()

    def send(self, rank, name, count):
        def arrive():
            self.tell(self.meeting.announce(rank.number, call(name, count), now=0))
            self.given[name, count] += 1
            for member in GROUPS[name] if self.given[name, count] == len(GROUPS[name]) else ():
                stream = "results", member, self.random.randrange(2)  # from either shard
                self.post(stream, lambda m=member: self.receive(self.ranks[m], name, count))

        self.post(("up", rank.number), arrive)

    def receive(self, rank, name, count):
        rank.results[name, count] = self.session
        held = channel(name, rank.held(name))
        self.post(("held", rank.number), lambda: self.tell(self.meeting.hold(rank.number, held)))

    def tell(self, replies):
        for number, reply in replies.items():
            self.post(("down", number), lambda n=number, r=reply: self.use(self.ranks[n], r))

    def use(self, rank, reply):
        for settled in reply.settled:
            for count in range(rank.used[settled.name], settled.count):
                result = rank.results[key := (settled.name, count)]
                assert self.used.setdefault(key, result) == result
                for other in (self.ranks[member] for member in GROUPS[settled.name]):
                    assert other.held(settled.name) > count
                rank.used[settled.name] += 1


def test_all_ranks_use_the_same_result_of_each_collective_whatever_is_lost():
    sessions = 0
    for seed in range(50):
        (schedule := Schedule(seed)).run()
        assert len(schedule.used) == 12, seed
        sessions += len(set(schedule.used.values()))
    assert sessions > 100  # the faults did strike in the middle


@pytest.fixture
def meeting():
    (meeting := Meeting(3)).resume({0: [], 1: [], 2: []})
    return meeting


def test_a_wait_for_a_rank_that_has_ended_is_a_dead_end(meeting):
    meeting.announce(0, call("pair"), now=0)
    meeting.ended = {1}
    assert not meeting.dead_end(now=1)
    meeting.ended = {1, 2}
    assert meeting.dead_end(now=1).endswith("in barrier(), but the script has ended on rank 2")


@pytest.mark.parametrize("is_awaited", [True, False])
def test_ranks_that_block_in_different_channels_are_a_dead_end(meeting, is_awaited):
    meeting.announce(0, call("pair", signature="send", is_awaited=is_awaited), now=0)
    meeting.announce(2, call("all", signature="all_reduce", is_awaited=True), now=0)
    assert not meeting.dead_end(now=1000)  # rank 1 is still at work
    meeting.announce(1, call("all", signature="all_reduce", is_awaited=True), now=1000)
    assert not meeting.dead_end(now=1001)
    why = meeting.dead_end(now=1001 + DEADLOCK_SECONDS)
    assert ("rank 0 waits for rank 2 in send(), rank 1 waits" in why) == bool(why) == is_awaited


def test_different_calls_are_never_settled(meeting):
    meeting.announce(0, call("pair", signature="broadcast"), now=0)
    meeting.announce(2, call("pair"), now=0)
    assert not any(meeting.hold(rank, channel("pair", 1)) for rank in (0, 2))
    assert "rank 0 called broadcast in broadcast(), but rank 2 called" in meeting.dead_end(now=0)
