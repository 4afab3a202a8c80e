"""What a run's code gets around it: variables, secrets and packages."""

import sys
from importlib.metadata import version

import pytest

import rainband
from tests.support.commands import write_model
from tests.support.wheels import only_from, write_wheel

VALUE = "hf_a/very+secret"
TELLS = """
import os, urllib.parse

def build_model(params):
    value = os.environ.get("HF_TOKEN", "nothing")
    print("saw", value, urllib.parse.quote(value, ""), len(value))
    if params.get("fails"):
        raise ValueError(f"{value!r} was refused")
    return nn.Linear(4, 2)
"""


def printed(run):
    result = run.wait(90)
    assert result.state == "completed", result.failure
    return [event.text for event in run.logs() if event.kind == "output"]


def stored(rig):
    files = (path for path in rig.cluster.state.rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files if "scratch" not in path.parts)


def test_a_secret_reaches_its_own_run_and_is_shown_nowhere(rig, cli, tmp_path, monkeypatch):
    model, client = write_model(tmp_path, TELLS), rig.client
    assert "HF_TOKEN has no value" in cli(f"submit {model} --secret HF_TOKEN").err
    assert VALUE not in cli(f"submit {model} --secret HF_TOKEN={VALUE}").err
    monkeypatch.setenv("HF_TOKEN", VALUE)
    run = client.run(cli(f"submit {model} --secret HF_TOKEN").out.strip())
    assert set(printed(run)) == {f"saw [secret HF_TOKEN] [secret HF_TOKEN] {len(VALUE)}"}
    assert set(printed(client.submit(model))) == {"saw nothing nothing 7"}
    failed = client.submit(model, secrets="HF_TOKEN", params={"fails": True})
    assert "'[secret HF_TOKEN]' was refused" in failed.wait(60).failure.message
    assert run.info().spec["secrets"] == ["HF_TOKEN"]
    assert VALUE.encode() not in stored(rig)

    client.backup(tmp_path / "backup")
    assert not (tmp_path / "backup/secrets").exists()
    monkeypatch.setenv("HF_TOKEN", "renewed")
    run.resume(epochs=2, secrets=["HF_TOKEN"])
    assert printed(run)[-1].endswith("] 7")
    with pytest.raises(rainband.SpecError, match="has no secret PATH"):
        run.resume(epochs=3, secrets=["PATH"])
    for each in (run, failed):
        each.delete()
        assert not (rig.cluster.state / "secrets" / each.id).exists()


def test_a_registered_model_gets_only_the_secrets_that_its_user_names(
    client, tmp_path, monkeypatch
):
    client.add_model("asks", write_model(tmp_path, TELLS), secrets=["HF_TOKEN"])
    monkeypatch.setenv("HF_TOKEN", VALUE)
    with pytest.raises(rainband.SpecError, match="add --secret HF_TOKEN"):
        client.submit("asks")
    assert printed(client.submit("asks", secrets=["HF_TOKEN"]))[0].endswith(f" {len(VALUE)}")


def test_a_sweeps_trials_share_its_secrets(rig, client, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", VALUE)
    keys = {"model": write_model(tmp_path, TELLS), "secrets": ["HF_TOKEN"]}
    sweep = client.sweep(keys | {"sweep": {"space": {"seed": [1, 2]}}})
    for trial in sweep.wait(60).trials:
        assert printed(client.run(trial.run_id))[0].endswith(f" {len(VALUE)}")
    sweep.delete()
    assert not (rig.cluster.state / "secrets" / sweep.id).exists()


IMPORTS = """
import os, sys, outer, inner, yaml

def build_model():
    print("saw", outer.VERSION, inner.VERSION, yaml.__file__, torch.__file__, os.environ["A"])
    print("saw", sys.flags.int_max_str_digits)
    return nn.Linear(4, 2)
"""


@pytest.mark.long
def test_packages_are_installed_once_over_the_workers_own(cli, client, tmp_path):
    write_wheel(wheels := tmp_path / "wheels", "outer", needs=["inner<2", "torch", "PyYAML"])
    for name, number in (("inner", "1.5"), ("inner", "2.0"), ("torch", "99.0")):
        write_wheel(wheels, name, number)
    (project := tmp_path / "project").mkdir()
    (project / "requirements.txt").write_text("outer>=1  # and what it needs\ntorch==99.0\n")
    model = write_model(project, IMPORTS)
    variables = only_from(wheels) | {"A": "1.10", "PYTHONINTMAXSTRDIGITS": "700"}
    flags = " ".join(f"--env {name}={value}" for name, value in variables.items())
    command = f"submit {model} --project {project} {flags} --workers 2 --set min_workers=2"
    own = f"{sys.modules['yaml'].__file__} {sys.modules['torch'].__file__}"
    seen = {f"saw 1.0 1.5 {own} 1.10", "saw 700"}
    first, second = (printed(client.run(cli(command).out.strip())) for _ in range(2))
    assert {line for line in first if line.startswith("saw")} == seen
    assert (first.count("installing outer>=1"), first.count(" + inner==1.5")) == (1, 1)
    assert set(second) == seen


def test_a_package_that_needs_another_torch_fails_with_the_installers_reason(client, tmp_path):
    write_wheel(wheels := tmp_path / "wheels", "picky", needs=["torch>=99"])
    write_wheel(wheels, "torch", "99.0")
    run = client.submit(write_model(tmp_path), requires="picky", env=only_from(wheels))
    message = run.wait(60).failure.message
    assert "cannot install picky" in message
    assert "torch>=99" in message
    assert version("torch").partition("+")[0] in message, message
