"""A sweep of 12 digits trials, beside a `rainband train` command for each of them.

The sweep is sequential, so that it gains only by not starting a cluster 12 times. The exit status
is 1 unless it takes under half as long.

    python benchmarks/sweep.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contestant import SCRIPTS

from rainband.spec.sweep import make_sweep

SWEEP = Path(__file__).resolve().parents[1] / "examples" / "digits_sweep.yaml"


def seconds(*words: object) -> float:
    with tempfile.TemporaryDirectory() as out:
        started = time.monotonic()
        command = [SCRIPTS / "rainband", *map(str, words), "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        return time.monotonic() - started


def main() -> int:
    together, apart = seconds("sweep", SWEEP, "--set", "sweep.execution=sequential"), 0.0
    with tempfile.TemporaryDirectory() as folder:
        for trial in make_sweep(SWEEP, {}).candidates():
            (spec := Path(folder, "trial.json")).write_text(trial.spec.to_json())
            apart += seconds("train", spec)
    print(f"the sweep: {together:.0f} s; 12 commands: {apart:.0f} s; ratio {together / apart:.2f}")
    return 0 if together < apart / 2 else 1


if __name__ == "__main__":
    sys.exit(main())
