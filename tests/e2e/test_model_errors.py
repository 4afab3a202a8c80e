"""A mistake in the model file gets one clear message, and no traceback of ours."""

import re

import pytest

import rainband
from tests.support.commands import write_model

OWN_CLASS = """
class SGD(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = 0.5
        super().step()

def build_optimizer(model):
    return SGD(model.parameters(), lr=0.0)
"""
NOT_ELEMENT_WISE = """
def build_optimizer(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.5)
"""


@pytest.fixture
def fail(cluster, tmp_path, monkeypatch):
    """Trains a model that must fail, and gives the cause and the traceback that the user sees."""
    monkeypatch.setenv("RAINBAND_TOKEN", cluster.token)

    def fail(changes, **spec):
        model = write_model(tmp_path, changes)
        with pytest.raises(rainband.RunFailedError) as caught:
            rainband.train(model, address=cluster.address, progress=False, **spec)
        report = re.fullmatch(
            r"(?s)run \S+ failed on worker-\d: ([^\n]*)\n?(.*)", str(caught.value)
        )
        assert report, str(caught.value)
        return report.groups()

    return fail


def frames(traceback):
    return re.findall(r'File "(.*)", line \d+, in (.*)', traceback)


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        ("<module>", "1 / 0"),
        ("build_model", "def build_model(): 1 / 0"),
        ("train_data", "def train_data(): 1 / 0"),
        (
            "__getitem__",
            """
            class Samples:
                def __len__(self): return 8
                def __getitem__(self, index): 1 / 0
            def train_data(): return Samples()
            """,
        ),
        ("compute_loss", "def compute_loss(model, batch): 1 / 0"),
        ("compute_metrics", "def compute_metrics(model, batch): 1 / 0"),
    ],
    ids=lambda value: "" if "1 / 0" in value else value,
)
def test_an_exception_comes_back_with_only_the_users_frames(fail, function, changes):
    cause, traceback = fail(changes)
    assert cause == "ZeroDivisionError: division by zero"
    assert frames(traceback) == [("model.py", function)]
    assert "1 / 0" in traceback


def test_a_chained_exception_keeps_its_cause_and_notes(fail, tmp_path):
    (tmp_path / "layers.py").write_text("def width(): return {}['width']")
    cause, traceback = fail("""
        import layers
        def build_model():
            try:
                layers.width()
            except KeyError as missing:
                error = ValueError("no width\\nin the configuration")
                error.add_note("while building the encoder")
                raise error from missing
    """)
    assert cause == "ValueError: no width"
    own = ("model.py", "build_model")
    assert frames(traceback) == [own, ("layers.py", "width"), own]
    assert traceback.endswith("in the configuration\nwhile building the encoder")


def test_an_exception_too_long_for_grpc_metadata_still_arrives(fail):
    cause, traceback = fail("raise ValueError('x' * 100_000)")
    assert cause.startswith("ValueError: xxx")
    assert frames(traceback) == [("model.py", "<module>")]
    assert len(traceback) < 25_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("del build_model", "model.py must define build_model()"),
        ("train_data = train_data()", "train_data is a TensorDataset; it must be a function"),
        ("def build_model(): pass", "build_model returned NoneType; it must return an nn.Module"),
        ("def build_model(width): pass", "the only argument that it may add is params"),
        ("def build_model(): return nn.LazyLinear(2)", "call it on a sample batch in build_model"),
        ("def build_model(): return nn.ReLU()", "no parameter that requires a gradient"),
        ("def train_data(): return []", "train_data returned an empty dataset"),
        ("def eval_data(): return []", "eval_data returned an empty dataset"),
        (
            "def train_data(): return torch.utils.data.ChainDataset([])",
            "train_data returned ChainDataset; it must return a map-style dataset",
        ),
        ("def train_data(): return torch.ones(8, 4)", "a batch must be (inputs, labels)"),
        ("def compute_loss(batch): pass", "cannot be called as compute_loss(model, batch)"),
        (
            "def compute_loss(model, batch): return model(batch[0])",
            "compute_loss returned Tensor of shape (64, 2); it must return the mean loss",
        ),
        ("def compute_metrics(model, batch): return 0.5", "returned float; it must return a dict"),
        ("def build_optimizer(model): return 'sgd'", "returned str; it must return an optimizer"),
    ],
)
def test_a_broken_contract_is_one_line_that_names_the_file(fail, changes, message):
    cause, traceback = fail(changes)
    assert cause.startswith("model.py")
    assert message in cause
    assert not traceback


ON_SERVERS = {"type": "synchronous", "optimizer_on": "servers"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [("threshold_mode='abs'", "needs a relative threshold"), ("mode='max'", "name its metric")],
)
def test_a_plateau_scheduler_that_shard_0_cannot_follow_is_refused(fail, keys, message):
    changes = f"""
        def build_scheduler(optimizer):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, {keys})
    """
    cause, traceback = fail(changes, mode=ON_SERVERS)
    assert message in cause
    assert not traceback


@pytest.mark.parametrize("mode", [ON_SERVERS, "downpour"], ids=str)
@pytest.mark.parametrize(
    ("name", "changes"), [("SGD", OWN_CLASS), ("Adafactor", NOT_ELEMENT_WISE)], ids=["own", "whole"]
)
def test_an_optimizer_that_servers_cannot_run_is_refused_by_the_worker(
    fail, client, mode, name, changes
):
    cause, traceback = fail(changes, mode=mode)
    assert f"the optimizer {name} cannot run on parameter servers" in cause
    assert "use mode diloco, elastic or averaging" in cause
    assert not traceback
    [run] = client.runs(limit=1)
    assert run.total_steps == 0, "servers were set up, and could have refused first, without advice"


@pytest.mark.parametrize(
    ("mode", "changes"),
    [("elastic", OWN_CLASS), ("averaging", NOT_ELEMENT_WISE)],
    ids=["own", "whole"],
)
def test_the_modes_that_the_refusal_advises_do_train_with_it(train, tmp_path, mode, changes):
    run = train(write_model(tmp_path, changes), mode=mode, workers=2, batch_size=4, epochs=5)
    assert run.info().eval["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("def compute_loss(model, batch): return model(batch[0]).sum().detach()", "no gradient"),
        ("def compute_loss(model, batch): return model(batch[0]).sum(), batch[1]", "be a count"),
        ("def train_data(): return torch.ones(8, 4), torch.ones(8)", "TensorDataset(inputs"),
        ("def build_optimizer(model): return torch.optim.LBFGS(model.parameters())", "closure"),
        ("build_model = nn.Linear(4, 2)", "build_model is a Linear; it must be a function"),
    ],
)
def test_a_likely_slip_is_named(fail, changes, expected):
    cause, traceback = fail(changes, mode="elastic")
    assert expected in cause
    assert not traceback
