"""Rainband works when installed the ways that users install it, away from the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import load_trained, write_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ["rainband", "rainband_coordinator", "rainband_ps", "rainband_worker"]
OPEN_THE_CONSOLE = """
import http.client, urllib.parse, rainband

with rainband.LocalCluster(0, 0, http_port=0) as cluster:
    link = http.client.HTTPConnection(urllib.parse.urlsplit(cluster.console_link()).netloc)
    link.request("GET", "/")
    print(link.getresponse().read())
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def git_url(_):
    """What is committed, so a file that was never added shows up as missing."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("the sources are not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


def clone(_):
    """As the README's `pip install .` does."""
    return CHECKOUT


@pytest.mark.parametrize("source", [clone, git_url])
def test_a_fresh_installation_trains(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    scripts = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "venv")
    constraints = CHECKOUT / "constraints.txt"
    run(scripts / "pip", "install", "--no-compile", "-c", constraints, source(tmp_path))

    for package in PACKAGES:
        found = run(scripts / "python", "-c", f"import {package}; print({package}.__path__[0])")
        assert Path(found.strip()).is_relative_to(tmp_path / "venv")
        assert Path(found.strip(), "py.typed").exists()
    for service in ("coordinator", "ps", "worker"):
        assert "Usage" in run(scripts / f"rainband-{service}", "--help")

    assert "Sign in" in run(scripts / "python", "-c", OPEN_THE_CONSOLE)

    model = write_model(tmp_path)
    recipe = "--workers 2 --batch-size 8 --epochs 5 --lr 0.1 --out out"
    assert "completed: 20 steps" in run(scripts / "rainband", "train", model, *recipe.split())
    assert json.loads(Path("out/summary.json").read_text())["eval"]["accuracy"] > 0.9
    assert load_trained(model, Path("out")).weight.isfinite().all()
