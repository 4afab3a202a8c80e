"""Says what to install when a feature needs a package that is only an extra."""

import importlib.util

from rainband.errors import SpecError


def require_extra(package: str, feature: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise SpecError(f"{feature} needs {package} beside the coordinator: pip install {package}")
