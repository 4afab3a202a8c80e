"""What the console works out before it draws: curves, axes, stays and passes."""

import asyncio
import math
import random
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.records import Point
from rainband.rpc import passes
from rainband_coordinator.console import timeline
from rainband_coordinator.console.charts import Axis
from rainband_coordinator.console.curves import MOST_STRETCHES, Curves
from rainband_coordinator.decide.records import Event
from rainband_coordinator.store.database.connection import Database
from rainband_coordinator.store.database.history import Stored


@pytest.fixture
def history():
    with closing(Database(":memory:")) as database:
        yield database.history


def train(history, steps, loss, pace=lambda step: step / 100):
    for step in steps:
        values = {"loss": loss(step), "samples": 64 * step, "seconds": pace(step)}
        history.add_point("run", Point("train", step, values))


def read(curves):
    return asyncio.run(curves.of("run"))


def test_a_short_run_is_drawn_exactly_but_for_what_is_not_finite(history):
    losses = [3.0, math.nan, 1.0, math.inf]
    train(history, range(1, 5), lambda step: losses[step - 1])
    assert read(Curves(history)) == {("train", "loss"): [(1, 3, 3, 3), (3, 1, 1, 1)]}


def test_a_long_run_keeps_its_extremes_its_evaluations_and_its_changes_of_speed(history):
    def pace(step):
        return step / 100 + max(step - 5_000, 0) / 100

    train(history, range(1, 10_001), lambda step: {777: 50.0, 9_001: -2.0}.get(step, 1.0), pace)
    history.add_point("run", Point("eval", 4_321, {"accuracy": 0.5}))
    series = read(Curves(history))
    loss, speed = series["train", "loss"], series["train", "throughput"]
    assert MOST_STRETCHES / 2 <= len(loss) <= MOST_STRETCHES
    assert (min(each.low for each in loss), max(each.high for each in loss)) == (-2, 50)
    assert loss[777 // 64].mean == (50 + 63) / 64
    assert series["eval", "accuracy"] == [(4_321, 0.5, 0.5, 0.5)]
    assert (speed[0].mean, speed[-1].mean) == pytest.approx((6_400, 3_200))


def test_remembered_curves_equal_fresh_ones_through_growth_late_points_and_rollbacks(history):
    rng, curves, step = random.Random(0), Curves(history), 0
    forget = history.on_change
    for _ in range(60):
        match rng.choice(["train", "train", "late", "roll back"]):
            case "train":
                first, step = step + 1, step + rng.randrange(1, 200)
                train(history, range(first, step + 1), lambda _: rng.random())
            case "late":
                history.add_point("run", Point("log", rng.randint(0, step), {"x": rng.random()}))
            case _:
                step = max(step - rng.randrange(150), 0)
                history.drop_points_after("run", step)
        assert read(curves) == read(Curves(history))
        history.on_change = forget


def test_more_readers_than_remembered_runs_all_finish(history):
    runs, curves = [str(number) for number in range(40)], Curves(history)
    for run in runs:
        history.add_point(run, Point("train", 20, {"loss": 1.0}))

    async def read_all():
        return await asyncio.wait_for(asyncio.gather(*map(curves.of, runs)), 60)

    assert asyncio.run(read_all()) == [{("train", "loss"): [(20, 1, 1, 1)]}] * 40


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2))
def test_an_axis_holds_any_finite_values_between_a_few_distinct_ticks(values):
    axis = Axis.around(min(values), max(values))
    assert all(-0.1 <= axis.place(value) <= 100.1 for value in values)
    assert 2 <= len({label for _, label in axis.labels}) == len(axis.ticks) <= 8


def test_stays_pair_each_departure_with_an_arrival():
    moves = [("joined", "a", ""), ("joined", "b", ""), ("left", "a", "lost"), ("joined", "a", "")]
    events = [
        Stored(n, 100.0 + n, Event("run", f"worker_{move}", why, node))
        for n, (move, node, why) in enumerate(moves)
    ]
    stay = timeline.Stay
    assert timeline.stays(events, 110) == {
        "a": [stay(0, 2, "lost"), stay(3, 10)],
        "b": [stay(1, 10)],
    }


def test_a_pass_serves_one_token_until_it_runs_out():
    link = passes.issue("token", 1_000)
    assert passes.is_valid(link, "token", 4_599)
    assert not passes.is_valid(link, "token", 4_600)
    assert not passes.is_valid(link, "another", 1_000)
    for forged in (f"9{link}", "", ".", "é.é"):
        assert not passes.is_valid(forged, "token", 1_000)
