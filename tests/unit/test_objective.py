"""The weight and the accuracy that go with each form of labels, and of loss."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

from rainband.errors import ModelError
from rainband.trainer.code.in_hand import InHand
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
        recipe, cpu = open_model(tmp_path, changes), torch.device("cpu")
        return Objective(
            recipe, cpu, precision, lambda copies: LOGITS[:3].repeat(copies, 1), InHand()
        )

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
def test_float_labels_are_refused_from_the_first_that_are_not_probabilities(objective, labels):
    own, logits = objective(), LOGITS.clone().requires_grad_()
    for _ in range(20):
        loss, _ = own.loss(nn.Identity(), (logits, CHANCES), whole)
        assert loss == F.cross_entropy(LOGITS, CHANCES)
    with pytest.raises(ModelError, match=r"not class probabilities.*define compute_loss"):
        own.loss(nn.Identity(), (logits, labels), whole)
    assert objective().score(nn.Identity(), (LOGITS, labels), 4) == {}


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


class Noisy(nn.Sequential):
    """It has all that an experiment could disturb."""

    def __init__(self):
        super().__init__(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        with torch.no_grad():
            self[0].bias.add_(1)
        return super().forward(inputs)


def loss_in_half_an_update(objective, result, share=0.5):
    own = objective(f"""
        F = nn.functional
        def compute_loss(model, x):
            y = model(x)
            return {result}
    """)
    torch.manual_seed(0)
    model = Noisy()
    return model, own.loss(model, LOGITS, lambda: share)[0]


SUMS = [
    "(y - x).square().sum()",
    "0.5 * F.mse_loss(y, x, reduction='sum')",
    "F.mse_loss(y, x) * len(x)",
    "y.square().mean() + y.abs().sum() / 4",
    "100 - y.abs().sum()",
    "F.mse_loss(y, x, reduction='sum'), 4",
    "y.view(4, 3).sum() / 4",
]


@pytest.mark.parametrize("result", SUMS)
def test_what_may_be_a_sum_is_refused_unless_it_is_the_whole_update(objective, result):
    with pytest.raises(ModelError, match=r'return \(loss, "sum"\)'):
        loss_in_half_an_update(objective, result)
    assert loss_in_half_an_update(objective, result, share=1)[1].requires_grad


@pytest.mark.parametrize(
    ("result", "factor"),
    [
        ("F.mse_loss(y, x, reduction='sum')", 2),
        ("y.square().sum(), 'sum'", 2),
        ("y.square().sum() / 4, 4", 1),
        ("F.mse_loss(y.view(4, 3), x) + 0.1 * y.abs().mean()", 1),
        ("y.square().sum() / len(x)", 1),
        ("10 * y.square().mean() + model[0].weight.square().sum()", 1),
        ("-(x @ x.T + 0 * y[:, :1]).log_softmax(1).trace() / len(x)", 1),
    ],
)
def test_any_other_loss_trains_and_an_experiment_leaves_no_trace(objective, result, factor):
    outcomes = []
    for share, scale in ((0.5, 1), (1, factor)):
        model, loss = loss_in_half_an_update(objective, result, share)
        (loss * scale).backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        outcomes.append((model.state_dict(), model.calls, gradients, torch.rand(1)))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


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
