"""A script gives PyTorch's weights under plain `python`, in `rainband check`, and on a cluster."""

import runpy

import pytest
import torch

import rainband
from rainband.cli import main
from tests.support import idioms
from tests.support.commands import write_model
from tests.support.plain_loop import RATE, PlainRun
from tests.support.scripts import as_a_trainer

GLOBAL_BATCH, EPOCHS = 16, 2
SHARED = idioms.ANY_WORKERS | idioms.LOOPS
ALL = SHARED | idioms.ONE_WORKER | idioms.OWN_OPTIMIZER | idioms.LOOPS_OF_ONE_WORKER
# `run.batches()` steps only the spec's optimizer, and a script has no `build_optimizer`.
del ALL["a second optimizer, and weights that are perturbed and restored"]

AS_A_SCRIPT = """
def _own_loop(run):
    model, names = run.model, globals()
    optimizer = names.get("build_optimizer", lambda _: run.optimizer)(model)
    schedulers = [build_scheduler(optimizer)] if "build_scheduler" in names else []
    hooks = names.get("build_hooks", list)()
    run.keep(optimizer=optimizer, **dict(zip(["scheduler"], schedulers)))
    for step in run.steps():
        for batch in step:
            for hook in hooks:
                hook.run = run
                hook.before_batch(batch, model)
            step.backward(names.get("compute_loss", loss_of)(model, batch))
        for each in (optimizer, *schedulers):
            each.step()
        model.zero_grad()

if __name__ == "__main__":
    torch.manual_seed(0)
    loss = globals().get("compute_loss")
    run = rainband.prepare(build_model(), train_data(), eval_data(), compute_loss=loss, **{keys})
    globals().get("train_loop", _own_loop)(run)
    if run.is_lead:
        torch.save(run.model.state_dict(), {saved!r})
"""

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.ao.quantization", "ignore:Please use quant_min"
)


class Script:
    def __init__(self, idiom, folder):
        source, self._saved = ALL[idiom], folder / "saved.pt"
        self.ends_early = idiom.startswith(("a break", "a return"))
        # What a batch sets in a script's own optimizer does not reach a worker that has no batch.
        self.workers = 2 if idiom in SHARED and "build_optimizer" not in source else 1
        keys = {"workers": self.workers, "batch_size": GLOBAL_BATCH // self.workers}
        keys |= {"epochs": EPOCHS, "shuffle": False, "eval": {"interval": 2}}
        keys |= {} if "build_optimizer" in source else {"solver": {"type": "sgd", "lr": RATE}}
        ending = AS_A_SCRIPT.format(keys=keys, saved=str(self._saved))
        self.path = write_model(folder, idioms.MLP + source + ending)

    def assert_is_plain(self, *others):
        expected = PlainRun(self.path, GLOBAL_BATCH, EPOCHS).train().model.state_dict()
        for weights in (torch.load(self._saved), *others):
            torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=1e-5)


@pytest.fixture(params=ALL)
def script(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with as_a_trainer():
        yield Script(request.param, tmp_path)


def test_under_plain_python(script):
    runpy.run_path(str(script.path), run_name="__main__")
    script.assert_is_plain()


def test_in_a_check(script):
    with pytest.raises(SystemExit) as exit_:
        main(["check", str(script.path), "--script", "--steps", "100"])
    assert exit_.value.code == 0
    script.assert_is_plain()


def test_on_a_cluster(script, client):
    keys = {"workers": script.workers, "min_workers": script.workers, "shards": 2}
    run = client.submit(rainband.RunSpec(script=script.path, **keys))
    result = run.wait(timeout=90)
    assert result.state == ("stopped" if script.ends_early else "completed"), result.failure
    script.assert_is_plain(run.state_dict())
