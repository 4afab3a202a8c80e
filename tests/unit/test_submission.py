import pytest

from rainband import RunSpec, SpecError
from rainband.calls.submission import Submission

BOTH = "def build_model(): ...\ndef train_data(): ...\n"


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def prepare(source, **keys):
        (tmp_path / "model.py").write_text(source)
        return Submission.prepare(RunSpec(model="model.py", **keys))

    return prepare


@pytest.mark.parametrize(
    "source",
    [
        BOTH,
        "from nets import build_model, load as train_data",
        "from nets import *",
        "build_model, train_data = make()",
        "if GPU:\n def build_model(): ...\ntry:\n from a import train_data\nfinally: ...",
        "class build_model: ...\ndef setup():\n global train_data\n train_data = 1",
        "globals().update(load())",
    ],
)
def test_any_way_of_binding_the_functions_counts(prepare, tmp_path, source):
    assert prepare(source).spec.model == str(tmp_path / "model.py")


def test_a_missing_function_is_named(prepare):
    with pytest.raises(SpecError, match=r"model\.py must define train_data\(\), which"):
        prepare("def build_model():\n    def train_data(): ...")


def test_a_syntax_error_gives_file_and_line(prepare):
    with pytest.raises(SpecError, match=r"model\.py, line 3: .*\n    x = = 1"):
        prepare(BOTH + "x = = 1")


def test_a_solver_key_is_refused_only_if_it_is_surely_overridden(prepare):
    with pytest.raises(SpecError, match=r"solver\.lr would have no effect"):
        prepare(BOTH + "def build_optimizer(model): ...", solver={"lr": 0.1})
    maybe = prepare(BOTH + "if OWN:\n def build_optimizer(model): ...", solver={"lr": 0.1})
    assert maybe.spec.solver.lr == 0.1


def test_missing_weights_are_named(prepare):
    with pytest.raises(SpecError, match=r"weights is start\.pt; there is no file"):
        prepare(BOTH, weights="start.pt")
