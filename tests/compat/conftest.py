import pytest

from tests.compat.recorded import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """Each recorded release's folder in turn."""
    return request.param
