from functools import partial

import pytest

from tests.faults.conftest import counting, folders, rig, shared_rig

__all__ = ["counting", "folders", "rig", "shared_rig"]


@pytest.fixture
def ailing(counting):
    """`ailing(mode, batches, **spec)` prepares a counting run whose workers can be made sick."""
    return partial(counting, model="ailing.py")
