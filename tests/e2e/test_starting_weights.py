import pytest
import safetensors.torch
import torch
from torch import nn

import rainband
from tests.support.commands import write_model

# With a rate of zero, the trained model is the starting one.
STANDSTILL = """
def build_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model[1].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model.register_buffer("seen", torch.tensor(0))
    return model

def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.0)
"""


def pretrained():
    torch.manual_seed(99)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model[1].weight = model[0].weight
    model.register_buffer("seen", torch.tensor(12))
    return model


def save_state_dict(model, path):
    torch.save(model.state_dict(), path)


def save_checkpoint(model, path):
    torch.save({"epoch": 3, "model_state_dict": model.state_dict()}, path)


@pytest.fixture
def refusal(client, tmp_path):
    def refusal(weights):
        spec = rainband.RunSpec(model=write_model(tmp_path), weights=weights)
        result = client.submit(spec).wait(timeout=60)
        assert (result.state, result.steps, result.failure.traceback) == ("failed", 0, "")
        return result.failure.message

    return refusal


@pytest.mark.parametrize(
    ("save", "mode"),
    [
        (safetensors.torch.save_model, {"optimizer_on": "servers"}),
        (save_state_dict, "elastic"),
        (save_checkpoint, "downpour"),
    ],
)
def test_trained_tied_frozen_and_buffer_tensors_start_from_the_file(train, tmp_path, save, mode):
    start, weights = pretrained(), tmp_path / "start"
    save(start, str(weights))
    model = write_model(tmp_path, STANDSTILL)
    run = train(model, weights=weights, mode=mode, workers=2, shards=2, batch_size=8)
    torch.testing.assert_close(run.state_dict(), dict(start.state_dict()), rtol=0, atol=0)

    # Only one worker reads the file, so this shows that the other adopted its frozen bias.
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    loss = nn.functional.cross_entropy(start(inputs), (inputs[:, 0] > 0).long())
    assert run.info().eval["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_mismatch_names_the_keys_and_shapes(refusal, tmp_path):
    path = tmp_path / "start.safetensors"
    safetensors.torch.save_file({"weight": torch.ones(3, 4), "scale": torch.ones(5)}, path)
    assert refusal(path) == (
        "start.safetensors does not fit the model; missing: bias [2]; not in the model: scale [5]; "
        "wrong shape: weight is [3, 4] in the file and [2, 4] in the model"
    )


def test_a_pickled_module_is_refused_with_the_way_to_save_it(client, tmp_path):
    torch.save(nn.Linear(4, 2), tmp_path / "whole.pt")
    advice = r"^whole.pt is neither.*save it with torch.save\(model.state_dict\(\), path\)$"
    with pytest.raises(rainband.SpecError, match=advice):
        client.submit(write_model(tmp_path), weights=tmp_path / "whole.pt")


def test_a_truncated_file_is_refused(client, tmp_path):
    path = tmp_path / "start.safetensors"
    path.write_bytes(safetensors.torch.save(nn.Linear(4, 2).state_dict())[:-4])
    with pytest.raises(rainband.SpecError, match="is neither a whole safetensors file"):
        client.submit(write_model(tmp_path), weights=path)


def test_a_bare_tensor_is_refused(refusal, tmp_path):
    torch.save(torch.ones(2, 4), tmp_path / "weight.pt")
    assert refusal(tmp_path / "weight.pt") == "weight.pt holds a Tensor, not a state dict"
