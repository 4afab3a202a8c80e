import time
from contextlib import suppress

import rainband


def wait_for(condition, timeout=60.0, interval=0.02):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(interval)
    return value


def pause_all(client):
    """Frees a shared cluster for the next test."""
    for info in client.runs(states=["queued", "running"]):
        run = client.run(info.id)
        with suppress(rainband.StateError):  # it has just ended by itself
            run.pause()
        run.wait(timeout=30)
