import pytest

from tests.compat.mixed import FIRST_COMMIT, check_out
from tests.compat.recorded import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """Each recorded release's folder in turn."""
    return request.param


@pytest.fixture(scope="session")
def old_code(tmp_path_factory):
    """The folders that the first release's code is imported from."""
    return check_out(FIRST_COMMIT, tmp_path_factory.mktemp("release"))
