"""Fair share and priority, on a cluster whose trainers do at once what they are told."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband_coordinator.decide import seating
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Node, Pool
from rainband_coordinator.decide.scheduler import share_workers, suits
from rainband_coordinator.decide.staffing import HAND_OVER_SECONDS, staff
from tests.unit.test_cluster import make_run


def make_nodes(cpus, gpus=0):
    devices = ["cpu"] * cpus + ["cuda:0"] * gpus
    return {f"w{n}": Node(f"w{n}", f"w{n}", True, device=d) for n, d in enumerate(devices)}


def settle(lives, nodes):
    for _ in range(10):
        for life in lives:
            life.dirty = False
        staff(lives, nodes, now=0)
        for life in lives:
            assert len(life.run.seats) <= life.run.spec.workers
            for number in life.run.seats.keys() - life.run.staying:
                seating.trainer_ended(life, number, None, now=0)
        if not any(life.dirty for life in lives):
            return
    pytest.fail("workers go on changing hands")


@pytest.mark.parametrize(
    ("wants", "shares"),
    [
        ([(4, 1, 0)], [4]),
        ([(4, 1, 0), (4, 1, 0)], [2, 2]),
        ([(1, 1, 0), (9, 1, 0)], [1, 3]),
        ([(4, 1, 0)] * 3, [2, 1, 1]),
        ([(4, 1, 0)] * 5, [1, 1, 1, 1, 0]),
        ([(4, 3, 0), (4, 1, 0)], [3, 1]),
        ([(4, 3, 0), (4, 2, 0), (1, 1, 0)], [3, 0, 1]),
        ([(8, 5, 0), (2, 1, 0)], [0, 2]),
        ([(4, 1, 0), (3, 1, 1)], [1, 3]),
        ([(4, 2, -1), (3, 1, 0)], [0, 3]),
    ],
)
def test_shares_of_four_workers(wants, shares):
    runs = [
        make_run(str(n), workers=most, min_workers=least, priority=priority)
        for n, (most, least, priority) in enumerate(wants)
    ]
    assert list(share_workers(runs, workers=4, gpus=0).values()) == shares


@pytest.mark.parametrize(
    ("wants", "shares"),
    [
        ([("ada", 6, 1, 0)] * 3 + [("bo", 6, 1, 0)], [1, 1, 1, 3]),
        ([("ada", 6, 1, 9), ("bo", 6, 1, 0)], [3, 3]),
        ([("ada", 6, 1, 0), ("ada", 6, 1, 1), ("bo", 6, 1, -1)], [0, 3, 3]),
        ([("ada", 1, 1, 0), ("bo", 6, 1, 0), ("bo", 6, 1, 0)], [1, 3, 2]),
        ([("ada", 6, 4, 0), ("bo", 6, 1, 0), ("cy", 6, 2, 0)], [4, 2, 0]),
        ([("ada", 6, 3, 0), ("ada", 6, 3, 0), ("bo", 6, 1, 0)], [3, 0, 3]),
    ],
)
def test_six_workers_are_shared_among_users_first(wants, shares):
    """Each run comes when the earlier ones have settled, and so must take workers from them."""
    lives, nodes = [], make_nodes(6)
    for number, (owner, most, least, priority) in enumerate(wants):
        run = make_run(str(number), workers=most, min_workers=least, priority=priority)
        lives.append(Lifecycle(run.model_copy(update={"owner": owner})))
        settle(lives, nodes)
    assert [len(life.run.seats) for life in lives] == shares


WANTS = st.tuples(
    st.integers(1, 4), st.integers(0, 4), st.integers(0, 1), st.sampled_from([None, 1])
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 5), st.integers(0, 3), st.lists(WANTS | st.none(), max_size=8))
def test_as_runs_come_and_go_each_gets_its_share_of_workers_that_suit_it(cpus, gpus, arrivals):
    nodes, lives = make_nodes(cpus, gpus), []
    for number, wants in enumerate(arrivals):
        if wants is None:
            del lives[:1]
        else:
            least, more, priority, gpu = wants
            keys = {"min_workers": least, "priority": priority, "gpus_per_worker": gpu}
            lives.append(Lifecycle(make_run(str(number), workers=least + more, **keys)))
        settle(lives, nodes)
        runs = [life.run for life in lives]
        shares = share_workers(runs, cpus + gpus, gpus)
        seated = [seat.node for run in runs for seat in run.seats.values()]
        assert len(seated) == len(set(seated))
        for run in runs:
            assert len(run.seats) >= shares[run.id]
            assert all(suits(nodes[seat.node], run) for seat in run.seats.values())
            assert bool(run.reason) == (len(run.seats) < run.spec.min_workers)


def test_a_trainer_that_will_not_leave_loses_its_seat_in_the_end():
    nodes, lives = make_nodes(1), [Lifecycle(make_run("stuck"))]
    staff(lives, nodes, now=0)
    lives.append(Lifecycle(make_run("urgent", priority=1)))
    for now, holder in ((1, 0), (HAND_OVER_SECONDS, 0), (HAND_OVER_SECONDS + 2, 1)):
        staff(lives, nodes, now)
        assert [len(life.run.seats) for life in lives].index(1) == holder


def test_a_sweeps_runs_never_hold_more_than_its_pool():
    nodes, lives = make_nodes(8), []
    for number, holdings in enumerate([[3], [2, 1], [1, 1, 1], [1, 1, 1, 0]]):
        lives.append(Lifecycle(make_run(str(number), workers=4)))
        lives[-1].run.pool = Pool(sweep_id="s", trial=number, size=3)
        staff(lives, nodes, now=0)
        assert sum(len(life.run.seats) for life in lives) == 3
        settle(lives, nodes)
        assert [len(life.run.seats) for life in lives] == holdings
