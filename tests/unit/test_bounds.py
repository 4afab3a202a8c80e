"""Numbers that are refused when they are submitted, and products that are cut down to size."""

import json

import pytest

from rainband import RunSpec, SpecError
from rainband.calls.submission import Submission
from rainband.errors import DataError, LimitError
from rainband.job.plan import Plan
from rainband.rpc.channels import MAX_MESSAGE_BYTES
from rainband.spec.limits import MAX_PERIOD
from rainband.spec.sweep import SweepSpec, trials
from rainband.v1.shard_pb2 import BatchResult, Push
from tests.support.commands import write_model

LARGEST = 2**63 - 1


@pytest.mark.parametrize(
    ("mode", "key", "allowed", "refused", "advice"),
    [
        ("sync", "threads", 65_536, 2**32, "at most 65536"),
        ("sync", "epochs", 10**12, LARGEST, "at most 1000000000000"),
        ("sync", "solver.lr", 3.4e38, 1e39, "at most 3.4e+38"),
        ("sync", "solver.weight_decay", 3.4e38, 1e39, "at most 3.4e+38"),
        ("sync", "solver.eps", 3.4e38, 1e39, "at most 3.4e+38"),
        ("averaging", "mode.outer_lr", 3.4e38, 1e39, "at most 3.4e+38"),
        ("elastic", "mode.alpha", 1e-308, 5e-324, "0, or at least 1e-308"),
    ],
)
def test_a_run_or_a_sweep_past_a_bound(tmp_path, mode, key, allowed, refused, advice):
    spec = RunSpec(model=write_model(tmp_path), mode=mode)
    Submission.prepare(spec.replace({key: allowed}))
    stored = spec.replace({key: refused})
    swept = sweep_of({key: [allowed, refused]}, mode=mode)
    for submit in (lambda: Submission.prepare(stored), swept.candidates):
        with pytest.raises(SpecError) as caught:
            submit()
        assert str(caught.value) == f"{key} is {refused}; it must be {advice}"


def sweep_of(space, strategy="grid", **base):
    """As the coordinator reads one that it has stored."""
    settings = {"space": space, "strategy": strategy, "trials": None if strategy == "grid" else 3}
    return SweepSpec.from_json(json.dumps({"model": "model.py", "sweep": settings} | base))


@pytest.mark.parametrize(
    ("ends", "advice"),
    [
        ({"low": 0, "high": 10**30}, "whole numbers of 64 bits"),
        ({"low": 1e300, "high": 1.000000000000001e300, "log": True}, "too close"),
    ],
)
def test_a_range_that_cannot_be_searched(ends, advice):
    assert sweep_of({"params.x": ends}, "random").candidates()
    stored = sweep_of({"params.x": ends}, "bayesian")
    with pytest.raises(SpecError, match=advice):
        stored.candidates()


def test_a_range_may_end_at_the_largest_whole_number():
    corners = sweep_of({"seed": {"low": 0, "high": LARGEST}}, "bayesian").candidates()
    assert [corner.spec.seed for corner in corners] == [0, LARGEST]


def test_a_grid_with_more_points_than_python_will_print():
    with pytest.raises(SpecError, match="the grid has over 9,223,372,036,854,775,807 points"):
        sweep_of({f"params.k{n}": [0] * 100 for n in range(2_200)})


def test_a_random_search_does_not_go_through_the_product_of_its_lists():
    space = {"mode": ["sync"] * 2_000, "solver": ["sgd"] * 2_000, "seed": [1, 2, 3]}
    assert len(sweep_of(space, "random").candidates()) == 3


def test_trials_that_are_too_large_together(monkeypatch):
    monkeypatch.setattr(trials, "MAX_TRIALS_BYTES", 25_000)
    assert sweep_of({"seed": [1, 2]}, params={"text": "x" * 10_000}).candidates()
    with pytest.raises(LimitError, match="over 25,000 bytes"):
        sweep_of({"seed": [1, 2, 3]}, params={"text": "x" * 10_000}).candidates()


@pytest.mark.parametrize("workers", [1, 3, 1024])
@pytest.mark.parametrize("samples", [65, 10**9, LARGEST])
def test_endless_epochs_have_batches_that_64_bits_can_number(workers, samples):
    spec = RunSpec(model="model.py", workers=workers, epochs=LARGEST)
    assert LARGEST - workers <= Plan(spec, samples).total_batches <= LARGEST
    assert Plan(spec.replace({"max_steps": 5}), samples).total_steps == 5


@pytest.mark.parametrize(
    ("mode", "key"),
    [(mode, "sync_freq") for mode in ("sync", "elastic", "averaging")] + [("downpour", "n_push")],
)
def test_the_results_of_the_longest_period_fit_in_a_message(mode, key):
    plan = Plan(RunSpec(model="model.py", mode={"type": mode, key: LARGEST}), 10**12)
    assert getattr(plan.mode, key) == MAX_PERIOD
    assert "900,000" in plan.describe()
    one = Push(batches=[BatchResult(batch=10**12, loss=1, weight=1, rate=1)])
    assert one.ByteSize() * MAX_PERIOD < MAX_MESSAGE_BYTES


@pytest.mark.parametrize("sizes", [(2**63, 0), (64, 2**63)])
def test_a_size_of_the_data_that_makes_no_plan(sizes):
    with pytest.raises(DataError, match="samples"):
        Plan(RunSpec(model="model.py"), *sizes)
