"""Spec files as people save them, and the overrides laid on top."""

import json

import pytest

from rainband.errors import SpecError
from rainband.spec import Averaging, Downpour, Elastic, Synchronous, load_spec, parse_setting

MODEL = "model: m.py\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").touch()
    return tmp_path.resolve()


@pytest.fixture
def load(folder):
    def write_and_load(content, overrides=None, name="run.yaml"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_spec(name, overrides)

    return write_and_load


@pytest.mark.parametrize(
    ("text", "value"), [("Local", "local"), ("true", True), ("'ON'", True), ("no", False)]
)
def test_save_updater_is_a_flag_or_local(load, text, value):
    in_file = load(MODEL + f"mode: {{type: averaging, saveUpdater: {text}}}")
    in_flag = load(MODEL + "mode: averaging", dict([parse_setting(f"mode.save_updater={text}")]))
    assert in_file.mode.save_updater == in_flag.mode.save_updater == value
    assert load(in_file.to_yaml()).mode == in_file.mode


def refusal(call, *arguments, **keys):
    with pytest.raises(SpecError) as caught:
        call(*arguments, **keys)
    return str(caught.value)


def test_a_model_file_is_a_spec(folder):
    spec = load_spec("m.py", {"workers": 3, "mode": "async"})
    assert (spec.model, spec.workers, spec.mode) == (str(folder / "m.py"), 3, Downpour())


def test_paths_start_at_the_file_and_overrides_at_the_working_directory(folder, load):
    (folder / "specs").mkdir()
    (folder / "w.pt").touch()
    (folder / "specs/w.pt").symlink_to(folder / "m.py")
    text = "model: ../m.py\nweights: w.pt"
    spec = load(text, name="specs/run.yaml")
    assert (spec.model, spec.weights) == (str(folder / "m.py"), str(folder / "specs/w.pt"))
    assert load(text, {"Weights": "w.pt"}, name="specs/run.yaml").weights == str(folder / "w.pt")


def test_missing_files_are_named(folder, load):
    assert refusal(load_spec, "gone.yaml") == "gone.yaml: there is no such file"
    assert "this is a folder" in refusal(load_spec, folder)
    missing = f'model is "gone.py"; there is no file {folder / "gone.py"}'
    assert refusal(load_spec, "gone.py") == missing
    assert refusal(load, "model: gone.py") == f"run.yaml: {missing}"


@pytest.mark.parametrize("name", ["run.yaml", "run.JSON"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
)
def test_encodings_and_line_ends(load, name, newline, encoding):
    text = json.dumps({"model": "m.py", "name": "café"}, indent=2, ensure_ascii=False)
    assert load(text.replace("\n", newline).encode(encoding), name=name).name == "café"


def test_typed_keys_settle_what_a_value_means(load):
    spec = load(
        "Model: m.py\nNAME: no\nshuffle: No\ndrop-last: 'true'\nseed: 010\nbatchSize: '32'\n"
        "max_steps: 1e3\nsolver: {Type: SGD, lr: 1e-3, momentum: '0.9', clip_norm: 1.000}\neval:\n"
    )
    assert (spec.name, spec.shuffle, spec.drop_last) == ("no", False, True)
    assert (spec.seed, spec.batch_size, spec.max_steps, spec.eval.interval) == (10, 32, 1000, 100)
    solver = spec.solver
    assert (solver.type, solver.lr, solver.momentum, solver.clip_norm) == ("sgd", 0.001, 0.9, 1)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-3", 0.001),
        ("512", 512),
        ("50_000", 50000),
        ("2024_01", "2024_01"),
        ("'1e-3'", "1e-3"),
        ('"no"', "no"),
        ("True", True),
        ("null", None),
        ("1:30", "1:30"),
        ("2025-03-01", "2025-03-01"),
        ("a=b", "a=b"),
        ("[64,32]", [64, 32]),
        ("[64,32,16,8]", [64, 32, 16, 8]),
        ("{sizes:[64, 32], bias:}", {"sizes": [64, 32], "bias": None}),
        ("{a :{b:[1]}, c:, d: [e:]}", {"a": {"b": [1]}, "c": None, "d": [{"e": None}]}),
        ("[=, <<]", ["=", "<<"]),
        ("{true: 1, null: 2}", {"true": 1, "null": 2}),
        ("[&a 1, &a 2, *a]", [1, 2, 2]),
        ("{<<: [{a: 1}, {a: 2, b: 2, c: 2}], c: 3}", {"a": 1, "b": 2, "c": 3}),
        ('["\\udce9"]', ["\udce9"]),
        ("{on: 1, On: 2}", {"on": 1, "On": 2}),
    ],
)
def test_a_param_reads_the_same_in_a_file_and_a_flag(load, written, value):
    expected = repr({"x": value})
    assert repr(load(f"{MODEL}params:\n  x: {written}").params) == expected
    assert repr(load_spec("m.py", dict([parse_setting(f"params.x={written}")])).params) == expected


def test_text_from_other_keyboards(load):
    name = "first\xa0try \N{WOMAN}\u200d\N{WRENCH}"
    spec = load(f"{MODEL}name: {name}\nsolver: \uff53\uff47\uff44")
    assert (spec.name, spec.solver.type) == (name, "sgd")


def test_the_mark_of_a_joined_file_is_not_indentation(load):
    spec = load(f"\ufeff{MODEL}params:\n\ufeffseed: 1")
    assert (spec.params, spec.seed) == ({}, 1)


def test_anchors_and_merges(load):
    spec = load(f"{MODEL}params:\n  a: &net {{width: 8, depth: 2}}\n  b: {{depth: 3, <<: *net}}")
    assert spec.params["b"] == {"width": 8, "depth": 3}


@pytest.mark.parametrize("start", ["---", "%YAML 1.1\n---", "%YAML 1.2\n---"])
def test_the_version_of_yaml_changes_nothing(load, start):
    spec = load(f"{start}\n{MODEL}name: no\nseed: 010\nparams: {{a:[b:]}}")
    assert (spec.name, spec.seed, spec.params) == ("no", 10, {"a": [{"b": None}]})


BOMB = "params:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20)
)
BAD_YAML = [
    ("seed: 1\nseed: 2", "line 3: seed is given twice, here and on line 2"),
    ("params: {a: 1, a: 2}", "params.a is given twice"),
    ("params: {<<: {a: 1}, b: 1, b: 2}", "params.b is given twice"),
    ("params: {<<: {a: 1, a: 2}}", "params.<<.a is given twice"),
    ("params: {<<: 1}", "line 2, column 14: not valid YAML: expected a mapping"),
    ("seed: 1\nSeed: 2", "seed is given twice, as seed and Seed"),
    ("mode: {sync_freq: 1, syncFreq: 2}", "mode.sync_freq is given twice"),
    ("mode: {deterministic: true}\ndeterministic: false", "mode.deterministic is given twice"),
    ("solver:\n  lr: 0,05", 'solver.lr is "0,05"; a number takes a point, not a decimal comma'),
    ("solver: {lr: 0,05}", "line 2: solver.lr has 0,05; a number takes a point"),
    ("solver: {betas: [0,9, 0,999]}", "solver.betas has 0,9;"),
    ("params: {p: 1,5e-3, q: 1}", "params.p has 1,5e-3;"),
    ("params:\n  p: 0,5", "write 0.5"),
    ("max_steps: 10,000", '"10,000"; a number takes no commas: write 10000'),
    ("max_steps: 1,000,000", "a number takes no commas: write 1000000"),
    ("max_steps: 1,5", '"1,5"; it must be a whole number'),
    ("params:\n  n: 10,000", "a number takes no commas: write 10000;"),
    ("solver:\n  clip_norm: 1,250", "write 1250, or 1.250 if that is a decimal comma"),
    ("max_steps: 10.000", "write 10 or 10000, whichever is meant"),
    ("max_steps: 1:30", 'max_steps is "1:30"; it must be a whole number'),
    ("params: {augment: no}", "write false, or put it in quotes"),
    ("params: {id: 010}", "drop the leading zero, or put it in quotes"),
    ("params: {width:256}", "params.width:256 has no value; write a colon and a space"),
    ("name: 1.10", "it must be text; put it in quotes"),
    ("solver: {lr: .inf}", "solver.lr is inf; it must be finite"),
    ("solver.lr: 0.1", "write it nested, as solver: {lr: ...}"),
    ("solver:\n\tlr: 0.1", "use spaces, not tabs"),
    ("params:\n  width: \xa0256", "has a no-break space; type a plain space"),
    ("params:\n  width:\xa0256", "has a no-break space; type a plain space"),
    ("seed:\xa01\nworkers: 2", "the text has no-break spaces"),
    ("solver: {lr: 0.1", "not valid YAML"),
    ("name: a\x07", "line 2: not valid YAML: it holds a control character"),
    ('name: "\\UFFFFFFFF"', "names no character"),
    ("name: !!python/name:os.name", "the tag !!python/name:os.name is not supported"),
    ("[a]: 1", "a key must be a name"),
    ("---\nseed: 1", "line 3: a second document starts here"),
    ("params: &p {again: *p}", "*p refers to no earlier value"),
    ("params: *p", "line 2: *p refers to no earlier value"),
    (BOMB, "the aliases expand to too much data"),
    ("params: " + "[" * 100_000, "nested over 32 levels deep"),
    ("#" * 2**20, "the file is over 1 MB"),
]


@pytest.mark.parametrize(("text", "message"), BAD_YAML, ids=[m[:30] for _, m in BAD_YAML])
def test_bad_yaml_is_named(load, text, message):
    said = refusal(load, MODEL + text)
    assert said.startswith("run.yaml: ")
    assert message in said


BAD_JSON = [
    ("", "the file is empty"),
    ("```json\n{}\n```", "starts with a Markdown fence"),
    ("[1]", "the spec is [1]; it must be a mapping"),
    ('{"solver": {"lr": 1, "lr": 2}}', "solver.lr is given twice"),
    ('{"solver": {"lr": 0,05}}', "lr has 0,05; a number takes a point"),
    ('{"model": "m.py", "solver": {"lr": NaN}}', "it must be finite"),
    ('{"model": "m.py",\n}', "no comma before a closing bracket"),
    ('{// mine\n"model": "m.py"}', "JSON has no comments"),
    ('{"seed": ' + "9" * 5000 + "}", "a number has too many digits"),
    ("[" * 100_000, "nested over 32 levels deep"),
    ('{\n"name": "café"}'.encode("cp1252"), "line 2 is not UTF-8 text"),
]


@pytest.mark.parametrize(("text", "message"), BAD_JSON, ids=[m[:30] for _, m in BAD_JSON])
def test_bad_json_is_named(load, text, message):
    said = refusal(load, text, name="run.json")
    assert said.startswith("run.json: ")
    assert message in said


@pytest.mark.parametrize(
    ("text", "overrides", "mode"),
    [
        ("mode: downpour", {"mode.n_push": 4}, Downpour(n_push=4)),
        ("Mode: {Type: elastic, syncFreq: 4}", {"mode.sync_freq": 2}, Elastic(sync_freq=2)),
        ("mode: {type: elastic, alpha: 9}", {"mode": {"alpha": 0.5}}, Elastic(alpha=0.5)),
        ("mode: {type: async, n_push: 4}", {"mode": "Downpour"}, Downpour(n_push=4)),
        ("mode: {type: elastic, alpha: 1, sync_freq: 9}", {"mode.type": "averaging"}, Averaging()),
        ("mode: {sync_freq: 3}", {"mode.alpha": 0.5, "mode": "elastic"}, Elastic(alpha=0.5)),
        ("mode: {sync_freq: 3}", {"mode": "sync"}, Synchronous(sync_freq=3)),
        ("deterministic: true", {"mode.deterministic": False}, Synchronous()),
        ("deterministic: true", {"mode": "downpour"}, Downpour()),
    ],
)
def test_overrides_win_over_the_file(load, text, overrides, mode):
    assert load(MODEL + text, overrides).mode == mode


def test_the_file_is_blamed_only_for_its_own_values(load):
    said = refusal(load, MODEL + "mode: {type: elastic, alpha: 1.5}", {"workers": 0})
    assert said.splitlines() == [
        "run.yaml: mode.alpha is 1.5; it must be between 0 and 1",
        "workers is 0; it must be between 1 and 1024",
    ]


def test_a_setting_keeps_text_that_yaml_would_cut():
    assert parse_setting("name=try #2") == ("name", "try #2")
    assert parse_setting("params.glob=*.png") == ("params.glob", "*.png")


def test_bad_settings():
    assert "must have the form KEY=VALUE" in refusal(parse_setting, "params.width")
    assert refusal(parse_setting, "params.a=[1,").startswith("--set params.a: line 1")
    assert "decimal comma" in refusal(load_spec, "m.py", dict([parse_setting("solver.lr=0,05")]))
