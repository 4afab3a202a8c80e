"""A model file imported into the test's own process."""

import sys
from unittest import mock

from rainband import RunSpec
from rainband.trainer.frameworks.adapters import read_recipe
from tests.support.commands import write_model


def open_model(folder, changes="", spec=None):
    """The recipe of `write_model`'s file, leaving no trace in this process's `sys`."""
    with mock.patch.multiple(sys, path=list(sys.path), argv=[]):
        before = set(sys.modules)
        try:
            return read_recipe(write_model(folder, changes), spec or RunSpec(model="model.py"))
        finally:
            for name in set(sys.modules) - before:
                if str(getattr(sys.modules[name], "__file__", "")).startswith(str(folder)):
                    del sys.modules[name]
