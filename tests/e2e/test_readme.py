"""The README's commands and snippets, in its order.

`test_install.py` has its `pip install .`, and its lines for several machines are in
`tests/deploy/test_team.py`.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.commands import SCRIPTS
from tests.support.pages import ROOT, blocks, page, run_shell
from tests.support.web import request

MAKE, TRAIN, UP, SUBMIT, *_ = blocks("README.md", "sh")
MODEL, LOAD = blocks("README.md", "python")


@pytest.mark.long
def test_the_demo_learns_the_digits(tmp_path):
    demo, test = (shlex.split(line, comments=True) for line in MAKE.splitlines())
    assert test == ["make", "test"]
    ours = [f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/.installed", f"RUNS={tmp_path}"]
    run_shell(shlex.join([*demo, *ours]), ROOT)
    [summary] = tmp_path.glob("*/summary.json")
    assert json.loads(summary.read_text())["eval"]["accuracy"] > 0.95


@pytest.mark.long
def test_the_model_trains_loads_and_goes_to_a_standing_cluster(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    assert "completed" in run_shell(TRAIN, tmp_path)
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)

    program, *words = shlex.split(UP, comments=True)
    command = [SCRIPTS / program, *words, "--port=0"]  # the usual port may be someone's cluster
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as up:
        try:
            address, link = (up.stdout.readline().split()[-1] for _ in range(2))
            monkeypatch.setenv("RAINBAND_ADDRESS", address)
            assert "second completed" in run_shell(SUBMIT, tmp_path)
            cookie = request(link, f"/?{urlsplit(link).query}").headers["Set-Cookie"]
            assert b">second<" in request(link, "/runs", Cookie=cookie.split(";")[0]).content
        finally:
            up.terminate()


@pytest.mark.long
def test_the_tutorials_runs_on_one_machine_learn_the_digits(tmp_path):
    for language in ("python", "text"):
        [text] = blocks("docs/tutorial.md", language)
        (tmp_path / text.split()[1]).write_text(text)
    run_shell("".join(b for b in blocks("docs/tutorial.md", "sh") if " train " in b), tmp_path)
    assert json.loads((tmp_path / "runs/second/summary.json").read_text())["eval"]["accuracy"] > 0.9


def test_every_link_in_the_manual_leads_somewhere():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page(path)):
            target = Path(path.parent, file) if file else path
            assert target.exists(), (path.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", page(target).lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, (path.name, file, anchor)
