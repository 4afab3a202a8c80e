import pytest

from tests.support.s3 import s3_server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def folder(s3, monkeypatch):
    """The URL of an empty one, which this process and those that it starts can reach."""
    for name, value in (s3.address | s3.credentials).items():
        monkeypatch.setenv(name, value)
    return s3.folder()
