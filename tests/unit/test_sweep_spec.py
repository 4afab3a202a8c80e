"""From a sweep file to its trials."""

import csv
import io
import math
import statistics

import pytest
import yaml

from rainband import RunSpec, SpecError, SweepInfo, Trial
from rainband.reports.sweep_report import trials_csv
from rainband.spec.sweep import Settings, SweepSpec, make_sweep
from rainband_coordinator.decide.records import Progress, State
from rainband_coordinator.decide.trials import Trial as StoredTrial
from rainband_coordinator.sweeps.choices import choose
from tests.support.pages import blocks, page


@pytest.fixture
def read(tmp_path):
    for name in ("model.py", "digits.py"):
        (tmp_path / name).touch()

    def read(text, encoding="utf-8", **keys):
        whole = text if "model:" in text else f"model: model.py\n{text}"
        (tmp_path / "sweep.yaml").write_bytes(whole.encode(encoding))
        spec = make_sweep(tmp_path / "sweep.yaml", keys)
        found = spec.candidates()
        assert SweepSpec.from_json(spec.to_json()).candidates() == found
        return found

    return read


def values(candidates):
    return [tuple(candidate.values.values()) for candidate in candidates]


def test_an_empty_file_is_called_empty(tmp_path):
    (tmp_path / "sweep.yaml").touch()
    with pytest.raises(SpecError, match=r"sweep\.yaml: the file is empty"):
        make_sweep(tmp_path / "sweep.yaml", {})


def test_the_trials_are_validated_once(tmp_path, monkeypatch):
    (tmp_path / "model.py").touch()
    spec = make_sweep({"model": tmp_path / "model.py", "sweep": {"space": {"seed": [1, 2]}}}, {})
    monkeypatch.delattr(SweepSpec, "candidate")
    assert values(spec.candidates()) == [(1,), (2,)]


def test_the_page_has_every_key_and_a_valid_example(read):
    assert all(f"| `sweep.{key}` |" in page("docs/sweeps.md") for key in Settings.model_fields)
    of_a_model, of_a_script, for_torchrun = blocks("docs/sweeps.md", "yaml")
    assert len(SweepSpec.from_dict(yaml.safe_load(for_torchrun)).candidates()) == 2
    found = read(of_a_model)
    assert len(found) == len(SweepSpec.from_dict(yaml.safe_load(of_a_script)).candidates()) == 8
    assert {getattr(each.spec.mode, "alpha", None) for each in found} == {None, 0.3}


def test_save_updater_is_swept_over_all_three_values(read):
    text = "mode: averaging\nsweep: {space: {mode.save_updater: [yes, false, LOCAL, true]}}"
    assert values(read(text)) == [(True,), (False,), ("local",)]


def test_keys_of_other_modes_and_solvers_are_dropped_and_equal_trials_merge(read):
    text = "sweep: {space: {mode: [async, ELASTIC, downpour], mode.alpha: [0.1, 0.2]}}"
    assert values(read(text)) == [("downpour",), ("elastic", 0.1), ("elastic", 0.2)]
    found = read("mode: {type: elastic, syncFreq: 8}\nsweep: {space: {mode: [elastic, sync]}}")
    assert [each.spec.mode.sync_freq for each in found] == [8, 1]
    found = read("solver: {momentum: 0.5}\nsweep: {space: {solver.type: [sgd, adam]}}")
    assert [each.spec.solver.momentum for each in found] == [0.5, None]


def test_a_file_reads_the_same_however_it_was_typed_and_saved(read):
    plain = read("sweep: {space: {solver.lr: [0.001, 0.1], params.Width: [8]}}")
    unusual = "SWEEP:\r\n Strategy: GRID\r\n Space:\r\n"
    unusual += "  Solver: {LR: [1e-3, '0.1']}\r\n  Params.Width: [8]"
    assert read(unusual, "utf-16") == plain


def test_flags_reach_the_run_and_the_sweep(read):
    keys = {"epochs": 7, "sweep.space.seed": [5], "sweep.pool_size": 3}
    [only] = read("sweep: {space: {seed: [1, 2]}}", **keys)
    assert len(read("sweep: {strategy: random, space: {seed: [1, 2]}}", **{"sweep.trials": 1})) == 1
    assert (only.spec.epochs, only.spec.seed) == (7, 5)
    with pytest.raises(SpecError, match="lr is swept"):
        read("sweep: {space: {solver.lr: [1, 2]}}", lr=3)


def test_random_trials_repeat_with_the_seed_and_have_their_keys_types(read):
    space = """{solver.lr: {low: 1e-4, high: 1, log: true}, mode.alpha: {low: 0, high: 1},
        params.depth: {low: 1, high: 3}, params.rate: {low: 0.0, high: 1}}"""
    text = f"mode: elastic\nsweep: {{strategy: random, trials: 200, space: {space}}}"
    rates, alphas, depths, shares = zip(*values(read(text)), strict=True)
    assert len(rates) == 200
    assert statistics.median(map(math.log10, rates)) == pytest.approx(-2, abs=0.4)
    assert (set(depths), len(set(alphas)) > 150, len(set(shares)) > 150) == ({1, 2, 3}, True, True)
    assert values(read(text)) != values(read(text, **{"sweep.seed": 1}))
    assert len(read("sweep: {strategy: random, trials: 9, space: {seed: [1, 2]}}")) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 2", "that key is missing"),
        ("sweep: {}", "sweep.space is required"),
        ("sweep: {stratgy: grid, space: {seed: [1]}}", "did you mean sweep.strategy"),
        ("sweep: {goal: {direction: up}, space: {seed: [1]}}", "sweep.goal.direction is"),
        ("sweep: {space: {solver.rl: [1]}}", "solver.rl is not a known key"),
        ("sweep: {space: {seed: [1], Seed: [2]}}", "sweep.space.seed is given twice"),
        ("sweep: {space: {seed: []}}", "it must be a list of values"),
        ("sweep: {space: {seed: 3}}", "it must be a list of values"),
        ("sweep: {space: {solver.lr: [0,1, 0,01]}}", "decimal comma"),
        ("sweep: {space: {solver.lr: [0,01]}}", "decimal comma"),
        ("sweep: {space: {solver.lr: [0,5, 1]}}", "decimal comma"),
        ("sweep: {space: {params.on: [yes, no]}}", "can be read in two ways"),
        ("sweep: {space: {model: [a.py]}}", "all trials share model"),
        ("sweep: {space: {workers: [1, 0]}}", "(in the trial with workers 0)"),
        ("sweep: {space: {mode.alpha: [0.1]}}", "does not apply to mode synchronous"),
        (
            "mode: {alpha: 1}\nsweep: {space: {mode: [sync, async]}}",
            "applies to none of the trials",
        ),
        ("sweep: {space: {seed: {low: 1, high: 2}}}", "a grid needs a list"),
        ("sweep: {trials: 2, space: {seed: [1]}}", "does not apply to strategy grid"),
        ("sweep: {strategy: random, space: {seed: [1]}}", "sweep.trials is missing"),
        ("sweep: {strategy: random, trials: 10001, space: {seed: [1]}}", "between 1 and 10000"),
        (f"sweep: {{space: {{seed: {[*range(101)]}, epochs: {[1] * 100}}}}}", "10,100 points"),
        (
            "sweep: {strategy: bayesian, trials: 2, space: {epochs: {low: 0, high: 9}}}",
            "epochs is 0",
        ),
        ("sweep: {strategy: random, trials: 2, space: {seed: {low: 2, high: 1}}}", "below high"),
        (
            "workers: 3\nmin_workers: 3\nsweep: {pool_size: 2, space: {seed: [1]}}",
            "sweep.pool_size",
        ),
    ],
)
def test_a_mistake_is_named_with_its_file(read, text, message):
    with pytest.raises(SpecError) as caught:
        read(text)
    assert message in str(caught.value)
    assert "sweep.yaml: " in str(caught.value)


def test_a_sweep_given_to_train_says_where_it_belongs():
    with pytest.raises(SpecError, match="start it with rainband sweep"):
        RunSpec(model="model.py", sweep={})


def search(strategy, seed, trials=30):
    """The least value found of Branin's function, whose minimum is 0.398."""
    space = {"params.x": {"low": -5.0, "high": 10}, "params.y": {"low": 0.0, "high": 15}}
    settings = {"strategy": strategy, "trials": trials, "seed": seed, "space": space}
    spec, done = SweepSpec.from_dict({"model": "-", "sweep": settings}), []
    chosen = (choose(spec, done, number) for number in range(1, trials + 1))
    for point, found, _ in spec.candidates() if strategy == "random" else chosen:
        x, y = found.values()
        loss = (y - 5.1 * x**2 / (4 * math.pi**2) + 5 * x / math.pi - 6) ** 2
        loss += 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10
        result = {"state": State.COMPLETED, "progress": Progress(loss=loss)}
        done.append(StoredTrial(number=len(done) + 1, point=point, values=found, **result))
    return min(trial.score("loss") for trial in done)


def test_bayesian_search_beats_random_searchs_median_on_branins_function():
    bayesian, random = ([search(way, seed) for seed in range(9)] for way in ("bayesian", "random"))
    print("medians:", statistics.median(bayesian), statistics.median(random))
    assert statistics.median(bayesian) < statistics.median(random)


def test_cells_stay_text_in_a_spreadsheet_and_numbers_stay_numbers():
    given = ["=1+1", "-x", "@a", "\tb", "007", "1e3", "1/2", 'naïve, "so"\n', -0.5, [1, 2], True]
    trials = [Trial(number=1, state="failed", values={"params.v": value}) for value in given]
    keys = dict.fromkeys(["id", "name", "state", "submitted_at", "maximizes", "counts", "best"])
    spec = {"sweep": {"space": {"params.v": given}}}
    data = trials_csv(SweepInfo(spec=spec, metric="=cmd()", trials=trials, **keys))
    rows = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))
    expected = [f"'{text}" for text in given[:7]] + [given[7], "-0.5", "[1, 2]", "true"]
    assert [row["params.v"] for row in rows] == expected
    assert "'=cmd()" in rows[0]
