"""The New Training form: what it offers, what it changes, and where it shows mistakes."""

import ast
from itertools import chain

import pytest

from rainband import RunSpec
from rainband.job.code_checks import Overrides
from rainband.spec.modes import MODES
from rainband.spec.unset import unset_keys
from rainband_coordinator.console.form import Form
from rainband_coordinator.decide.records import Origin, Run, to_remember
from rainband_coordinator.store.database.loading import load_run

SPEC = RunSpec(
    model="model.py",
    workers=4,
    mode={"type": "averaging", "sync_freq": 7},
    solver={"type": "sgd", "momentum": 0.9},
    params={"width": 8, "tag": "007", "flag": "no", "net": {"depth": [1, 2]}, "a.b": 1},
)
BOTH = "def build_model(): ...\ndef train_data(): ...\n"


def filled(form, **typed):
    """Every field as the page offers it, but for those that were typed in."""
    fields = [*form.basics, *chain(*form.groups.values(), *form.modes.values())]
    offered = {field.name: field.initial for field in fields} | {"other": form.other}
    return offered | {name.replace("__", "."): text for name, text in typed.items()}


def sent(spec=SPEC, **typed):
    form = Form(spec)
    changes, problems = form.read(filled(form, **typed))
    assert problems == []
    return spec.replace(changes)


def mistakes(spec=SPEC, overrides=None, **typed):
    form = Form(spec, overrides)
    given = filled(form, **typed)
    return form.place(form.read(given)[1], given)


def test_the_form_changes_only_what_was_changed():
    form = Form(SPEC)
    assert form.read(filled(form, name=" ", weights="", other="\r\n")) == ({}, [])
    spec = sent(
        name="007",
        workers="",
        solver__type="adam",
        solver__momentum="",
        solver__lr=" 1e-3 ",
        params__tag='"008"',
        params__net="{depth: [3]}",
        other="compression = int8\r\n\r\nparams.extra=a=b",
    )
    assert (spec.name, spec.workers, spec.compression) == ("007", 1, "int8")
    assert spec.solver == RunSpec(model="m", solver={"type": "adam", "lr": 0.001}).solver
    assert spec.params == SPEC.params | {"tag": "008", "net": {"depth": [3]}, "extra": "a=b"}
    assert "workers" in unset_keys(spec)


@pytest.mark.parametrize(
    ("mode", "key", "values"),
    [
        ("averaging", "mode.save_updater", [False, True, "local"]),
        ("synchronous", "mode.optimizer_on", ["auto", "workers", "servers"]),
        ("diloco", "compression", ["none", "bf16", "int8", "int4", "topk"]),
    ],
)
def test_the_form_offers_each_value_of_a_choice(mode, key, values):
    form = Form(SPEC)
    [field] = [each for each in (*form.basics, *form.modes[mode]) if each.key == key]
    specs = [sent(mode__type=mode, **{field.name: choice}) for choice in field.choices]
    name = key.removeprefix("mode.")
    assert [getattr(spec if name == key else spec.mode, name) for spec in specs] == values
    shown = [filled(Form(spec))[field.name] for spec in specs]
    assert shown == list(field.choices)


@pytest.mark.parametrize("key", ["gpus_per_worker", "processes_per_worker"])
def test_a_group_has_any_size_or_auto(key):
    assert not next(field for field in Form(SPEC).basics if field.key == key).choices
    assert [sent(**{key: text}).group_size for text in ("4", "auto", "")] == [4, "auto", 1]


def test_diloco_has_a_field_for_each_key():
    keys = {"sync_freq": 16, "fragments": 4, "delay": 2, "mix": 0.5}
    keys |= {"outer_step": "isotropic", "outer_lr": 0.4, "outer_momentum": 0.0}
    assert {*keys, "type"} == MODES["diloco"].model_fields.keys()
    typed = {f"diloco.{key}": str(value) for key, value in keys.items()}
    spec = sent(mode__type="diloco", **typed)
    assert spec.mode == MODES["diloco"](**keys)
    assert typed.items() <= filled(Form(spec)).items()
    assert sent(spec, **dict.fromkeys(typed, "")).mode == MODES["diloco"]()


def test_only_the_chosen_modes_keys_count():
    mode = sent(mode__type="elastic", elastic__alpha="0.2", averaging__sync_freq="wrong").mode
    assert (mode.type, mode.alpha, mode.sync_freq) == ("elastic", 0.2, 0)


def test_keys_without_a_field_are_lines_that_can_be_changed_or_deleted():
    spec = RunSpec(
        model="model.py",
        workers=4,
        min_workers=4,
        shuffle=True,
        solver={"betas": [0.5, 0.6], "plateau": {"patience": 1}},
        early_stopping={"patience": 7},
    )
    lines = Form(spec).other.splitlines()
    keys = [line.partition("=")[0] for line in lines]
    assert keys == ["min_workers", "solver.betas", "solver.plateau", "early_stopping"]
    assert sent(spec) == sent(spec, other="\n".join(lines).replace("=", "= ")) == spec
    assert sent(spec, other="") == RunSpec(model="model.py", workers=4)
    respaced = sent(spec, other="\n".join(lines).replace(", ", ",  ").replace("s=4", "s=2"))
    assert respaced == spec.replace({"min_workers": 2})
    assert mistakes(spec, workers="2").keys() == {"other"}


@pytest.mark.parametrize(
    ("typed", "field", "complaint"),
    [
        ({"mode__type": "elastic", "elastic__alpha": "1.5"}, "elastic.alpha", "between 0 and 1"),
        ({"mode__type": "fast"}, "mode.type", "it must be synchronous"),
        ({"solver__type": "adam"}, "solver.momentum", "does not apply"),
        ({"solver__lr_policy": "exp"}, "solver.gamma", "is missing"),
        ({"solver__lr": "1e39"}, "solver.lr", "at most"),
        ({"params__net": "{depth: [1"}, "params.net", "not valid YAML"),
        ({"params__net": "{depth: [no]}"}, "params.net", "two ways"),
        ({"name": "a\tb"}, "name", "printable"),
        ({"other": "epocs=3"}, "other", "did you mean epochs"),
        ({"other": "epochs"}, "other", "KEY=VALUE"),
        ({"other": "a..b=1"}, "other", "is not a key"),
        ({"other": "Min-Workers=9"}, "other", "at most workers"),
        ({"other": "model=other.py"}, "other", "cannot be set here"),
        ({"other": "Batch-Size=1", "batch_size": "2"}, "other", "given twice"),
        # None of these may be followed by a conflict with the value that it was to replace.
        ({"solver__lr_policy": "exp", "solver__gamma": "x"}, "solver.gamma", "a number"),
        ({"solver__lr_policy": "exp", "solver__gamma": "[1"}, "solver.gamma", "not valid YAML"),
        ({"workers": "8x", "other": "min_workers=8"}, "workers", "whole number"),
        ({"solver__type": "adan", "other": "solver.eps=1"}, "solver.type", "it must be sgd"),
    ],
)
def test_a_mistake_stands_beside_its_field(typed, field, complaint):
    [(where, [sentence])] = mistakes(**typed).items()
    assert (where, complaint in sentence) == (field, True), sentence


def test_all_mistakes_are_shown_at_once():
    found = mistakes(
        batch_size="0",
        seed="[1",
        epochs="1e13",
        mode__type="diloco",
        diloco__mix="1",
        diloco__sync_freq="2",
        diloco__delay="2",
        solver__type="adam",
        solver__lr="fast",
        other="min_workers=5\nepocs=1\nepochs",
    )
    assert {name: len(sentences) for name, sentences in found.items()} == {
        **dict.fromkeys(["batch_size", "seed", "epochs", "diloco.mix", "diloco.delay"], 1),
        "solver.momentum": 1,
        "solver.lr": 1,
        "other": 3,
    }


def test_a_key_that_the_model_file_overrides_is_refused_for_that_and_no_other_reason():
    spec, own = RunSpec(model="model.py"), Overrides(optimizer=True)
    found = mistakes(spec, own, solver__lr="0.1", solver__momentum="0.9", solver__gamma="0.5")
    causes = {name: "defines build_optimizer" in text for name, [text] in found.items()}
    assert causes == {"solver.lr": True, "solver.momentum": True, "solver.gamma": False}
    assert mistakes(spec, own, solver__lr_policy="cosine", solver__warmup_steps="5") == {}
    hinted = [f.key for f in Form(spec, own).groups["Hyperparameters"] if "the code" in f.hint]
    assert hinted == ["solver.type", "solver.lr", "solver.momentum", "solver.weight_decay"]
    failed = spec.replace({"solver.lr": 0.1})
    assert mistakes(failed, own).keys() == {"solver.lr"}
    assert mistakes(failed, own, solver__lr="") == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (BOTH + "def build_optimizer(model): ...", Overrides(optimizer=True)),
        (BOTH + "from rates import build_scheduler", Overrides(scheduler=True)),
        ("def build_trainer(): ...", Overrides(True, True, "build_trainer")),
        (BOTH + "def build_trainer(): ...", Overrides(True, True, "build_trainer")),
        (BOTH + "def build_optimizer(model): ...\nif PLAIN: build_optimizer = None", Overrides()),
        (BOTH + "def build_optimizer(model): ...\ndel build_optimizer", Overrides()),
        (BOTH + "def build_scheduler(o): ...\nglobals().pop('build_scheduler')", Overrides()),
    ],
)
def test_only_what_is_sure_counts_as_overridden(source, expected):
    assert Overrides.of(ast.parse(source)) == expected


def test_a_script_is_refused_the_modes_in_which_the_servers_step():
    script = RunSpec(script="fit.py", args=["a\nb"])
    assert mistakes(script, mode__type="downpour").keys() == {"mode.type"}
    for name, text in (("synchronous.sync_freq", "0"), ("synchronous.optimizer_on", "servers")):
        assert mistakes(script, mode__type="synchronous", **{name: text}).keys() == {name}
    assert mistakes(script, other="mode.sync_freq=0") == {}  # the script may choose diloco
    assert "\n" not in filled(Form(script))["args"]  # which a browser would drop


@pytest.mark.parametrize("own_optimizer", [False, True])
@pytest.mark.parametrize("is_first_releases", [False, True])
def test_a_run_is_offered_again_without_what_was_filled_in(own_optimizer, is_first_releases):
    spec = RunSpec(model="model.py", epochs=2, params={"a": 1}, solver={"clip_norm": 1})
    described = spec.with_defaults(own_optimizer).replace({"mode.optimizer_on": "servers"})
    if is_first_releases:
        described = described.replace({"batches_per_step": None})
    run = Run(
        id="1",
        name="old",
        submitted_at=0,
        spec_json=described.to_json(),
        submitted_json="" if is_first_releases else to_remember(spec),
        origin=Origin(model_bytes=1, sha256=""),
    )
    again = load_run(run.model_dump_json(by_alias=True)).submitted_spec
    assert again.replace({"solver.type": None}) == spec
    assert is_first_releases or (again, unset_keys(again)) == (spec, unset_keys(spec))
    assert mistakes(again, Overrides(own_optimizer), synchronous__sync_freq="2") == {}
    assert mistakes(again, solver__type="sgd") == {}
