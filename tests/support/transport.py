"""The transport of the tests' runs. `make test-grpc` repeats them without shared memory."""

import os

TRANSPORT = os.environ.get("TEST_TRANSPORT", "auto")
