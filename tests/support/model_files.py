"""A model file imported into the test's own process."""

import sys
from unittest import mock

from rainband.trainer.code.model_file import ModelFile
from tests.support.commands import write_model


def open_model(folder, changes=""):
    """`write_model`'s file, leaving no trace in this process's path, arguments or modules."""
    with mock.patch.multiple(sys, path=list(sys.path), argv=[]):
        before = set(sys.modules)
        try:
            return ModelFile.load(write_model(folder, changes), {})
        finally:
            for name in set(sys.modules) - before:
                if str(getattr(sys.modules[name], "__file__", "")).startswith(str(folder)):
                    del sys.modules[name]
