"""The run spec, and the reading of spec files. Nothing here imports PyTorch."""

from rainband.spec.aims import EarlyStopping
from rainband.spec.documents import read_document
from rainband.spec.files import load_spec, parse_setting
from rainband.spec.modes import Averaging, Diloco, Downpour, Elastic, Mode, Synchronous
from rainband.spec.run import Checkpoint, Eval, RunSpec
from rainband.spec.solver import Solver

__all__ = [
    "Averaging",
    "Checkpoint",
    "Diloco",
    "Downpour",
    "EarlyStopping",
    "Elastic",
    "Eval",
    "Mode",
    "RunSpec",
    "Solver",
    "Synchronous",
    "load_spec",
    "parse_setting",
    "read_document",
]
