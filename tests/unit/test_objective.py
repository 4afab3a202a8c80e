"""The weight and the accuracy that go with each form of labels, and of loss."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

from rainband.errors import ModelError
from rainband.trainer.code.objective import Objective, weight_of
from rainband.trainer.device.device import Device
from tests.support.model_files import open_model

LOGITS = tensor([[2.0, 0, 0], [0, 2, 0], [0, 0, 2], [2, 0, 0]])
CLASSES = tensor([0, 1, 0, -100])
CHANCES = tensor([[0.8, 0.1, 0.1], [0, 1, 0], [0.6, 0.2, 0.2], [0, 0.5, 0.5]])
SEVERAL = tensor([[1.0, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1]])
TOKENS = tensor([[1, 2, -100], [0, -100, -100], [1, 1, 1], [-100, -100, 2]])


@pytest.fixture
def objective(tmp_path):
    def objective(changes="", precision="fp32"):
        return Objective(open_model(tmp_path, changes), torch.device("cpu"), precision)

    return objective


def whole():
    return 1.0


class Transformer(nn.Module):
    """Gives its inputs as logits, beside a loss of 3."""

    def __init__(self, generates=False, **config):
        super().__init__()
        self.config, self.can_generate = SimpleNamespace(**config), lambda: generates

    def forward(self, inputs, labels):
        return SimpleNamespace(loss=tensor(3.0, requires_grad=True), logits=inputs)


@pytest.mark.parametrize(
    ("logits", "labels", "weight", "accuracy"),
    [
        (LOGITS, CLASSES, 3, 2 / 3),
        (LOGITS, CLASSES[:, None].int(), 3, 2 / 3),
        (LOGITS, CHANCES, 4, 2 / 4),
        (LOGITS[0], CLASSES[0], 1, 1),
        (LOGITS[..., None].expand(4, 3, 3), TOKENS, 7, 0),
        (LOGITS[..., None].expand(4, 3, 2), CLASSES.view(4, 1, 1).expand(4, 1, 2), 6, 2 / 3),
    ],
)
def test_a_pair_counts_by_its_labels(objective, logits, labels, weight, accuracy):
    scores = objective().score(nn.Identity(), (logits, labels), 4)
    assert scores["accuracy"] == (pytest.approx(accuracy), weight)
    assert scores["loss"][1] == weight


def test_a_weight_on_another_device_is_never_read(objective):
    device = Device("meta", staged=True)
    batch = LOGITS.to("meta").requires_grad_(), CLASSES.to("meta")
    assert weight_of(objective().loss(nn.Identity(), batch, whole)[1], 4, device).is_meta
    assert weight_of(objective().loss(nn.Identity(), batch, whole, (LOGITS, CLASSES))[1], 9) == 3


@pytest.mark.parametrize("labels", [SEVERAL, -CHANCES], ids=["several", "regression"])
def test_labels_that_are_not_probabilities_end_the_accuracy(objective, capsys, labels):
    own = objective()
    loss, _ = own.loss(nn.Identity(), (LOGITS.clone().requires_grad_(), labels), whole)
    assert loss == F.cross_entropy(LOGITS, labels)
    assert list(own.score(nn.Identity(), (LOGITS, CHANCES), 4)) == ["loss"]
    assert capsys.readouterr().out.count("there is no accuracy") == 1


@pytest.mark.parametrize(
    ("logits", "labels", "advice"),
    [
        (LOGITS[:, :1], CHANCES[:, :1], "mse_loss"),
        (LOGITS[:, 0], CHANCES[:, 0], "mse_loss"),
        (LOGITS, SEVERAL.long(), "several labels"),
        (LOGITS, CLASSES.float(), "integers"),
        (torch.ones(4, 3, 5), TOKENS, "transpose"),
        (LOGITS, ["a", "b", "a", "c"], "labels are a list"),
        (LOGITS, {"boxes": CHANCES}, "labels are a dict"),
    ],
)
def test_what_cross_entropy_does_not_suit_is_refused(objective, logits, labels, advice):
    with pytest.raises(ModelError, match=advice) as caught:
        objective().loss(nn.Identity(), (logits, labels), whole)
    assert "compute_loss" in str(caught.value)


@pytest.mark.parametrize(
    ("model", "logits", "labels", "weight", "accuracy"),
    [
        (Transformer(), LOGITS, CLASSES, 3, 2 / 3),
        (Transformer(generates=True), LOGITS, CLASSES[:, None], 3, 2 / 3),
        (Transformer(), LOGITS, CHANCES, 4, 2 / 4),
        (Transformer(), LOGITS, SEVERAL, 4, None),
        (Transformer(problem_type="multi_label_classification"), LOGITS, CHANCES, 4, None),
        (Transformer(), LOGITS[:, :1], CLASSES, 4, None),
        (Transformer(), LOGITS, [{"boxes": CHANCES}] * 4, 4, None),
        (Transformer(), (LOGITS, LOGITS), CLASSES, 4, None),
        (Transformer(), torch.ones(4, 3, 3), TOKENS, 7, None),
        (Transformer(generates=True), torch.ones(4, 3, 3), TOKENS, 4, None),
        (Transformer(semantic_loss_ignore_index=1), torch.ones(4, 3, 3), TOKENS.abs(), 8, None),
        (Transformer(ctc_loss_reduction="mean"), torch.ones(4, 9, 3), TOKENS, 4, None),
    ],
)
def test_a_transformer_counts_as_its_loss_does(objective, model, logits, labels, weight, accuracy):
    expected = {"loss": (3, weight)} | ({"accuracy": (accuracy, weight)} if accuracy else {})
    assert objective().score(model, {"inputs": logits, "labels": labels}, 4) == expected


def test_a_transformers_sum_is_scaled_to_its_update(objective):
    model, batch = Transformer(ctc_loss_reduction="sum"), {"inputs": None, "labels": TOKENS}
    assert objective().loss(model, batch, lambda: 0.25) == (12, None)
    assert objective().score(model, batch, 4) == {"loss": (3, 4)}


@pytest.mark.parametrize(
    ("result", "loss", "is_remarked"),
    [
        ("F.mse_loss(x, 0 * x, reduction='sum')", 8, False),
        ("x.sum(), 'sum'", 8, False),
        ("x.sum()", 4, True),
        ("F.mse_loss(x, 0 * x, reduction='sum') - 0.5 * x.sum()", 2, True),
        ("F.mse_loss(x, 0 * x, reduction='sum'), 4", 4, True),
        ("x.sum(), 4", 4, False),
        ("x.sum() / 4", 1, False),
        ("x.mean() + x.sum()", 5, False),
    ],
)
def test_a_sum_is_scaled_if_that_is_certain(objective, capsys, result, loss, is_remarked):
    own = objective(f"F = nn.functional\ndef compute_loss(model, x): return {result}")
    for _ in range(2):
        assert own.loss(None, torch.ones(4, requires_grad=True), lambda: 0.5)[0] == loss
    assert capsys.readouterr().out.count('return (loss, "sum")') == is_remarked


@pytest.mark.parametrize("result", ["0, 0", "torch.tensor(0.0), 0", "None, torch.tensor(0)"])
def test_an_empty_batch_needs_no_gradient(objective, result):
    own = objective(f"def compute_loss(model, batch): return {result}")
    assert own.loss(None, None, whole) == (0, 0)
    assert own.score(nn.Identity(), None, 4) == {"loss": (0, 0)}


@pytest.mark.parametrize("result", ["None", "0", "0, 1", "torch.tensor(0.0)", "batch, {'a': 1}"])
def test_any_other_loss_without_a_gradient_is_told_how_to_skip(objective, result):
    with pytest.raises(ModelError, match=r"\(0, 0\)"):
        objective(f"def compute_loss(model, batch): return {result}").loss(None, tensor(1.0), whole)


def test_scoring_again_with_gradients_leaves_no_trace(objective):
    own = objective("""
        def compute_loss(model, batch):
            assert not torch.is_grad_enabled()
            return model(batch).sum()

        def compute_metrics(model, batch):
            inputs = batch.add_(torch.rand(1)).requires_grad_()
            model(inputs).square().sum().backward()
            return {"slope": inputs.grad.norm()}
    """)
    model, scores = nn.Linear(2, 2), []
    model.bias.grad = torch.ones(2)
    for _ in range(2):
        with torch.random.fork_rng(), torch.no_grad():
            scores.append(own.score(model, torch.ones(1, 2), 1))
    assert scores[0] == scores[1]
    assert (model.weight.grad, model.bias.grad.tolist()) == (None, [1, 1])


def test_bf16_covers_training_and_scoring(objective):
    own = objective("def compute_metrics(m, b): return {'size': m(b[0]).element_size()}", "bf16")
    model, batch = nn.Linear(3, 3), (LOGITS, CLASSES)
    assert own.loss(model, batch, whole)[0] != F.cross_entropy(model(LOGITS), CLASSES)
    assert own.score(model, batch, 4).keys() == {"loss", "size"}
    assert own.score(model, batch, 4)["size"] == (2, 4)
