"""The transport of the tests' runs. `make test-network` and `make test-grpc` set another."""

import os

TRANSPORT = os.environ.get("TEST_TRANSPORT", "auto")
