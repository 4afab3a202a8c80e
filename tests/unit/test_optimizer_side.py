"""What in a model file puts the optimizer on the workers, where the spec leaves that open."""

import pytest

from rainband import RunSpec
from rainband.trainer.data.batches import Batches
from rainband.trainer.setup import Setup
from tests.support.model_files import open_model

OPTIMIZER = "def build_optimizer(model): return torch.optim.SGD(model.parameters(), lr=0.1)\n"
SCHEDULER = "def build_scheduler(own): return torch.optim.lr_scheduler.StepLR(own, 1)\n"
LOOP = "def train_loop(run): ...\n"
HOOKS = "import rainband\ndef build_hooks(): return [rainband.Hook()]\n"
TABLE = "def build_model(): return nn.Embedding(20, 2, sparse=True)\n"
NO_STATE = """
class Constant:
    def step(self): ...
def build_scheduler(optimizer): return Constant()
"""
ODD_STATE = """
def build_scheduler(optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scheduler.settings = object()
    return scheduler
"""
CASES = {
    "plain": ("", ""),
    "a scheduler": (SCHEDULER, ""),
    "an empty list of hooks": ("def build_hooks(): return []", ""),
    "an optimizer": (OPTIMIZER + SCHEDULER, "has an optimizer of its own"),
    "a loop": (LOOP, "has a train_loop"),
    "hooks": (HOOKS, "has hooks"),
    "a table and an optimizer": (TABLE + OPTIMIZER, ""),
    "a table and a loop": (TABLE + OPTIMIZER + LOOP, "has a train_loop"),
    "a scheduler with no state": (OPTIMIZER + HOOKS + NO_STATE, ""),
    "a state that cannot be stored": (OPTIMIZER + ODD_STATE, ""),
}


@pytest.mark.parametrize(("changes", "reason"), CASES.values(), ids=CASES)
def test_the_users_own_code_decides(tmp_path, changes, reason):
    recipe = open_model(tmp_path, changes)
    setup = Setup(recipe, Batches(recipe, RunSpec(model="model.py")), has_gpu=False)
    assert (setup.what_needs_workers(), setup.workers_step()) == (reason, bool(reason))
