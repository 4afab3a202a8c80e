"""Runs the script that its first argument names, and lets a test hold it as `steering` does."""

import runpy
import sys
from pathlib import Path

import torch
from steering import visit

import rainband

prepare = rainband.prepare


def prepare_with_a_gate(*arguments, **keywords):
    run = prepare(*arguments, **keywords)

    def hold(*_):
        if torch.is_grad_enabled():
            visit([run.step_index], {**run.params, "batch_size": 1})

    torch.nn.modules.module.register_module_forward_pre_hook(hold)
    return run


rainband.prepare = prepare_with_a_gate
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
