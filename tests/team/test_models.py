"""Registered models, and the places that starting weights come from."""

import pytest
import safetensors.torch
import torch

import rainband
from tests.support.commands import write_model

STILL = {"solver": {"type": "sgd", "lr": 1e-30}}
"""A run with this ends where it started."""


def write_weights(path, value):
    safetensors.torch.save_file({"weight": torch.full([2, 4], value), "bias": torch.ones(2)}, path)
    return path


def trained_value(run):
    return run.wait(60).state_dict()["weight"].unique().item()


def test_a_registered_model_runs_without_its_files_and_lists_its_runs(cli, client, tmp_path):
    model = write_model(tmp_path, "from helper import build_model")
    helper = tmp_path / "helper.py"
    helper.write_text(
        "from torch import nn\ndef build_model(params): return nn.Linear(4, params['n'])"
    )
    flags = "--description 'Two <classes>' --epochs 2 --mode elastic --set params.n=2"
    assert cli(f"models add small model.py {flags}").out == "small added\n"
    assert "add --replace" in cli("models add small model.py").err
    model.unlink()
    helper.unlink()

    run = client.run(cli("submit small --set params.n=3 --alpha 0.2").out.strip())
    result = run.wait(60)
    assert (result.model, result.samples, result.spec["mode"]["alpha"]) == ("small", 128, 0.2)
    assert result.state_dict()["bias"].shape == (3,)
    assert "Two <classes>" in cli("models").out
    assert run.name.startswith("small-")
    assert run.name in cli("models show small").out
    assert [each["id"] for each in cli("models show small --json").json["runs"]] == [run.id]
    assert cli("submit small --set model=other.py").status == 2

    assert cli("models remove small").status == 0
    assert "small" not in [model.name for model in client.models()]
    assert run.state_dict()["bias"].shape == (3,)


def test_a_models_weights_are_a_default_and_a_replaced_model_leaves_no_files(rig, client, tmp_path):
    model, folder = write_model(tmp_path), rig.cluster.state / "models"
    client.add_model("warm", model, weights=write_weights(tmp_path / "a", 1.0), **STILL)
    count = len(list(folder.iterdir()))
    client.add_model(
        "warm", model, replace=True, weights=write_weights(tmp_path / "a", 2.0), **STILL
    )
    (tmp_path / "a").unlink()
    assert len(list(folder.iterdir())) == count
    runs = client.submit("warm"), client.submit("warm", weights=write_weights(tmp_path / "b", 3.0))
    assert list(map(trained_value, runs)) == [2, 3]


def test_weights_come_from_the_coordinators_folder_or_from_another_run(
    client, weights_folder, tmp_path
):
    (weights_folder / "base").mkdir()
    write_weights(weights_folder / "base" / "v1", 5.0)
    model = write_model(tmp_path)
    first = client.submit(model, weights="coordinator:base/v1", **STILL)
    assert trained_value(first) == 5
    second = client.submit(model, weights=f"run:{first.name}", **STILL)
    client.add_model("heir", model, weights=f"run:{first.name}", **STILL)
    first.delete()
    assert trained_value(second) == trained_value(client.submit("heir")) == 5


def test_no_name_reaches_a_file_outside_the_coordinators_folder(client, weights_folder, tmp_path):
    outside = write_weights(tmp_path / "private", 1.0)
    (weights_folder / "link").symlink_to(outside)
    for name in (outside, "link", f"{'../' * len(weights_folder.parts)}{outside}", "", "missing"):
        with pytest.raises(rainband.SpecError, match="--weights-dir has no such file"):
            client.submit(write_model(tmp_path), weights=f"coordinator:{name}")
