"""Lets a test hold a script before a step: the file named by --gate has that step's number."""

import sys
import time
from pathlib import Path


def wait_before(step):
    if "--gate" in sys.argv:
        path = Path(sys.argv[sys.argv.index("--gate") + 1])
        while step >= int(path.read_text()):
            time.sleep(0.01)
