"""How `diloco` cuts the weights, shares out its rounds, and chooses its automatic values."""

from itertools import pairwise

import pytest

from rainband.job.blueprint import TensorSpec
from rainband.job.plan import Plan
from rainband.spec import Diloco, RunSpec
from rainband.tensors.layout import TENSOR_ALIGNMENT, Layout
from rainband.v1.shard_pb2 import BatchResult, Push, Transfer
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.streaming.schedule import LEAST_GRACE_SECONDS, Schedule
from rainband_ps.decide.streaming.tuner import Tuner


@pytest.mark.parametrize("count", [1, 3, 8, 64])
def test_fragments_are_equal_and_cover_a_shard_once(count):
    layout = Layout([TensorSpec("a", "F32", (1000, 9)), TensorSpec("b", "BF16", (777,))])
    shard = layout.shard(1, 2)
    fragments = layout.fragments(shard, count)
    assert fragments[0].start == shard.start
    assert all(one.start + one.size == other.start for one, other in pairwise(fragments))
    sizes = [fragment.size for fragment in fragments]
    assert sum(sizes) == shard.size
    assert max(sizes) - min(sizes) <= TENSOR_ALIGNMENT
    values = [sum(piece.count for piece in span.pieces) for span in (shard, *fragments)]
    assert values[0] == sum(values[1:])


class Team:
    """Workers 1, 2 and 3, with rounds of 4 steps."""

    def __init__(self, lanes=(1, 1, 1)):
        mode = Diloco(sync_freq=8, fragments=2)
        plan = Plan(RunSpec(model="m.py", mode=mode, workers=sum(lanes), batch_size=1), 6_000)
        self.window, self.ledger = range(plan.total_batches), Ledger(plan.total_batches)
        self.rounds = Schedule(plan, self.ledger, Tuner(mode, plan.total_steps), 2)
        for session, count in enumerate(lanes, 1):
            self.rounds.add(session, count)

    def lease(self, session, now=0.0):
        work = self.rounds.lease(session, self.window, (), now, ahead=True)
        self.ledger.lease(session, work.batches)
        return work

    def train(self, session, seconds_a_batch, now=0.0, work=None):
        work = work or self.lease(session, now)
        self.ledger.settle(work.batches)
        seconds = seconds_a_batch * len(work.batches)
        push = Push(
            batches=[BatchResult(batch=batch) for batch in work.batches], compute_seconds=seconds
        )
        self.rounds.hand_in(session, push, now)
        return work

    def closed(self, now):
        return list(self.rounds.due(now))


def test_fast_workers_train_more_so_that_all_keep_in_step():
    team, costs, spent = Team(), {1: 0.1, 2: 0.1, 3: 0.3}, dict.fromkeys((1, 2, 3), 0.0)
    for number in range(40):
        shares = {session: team.train(session, cost) for session, cost in costs.items()}
        assert team.closed(0.0) == [[number % 2]]
        for session, work in shares.items():
            spent[session] += costs[session] * len(work.batches)
        if number >= 4:
            assert sum(len(work.batches) for work in shares.values()) == 12
            assert max(spent.values()) - min(spent.values()) < costs[3] + 1e-6
            assert len(shares[3].batches) < len(shares[1].batches)


@pytest.mark.parametrize("slowest", [0.1, 0.25])
def test_a_group_gets_whole_multiples_of_its_lanes(slowest):
    team, lanes, turn = Team((2, 3, 4)), {1: 2, 2: 3, 3: 4}, {1: 0.1, 2: slowest, 3: 0.1}
    spent = dict.fromkeys(lanes, 0.0)
    for number in range(30):
        sizes = {s: len(team.train(s, turn[s] / lanes[s]).batches) for s in lanes}
        team.closed(0.0)
        assert all(sizes[s] % lanes[s] == 0 for s in lanes)
        assert number or sizes == {1: 8, 2: 12, 3: 16}
        for s in lanes:
            spent[s] += turn[s] * sizes[s] / lanes[s]
    assert max(spent.values()) - min(spent.values()) < 2 * slowest


def test_a_worker_that_is_late_holds_up_one_round_and_no_more():
    team = Team()
    late = team.lease(3)
    for session in (1, 2):
        team.train(session, 0.1, now=1.0)
    assert team.closed(1.0 + LEAST_GRACE_SECONDS - 0.1) == []
    assert team.closed(1.0 + LEAST_GRACE_SECONDS + 0.1) == [[0]]

    assert sum(len(team.train(session, 0.1, now=4.0).batches) for session in (1, 2)) == 12
    assert team.closed(4.0) == [[1]]

    team.train(3, 0.1, now=5.0, work=late)
    assert team.lease(3, now=5.0).carry.fragments == [0, 1], "it makes up for the round it missed"
    for session in (1, 2):
        team.train(session, 0.1, now=6.0)
    assert team.closed(6.0) == [[0]], "and is not waited for until it has been on time"


def tuned(round_trip, model_seconds, step_seconds, total_steps=100_000, **keys):
    tuner = Tuner(Diloco(**keys), total_steps)
    tuner.hear(Transfer(round_trip_seconds=round_trip, model_seconds=model_seconds))
    for _ in range(8):
        tuner.adapt(step_seconds, now=0.0)
    return tuner


@pytest.mark.parametrize(
    ("link", "keys", "period", "turns"),
    [
        ((0.0, 0.001, 0.1), {}, 8, 8),
        ((0.0, 3.2, 0.125), {}, 32, 8),
        ((0.1, 3.2, 0.125), {}, 40, 8),
        ((0.5, 2.0, 0.125), {}, 40, 4),
        ((0.0, 3.2, 0.125), {"fragments": 1}, 128, 1),
        ((0.0, 3.2, 0.125), {"sync_freq": 10}, 10, 8),
        ((0.0, 3.2, 0.125), {"total_steps": 200}, 20, 8),
        ((0.0, 0.001, 0.1), {"delay": 20}, 21, 8),
    ],
)
def test_the_period_is_the_shortest_that_hides_the_transfers(link, keys, period, turns):
    tuner = tuned(*link, **keys)
    assert (tuner.period, tuner.turns) == (period, turns)
    rounds = [tuner.next_round() for _ in range(turns)]
    assert sum(steps for _, steps in rounds) == period
    assert sorted(f for each, _ in rounds for f in each) == list(range(keys.get("fragments", 8)))


def test_it_follows_a_link_that_changes_and_says_so_now_and_then():
    tuner = tuned(0.0, 3.2, 0.125)
    assert "8 fragments every 32 steps" in tuner.choice
    for _ in range(3):
        tuner.hear(Transfer(round_trip_seconds=0.0, model_seconds=6.4))
    tuner.adapt(0.125, now=1.0)
    assert tuner.period == 64
    assert "every 32 steps" in tuner.choice
    tuner.adapt(0.125, now=60.0)
    assert "every 64 steps" in tuner.choice


def test_it_names_the_period_that_a_slow_link_would_need():
    assert "mode.sync_freq of 32" in tuned(0.0, 3.2, 0.125, sync_freq=10).choice
    assert not tuned(0.0, 3.2, 0.125, sync_freq=10, fragments=2, delay=1).choice
