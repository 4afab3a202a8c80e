from itertools import count, islice

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rainband import RunSpec
from rainband.job.plan import Plan

seeded = settings(derandomize=True, deadline=None)


def plan_of(samples, eval_samples=0, **keys):
    return Plan(RunSpec(model="model.py", **keys), samples, eval_samples)


def groups(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def steps_by_hand(samples, batch_size, workers, drop_last, epochs, max_steps):
    """Each step as a list of (epoch, sample positions), one for each of its batches."""
    batches = groups(list(range(samples)), batch_size)
    if drop_last:
        batches = [batch for batch in batches if len(batch) == batch_size]
    steps = (
        [(epoch, batch) for batch in step]
        for epoch in (range(epochs) if epochs else count() if max_steps else [0])
        for step in groups(batches, workers)
    )
    return list(islice(steps, max_steps))


recipes = st.fixed_dictionaries(
    {
        "samples": st.integers(1, 60),
        "batch_size": st.integers(1, 9),
        "workers": st.integers(1, 5),
        "drop_last": st.booleans(),
        "epochs": st.none() | st.integers(1, 3),
        "max_steps": st.none() | st.integers(1, 30),
    }
)


@seeded
@given(recipes, st.integers(1, 4))
def test_the_plan_is_what_nested_loops_would_do(recipe, window):
    assume(not recipe["drop_last"] or recipe["samples"] >= recipe["batch_size"])
    plan, expected = plan_of(**recipe), steps_by_hand(**recipe)
    steps = [list(plan.batches_of(step)) for step in range(plan.total_steps)]
    found = [[(plan.epoch_of(b), list(plan.positions(b))) for b in step] for step in steps]
    assert found == expected
    assert [batch for step in steps for batch in step] == list(range(plan.total_batches))
    for step, batches in enumerate(steps):
        assert {plan.step_of(batch) for batch in batches} == {step}
        ahead = [batch for later in steps[step : step + window] for batch in later]
        assert list(plan.batches_of(step, window)) == ahead
    assert not plan.batches_of(plan.total_steps)


@seeded
@given(st.integers(0, 50), st.integers(1, 9))
def test_evaluation_counts_each_sample_once_even_with_drop_last(samples, batch_size):
    plan = plan_of(10, samples, batch_size=batch_size, drop_last=True)
    batches = [list(plan.eval_positions(batch)) for batch in range(plan.eval_batches)]
    assert batches == groups(list(range(samples)), batch_size)


@pytest.mark.parametrize(
    ("mode", "how"),
    [
        ("synchronous", "synchronous"),
        ({"type": "synchronous", "sync_freq": 0}, "downpour, damping auto"),
        ({"type": "synchronous", "sync_freq": 3}, "replicas averaged every 30 steps"),
        ("averaging", "replicas averaged every 5 steps"),
        ({"type": "averaging", "sync_freq": 99}, "replicas averaged every 10 steps"),
        ({"type": "averaging", "sync_freq": 1}, "replicas averaged every 1 step"),
        ("elastic", "elastic, alpha 0.9 / live workers, an exchange every 8 batches"),
        (
            {"type": "elastic", "alpha": 0.3, "sync_freq": 99},
            "elastic, alpha 0.3, an exchange every 10 batches",
        ),
    ],
)
def test_the_description_gives_the_values_that_were_chosen(mode, how):
    plan = plan_of(80, batch_size=4, workers=2, epochs=200, mode=mode)
    assert plan.describe() == f"2,000 steps of 2 × 4 samples; {how}"


def test_a_single_step_is_described_in_the_singular():
    assert plan_of(8).describe() == "1 step of 1 × 64 samples; synchronous"


@pytest.mark.parametrize(
    ("flags", "code", "workers", "batches"),
    [
        ({"workers": 3}, {}, 3, 3),
        ({"workers": 3, "batches_per_step": 1}, {}, 3, 1),
        ({}, {"workers": 40}, 40, 40),
        ({"workers": 2}, {"workers": 40}, 2, 40),
        ({"workers": 2}, {"batches_per_step": 40}, 2, 40),
        ({}, {"workers": 2, "batches_per_step": 40}, 2, 40),
        ({"batches_per_step": 5}, {"workers": 40}, 40, 5),
    ],
)
def test_the_spec_changes_a_scripts_steps_only_by_batches_per_step(flags, code, workers, batches):
    plan = Plan(RunSpec(script="fit.py", batch_size=1, **flags).over(code), 120)
    assert (plan.spec.workers, plan.batches_per_step) == (workers, batches)
    assert (plan.total_steps, plan.batches_of(1)) == (120 // batches, range(batches, 2 * batches))
    assert plan.may_split_steps == (batches > 1)
