"""Imports the user's model file, and makes a recipe of its functions."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Collection, Mapping
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

from rainband.errors import ModelError
from rainband.trainer.code.functions import ARGUMENTS, for_recipe
from rainband.trainer.code.near_misses import check_near_misses
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.source_names import SourceNames

_RENAME = "; if it is not meant for the run, rename it"


class ModelFile:
    def __init__(self, path: Path, params: Mapping[str, Any]) -> None:
        self.path, self._params = path, deepcopy(dict(params))
        self._module = _imported(path)
        self.source = SourceNames(path)

    def defines(self, name: str) -> bool:
        return getattr(self._module, name, None) is not None

    def recipe(self) -> Recipe:
        for name in ("build_model", "train_data"):
            if not self.defines(name):
                raise ModelError(f"{self.path.name} must define {name}()")
        functions, remarks = self.read(list(ARGUMENTS))
        return Recipe(self.path, remarks=remarks, **functions)

    def read(self, names: Collection[str]) -> tuple[dict[str, Any], list[str]]:
        """Those of these functions that the file has, and remarks on what it has in their place."""
        missing = [name for name in names if not self.defines(name)]
        for name in self.source.declared_global.intersection(missing):
            raise ModelError(
                f"{self.path.name}: {name} is set inside a function, but the run reads it once "
                f"the file is imported; define it at the top level{_RENAME}"
            )
        given = {name: getattr(self._module, name, None) for name in names}
        functions = for_recipe(self.path.name, given, self._params, _RENAME)
        return functions, check_near_misses(self.source, vars(self._module), missing)


def _imported(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    sys.argv = [path.name]
    # Under its own name, so that its neighbours can import it, unless that name is taken.
    name = f"{path.stem}_model_file" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
