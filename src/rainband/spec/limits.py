"""Limits that a client checks before it sends, and the coordinator again when it receives."""

from rainband.errors import LimitError

MAX_WORKERS = 1_024
MAX_SHARDS = 64
MAX_SPEC_BYTES = 1_000_000
MAX_BUNDLE_BYTES = 100_000_000
"""Both as a zip and unpacked."""
MAX_BUNDLE_FILES = 10_000


def check_spec_size(spec_json: str) -> None:
    if (size := len(spec_json.encode())) > MAX_SPEC_BYTES:
        raise LimitError(
            f"the spec is {size:,} bytes, over the limit of {MAX_SPEC_BYTES:,}; "
            "put data in a file that the workers can open, and its path in params"
        )
