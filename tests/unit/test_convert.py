"""`rainband convert`."""

import json
import re

import pytest
import yaml

from rainband import RunSpec
from rainband.cli import main

CAFFE = """
net: "a, b: {c}.prototxt"  # the network: 0,5 of it
test_state { stage: "one" }  test_state: { stage: 'two' }
net_param { layer { type: "ReLU" top: "x" } }
test_iter: 50
test_iter: 7
test_interval: 200
base_lr: 2e-2
momentum: 0.8
weight_decay: 0.001
lr_policy: "multistep"
gamma: 0.5
power: 3
stepvalue: [300, 600]
max_iter: 1000
snapshot: 250
clip_gradients: 4
random_seed: 11
iter_size: 2
solver_mode: GPU
"""


@pytest.fixture
def convert(tmp_path, capsys):
    def convert(name, content, *flags, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode(encoding))
        with pytest.raises(SystemExit) as exit_:
            main(["convert", str(tmp_path / name), *flags])
        out, err = capsys.readouterr()
        assert (exit_.value.code, bool(out)) in ((0, True), (2, False))
        return yaml.safe_load(out), err

    return convert


def left_out(remarks):
    return {name for names in re.findall(r"left out (.*?):", remarks) for name in names.split(", ")}


@pytest.mark.parametrize(("name", "encoding"), [("s.prototxt", "utf-8"), ("s.txt", "utf-16")])
def test_a_caffe_solver_becomes_a_spec_and_all_else_is_named(convert, name, encoding):
    keys, remarks = convert(name, CAFFE.replace("\n", "\r\n"), "--model", "m.py", encoding=encoding)
    solver = {"type": "sgd", "lr": 0.02, "momentum": 0.8, "weight_decay": 0.001, "clip_norm": 2}
    assert keys == {
        "model": "m.py",
        "solver": solver | {"lr_policy": "multistep", "gamma": 0.5, "step_values": [300, 600]},
        "max_steps": 1000,
        "eval": {"interval": 200, "batches": 50},
        "checkpoint": {"interval": 250},
        "seed": 11,
    }
    assert [RunSpec(**keys).solver.rate_factor(t, 1000) for t in (0, 500, 999)] == [1, 0.5, 0.25]
    assert left_out(remarks) == {
        "net",
        "test_state",
        "net_param",
        "power",
        "iter_size",
        "solver_mode",
    }
    assert re.findall(r"approximated (\w+)", remarks) == ["momentum", "test_iter"]


@pytest.mark.parametrize(
    ("text", "solver"),
    [
        ("random_seed: -1 clip_gradients: -1 snapshot: 0", {"type": "sgd", "momentum": 0}),
        ("solver_type: NESTEROV momentum: 0.7", {"type": "nesterov", "momentum": 0.7}),
        ('type: "Nesterov"', {"type": "sgd", "momentum": 0}),
        ('type: "Adam" momentum: 0.8', {"type": "adam", "betas": [0.8, 0.999], "eps": 1e-8}),
        (
            'type: "AdaDelta" momentum: 0.9 delta: 1e-6',
            {"type": "adadelta", "decay": 0.9, "eps": 1e-6},
        ),
        ('type: "RMSProp" momentum: 0', {"type": "rmsprop", "decay": 0.99, "eps": 1e-8}),
        ("solver_type: 2", {"type": "adagrad", "eps": 1e-8}),
        ('regularization_type: "L1" weight_decay: 1', {"type": "sgd", "momentum": 0}),
    ],
)
def test_each_caffe_solver_gets_caffes_defaults(convert, text, solver):
    keys, _ = convert("s.prototxt", f"base_lr: 0.5 {text}")
    assert keys == {"solver": solver | {"lr": 0.5, "lr_policy": "fixed"}}


@pytest.mark.parametrize(
    ("content", "mode", "dropped"),
    [
        ({"type": "ELASTIC", "alpha": 0.3, "syncFreq": 10}, ("elastic", 0.3, 10), set()),
        ({"Mode": {"TYPE": "elastic", "syncfreq": "4", "damping": 1}}, ("elastic", 4), {"damping"}),
        ({"optimizer": {"mode": "DOWNPOUR", "logLevel": 2}}, ("downpour",), {"logLevel"}),
        ("type: DOWNPOUR\nsyncFreq: 3\ndamping: 0.1", ("downpour",), {"syncFreq", "damping"}),
        ({"syncFreq": 2, "alpha": 0}, ("synchronous", 2), {"alpha"}),
    ],
)
def test_a_sas_mode(convert, content, mode, dropped):
    keys, remarks = convert("mode.yaml", content)
    assert (list(keys), tuple(keys["mode"].values()), left_out(remarks)) == (
        ["mode"],
        mode,
        dropped,
    )


def test_a_deeplearning4j_master_keeps_its_own_defaults(convert):
    given = {
        "numWorkers": 3,
        "prefetchNumBatches": 0,
        "repartition": "Always",
        "storageLevel": None,
    }
    keys, remarks = convert("master.json", given)
    mode = {"type": "averaging", "sync_freq": 5, "save_updater": False}
    assert keys == {"mode": mode, "workers": 3, "batch_size": 16, "prefetch": 0}
    assert left_out(remarks) == {"repartition", "storageLevel"}
    keys, remarks = convert("master.yaml", "---\naveragingFrequency: 2\nnumWorkers: null\n")
    assert (keys["mode"]["sync_freq"], left_out(remarks)) == (2, {"numWorkers"})
    assert convert("master.json", {"saveUpdater": True})[0]["mode"]["save_updater"] is True


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "s.prototxt",
            "base_lr: 1\nmomentum: 0,9",
            "line 2: momentum is 0,9; a number takes a point",
        ),
        ("s.prototxt", "base_lr: 1\nbase_lr: 2", 'multiple "base_lr" fields'),
        ("s.prototxt", "base_lr: fast", "not a valid Caffe solver"),
        ("s.prototxt", 'name: "LeNet" layer { }', "not a network"),
        ("s.prototxt", 'base_lr: 1 lr_policy: "plateau"', 'solver.lr_policy is "plateau"'),
        ("s.prototxt", 'base_lr: 1 lr_policy: "step" gamma: 0.1', "solver.step_size is missing"),
        ("m.json", '{"type": "ELASTIC", "alpha": 3}', "mode.alpha is 3"),
        ("m.json", '{"syncFreq": 1, "syncfreq": 2}', "given twice"),
        ("s.prototxt", "base_lr: 1 iter_size: 0", "iter_size is 0"),
        ("m.json", '{"algorithm": {"method": "newton"}}', 'method is "newton"'),
        ("m.json", '{"maxEpochs": 1, "regl2": "0,1"}', "not a decimal comma"),
        ("m.json", '{"colour": "red"}', "this is not a SAS mode"),
        ("m.json", "", "this is not a SAS mode"),
    ],
)
def test_a_mistake_is_named_with_its_file(convert, name, text, message):
    keys, error = convert(name, text)
    assert keys is None
    assert f"{name}: " in error
    assert message in error


@pytest.mark.parametrize("name", ["solver.prototxt", "mode.json"])
def test_an_empty_file_is_called_empty(convert, name):
    assert f"{name}: the file is empty" in convert(name, "\n")[1]


@pytest.mark.parametrize(("passes", "norm", "dropped"), [(1, 10, set()), (4, 2.5, {"iter_size"})])
def test_caffe_clips_the_sum_of_its_passes(convert, passes, norm, dropped):
    keys, remarks = convert("s.prototxt", f"base_lr: 1 clip_gradients: 10 iter_size: {passes}")
    assert (keys["solver"]["clip_norm"], left_out(remarks)) == (norm, dropped)


def test_a_shared_training_master_is_not_averaging(convert):
    given = {"numWorkers": 6, "batchSizePerWorker": 8, "workerPrefetchBatches": 3}
    keys, remarks = convert("m.json", given | {"threshold": 1e-3, "voidConfiguration": {}})
    assert keys == {"mode": {"type": "downpour"}, "workers": 6, "batch_size": 8, "prefetch": 3}
    assert left_out(remarks) == {"threshold", "voidConfiguration"}
    assert "approximated SharedTrainingMaster" in remarks


@pytest.mark.parametrize("wrap", [dict, lambda block: {"Optimizer": block}], ids=["bare", "inside"])
def test_a_sas_optimizer_needs_no_mode(convert, wrap):
    algorithm = {"method": "MOMENTUM", "learningrate": 0.2, "momentum": 0.7, "gamma": 0.1}
    block = {"mini_batch_size": 24, "maxEpochs": 7, "seed": 5.0, "regL2": 1e-4, "regL1": 1e-6}
    keys, remarks = convert("o.json", wrap(block | {"algorithm": algorithm, "dropout": 0}))
    solver = {"type": "sgd", "lr": 0.2, "momentum": 0.7, "weight_decay": 1e-4, "lr_policy": "fixed"}
    sizes = {"batch_size": 24, "epochs": 7, "seed": 5}
    assert keys == {"mode": {"type": "synchronous"}, "solver": solver, **sizes}
    assert left_out(remarks) == {"gamma", "regL1", "dropout"}
    assert re.findall(r"approximated (\w+)", remarks) == ["regL2", "miniBatchSize"]
    assert "regL1: add the penalty" in remarks


@pytest.mark.parametrize(
    ("algorithm", "solver", "remark"),
    [
        ("ADAM", {"type": "adam", "betas": [0.9, 0.999], "lr_policy": "fixed"}, ""),
        ({"clipGradMax": 5, "clipGradMin": -5}, {"clip_value": 5, "lr_policy": "fixed"}, ""),
        ({"clipGradMax": 5}, {"lr_policy": "fixed"}, "left out clipGradMax"),
        ({"learningRatePolicy": "POLY"}, {"lr_policy": "poly", "power": 0.75}, "approximated"),
        ({"learningRatePolicy": "step", "stepSize": 3}, {}, "gamma: 0.1, step_size: 3 × N"),
        ({"learningRatePolicy": "multistep", "steps": [2, 4]}, {}, "step_values: [2, 4] × N"),
        ({"learningRatePolicy": "inv", "gamma": 2}, {}, "gamma: 2 ÷ N, power: 0.75"),
    ],
)
def test_a_sas_algorithm_never_takes_epochs_for_steps(convert, algorithm, solver, remark):
    keys, remarks = convert("o.json", {"algorithm": algorithm})
    assert keys["solver"] == {"type": "sgd", "lr": 0.001} | solver
    assert remark in remarks


def test_what_sas_leaves_to_the_clock_or_to_lbfgs_is_left_out(convert):
    block = {"algorithm": {"method": "lbfgs"}, "seed": 0, "totalMiniBatchSize": 96}
    keys, remarks = convert("o.json", block | {"miniBatchSize": 1, "mode": {"type": "downpour"}})
    assert keys == {"mode": {"type": "downpour"}, "batch_size": 96}
    assert left_out(remarks) == {"algorithm", "seed", "miniBatchSize"}
