"""Which mode keeps a worker computing on which link, by the bytes and the batch's time alone."""

from collections.abc import Container

LINKS = {"10 Gbit/s": 1e10, "1 Gbit/s": 1e9, "100 Mbit/s": 1e8, "20 Mbit/s": 2e7}
BUSY = 0.8
"""The share of its time that a worker should spend computing."""
_INT8 = 0.25


def advise(push_bytes: int, batch_seconds: float, rate: float, modes: Container[str]) -> str:
    """`rate` is in bits a second, and `modes` are those that can train the model."""
    sending = 8 * push_bytes / rate
    # The mean comes down while the gradient goes up, so a step costs one transfer.
    for share, codec in ((1.0, ""), (_INT8, " with compression int8")):
        busy = batch_seconds / (batch_seconds + share * sending)
        if busy >= BUSY or (codec and "diloco" not in modes):
            return f"synchronous{codec}: computing {busy:.0%} of the time"
    return "diloco with compression int8"
