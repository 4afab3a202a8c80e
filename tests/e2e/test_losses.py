"""Unlabelled samples, empty batches and losses that need gradients train as in a plain loop."""

import runpy

import pytest
import torch
import torch.nn.functional as F

from tests.support.commands import write_model
from tests.support.reference import MODELS, assert_close, new_model, trained_weights, weights_of

MODES = {
    "servers": {"mode": {"optimizer_on": "servers"}, "workers": 2, "batch_size": 4},
    "workers": {"mode": {"optimizer_on": "workers"}, "workers": 2, "batch_size": 4},
    "replica": {"mode": {"type": "averaging", "sync_freq": 2}, "batch_size": 8},
}
SGD = {"type": "sgd", "lr": 0.05, "momentum": 0.5}


@pytest.fixture
def losses(monkeypatch):
    monkeypatch.syspath_prepend(MODELS)
    return runpy.run_path(str(MODELS / "losses.py"))


@pytest.fixture(params=MODES)
def fit(request, train):
    def fit(file, case, **spec):
        keys = MODES[request.param] | {"epochs": 2, "shuffle": False, "eval": {"interval": 3}}
        return train(MODELS / file, params={"case": case}, solver=SGD, **keys, **spec)

    return fit


def plainly(loss, inputs, labels, *, skips):
    """Two epochs in batches of 8. With `skips`, a batch without a label takes no step."""
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"], SGD["momentum"])
    for batch in 2 * list(zip(inputs.split(8), labels.split(8), strict=True)):
        if not skips or (batch[1] >= 0).any():
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    return model


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize(("case", "spec"), [("flat", {}), ("column", {"micro_batch_size": 3})])
def test_the_default_loss_and_accuracy_count_only_labelled_samples(fit, losses, case, spec):
    run, (inputs, labels) = fit("partly_labelled.py", case, **spec), losses["samples"]()
    model = plainly(cross_entropy, inputs, labels, skips=True)
    assert_close(trained_weights(run), weights_of(model))
    hits = (model(inputs).argmax(1) == labels)[labels >= 0]
    loss = cross_entropy(model, (inputs, labels))
    expected = {"loss": loss.item(), "accuracy": hits.double().mean().item()}
    assert (run.info().eval, run.info().skipped) == (pytest.approx(expected, abs=1e-5), 0)


def test_an_empty_batch_counts_for_nothing(fit, losses):
    run, data = fit("losses.py", "emptied"), losses["samples"]()
    model = plainly(cross_entropy, *data, skips=True)
    assert_close(trained_weights(run), weights_of(model))
    assert run.info().eval == pytest.approx({"loss": cross_entropy(model, data).item()}, abs=1e-5)


def test_a_gradient_penalty_is_evaluated_with_gradients(fit, losses):
    run, data = fit("losses.py", "penalized"), losses["samples"]()
    model = plainly(losses["penalized"], *data, skips=False)
    assert_close(trained_weights(run), weights_of(model))
    expected = losses["penalized"](model, data).item()
    assert run.info().eval == pytest.approx({"loss": expected}, abs=1e-5)


@pytest.mark.parametrize(
    ("case", "spec"), [("summed", {}), ("said_to_be_summed", {"micro_batch_size": 3})]
)
def test_a_sum_is_the_sum_over_the_whole_update(fit, losses, case, spec):
    def loss(model, batch):
        result = losses[case](model, batch)
        return result[0] if isinstance(result, tuple) else result

    model = plainly(loss, *losses["samples"](), skips=False)
    assert_close(trained_weights(fit("losses.py", case, **spec)), weights_of(model))


def test_a_sum_that_the_file_does_not_declare_is_refused(client, tmp_path):
    changes = "def compute_loss(model, batch): return model(batch[0]).square().sum() / 8"
    run = client.submit(write_model(tmp_path, changes), batch_size=8, micro_batch_size=3)
    assert "compute_loss grows with the batch's size" in run.wait(timeout=60).failure.message


def test_a_loop_with_its_own_regression_completes_without_a_made_up_score(train, tmp_path):
    changes = """
        def build_model(): return nn.Linear(4, 1)
        def train_data(): return TensorDataset(torch.ones(8, 4), torch.ones(8, 1))
        eval_data = train_data
        def train_loop(run):
            for inputs, targets in run.batches():
                loss = nn.functional.mse_loss(run.model(inputs), targets)
                loss.backward()
                run.step(loss)
    """
    run = train(write_model(tmp_path, changes))
    assert not run.info().eval
    assert any("evaluations have no loss" in event.text for event in run.watch())
