"""Going on from a checkpoint, and giving secrets, through the console's pages."""

import re
from functools import partial

import pytest
import safetensors.torch
import torch

from rainband_coordinator.store.secrets import Secrets
from tests.support.commands import write_model
from tests.support.web import request
from tests.team.test_console import NEVER_STARTS, as_shown, complaints, started

KEYS = {"batch_size": 8, "checkpoint": {"interval": 2, "keep": 100}}
VALUE = "hf_a-very-secret"
TELLS = """
def build_model(params):
    print("the code is", {!r}, params)
    return nn.Linear(4, 2)
"""


@pytest.fixture
def member(rig):
    return partial(request, rig.cluster.console_link(), Authorization=f"Bearer {rig.cluster.token}")


def printed(run):
    result = run.wait(60)
    assert result.state == "completed", result.failure
    return {event.text for event in run.logs() if event.kind == "output"}


def test_a_run_goes_on_from_a_checkpoint_with_its_models_newer_code(client, member, tmp_path):
    client.add_model("mended", write_model(tmp_path, TELLS.format("old")), params={"a": 1}, **KEYS)
    old = client.submit("mended", name="<i>before", params={"a": 2})
    assert printed(old) == {"the code is old {'a': 2}"}
    steps = [each.step for each in old.checkpoints()]
    page = member(f"/runs/{old.id}").content.decode()
    assert re.findall(r'"/new\?run=\w+&amp;step=(\d+)"', page) == list(map(str, steps[::-1]))
    download = member(f"/runs/{old.id}/weights?step={steps[0]}")
    assert download.headers["Content-Disposition"].endswith(f"-step-{steps[0]}.safetensors")
    expected = old.state_dict(step=steps[0])
    torch.testing.assert_close(safetensors.torch.load(download.content), expected)
    assert member(f"/runs/{old.id}/weights?step=99").status == 404
    path = f"/new?run={old.id}&step=8"
    assert b"newer code" not in member(path).content

    (tmp_path / "moved").mkdir()
    newer = write_model(tmp_path / "moved", TELLS.format("new"))
    client.add_model("mended", newer, replace=True, batch_size=32, params={"a": 1, "b": 3})
    form = member(path)
    assert b"gets <strong>the model's newer code" in form.content
    assert b"<i>" not in form.content
    shown = as_shown(form)
    assert (shown["name"], shown["batch_size"]) == ("<i>before-continued", "8")
    assert "make epochs larger" in complaints(member(path, shown))["epochs"]
    shown["epochs"] = "2"
    for field, text, complaint in (
        ("batch_size", "16", "must stay 8"),
        ("max_steps", "5", "after 5 steps"),
        ("continue_from", f"{old.id}@99", "no checkpoint at step 99"),
        ("weights", f"run:{old.id}", "the weights come from"),
    ):
        found = complaints(member(path, shown | {field: text}))
        assert (list(found), complaint in found[field]) == ([field], True)
    new = started(client, member(path, shown))
    own = started(
        client, member(f"{path}&code=own", as_shown(member(f"{path}&code=own")) | {"epochs": "2"})
    )
    assert printed(new) == {"the code is new {'a': 2, 'b': 3}"}
    assert printed(own) == {"the code is old {'a': 2}"}
    assert (new.info().steps, new.info().model) == (16, "mended")
    link = f'continues <a href="/runs/{old.id}">&lt;i&gt;before@8'
    assert link.encode() in member(f"/runs/{new.id}").content
    client.remove_model("mended")


def test_a_run_that_continues_another_is_run_again_from_what_is_left(client, member, tmp_path):
    model = write_model(tmp_path)
    old = client.submit(model, name="root", **KEYS)
    weights = old.wait(60).state_dict()
    keys = KEYS | {"continue_from": "root", "epochs": 2}
    kept = client.submit(model, name="kept", **keys)
    unstarted = client.submit(model, **keys, **NEVER_STARTS)
    assert kept.wait(60).state == "completed"
    assert as_shown(member(f"/new?run={kept.id}"))["continue_from"] == "root@8"

    old.delete()
    client.submit(model, name="root", **NEVER_STARTS)
    assert b"continues root@8, since deleted" in member(f"/runs/{kept.id}").content
    assert as_shown(member(f"/new?run={kept.id}"))["continue_from"] == "kept@8"
    form = member(path := f"/new?run={unstarted.id}")
    assert b"root@8, which is gone" in form.content
    changes = {"workers": "1", "other": "", "solver.lr": "0"}
    again = started(client, member(path, as_shown(form) | changes))
    torch.testing.assert_close(again.wait(60).state_dict(), weights)


def test_a_secret_goes_from_the_form_to_the_run_and_never_back(rig, client, member, tmp_path):
    keys = {"secrets": ["HF_TOKEN"], "env": {"A": "1.10"}, "requires": ["torch>=2"]}
    client.add_model("guarded", write_model(tmp_path), **keys, **NEVER_STARTS)
    shown = as_shown(member(path := "/new?model=guarded"))
    assert complaints(member(path, shown)) == {
        "secret:HF_TOKEN": "the secret HF_TOKEN needs a value"
    }
    shown["secret:HF_TOKEN"] = VALUE
    refused = member(path, shown | {"seed": "x"})
    assert complaints(refused).keys() == {"seed"}
    run = started(client, member(path, shown))
    assert started(client, member(path, shown | {"secret:HF_TOKEN": "other"})).id == run.id
    stored = Secrets(rig.cluster.state / "secrets", rig.cluster.token)
    assert stored.of(run.id) == {"HF_TOKEN": VALUE}
    assert keys.items() <= run.info().spec.items()
    again = member(f"/new?run={run.id}")
    for page in (refused, again):
        assert re.search(rb'name="secret:HF_TOKEN"[^>]* type="password"', page.content)
    for page in (refused, again, member(f"/runs/{run.id}")):
        assert VALUE.encode() not in page.content
    client.remove_model("guarded")
