"""`predict` and `score` give what scikit-learn gives for the whole held-out set."""

import runpy

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score

from tests.support.commands import write_model

# Most batches have no positive sample. The workers are spared the import of scikit-learn.
RARE = """
def rare(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    labels = inputs.sum(1) + torch.randn(count, generator=generator) > 3
    return TensorDataset(inputs, labels.long())

def train_data():
    return rare(480, 1)

def eval_data():
    return rare(301, 2)

def predict(model, batch):
    bulk = batch[0].repeat(1, 500)  # so that the outputs need several messages
    return {"chance": model(batch[0]).softmax(1)[:, 1], "label": batch[1], "bulk": bulk}

def score(outputs):
    assert torch.equal(outputs["bulk"][:, -4:], eval_data().tensors[0][: len(outputs["bulk"])])
    chance, is_true = outputs["chance"], outputs["label"].bool()
    hits = 2 * (chance[is_true] > 0.5).sum() / ((chance > 0.5).sum() + is_true.sum())
    return {"f1": hits, "auc": (chance[is_true, None] > chance[~is_true]).double().mean()}
"""


@pytest.mark.parametrize(
    "keys",
    [
        {"workers": 1, "mode": {"optimizer_on": "servers"}, "micro_batch_size": 3},
        {"workers": 3, "mode": {"optimizer_on": "workers"}, "shards": 2},
        {"workers": 3, "mode": "elastic", "early_stopping": {"metric": "auc"}},
    ],
)
def test_f1_and_auc_equal_scikit_learns(train, tmp_path, keys):
    path = write_model(tmp_path, RARE)
    run = train(path, batch_size=8, solver={"lr": 0.3}, eval={"interval": 8}, **keys)
    file = runpy.run_path(str(path))
    (inputs, labels), model = file["eval_data"]().tensors, file["build_model"]()
    model.load_state_dict(run.state_dict())
    with torch.no_grad():
        chance = model(inputs).softmax(1)[:, 1]
    info = run.info()
    assert info.eval["auc"] == pytest.approx(roc_auc_score(labels, chance), abs=1e-6)
    assert info.eval["f1"] == pytest.approx(f1_score(labels, chance > 0.5), abs=1e-6)
    assert info.eval["auc"] > 0.8
    assert (info.best_step is not None) == ("early_stopping" in keys)
