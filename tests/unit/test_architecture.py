"""What docs/architecture.md says about the code, where import-linter cannot hold it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from rainband.spec.modes import MODES
from rainband.trainer.modes.registry import EXCHANGES
from rainband_ps.centre.rules.registry import RULES

ROOT = Path(__file__).parents[2]

IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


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


@pytest.mark.parametrize("side", ["worker", "server"])
def test_the_tour_of_a_step_names_files_that_exist(side):
    [package] = ROOT.glob(f"services/{'ps' if side == 'server' else side}/rainband_*")
    rows = re.findall(
        rf"^\| \d+ \| {side} .*", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE
    )
    names = [name for row in rows for name in re.findall(r"`([\w/]+\.py)`", row)]
    assert names
    assert [name for name in names if not (package / name).exists()] == []
