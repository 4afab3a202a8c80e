"""What docs/architecture.md says about the code, where import-linter cannot hold it."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rainband.spec.modes import MODES
from rainband.trainer.modes.registry import EXCHANGES
from rainband_ps.centre.rules.registry import RULES

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text()
LIBRARY = ROOT / "src/rainband"
SERVICES = sorted(path.parent for path in ROOT.glob("services/*/rainband_*/__init__.py"))
SIDES = {
    "worker": LIBRARY / "trainer",
    "server": ROOT / "services/ps/rainband_ps",
    "coordinator": ROOT / "services/coordinator/rainband_coordinator",
}

IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    importlib.import_module(module.name)
print(*sys.modules)
"""

TRAIN_A_SCRIPT = """
import sys, torch, rainband
model = torch.nn.Linear(1, 1)
run = rainband.prepare(model, torch.utils.data.TensorDataset(torch.ones(4, 1)), batch_size=2)
for (inputs,) in run.batches():
    (loss := model(inputs).mean()).backward()
    run.step(loss)
print(*sys.modules)
"""


def paths_in(text):
    return re.findall(r"`(\w[\w/]*(?:\.py|\.proto|/))`", text)


def missing(names, *folders):
    return [name for name in names if not any((folder / name).exists() for folder in folders)]


def is_export(statement):
    is_all = isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__"
    return is_all or isinstance(statement, ast.Import | ast.ImportFrom)


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("rainband_coordinator.decide.cluster", {"torch", "grpc", "google.protobuf"}),
        ("rainband_ps.decide.leader", {"torch", "grpc"}),
    ],
)
def test_deciding_loads_no_torch_or_grpc(module, forbidden):
    command = [sys.executable, "-c", IMPORT_ALL, module.rpartition(".")[0]]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert module in loaded
    assert loaded.isdisjoint(forbidden)


def test_every_mode_has_both_halves():
    assert MODES.keys() == RULES.keys() == EXCHANGES.keys()


@pytest.mark.long
def test_a_script_under_plain_python_loads_no_service(tmp_path):
    (tmp_path / "script.py").write_text(TRAIN_A_SCRIPT)
    loaded = subprocess.check_output([sys.executable, "script.py"], text=True, cwd=tmp_path).split()
    assert "rainband.trainer.driver" in loaded
    assert [name for name in loaded if name.startswith("rainband_")] == []


def test_no_init_file_has_a_job_of_its_own():
    files = [path for package in (LIBRARY, *SERVICES) for path in package.rglob("__init__.py")]
    with_a_job = []
    for path in files:
        module = ast.parse(path.read_text())
        if not all(map(is_export, module.body[bool(ast.get_docstring(module)) :])):
            with_a_job.append(path)
    assert with_a_job == [LIBRARY / "__init__.py"]  # which imports the public names on first use


def test_every_path_on_the_page_exists():
    names = paths_in(PAGE)
    assert names
    assert missing(names, ROOT, LIBRARY, SIDES["worker"], *SERVICES) == []


@pytest.mark.parametrize("side", SIDES)
def test_the_tables_place_each_file_on_its_own_side(side):
    names = paths_in(" ".join(re.findall(rf"\| {side} (`.*?`)", PAGE)))
    assert names
    assert missing(names, SIDES[side]) == []


def test_the_map_has_every_package_where_it_lies():
    tables = dict(re.findall(r"^\*\*`(\S+)`\*\*(.*?\|)\n(?!\|)", PAGE, re.MULTILINE | re.DOTALL))
    assert {ROOT / folder for folder in tables} == {LIBRARY, SIDES["worker"], *SERVICES}
    for folder, table in tables.items():
        names = paths_in(" ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
        assert missing(names, ROOT / folder) == []
        packages = {f"{path.parent.name}/" for path in (ROOT / folder).glob("*/__init__.py")}
        assert packages <= set(names)
