"""Real deployments, each in network namespaces of its own. `make test-deploy` runs these."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

import rainband
from tests.deploy.docker import Docker
from tests.deploy.job import Job


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(1800))  # the first also builds the images


@pytest.fixture(scope="session", autouse=True)
def root():
    if os.geteuid():
        pytest.exit("These tests make network namespaces, which needs root.", returncode=1)


@pytest.fixture
def folder():
    """With a short path, for sockets, and open to the users that containers and daemons run as."""
    path = Path(tempfile.mkdtemp(prefix="rb-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture(scope="session")
def docker():
    with Docker.start() as docker:
        docker.build_images()
        yield docker


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("undisturbed"))
    job.open_gate()
    return rainband.train(job.spec, progress=False).state_dict()
