"""These tests run the Triton kernels: in the interpreter, or with `--gpu` on a GPU."""

import os

import pytest


def pytest_configure(config):
    # Triton decides when a kernel is defined, so this must come before any import of them.
    if not config.getoption("--gpu"):
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def device(request):
    return "cuda" if request.config.getoption("--gpu") else "cpu"


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU: make test-gpu")
