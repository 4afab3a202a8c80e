"""The spec as built in Python: defaults, spellings, refusals, copies and round trips."""

import datetime
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.errors import SpecError
from rainband.spec import Averaging, Downpour, Elastic, RunSpec, Solver, Synchronous


def spec(**keys):
    return RunSpec(**{"model": "m.py", **keys})


def test_only_the_model_is_required():
    run = RunSpec(model=Path("m.py"))
    assert run.model == "m.py"
    assert run.mode == Synchronous(sync_freq=1, deterministic=False)
    assert (run.workers, run.min_workers, run.batch_size, run.seed) == (1, 1, 64, 0)
    assert (run.epochs, run.max_steps, run.shards, run.threads) == (None, None, None, None)
    assert (run.shuffle, run.drop_last) == (True, False)
    assert (run.eval.interval, run.eval.batches) == (100, 10)
    assert (run.checkpoint.interval, run.checkpoint.keep) == (None, 2)
    with pytest.raises(SpecError, match="model is required"):
        RunSpec()


@pytest.mark.parametrize(
    ("keys", "mode"),
    [
        ({"mode": "sync"}, Synchronous()),
        ({"mode": None}, Synchronous()),
        ({"mode": {"sync_freq": 0}}, Synchronous(sync_freq=0)),
        ({"deterministic": True}, Synchronous(deterministic=True)),
        ({"mode": "ASYNC"}, Downpour(n_push=1, n_fetch=1, max_staleness=None, damping="auto")),
        ({"mode": {"type": "async", "Damping": "None"}}, Downpour(damping="none")),
        ({"Mode": {"TYPE": "Elastic", "syncFreq": "8"}}, Elastic(alpha=0, sync_freq=8)),
        ({"mode": Elastic(alpha=0.3)}, Elastic(alpha=0.3)),
        ({"mode": "averaging"}, Averaging(sync_freq=5, outer_lr=1, outer_momentum=0)),
    ],
)
def test_spellings_of_a_mode(keys, mode):
    assert spec(**keys).mode == mode


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mode": "elastic", "mode.alpha": 1.5}, "mode.alpha is 1.5; it must be between 0 and 1"),
        ({"mode": "downpour", "mode.alpha": 1}, "to mode downpour; it applies to elastic"),
        ({"mode": "averaging", "mode.save_updater": 1}, "it must be true, false or local"),
        ({"mode": "downpor"}, "did you mean downpour?"),
        ({"mode": 3}, "mode is 3; it must be a mode's name"),
        ({"mode.sync_frq": 2}, "mode.sync_frq is not a known key; did you mean mode.sync_freq?"),
        ({"deterministic": True, "mode.sync_freq": 2}, "needs mode.sync_freq 1, not 2"),
        ({"wrokers": 2}, "wrokers is not a known key; did you mean workers?"),
        ({"lr": 0.1}, "did you mean solver.lr?"),
        ({"learning_rate": 0.1}, "did you mean solver.lr?"),
        ({"eval.zzz": 1}, "the keys here are interval and batches"),
        ({"eval": 5}, "eval is 5; it must be a mapping"),
        ({"workers": 1025}, "workers is 1025; it must be between 1 and 1024"),
        ({"workers": True}, "workers is true; it must be a whole number"),
        ({"workers": 2.5}, "workers is 2.5; it must be a whole number"),
        ({"workers": None}, "workers is empty; it must be a whole number"),
        ({"min_workers": 2}, "min_workers is 2; it must be at most workers, which is 1"),
        ({"shards": 0}, "shards is 0; it must be between 1 and 64"),
        ({"gpus_per_worker": -1}, "gpus_per_worker is -1; it must be auto, or a whole number"),
        ({"seed": 2**63}, "it must be at most 9223372036854775807"),
        ({"max_steps": 10**5000}, "max_steps is too long to show"),
        ({"shuffle": 2}, "shuffle is 2; it must be true or false"),
        ({"name": "a\nb"}, r'name is "a\nb"; it must be 1 to 200 printable characters'),
        ({"model": ""}, 'model is ""; it must be the path of a file'),
        ({"solver.lr": float("nan")}, "solver.lr is nan; it must be finite"),
        ({"solver.lr": 10**400}, "it must be finite"),
        ({"solver.lr": True}, "solver.lr is true; it must be a number"),
        ({"solver.lr": -1}, "solver.lr is -1; it must be at least 0"),
        ({"solver": "adm"}, "did you mean adam?"),
        ({"solver.momentum": 0.9}, "adam (the default); it applies to sgd, nesterov and rmsprop"),
        ({"solver": "sgd", "solver.momentum": 1}, "it must be at least 0 and below 1"),
        ({"solver": "nesterov", "solver.momentum": 0}, "it must be above 0 for nesterov"),
        ({"solver.betas": [0.9, 1]}, "solver.betas is [0.9, 1]; it must be two numbers"),
        ({"solver.power": 1}, "fixed (the default); it applies to inv and poly"),
        ({"solver.lr_policy": "exp"}, "solver.gamma is missing; solver.lr_policy exp needs it"),
        ({"solver.lr_policy": "exp", "solver.gamma": -1}, "it must be at least 0"),
        ({"solver.step_values": [5, -1]}, "it must be a list of steps"),
        ({"params": [1]}, "params is [1]; it must be a mapping"),
        ({"params.a": [1, float("inf")]}, "params.a[1] is inf; it must be finite"),
        ({"params.a": {1, 2}}, "params.a is {1, 2}; it must be text, a number"),
        ({"params.a": {1: "cat"}}, "params.a has the key 1; put it in quotes"),
        ({"params.a": "x" * 1_000_001}, "params is over 1 MB"),
        ({"workers.count": 2}, "workers is 1; it must be a mapping for workers.count to be set"),
        ({"solver..lr": 2}, '"solver..lr" is not a key'),
    ],
)
def test_a_mistake_gets_one_message(overrides, message):
    with pytest.raises(SpecError) as caught:
        spec().replace(overrides)
    assert len(caught.value.problems) == 1
    assert message in str(caught.value)


def test_all_mistakes_are_listed_by_key():
    with pytest.raises(SpecError) as caught:
        spec(workers=0, solver={"lr": "fast"}, checkpoint={"keep": 0})
    assert caught.value.problems == [
        ("workers", "workers is 0; it must be between 1 and 1024"),
        ("solver.lr", 'solver.lr is "fast"; it must be a number'),
        ("checkpoint.keep", "checkpoint.keep is 0; it must be at least 1"),
    ]


def test_a_section_built_alone_raises_the_same_error():
    with pytest.raises(SpecError, match=r"^mode\.alpha is 2; it must be between 0 and 1$"):
        Elastic(alpha=2)


def test_params_become_what_json_delivers_and_keep_their_case():
    given = {"Data": Path("/d"), "data": (1, 2), "day": datetime.date(2025, 3, 1), "n": "7"}
    assert spec(params=given).params == {
        "Data": "/d",
        "data": [1, 2],
        "day": "2025-03-01",
        "n": "7",
    }


def test_params_that_contain_themselves_are_refused():
    loop = {}
    loop["again"] = loop
    with pytest.raises(SpecError, match="params is nested over 24 levels deep"):
        spec(params=loop)


def test_replace_changes_only_what_it_names():
    before = spec(params={"net": {"width": 8, "depth": 2}}, solver={"type": "sgd", "lr": 1})
    after = before.replace({"Solver.LR": 0.1, "params.net.width": 16, "params": {"act": "relu"}})
    assert after.solver == Solver(type="sgd", lr=0.1)
    assert after.params == {"net": {"width": 16, "depth": 2}, "act": "relu"}
    assert before.params == {"net": {"width": 8, "depth": 2}}


def test_replace_with_a_built_section_replaces_all_of_it():
    before = spec(solver={"type": "sgd", "momentum": 0.9})
    assert before.replace({"solver": Solver(lr=0.1)}).solver == Solver(lr=0.1)


@pytest.mark.parametrize(
    ("keys", "own_optimizer", "own_scheduler", "refused"),
    [
        ({"type": "adam", "lr": 0.1, "clip_norm": 1}, True, False, ["solver.type", "solver.lr"]),
        ({"lr_policy": "poly", "power": 1}, False, True, ["solver.lr_policy", "solver.power"]),
    ],
)
def test_keys_that_the_model_file_overrides(keys, own_optimizer, own_scheduler, refused):
    solver = RunSpec.from_json(spec(solver=keys).to_json()).solver
    with pytest.raises(SpecError, match=r"the model file defines build_\w+; .* params") as caught:
        solver.check_overrides(own_optimizer, own_scheduler)
    assert [key for key, _ in caught.value.problems] == refused
    solver.check_overrides(not own_optimizer, not own_scheduler)


@pytest.mark.parametrize("own_optimizer", [False, True])
@pytest.mark.parametrize("own_scheduler", [False, True])
def test_defaults_suit_the_same_model_file(own_optimizer, own_scheduler):
    run = spec(solver={"clip_norm": 1, "warmup_steps": 5})
    full = run.with_defaults(own_optimizer, own_scheduler)
    full.solver.check_overrides(own_optimizer, own_scheduler)
    assert full.solver.lr == (None if own_optimizer else 0.001)
    assert full.solver.lr_policy == (None if own_scheduler else "fixed")
    assert (full.epochs, full.solver.clip_norm, full.solver.warmup_steps) == (1, 1, 5)
    assert full.solver.optimizer() == run.solver.optimizer()


def test_defaults_do_not_cut_a_run_of_max_steps_to_one_epoch():
    assert spec(max_steps=5000).with_defaults().epochs is None


TRICKY = ["no", "010", "1e-3", "0,5", "1.000", "1:30", "2025-03-01", "null", "<<", "", " a", "\x85"]
TEXT = st.sampled_from(TRICKY) | st.text(max_size=8)
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT
)
DATA = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(TEXT, v), max_leaves=8)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(TEXT, DATA, max_size=4))
def test_round_trips_are_lossless(params):
    run = spec(
        name="1e3",
        params=params,
        mode={"type": "downpour", "max_staleness": 0, "damping": "none"},
        seed=2**63 - 1,
        solver={"betas": [0.5, 0.9], "lr_policy": "multistep", "gamma": 1e-7, "step_values": 3},
    )
    # Compared as text, since True == 1 == 1.0 would hide a changed type.
    assert RunSpec.from_json(run.to_json()).to_json() == run.to_json()
    assert RunSpec.from_yaml(run.to_yaml()).to_json() == run.to_json()
    assert RunSpec(**run.to_dict()) == run
    assert run.to_dict() == json.loads(run.to_json())
    assert yaml.safe_load(run.to_yaml())["params"] == params


def test_the_spec_does_not_import_torch():
    check = "import sys, rainband.spec; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


def test_early_stopping_stays_off_through_every_round_trip():
    spec = RunSpec(model="model.py")
    copies = spec.replace({"seed": 1}), RunSpec.from_json(spec.to_json()), spec.with_defaults()
    assert [copy.early_stopping for copy in copies] == [None] * 3
    assert spec.replace({"early_stopping.patience": 5}).early_stopping.metric == "loss"


def test_the_codes_keys_fill_in_only_what_nobody_set():
    code = {"batch_size": 8, "epochs": 3, "seed": 5, "mode": {"type": "elastic", "alpha": 0.2}}
    sent = RunSpec.from_json(RunSpec(script="s.py", batch_size=64).to_submission())
    merged = sent.replace({"seed": 0}).over(code)
    assert (merged.batch_size, merged.epochs, merged.seed, merged.mode.alpha) == (64, 3, 0, 0.2)
    assert sent.replace({"mode": "synchronous"}).over(code).mode.type == "synchronous"
    assert merged.with_defaults().over({"shuffle": False}).shuffle
    assert sent.replace({"max_steps": 9}).over(code).epochs is None


def test_the_code_cannot_give_a_key_that_is_needed_before_it_runs():
    with pytest.raises(SpecError, match="project is needed before the code runs"):
        spec().over({"project": "."})
